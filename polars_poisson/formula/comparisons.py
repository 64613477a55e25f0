"""The one rule for comparing: numbers as numbers, times as times, and text only for equality."""

import re
from datetime import datetime, time
from typing import NamedTuple

import polars as pl

from polars_poisson.core.levels import is_text
from polars_poisson.formula.syntax import Node

_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[ T](.+))?")
_NANOSECONDS = {"ms": 10**6, "us": 10**3, "ns": 1}


class Side(NamedTuple):
    node: Node
    values: pl.Expr
    dtype: pl.DataType


def comparable(left: Side, right: Side, *, ordered: bool) -> tuple[pl.Expr, pl.Expr]:
    """Both sides in one type, in which they compare as their values do."""
    if left.dtype.is_temporal() or right.dtype.is_temporal():
        left, right = read_as_time(left, right), read_as_time(right, left)
        return _nanoseconds(left, right), _nanoseconds(right, left)
    if _is_number(left.dtype) and _is_number(right.dtype):
        if _is_whole(left) and _is_whole(right):
            return _exact(left), _exact(right)
        return _float(left, right), _float(right, left)
    if is_text(left.dtype) and is_text(right.dtype) and not ordered:
        return left.values.cast(pl.String), right.values.cast(pl.String)
    raise right.node.error("Compare numbers with numbers, or test text with == or !=.")


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or isinstance(dtype, pl.Boolean | pl.Null)


def _is_whole(side: Side) -> bool:
    if side.node.kind == "number":
        return side.node.is_whole_number
    dtype = side.dtype
    return dtype.is_integer() or (isinstance(dtype, pl.Decimal) and dtype.scale == 0)


def _exact(side: Side) -> pl.Expr:
    """Floats would confuse ids of more than 15 digits."""
    if side.node.kind == "number":
        return pl.lit(int(side.node.value), pl.Int128)
    return side.values.cast(pl.Int128)


def _float(side: Side, other: Side) -> pl.Expr:
    """As in Polars, a constant takes the precision of the column: a Float32 0.7 equals 0.7."""
    is_constant = not any(side.node.names())
    values = (
        side.values.cast(pl.Float32) if is_constant and other.dtype == pl.Float32 else side.values
    )
    return values.cast(pl.Float64)


def _clock(text: str) -> time:
    return time.fromisoformat(re.sub(r"^(\d:)", r"0\1", text))


def read_as_time(side: Side, other: Side) -> Side:
    """Quoted text beside a time is a time. Only the year first leaves no doubt."""
    if side.node.kind != "text" or isinstance(other.dtype, pl.Duration):
        return side
    text, is_clock = side.node.value.strip(), other.dtype == pl.Time
    try:
        if is_clock and ":" in text:
            return Side(side.node, pl.lit(_clock(text)), pl.Time())
        if not is_clock and (parts := _YEAR_FIRST.fullmatch(text)):
            day = datetime(int(parts[1]), int(parts[2]), int(parts[3]))
            moment = datetime.combine(day, _clock(parts[4] or "00:00"))
            literal = pl.Series([moment])
            return Side(side.node, pl.lit(literal).first(), literal.dtype)
    except ValueError:
        pass
    example = '"09:30"' if is_clock else '"2021-01-15" or "2021-01-15 09:30"'
    raise side.node.error(f"This is not a clear date or time. Write it as {example}.")


def _kind(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.Date | pl.Datetime):
        return "a date"
    if dtype.is_temporal():
        return "a time of day" if dtype == pl.Time else "a duration"
    return "text" if is_text(dtype) else "a number"


def _zone(side: Side) -> str | None:
    return side.dtype.time_zone if isinstance(side.dtype, pl.Datetime) else None


def _nanoseconds(side: Side, other: Side) -> pl.Expr:
    """A date, or quoted text without a zone, is read on the clock of the other side."""
    if _kind(side.dtype) != _kind(other.dtype):
        raise side.node.error(
            f"This is {_kind(side.dtype)}, and cannot be compared with {_kind(other.dtype)}. "
            "Give both sides one type first."
        )
    values, dtype = side.values, side.dtype
    if _zone(side) and not _zone(other):
        if other.dtype != pl.Date and other.node.kind != "text":
            raise other.node.error(
                "This has no time zone, and the other side has one. "
                "Give it one with dt.replace_time_zone."
            )
        values = values.dt.replace_time_zone(None)
    if isinstance(dtype, pl.Datetime | pl.Duration):
        tick = _NANOSECONDS[dtype.time_unit]
    else:
        tick = 86_400 * 10**9 if dtype == pl.Date else 1
    return values.to_physical().cast(pl.Int128) * tick
