"""The SQL expressions of a job: Polars SQL, held to its plain meaning."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise

import polars as pl

from polars_poisson.core.arithmetic import AnyFrame, wide_type, with_substitutes
from polars_poisson.core.columns import column, require_columns
from polars_poisson.core.errors import UsageError

MAX_LENGTH = 4_000
# Polars takes cubic time to parse a chain of operators: half a second for this many.
MAX_OPERATORS = 200

QUOTED = r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|--[^\n]*|/\*.*?\*/"""
_TOKEN = re.compile(
    rf"""(?P<quoted>{QUOTED})
    |(?P<word>[^\W\d]\w*)|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\w*)
    |(?P<other>\|\||->>?|\#>>?|<<|>>|!~\S*|::|\^@)|(?P<comparison><=>|<>|[<>=!]=|[<>=])
    |(?P<bitwise>[&|])|(?P<arithmetic>//|[-+*/%])|(?P<mark>\S)""",
    re.VERBOSE | re.DOTALL,
)
_CLAUSE_WORDS = {"AND", "OR", "XOR", "NOT", "CASE", "WHEN", "THEN", "ELSE", "END", "WHERE", ","}
_COMPARING_WORDS = {"BETWEEN", "IN", "LIKE", "ILIKE"}
_PICKING_WORDS = {
    "ABS",
    "CAST",
    "COALESCE",
    "GREATEST",
    "IF",
    "IFNULL",
    "LEAST",
    "NULLIF",
    "VARCHAR",
}
_OTHER_READING = "<with NaN low>"


@dataclass
class _Clause:
    """The text since the last bracket, comma or word such as AND, and its operators."""

    start: int
    comparisons: list[re.Match[str]] = field(default_factory=list)
    has_bitwise: bool = False

    def operands(self, text: str, end: int) -> list[tuple[int, int]]:
        """Where the two sides of its comparison lie."""
        if self.comparisons and self.has_bitwise:
            raise UsageError(
                "In SQL, & and | act on bits, before any comparison. Join conditions with AND "
                "or OR, as in age >= 30 AND age < 40, or put the bits in brackets."
            )
        if len(self.comparisons) > 1:
            raise UsageError(
                "SQL does not chain comparisons. Join them, as in age >= 30 AND age < 40."
            )
        sides = [
            side
            for own in self.comparisons
            for side in ((self.start, own.start()), (own.end(), end))
        ]
        return [(a, b) for a, b in sides if text[a:b].strip()]


def _operands(text: str) -> list[tuple[int, int]]:
    """The innermost sides of all comparisons. What SQL would misread is refused on the way."""
    clauses, found = [_Clause(0)], list[tuple[int, int]]()
    for token in _TOKEN.finditer(text):
        word = token[0].upper()
        if word in ("(", "["):
            clauses.append(_Clause(token.end()))
        elif word in (")", "]") and len(clauses) > 1:
            found += clauses.pop().operands(text, token.start())
        elif word in _CLAUSE_WORDS:
            found += clauses[-1].operands(text, token.start())
            clauses[-1] = _Clause(token.end())
        elif token.lastgroup == "comparison" or word in _COMPARING_WORDS:
            clauses[-1].comparisons.append(token)
        clauses[-1].has_bitwise |= token.lastgroup == "bitwise"
    found += clauses[-1].operands(text, len(text))
    return sorted(own for own in found if not any(own[0] < a < own[1] for a, _ in found))


def _in_wide_numbers(text: str, tokens: list[re.Match[str]]) -> str:
    """`365.25` would be a Decimal, and `30` would take the type of an Int8 that it multiplies."""
    pieces, done, in_list = [], 0, False
    for k, token in enumerate(tokens):
        neighbours = [own[0] for own in tokens[max(k - 1, 0) : k + 2]]
        # The members of a list are only compared, and a Decimal takes the column's precision.
        in_list = token[0].upper() == "IN" or (in_list and token[0] != ")")
        if re.fullmatch(r"\d*\.\d*", token[0]) and token.lastgroup == "number" and not in_list:
            wide = f"{token[0]}e0"
        elif token[0].isdecimal() and len(token[0]) < 19 and "*" in neighbours:
            wide = f"CAST({token[0]} AS BIGINT)"
        else:
            continue
        pieces += [text[done : token.start()], wide]
        done = token.end()
    return "".join([*pieces, text[done:]])


@dataclass(frozen=True, eq=False)
class Sql:
    """`wide_text` is what Polars reads. It `rounds` if it does more than add and pick."""

    text: str
    wide_text: str
    expr: pl.Expr
    operands: list[tuple[int, int]]
    adds: bool
    rounds: bool

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.expr.meta.root_names()))

    def _type_in_arithmetic(self, dtype: pl.DataType) -> pl.DataType:
        """Sums of Decimals are exact, and a comparison is in the column's own precision."""
        if dtype == pl.Float32:
            return pl.Float64() if (self.adds or self.rounds) and not self.operands else dtype
        return wide_type(dtype) if self.rounds or (self.adds and dtype.is_integer()) else dtype

    def _widened(self, schema: pl.Schema) -> dict[str, pl.Expr]:
        types = {name: self._type_in_arithmetic(schema[name]) for name in self.columns}
        return {name: column(name).cast(own) for name, own in types.items() if own != schema[name]}

    def _with_nan_low(self, frame: AnyFrame, wide: dict[str, pl.Expr]) -> AnyFrame | None:
        """With the result if NaN were below every number. None if no NaN can arise."""
        schema, text, sides = frame.collect_schema(), self.wide_text, {}
        for k, (start, end) in reversed(list(enumerate(self.operands))):
            with suppress(UsageError):  # Such as the list after IN, which is no value.
                side = parse_sql(self.wide_text[start:end])
                if side.columns and side.dtype(schema).is_float():
                    sides[f"<side {k}>"] = side.expr.fill_nan(-math.inf)
                    text = f'{text[:start]} "<side {k}>" {text[end:]}'
        floats = [name for name in self.columns if schema[name].is_float()]
        if not self.expr.meta.is_row_separable(schema=schema):
            floats = []  # One infinity would spoil a total for all rows.
        if not (floats or sides):
            return None
        low = wide | {name: wide.get(name, column(name)).fill_nan(-math.inf) for name in floats}
        frame = with_substitutes(frame, sides, wide)
        return with_substitutes(frame, {_OTHER_READING: pl.sql_expr(text)}, low).drop(sides)

    def dtype(self, schema: pl.Schema) -> pl.DataType:
        require_columns(self.columns, schema)
        empty = pl.DataFrame(schema=schema)
        try:
            if self.expr.meta.has_multiple_outputs():
                raise UsageError(f"{self.text!r} is not one column.")
            return with_substitutes(empty, {"": self.expr}, self._widened(schema)).schema[""]
        except pl.exceptions.PolarsError as error:
            dated = any(schema[name].is_temporal() for name in self.columns)
            reason = (
                "Write a date as DATE '2024-03-01'." if dated else str(error).partition("\n")[0]
            )
            raise UsageError(
                f"{self.text!r} does not fit the types of its columns. {reason}"
            ) from None

    def added(self, frame: AnyFrame, name: str, *, condition: bool = False) -> AnyFrame:
        """The frame with the expression as a column.

        Polars puts NaN above every number. An answer that would change if it were below them all
        rests on that alone: such a condition is false, and any other such value is null.
        """
        schema = frame.collect_schema()
        dtype, wide = self.dtype(schema), self._widened(schema)
        if condition and dtype != pl.Boolean:
            raise UsageError(f"{self.text!r} is not a condition.")
        if (both := self._with_nan_low(frame, wide)) is None:
            return with_substitutes(frame, {name: self.expr}, wide)
        frame = with_substitutes(both, {name: self.expr}, wide)
        value = column(name)
        holds = value.eq_missing(pl.col(_OTHER_READING))
        holds = holds | value.is_nan() if dtype.is_float() else holds
        settled = pl.when(holds).then(value).otherwise(False if condition else None)
        return frame.with_columns(settled.alias(name)).drop(_OTHER_READING)


@lru_cache(maxsize=256)
def parse_sql(text: str) -> Sql:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"An expression may have at most {MAX_LENGTH:,} characters.")
    tokens = list(_TOKEN.finditer(text))
    kinds = [token.lastgroup for token in tokens]
    # A sign, as in a long list of codes, is no link in a chain.
    links = sum(
        kind in ("arithmetic", "bitwise", "other") and before[0] not in ",(["
        for before, kind in zip(tokens, kinds[1:], strict=False)
    )
    if links > MAX_OPERATORS:
        raise UsageError(
            f"An expression may have at most {MAX_OPERATORS} operators. Split it into columns."
        )
    wide_text = _in_wide_numbers(text, tokens)
    operands = _operands(wide_text)
    try:
        expr = pl.sql_expr(wide_text)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise UsageError(str(error)) from None
    called = {a[0].upper() for a, b in pairwise(tokens) if a.lastgroup == "word" and b[0] == "("}
    symbols = {token[0] for token in tokens}
    rounds = bool(
        called - _PICKING_WORDS - _CLAUSE_WORDS - _COMPARING_WORDS or symbols & {"*", "/", "//"}
    )
    return Sql(
        text, wide_text, expr, operands, bool(symbols & {"+", "-"} or "ABS" in called), rounds
    )
