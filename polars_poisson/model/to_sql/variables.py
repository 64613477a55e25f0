"""The pieces of a formula as SQL, by the rules of `formula/compiler.py`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from sqlglot import exp

from polars_poisson.core.levels import is_text
from polars_poisson.formula.comparisons import Side, read_as_time
from polars_poisson.formula.compiler import (
    ANGLE_ROUNDING,
    OFF_DIAGONAL,
    YEAR_MILLISECONDS,
    Compiler,
    Schema,
    arguments,
    band_labels,
    constant,
    increasing,
    is_date,
)
from polars_poisson.formula.syntax import Node, number_text
from polars_poisson.model.to_sql import parts
from polars_poisson.model.to_sql.columns import Columns
from polars_poisson.model.to_sql.parts import Sql, binary, cases, chained, number, refusal

_OPERATORS: dict[str, type[exp.Binary]] = {
    **{"+": exp.Add, "-": exp.Sub, "*": exp.Mul, "/": exp.Div, "^": exp.Pow},
    **{"<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE, "==": exp.EQ, "!=": exp.NEQ},
    **{"&": exp.And, "|": exp.Or},
}
_FUNCTIONS = {"exp": exp.Exp, "abs": exp.Abs, "floor": exp.Floor}
_DAY, _UNIX_JULIAN_DAY = 86_400.0, 2_440_587.5


class Typed(NamedTuple):
    """A date or a datetime is its seconds since 1970. The type is None in a model of format 1."""

    sql: Sql
    dtype: pl.DataType | None


class Variables:
    """`guards` collects conditions without which `predict` would refuse the row."""

    def __init__(self, columns: Columns, types: Schema) -> None:
        self._columns, self._types = columns, types
        self.guards: dict[str, Sql] = {}
        self._known: dict[Node, Typed] = {}

    def column(self, name: str, dtype: pl.DataType | None) -> Typed:
        value = self._columns[name]
        if dtype is None or not dtype.is_temporal():
            return Typed(parts.double(value) if dtype and dtype.is_float() else value, dtype)
        if not is_date(dtype):
            raise refusal(f"databases do not agree on a {dtype}, as {name!r} is. Make it a number.")
        if self._columns.is_sqlite:
            days = parts.less(
                exp.Anonymous(this="JULIANDAY", expressions=[value]), _UNIX_JULIAN_DAY
            )
            return Typed(exp.Round(this=parts.times(days, _DAY), decimals=exp.convert(3)), dtype)
        if dtype == pl.Date:
            origin = exp.cast(exp.convert("1970-01-01"), "date")
            days = exp.DateDiff(this=value, expression=origin, unit=exp.var("DAY"))
            return Typed(parts.times(parts.double(days), _DAY), dtype)
        return Typed(exp.TimeToUnix(this=value), dtype)

    def number(self, node: Node) -> Sql:
        value, dtype = self._typed(node)
        if dtype == pl.Boolean:
            return cases([(value, number(1)), (exp.Not(this=parts.operand(value)), number(0))])
        if dtype and is_date(dtype):
            return binary(exp.Add, 1970, binary(exp.Div, value, YEAR_MILLISECONDS / 1_000))
        return value if dtype and dtype.is_float() else parts.double(value)

    def _typed(self, node: Node) -> Typed:
        """Once for each node: its type is asked for again at every level above it."""
        if node not in self._known:
            self._known[node] = self._translated(node)
        return self._known[node]

    def _translated(self, node: Node) -> Typed:
        match node.kind:
            case "name":
                return self.column(node.value, self._types.get(node.value))
            case "number" if node.is_whole_number:
                return Typed(exp.Literal.number(int(node.value)), pl.Int64())
            case "number":
                return Typed(number(float(node.value)), pl.Float64())
            case "text":
                return Typed(exp.convert(node.value), pl.String())
            case "group":
                return self._typed(node.args[0])
            case "prefix" if node.value == "!":
                return Typed(
                    exp.Not(this=parts.operand(self._typed(node.args[0]).sql)), pl.Boolean()
                )
            case "prefix":
                value = parts.times(-1 if node.value == "-" else 1, self.number(node.args[0]))
                return Typed(value, self._precision(node.args[0]))
            case "chain":
                return self._chain(node)
        if node.value == "I":
            return self._typed(arguments(node, "x")["x"])
        is_signed = node.value == "abs"
        return Typed(self._call(node), self._precision(node.args[0]) if is_signed else pl.Float64())

    def _precision(self, node: Node) -> pl.DataType:
        return pl.Float32() if self._typed(node).dtype == pl.Float32 else pl.Float64()

    def _chain(self, node: Node) -> Typed:
        kind = _OPERATORS.get(node.operators[0], exp.Mod)
        if issubclass(kind, exp.Connector):
            return Typed(chained(kind, (self._typed(arg).sql for arg in node.args)), pl.Boolean())
        if issubclass(kind, exp.Predicate):
            left, right = node.args
            compared = binary(kind, self._compared(left, right), self._compared(right, left))
            return Typed(compared, pl.Boolean())
        result, *others = map(self.number, node.args)
        for operator, other in zip(node.operators, others, strict=True):
            if operator in ("/", "%%", "%/%"):
                other = parts.divisor(other)
            if operator == "%%":
                result = parts.remainder(result, other)
            elif operator == "%/%":
                result = exp.Floor(this=binary(exp.Div, result, other))
            else:
                result = binary(_OPERATORS[operator], result, other)
        return Typed(result, pl.Float64())

    def finite(self, node: Node) -> Sql:
        """A number that `predict` requires to be finite. Most databases would go on with NaN."""
        value, dtype = self.number(node), self._typed(node).dtype
        if any(node.names()) and (dtype is None or dtype.is_float()):
            self.guards[node.text] = parts.is_finite(value)
        return value

    def _compared(self, node: Node, other: Node) -> Sql:
        (value, dtype), beside = self._typed(node), self._typed(other).dtype
        if beside and is_date(beside) and dtype:
            if getattr(beside, "time_zone", None) and not getattr(dtype, "time_zone", None):
                raise refusal(f"{other.text} has a time zone, and {node.text} has none.")
            if node.kind == "text":
                sides = Side(node, pl.lit(node.value), dtype), Side(other, pl.lit(None), beside)
                moment = pl.select(read_as_time(*sides).values.dt.epoch("ms")).item()
                return number(moment / 1_000)
        if beside == pl.Float32 and not any(node.names()):
            return number(float(np.float32(_value_of(node))))
        if dtype is None or is_text(dtype) or is_date(dtype) or dtype.is_integer():
            return value
        return self.finite(node)

    def _call(self, node: Node) -> Sql:
        if node.value == "clip":
            found = arguments(node, "x", "low", "high")
            x, low, high = self.finite(found["x"]), constant(found["low"]), constant(found["high"])
            limits = (binary(exp.LT, x, low), number(low)), (binary(exp.GT, x, high), number(high))
            return cases(limits, x)
        if node.value in ("cut", "diag", "symm"):
            raise refusal(f"{node.text} stands inside another function.")
        x = self.number(arguments(node, "x")["x"])
        if node.value in ("sin", "cos"):
            value = (exp.Sin if node.value == "sin" else exp.Cos)(this=x)
            noise = parts.times(ANGLE_ROUNDING, exp.Abs(this=x))
            return cases([(binary(exp.LT, exp.Abs(this=value), noise), number(0))], value)
        if node.value == "as.numeric":
            if any(is_date(self._types.get(own.value, pl.Null())) for own in node.names()):
                raise refusal(f"{node.text} counts in a unit of Polars. Make it a column first.")
            return x
        if node.value in ("log", "log10", "log1p"):
            logs = parts.log(binary(exp.Add, 1, x) if node.value == "log1p" else x)
            return binary(exp.Div, logs, np.log(10)) if node.value == "log10" else logs
        return parts.root(x) if node.value == "sqrt" else _FUNCTIONS[node.value](this=x)

    def look_up(self, node: Node, values: Mapping[str, Sql], otherwise: Sql | None = None) -> Sql:
        """The value that goes with a factor's level."""
        if (node.value in ("cut", "diag", "symm") and node.kind == "call") or ":" in node.operators:
            branches = [(self._has_level(node, level), own) for level, own in values.items()]
            return cases(branches, otherwise)
        subject, levels = literals(self._level(node), list(values))
        return cases(list(zip(levels, values.values(), strict=True)), otherwise, of=subject)

    def _level(self, node: Node) -> Typed:
        typed = self._typed(node)
        return (
            typed._replace(sql=self.finite(node))
            if typed.dtype and typed.dtype.is_float()
            else typed
        )

    def _has_level(self, node: Node, level: str) -> Sql:
        if ":" in node.operators:
            escaped = re.findall(r"((?:[^\\:]|\\.)*):", level + ":", re.DOTALL)
            sides = (re.sub(r"\\(.)", r"\1", own, flags=re.DOTALL) for own in escaped)
            return chained(exp.And, map(self._has_level, node.args, sides))
        if node.kind == "call" and node.value == "cut":
            return self._in_band(node, level)
        if node.kind == "call" and node.value in ("diag", "symm"):
            return self._in_square(node, level)
        subject, (literal,) = literals(self._level(node), [level])
        return binary(exp.EQ, subject, literal)

    def _in_band(self, node: Node, level: str) -> Sql:
        found = arguments(node, "x", "breaks")
        x, breaks = self.finite(found["x"]), increasing(found["breaks"])
        band = band_labels(list(map(number_text, breaks))).index(level)
        edges = pl.Series(breaks, dtype=self._precision(found["x"])).to_list()
        above = [binary(exp.GTE, x, edges[band - 1])] if band else []
        return chained(
            exp.And, above + [binary(exp.LT, x, edge) for edge in edges[band : band + 1]]
        )

    def _in_square(self, node: Node, level: str) -> Sql:
        found = arguments(node, "a", "b")
        a, b = found["a"], found["b"]
        if node.value == "diag" and level == OFF_DIAGONAL:
            return binary(exp.NEQ, self._typed(a).sql, self._typed(b).sql)
        pair = [level, level] if node.value == "diag" else level.split(" <> ")
        if len(pair) > 2:
            raise refusal(f"the level {level!r} of {node.text} is ambiguous.")
        orders = dict.fromkeys([(*pair,), (*pair[::-1],)])
        return chained(
            exp.Or, (chained(exp.And, map(self._has_level, (a, b), own)) for own in orders)
        )

    def is_known(self, node: Node) -> Sql:
        """Whether a factor has any level, be it a new one."""
        if ":" in node.operators or (node.kind == "call" and node.value in ("diag", "symm")):
            return chained(exp.And, (self.is_known(name) for name in node.names()))
        is_cut = node.kind == "call" and node.value == "cut"
        return parts.is_known(
            self._typed(arguments(node, "x", "breaks")["x"] if is_cut else node).sql
        )


def _value_of(node: Node) -> float:
    return float(pl.select(Compiler({}).number(node)).item())


def literals(subject: Typed, levels: list[str]) -> tuple[Sql, list[Sql]]:
    """What to compare, and each label as a value of its type."""
    value, dtype = subject
    if dtype == pl.Boolean or (dtype is None and set(levels) <= {"true", "false"}):
        return value, [exp.convert(level == "true") for level in levels]
    if dtype is None or is_text(dtype):
        # A database's own enum would refuse a label that it lacks.
        return exp.Cast(this=value, to=exp.DataType.build("text")), list(map(exp.convert, levels))
    if is_date(dtype):
        texts = pl.Series(levels, dtype=pl.String)
        moments = (
            texts.str.to_date() if dtype == pl.Date else texts.str.to_datetime(time_zone="UTC")
        )
        return value, [number(own / 1_000) for own in moments.dt.epoch("ms")]
    if dtype.is_float():
        return value, list(map(number, pl.Series(levels).cast(dtype)))
    return value, [exp.Literal(this=level, is_string=False) for level in levels]
