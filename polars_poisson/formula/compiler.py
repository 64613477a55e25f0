"""Formula nodes as elementwise Polars expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, suggestion
from polars_poisson.core.levels import is_text, label_expr, natural_key
from polars_poisson.formula.comparisons import Side, comparable
from polars_poisson.formula.syntax import COMPARISONS, Node, number_text

Schema = Mapping[str, pl.DataType]
Typed = tuple[pl.Expr, pl.DataType]

MAX_OPERANDS = 500
YEAR_MILLISECONDS = 365.25 * 86_400_000
OFF_DIAGONAL = "(off diagonal)"
WHOLE_TERM_FUNCTIONS = ("offset", "scale", "poly", "ns", "s", "score")

# The relative error of an angle. A sine below it is 0, as sin(2 * pi * year) is, and not noise.
ANGLE_ROUNDING = 2e-15
_ELEMENTWISE = ("log", "log1p", "log10", "sqrt", "exp", "abs", "floor", "sin", "cos")
_FUNCTIONS = (*_ELEMENTWISE, "I", "C", "factor", "clip", "cut", "diag", "symm")
_REPLACEMENTS = {
    **dict.fromkeys(
        ("bs", "cr", "cs", "rcs", "spline", "pspline"), "For a curve, write s(x) or ns(x, 4)."
    ),
    **dict.fromkeys(
        ("lag", "lead", "shift", "diff"),
        "Make the column first, on rows sorted by time: "
        "with_columns(earlier=pl.col('x').shift(1)), with .over('id') for a panel.",
    ),
    **dict.fromkeys(
        ("te", "ti", "t2"), "Surfaces are not supported. Write s(x, by=g), or ns * ns."
    ),
    "relevel": "Pass reference={'column': 'level'}.",
    "ln": "Write log(x).",
    "log2": "Write I(log(x) / log(2)).",
}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"^": operator.pow, "%%": operator.mod, "%/%": operator.floordiv},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "&": operator.and_, "|": operator.or_},
}


def arguments(call: Node, *names: str, optional: int = 0) -> dict[str, Node]:
    """Match a call's arguments to `names`, by keyword or position."""
    usage = f"Write {call.value}({', '.join(names)})."
    found: dict[str, Node] = {}
    for position, arg in enumerate(call.args):
        name = arg.value if arg.kind == "keyword" else "".join(names[position : position + 1])
        if name not in names or name in found:
            raise arg.error(f"This argument is not expected. {usage}")
        found[name] = arg.args[0] if arg.kind == "keyword" else arg
    if any(name not in found for name in names[: len(names) - optional]):
        raise call.error(f"An argument is missing. {usage}")
    return found


def constant(node: Node) -> float:
    if node.kind == "group":
        return constant(node.args[0])
    if node.kind == "prefix" and node.value != "!":
        return constant(node.args[0]) * (-1 if node.value == "-" else 1)
    if node.kind != "number":
        raise node.error("Expected a number here.")
    return float(node.value)


def increasing(node: Node) -> tuple[float, ...]:
    if node.kind != "list" or not 0 < len(node.args) <= MAX_OPERANDS:
        raise node.error(f"Expected a list of 1 to {MAX_OPERANDS} numbers, such as [25, 40, 65].")
    numbers = tuple(map(constant, node.args))
    if any(low >= high for low, high in pairwise(numbers)):
        raise node.error("These numbers must increase.")
    return numbers


def banded(values: pl.Expr, edges: Sequence[float], bands: pl.Enum) -> pl.Expr:
    """Each value's band, closed on the left."""
    place = pl.sum_horizontal((values >= edge for edge in edges), ignore_nulls=False)
    return pl.lit(bands.categories.cast(bands).alias("")).gather(place)


def band_labels(edges: list[str], joint: str = "-") -> list[str]:
    return [f"<{edges[0]}", *(f"{a}{joint}{b}" for a, b in pairwise(edges)), f"{edges[-1]}+"]


class Compiler:
    """Compiles nodes against one schema.

    Polars orders NaN above every number, so a comparison or a band would hide it. `guards`
    collects such operands, which the contract then requires to be finite.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.guards: list[pl.Expr] = []
        self._operands = 0

    def typed(self, node: Node) -> Typed:
        self._operands += node.kind != "number"
        if self._operands > MAX_OPERANDS:
            raise node.error(f"One term may have at most {MAX_OPERANDS} parts.")
        match node.kind:
            case "name":
                return column(node.value), self.dtype(node)
            case "number":
                return pl.lit(float(node.value), pl.Float64), pl.Float64()
            case "text":
                return pl.lit(node.value), pl.String()
            case "group":
                return self.typed(node.args[0])
            case "prefix" if node.value == "!":
                return ~self._condition(node.args[0]), pl.Boolean()
            case "prefix":
                inner = self.number(node.args[0])
                return -inner if node.value == "-" else inner, pl.Float64()
            case "chain":
                return self._chain(node)
            case "call":
                return self._call(node)
        raise node.error("This does not belong here.")

    def dtype(self, name: Node) -> pl.DataType:
        if name.value not in self.schema:
            hint = suggestion(name.value, self.schema)
            raise name.error(f"There is no column {name.value!r}. {hint}")
        dtype = self.schema[name.value]
        if dtype.is_nested() or isinstance(dtype, pl.Object | pl.Binary):
            raise DataError(f"Column {name.value!r} has type {dtype}, which a model cannot use.")
        return dtype

    def number(self, node: Node) -> pl.Expr:
        expr, dtype = self.typed(node)
        if is_date(dtype):
            return 1970 + expr.dt.epoch("ms") / YEAR_MILLISECONDS
        require_numbers(node.text, dtype)
        return expr.cast(pl.Float64)

    def factor(self, node: Node) -> Typed:
        expr, dtype = self.typed(node)
        if dtype.is_float():
            self.guards.append(expr)
        return expr, dtype

    def _guarded(self, node: Node) -> pl.Expr:
        self.guards.append(self.number(node))
        return self.guards[-1]

    def _condition(self, node: Node) -> pl.Expr:
        expr, dtype = self.typed(node)
        if dtype != pl.Boolean:
            raise node.error("Expected a condition here, such as x > 0.")
        return expr

    def _chain(self, node: Node) -> Typed:
        first = node.operators[0]
        if unknown := [op for op in node.operators if op not in _OPERATORS]:
            raise node.error(f"'{unknown[0]}' has no meaning inside a function.")
        if len(node.args) > MAX_OPERANDS:
            raise node.error(f"One term may have at most {MAX_OPERANDS} parts.")
        if first in COMPARISONS:
            return self._comparison(node), pl.Boolean()
        logical = first in ("&", "|")
        result, *others = map(self._condition if logical else self.number, node.args)
        self._operands += len(others)
        for op, other in zip(node.operators, others, strict=True):
            result = _OPERATORS[op](result, other)
        return result, pl.Boolean() if logical else pl.Float64()

    def _side(self, node: Node) -> Side:
        expr, dtype = self.factor(node)
        return Side(node, expr, pl.Float32() if self._is_single(node) else dtype)

    def _is_single(self, node: Node) -> bool:
        """Whether the values are those of a Float32 column, but for their signs."""
        if node.kind == "name":
            return self.dtype(node) == pl.Float32
        keeps_digits = node.kind == "group" or node.value in ("I", "abs", "-", "+")
        return keeps_digits and len(node.args) == 1 and self._is_single(node.args[0])

    def _comparison(self, node: Node) -> pl.Expr:
        if len(node.args) > 2:
            raise node.error("Join two comparisons with '&'.")
        op = node.operators[0]
        left, right = map(self._side, node.args)
        compared: pl.Expr = _OPERATORS[op](*comparable(left, right, ordered=op not in ("==", "!=")))
        return compared

    def _cut(self, node: Node) -> Typed:
        found = arguments(node, "x", "breaks")
        values, breaks = self._guarded(found["x"]), increasing(found["breaks"])
        bands = pl.Enum(band_labels([number_text(edge) for edge in breaks]))
        precision = pl.Float32 if self._is_single(found["x"]) else pl.Float64
        return banded(values, pl.Series(breaks, dtype=precision).to_list(), bands), bands

    def _as_numeric(self, node: Node) -> pl.Expr:
        expr, dtype = self.typed(node)
        if not isinstance(dtype, pl.String | pl.Duration | pl.Datetime):
            require_numbers(node.text, dtype)
        return expr.cast(pl.Float64)

    def _call(self, node: Node) -> Typed:
        name = node.value
        if name in _ELEMENTWISE:
            given = self.number(arguments(node, "x")["x"])
            value: pl.Expr = getattr(given, name)()
            if name in ("sin", "cos"):
                is_rounding = value.abs() < ANGLE_ROUNDING * given.abs()
                value = pl.when(is_rounding).then(0.0).otherwise(value)
            return value, pl.Float64()
        if name == "I":
            return self.typed(arguments(node, "x")["x"])
        if name == "clip":
            found = arguments(node, "x", "low", "high")
            low, high = constant(found["low"]), constant(found["high"])
            if low > high:
                raise node.error("The lower limit of clip is above the upper one.")
            return self.number(found["x"]).clip(low, high), pl.Float64()
        if name == "cut":
            return self._cut(node)
        if name == "as.numeric":
            return self._as_numeric(arguments(node, "x")["x"]), pl.Float64()
        if name in ("diag", "symm"):
            return self._square(node)
        if name in (*WHOLE_TERM_FUNCTIONS, "C", "factor"):
            raise node.error(f"{name}() cannot stand inside another function.")
        raise node.error(
            f"There is no function {name!r} in formulas, which run no Python. {_instead_of(name)}"
        )

    def _square(self, node: Node) -> Typed:
        found = arguments(node, "a", "b")
        sides = [self.factor(found[side]) for side in "ab"]
        a, b = (label_expr(*side) for side in sides)
        if node.value == "symm":
            key_a, key_b = (natural_key(side) + "\0" + side for side in (a, b))
            pair = pl.when(key_a <= key_b).then(a + " <> " + b).otherwise(b + " <> " + a)
            return pair, pl.String()
        cell = pl.when(a == b).then(a).when(a != b).then(pl.lit(OFF_DIAGONAL))
        if isinstance(order := sides[0][1], pl.Enum):
            levels = pl.Enum(list(dict.fromkeys([OFF_DIAGONAL, *order.categories])))
            return cell.cast(levels), levels
        return cell, pl.String()


def _instead_of(function: str) -> str:
    """What does the job of a function that formulas lack. A like name may do quite another."""
    name, known = function.rpartition(".")[2], (*_FUNCTIONS, *WHOLE_TERM_FUNCTIONS)
    if name in _REPLACEMENTS:
        return _REPLACEMENTS[name]
    if close := get_close_matches(name.casefold()[:50], known, n=1, cutoff=0.85):
        return f"Did you mean {close[0]!r}?"
    return f"Make the column first, with with_columns. Formulas have {', '.join(known)}."


def is_date(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Date | pl.Datetime)


def from_years(years: Array, dtype: pl.DataType) -> pl.Series:
    """The dates that a formula reads as these numbers."""
    milliseconds = pl.Series((years - 1970) * YEAR_MILLISECONDS)
    if dtype == pl.Date:
        return (milliseconds / 86_400_000).round().cast(pl.Int32).cast(dtype)
    return milliseconds.round().cast(pl.Int64).cast(pl.Datetime("ms", "UTC")).cast(dtype)


def holds_numbers(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or isinstance(dtype, pl.Boolean | pl.Null)


def require_numbers(name: str, dtype: pl.DataType) -> None:
    if isinstance(dtype, pl.Enum):
        raise DataError(
            f"{name!r} must hold numbers, but it holds the text of an Enum. "
            "From Stata, SPSS or SAS, those are its value labels: remove them, "
            "or map them to numbers with replace_strict."
        )
    if not holds_numbers(dtype):
        kind = "text" if is_text(dtype) else str(dtype)
        fix = " Convert it to a number, or write C(...) for a factor." * dtype.is_temporal()
        fix += " Cast it, or parse it if it holds dates." * is_text(dtype)
        raise DataError(f"{name!r} must hold numbers, but it holds {kind}.{fix}")
