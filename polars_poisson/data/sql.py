"""The SQL expressions of a job: Polars SQL, held to its plain meaning."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import polars as pl

from polars_poisson.core.arithmetic import AnyFrame, wide_type, with_substitutes
from polars_poisson.core.columns import column, require_columns
from polars_poisson.core.errors import UsageError

MAX_LENGTH = 4_000
# Polars takes cubic time to parse a chain of operators: half a second for this many.
MAX_OPERATORS = 200

_TOKEN = re.compile(
    r"""(?P<quoted>'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|--[^\n]*|/\*.*?\*/)
    |(?P<word>[^\W\d]\w*)|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\w*)
    |(?P<other>\|\||->>?|\#>>?|<<|>>|!~\S*|::|\^@)|(?P<comparison><=>|<>|[<>=!]=|[<>=])
    |(?P<bitwise>[&|])|(?P<arithmetic>//|[-+*/%])|(?P<mark>\S)""",
    re.VERBOSE | re.DOTALL,
)
_CLAUSE_WORDS = {"AND", "OR", "XOR", "NOT", "CASE", "WHEN", "THEN", "ELSE", "END", "WHERE", ","}
_COMPARING_WORDS = {"BETWEEN", "IN", "LIKE", "ILIKE"}
_OTHER_READING = "<with NaN low>"


def _check_clauses(tokens: list[re.Match[str]]) -> None:
    """SQL reads `a < b < c` as a Boolean against c, and `&` as binding before a comparison."""
    clauses: list[list[str]] = [[]]
    for token in tokens:
        text = token[0].upper()
        if text in ("(", "["):
            clauses.append([])
        elif text in (")", "]") and len(clauses) > 1:
            clauses.pop()
        elif text in _CLAUSE_WORDS:
            clauses[-1] = []
        elif token.lastgroup in ("comparison", "bitwise") or text in _COMPARING_WORDS:
            clauses[-1].append("bitwise" if token.lastgroup == "bitwise" else "comparison")
            if len(set(clauses[-1])) > 1:
                raise UsageError(
                    "In SQL, & and | act on bits, before any comparison. Join conditions with AND "
                    "or OR, as in age >= 30 AND age < 40, or put the bits in brackets."
                )
            if clauses[-1].count("comparison") > 1:
                raise UsageError(
                    "SQL does not chain comparisons. Join them, as in age >= 30 AND age < 40."
                )


def _in_wide_numbers(text: str, tokens: list[re.Match[str]]) -> str:
    """`365.25` would be a Decimal, and `30` would take the type of an Int8 that it multiplies."""
    pieces, done = [], 0
    for k, token in enumerate(tokens):
        neighbours = [own[0] for own in tokens[max(k - 1, 0) : k + 2]]
        if re.fullmatch(r"\d*\.\d*", token[0]) and token.lastgroup == "number":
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
    text: str
    expr: pl.Expr
    computes: bool
    compares: bool

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.expr.meta.root_names()))

    def _widened(self, schema: pl.Schema) -> dict[str, pl.Expr]:
        types = {name: wide_type(schema[name]) for name in self.columns if self.computes}
        if not self.compares:  # A comparison is in the column's own precision.
            types |= {name: pl.Float64() for name in types if schema[name] == pl.Float32}
        return {name: column(name).cast(own) for name, own in types.items() if own != schema[name]}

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
        floats = [own for own in self.columns if schema[own].is_float()]
        if not (floats and self.expr.meta.is_row_separable(schema=schema)):
            return with_substitutes(frame, {name: self.expr}, wide)
        low = {own: wide.get(own, column(own)).fill_nan(-float("inf")) for own in floats}
        frame = with_substitutes(frame, {_OTHER_READING: self.expr}, wide | low)
        frame = with_substitutes(frame, {name: self.expr}, wide)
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
    _check_clauses(tokens)
    try:
        expr = pl.sql_expr(_in_wide_numbers(text, tokens))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise UsageError(str(error)) from None
    calls = any(
        a.lastgroup == "word"
        and b[0] == "("
        and a[0].upper() not in _CLAUSE_WORDS | _COMPARING_WORDS
        for a, b in pairwise(tokens)
    )
    compares = "comparison" in kinds or any(t[0].upper() in _COMPARING_WORDS for t in tokens)
    return Sql(
        text, expr, computes=bool(links) or calls or text.lstrip()[:1] == "-", compares=compares
    )
