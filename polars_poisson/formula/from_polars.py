"""Arithmetic Polars expressions in the syntax of formulas, which is what a saved model keeps.

Polars' own serialisation changes between its versions, and can hold pickled code.
"""

import json
from typing import Any

import polars as pl

from polars_poisson.formula.syntax import quote

_OPERATORS = {
    **{"Plus": "+", "Minus": "-", "Multiply": "*", "TrueDivide": "/"},
    **{"Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">=", "Eq": "==", "NotEq": "!="},
}
_FUNCTIONS = {
    "Abs": "abs({})",
    "Exp": "exp({})",
    "Log1p": "log1p({})",
    "Negate": "(-{})",
    "Log": "(log({})/log({}))",
}
_POWERS = {"Generic": "({}^{})", "Sqrt": "sqrt({})"}


def formula_text(expr: pl.Expr) -> str | None:
    """None if the expression does more than arithmetic on columns."""
    try:
        return _text(json.loads(expr.meta.serialize(format="json")))
    except (KeyError, TypeError, ValueError, IndexError, pl.exceptions.PolarsError):
        return None


def _text(node: Any) -> str:
    match node:
        case {"Column": str(name)}:
            return quote(name)
        case {"Alias": [inner, _]} | {"Cast": {"expr": inner, "dtype": {"Literal": "Float64"}}}:
            return _text(inner)
        case {"Literal": dict(value)}:
            while isinstance(value, dict) and set(value) & {"Dyn", "Scalar"}:
                (value,) = value.values()
            ((kind, number),) = value.items()
            if kind.lstrip("U").startswith(("Int", "Float")):
                return f"({float(number)!r})"
        case {"BinaryExpr": {"left": left, "op": op, "right": right}}:
            return f"({_text(left)} {_OPERATORS[op]} {_text(right)})"
        case {"Function": {"input": inputs, "function": {"Pow": name}}}:
            return _POWERS[name].format(*map(_text, inputs))
        case {
            "Function": {"input": inputs, "function": {"Clip": {"has_min": low, "has_max": high}}}
        }:
            x, *limits = map(_text, inputs)
            ends = limits[0] if low else "(-1e308)", limits[-1] if high else "(1e308)"
            return f"clip({x}, {float(ends[0][1:-1])!r}, {float(ends[1][1:-1])!r})"
        case {"Function": {"input": inputs, "function": str(name)}}:
            return _FUNCTIONS[name].format(*map(_text, inputs))
    raise ValueError(node)
