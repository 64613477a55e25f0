"""Arithmetic Polars expressions in the syntax of formulas, which is what a saved model keeps.

Polars' own serialisation changes between its versions, and can hold pickled code. So a step is
recognised by building it again from its inputs, and asking Polars whether that is the same.
"""

import math
import operator
from collections.abc import Callable
from itertools import permutations

import polars as pl

from polars_poisson.core.errors import PoissonError
from polars_poisson.formula.compiler import Compiler, Schema
from polars_poisson.formula.syntax import MAX_DEPTH, Node, parse_expression, quote

_UNARY: dict[str, Callable[..., pl.Expr]] = {
    "(-{})": operator.neg,
    "abs({})": pl.Expr.abs,
    "exp({})": pl.Expr.exp,
    "log1p({})": pl.Expr.log1p,
    "sqrt({})": pl.Expr.sqrt,
    "sin({})": pl.Expr.sin,
    "cos({})": pl.Expr.cos,
    "floor({})": pl.Expr.floor,
}
_BINARY: dict[str, Callable[..., pl.Expr]] = {
    "({} / {})": operator.truediv,
    "({} * {})": operator.mul,
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({}^{})": operator.pow,
    "({} < {})": operator.lt,
    "({} <= {})": operator.le,
    "({} > {})": operator.gt,
    "({} >= {})": operator.ge,
    "({} == {})": operator.eq,
    "({} != {})": operator.ne,
    "(log({})/log({}))": pl.Expr.log,
    "clip({}, {}, 1e308)": lambda x, low: x.clip(lower_bound=low),
    "clip({}, -1e308, {})": lambda x, high: x.clip(upper_bound=high),
}
_STEPS = {1: _UNARY, 2: _BINARY, 3: {"clip({}, {}, {})": pl.Expr.clip}}


class _NotArithmeticError(Exception):
    pass


def as_arithmetic(expr: pl.Expr, schema: Schema) -> Node | None:
    """None if the expression does more than arithmetic on columns of numbers."""
    try:
        node = parse_expression(_text(expr.meta.undo_aliases(), schema, 0))
        Compiler(schema).number(node)
    except (_NotArithmeticError, PoissonError):
        return None
    return node


def _text(expr: pl.Expr, schema: Schema, depth: int) -> str:
    if expr.meta.is_column():
        return quote(expr.meta.output_name())
    if expr.meta.is_literal():
        return _constant(expr)
    inputs = expr.meta.pop()
    if depth > MAX_DEPTH or len(inputs) not in _STEPS:
        raise _NotArithmeticError
    if inputs[0].cast(pl.Float64).meta.eq(expr):
        inner = _text(inputs[0], schema, depth + 1)
        is_text = inputs[0].meta.is_column() and schema[inputs[0].meta.output_name()] == pl.String
        return f"as.numeric({inner})" if is_text else inner
    for template, build in _STEPS[len(inputs)].items():
        for ordered in permutations(inputs):
            if build(*ordered).meta.eq(expr):
                return template.format(*(_text(own, schema, depth + 1) for own in ordered))
    raise _NotArithmeticError


def _constant(expr: pl.Expr) -> str:
    values = pl.select(expr).to_series()
    is_number = values.dtype.is_numeric() and len(values) == values.count() == 1
    if not is_number or not math.isfinite(number := float(values[0])):
        raise _NotArithmeticError
    return repr(number) if number >= 0 else f"({number!r})"
