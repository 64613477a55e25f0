"""The values that a factor, a number or a date is imagined to have in every row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.core.errors import DataError, FitError, UsageError, listing, suggestion
from polars_poisson.core.group_axis import leave_alone
from polars_poisson.core.levels import label
from polars_poisson.core.parallel import listed, merge_all
from polars_poisson.data.basis_learning import Fold, column_range, quantiles_of
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.encoder import encode_known, with_curves
from polars_poisson.data.reader import Reader
from polars_poisson.data.stacks import FitData
from polars_poisson.formula.compiler import from_years, is_date
from polars_poisson.formula.encoding import Encoding
from polars_poisson.formula.syntax import Node
from polars_poisson.formula.terms import Variable
from polars_poisson.inference.estimates import Estimates

Value = str | float | date | datetime
Values = Value | Iterable[Value]
MAX_VALUES = 10_000
# A number with no more distinct values than the first is set to each, and any other to a grid.
_FEW_VALUES, GRID = 20, 100


@dataclass(frozen=True, eq=False)
class Axis:
    """Each of `values` gives codes and numbers to some places of a block.

    `mixed` are the variables that are also made from other columns, and must be read again.
    """

    name: str
    values: pl.Series
    positions: list[int]
    codes: dict[int, Array]
    numbers: dict[int, Array]
    mixed: Sequence[int] = ()
    seen: Array | None = None  # For a factor, the levels that each group has.

    def __len__(self) -> int:
        return len(self.values)

    def set_in(self, block: Block, at: Array | int) -> Block:
        def changed(arrays: tuple[Array, ...], own: dict[int, Array]) -> tuple[Array, ...]:
            pairs = enumerate(arrays)
            return tuple(
                np.broadcast_to(own[k][at], block.y.shape) if k in own else a for k, a in pairs
            )

        return replace(
            block,
            codes=changed(block.codes, self.codes),
            values=changed(block.values, self.numbers),
            columns=None,
        )

    def read_as(self, encoding: Encoding, at: int) -> Encoding:
        """With the value written into each mixed variable."""
        literal, learnt = (
            Node("group", "", (Node("number", repr(float(self.values[at]))),)),
            list(encoding.learnt),
        )

        def written(node: Node) -> Node:
            if node.kind == "name":
                return literal if node.value == self.name else node
            return replace(node, args=tuple(map(written, node.args)))

        for i in self.mixed:
            learnt[i] = replace(
                learnt[i],
                variable=replace(learnt[i].variable, source=written(learnt[i].variable.source)),
            )
        return replace(encoding, learnt=tuple(learnt))


def as_list(values: Values) -> list[Value]:
    return [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)


def _used(encoding: Encoding) -> list[int]:
    return sorted(
        {i for part in encoding.parts for term in part.terms for i in term} - {*encoding.random}
    )


def factor_named(estimates: Estimates, name: str) -> int | None:
    """The place of a factor that can be set alone, since nothing else is made from its columns."""
    if not isinstance(name, str):
        raise UsageError(f"Expected the name of one factor or number, not {name!r:.80}.")
    encoding = estimates.encoding
    factors = [i for i in _used(encoding) if encoding.learnt[i].is_factor]
    found = [i for i in factors if encoding.variables[i].name == name]
    found = found or [i for i in factors if encoding.variables[i].columns[0] == name]
    if not found:
        return None
    own = encoding.variables[found[0]]
    for i, other in enumerate(encoding.variables):
        if i != found[0] and set(own.columns) & set(other.columns) and other.effect != "random":
            if own.source.kind != "name" and name in own.columns:
                return None  # As for cut(age) beside age, the column itself can be set.
            raise FitError(
                f"{name!r} cannot be set alone: {other.name!r} is made from the same column."
            )
    return found[0]


def factor_axis(estimates: Estimates, position: int) -> Axis:
    item, slot = estimates.encoding.learnt[position], estimates.encoding.slots[position]
    assert item.levels is not None
    codes, seen = {slot: np.arange(len(item.levels))}, estimates.level_totals[slot].exposure > 0
    return Axis(item.variable.name, item.levels, [position], codes, {}, seen=seen)


def places_of(axis: Axis, levels: Values) -> Array:
    known = {level: k for k, level in enumerate(axis.values)}
    for name in (names := list(map(label, as_list(levels)))):
        if name not in known:
            raise FitError(f"{axis.name!r} has no level {name!r}. {suggestion(name, known)}")
    return np.array([known[name] for name in names], int)


def column_named(estimates: Estimates, name: str) -> str:
    encoding = estimates.encoding
    variables = [encoding.variables[i] for i in _used(encoding)]
    known = {own.name: own.columns[0] for own in variables if len(set(own.columns)) == 1}
    known |= {column: column for own in variables for column in own.columns}
    if name in known:
        return known[name]
    if name in (encoding.variables[i].name for i in encoding.random):
        raise FitError(f"{name!r} is a random factor. Its levels are in random_effects().")
    raise FitError(
        f"{name!r} is not a factor or number among the model's terms. {suggestion(name, known)}"
    )


def _as_series(values: Sequence[Value], name: str, dtype: pl.DataType | None) -> pl.Series:
    try:
        series = pl.Series(values, strict=False)
        if series.dtype == pl.String:
            series = series.str.to_date() if dtype in (None, pl.Date) else series.str.to_datetime()
        if dtype is not None and is_date(dtype) and is_date(series.dtype):
            is_naive = isinstance(dtype, pl.Datetime) and not getattr(
                series.dtype, "time_zone", None
            )
            zone = dtype.time_zone if isinstance(dtype, pl.Datetime) and is_naive else None
            series = (
                series.cast(pl.Datetime).dt.replace_time_zone(zone).cast(dtype)
                if zone
                else series.cast(dtype)
            )
    except (pl.exceptions.PolarsError, TypeError, ValueError):
        series = pl.Series([None])
    is_dated = is_date(series.dtype if dtype is None else dtype)
    suits = is_date(series.dtype) if is_dated else series.dtype.is_numeric()
    if not (suits and 0 < series.count() == len(series) <= MAX_VALUES):
        kind = "dates" if is_dated else "numbers"
        raise UsageError(
            f"The values for {name!r} must be 1 to {MAX_VALUES:,} {kind}, not {list(values)!r:.80}."
        )
    return series if is_dated else series.cast(pl.Float64)


def number_axis(
    estimates: Estimates, data: FitData | None, name: str, values: Sequence[Value]
) -> Axis:
    leave_alone(np.ones(estimates.groups, bool))
    encoding, dtype = estimates.encoding, estimates.spec.types.get(name)
    series = _as_series(values, name, dtype)
    positions = [i for i in _used(encoding) if name in encoding.variables[i].columns]
    mixed = [i for i in positions if set(encoding.variables[i].columns) != {name}]
    if (
        any(
            node.value == name
            for offset in estimates.spec.formula.offsets
            for node in offset.names()
        )
        and "exposure" in estimates.spec.measures
    ):
        raise FitError(f"{name!r} cannot be set alone: an offset is made from it.")
    if mixed and (data is None or is_date(series.dtype)):
        raise FitError(
            f"{encoding.variables[mixed[0]].name!r} is made from {name!r} and other columns, which "
            "needs the fit's rows and a column of numbers. Write it as an interaction."
        )
    own = [i for i in positions if i not in mixed]
    if not own:
        return Axis(name, series, positions, {}, {}, mixed)
    small = Encoding(tuple(encoding.learnt[i] for i in own), ())
    frame = series.cast(pl.Float32 if dtype == pl.Float32 else series.dtype).to_frame(name)
    batch, _, _, failures = Reader(
        estimates.spec.with_variables(small.variables), frame.schema, ()
    )(frame)
    failures.raise_if_any()
    assert batch is not None
    block, _, unseen = encode_known(small, batch)
    for (variable, _), (_, examples, _) in unseen.found.items():
        raise DataError(
            f"Some values of {name!r} fall in {listing(examples)}, where {variable!r} had no rows."
        )
    block = with_curves(small, block)
    codes: dict[int, Array] = {}
    numbers: dict[int, Array] = {}
    for i, item, slot in zip(own, small.learnt, small.slots, strict=True):
        if item.is_factor:
            codes[encoding.slots[i]] = block.codes[slot]
        else:
            numbers |= {encoding.slots[i] + k: block.values[slot + k] for k in range(item.size)}
    return Axis(name, series, positions, codes, numbers, mixed)


class Column:
    """What one column of numbers or dates holds in the fitted rows."""

    def __init__(self, estimates: Estimates, data: FitData | None, name: str) -> None:
        leave_alone(np.ones(estimates.groups, bool))
        if not isinstance(data, Dataset):
            raise FitError(
                f"A loaded fit does not know the values of {name!r}. Give at= and versus=."
            )
        self.dtype, self.nobs, source = data.schema[name], data.totals.nobs, Node("name", name)
        self.key, passes = (
            source.text,
            replace(data.passes, extra=(Variable(name, "number", source),)),
        )
        self.fold: Fold = passes.fold
        if data.fits_in_memory:
            self.fold = partial(_over, passes.fold(listed))

    def _typed(self, numbers: Array) -> list[Value]:
        return (
            from_years(numbers, self.dtype) if is_date(self.dtype) else pl.Series(numbers)
        ).to_list()

    def grid(self) -> list[Value]:
        low, high, some = column_range(self.key, _FEW_VALUES + 1, self.fold)
        return list(
            dict.fromkeys(
                self._typed(
                    np.array(some) if len(some) <= _FEW_VALUES else np.linspace(low, high, GRID)
                )
            )
        )

    def median(self) -> Value:
        return self._typed(quantiles_of(self.key, np.array([0.5]), self.nobs, self.fold))[0]


def _over(batches: Sequence[Any], kernel: Callable[[Any], Any]) -> Any:
    return merge_all(map(kernel, batches))
