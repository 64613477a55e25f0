"""Small pieces of SQL that mean the same in every dialect."""

import sys
from collections.abc import Iterable, Sequence
from functools import reduce

from sqlglot import exp

from polars_poisson.core.errors import FitError

Sql = exp.Expr
# SQLite nests at most 1,000 operators, so longer chains are bracketed in runs of this many.
_RUN = 40


def refusal(why: str) -> FitError:
    return FitError(f"This model cannot be written as SQL: {why}")


def number(value: float) -> Sql:
    """With an exponent, since DuckDB reads `0.1` as a decimal."""
    text = repr(float(value))
    return exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)


def double(value: Sql) -> Sql:
    return exp.Cast(this=value, to=exp.DataType(this=exp.DataType.Type.DOUBLE))


def operand(value: Sql) -> Sql:
    is_negative = isinstance(value, exp.Literal) and value.is_number and value.name.startswith("-")
    is_loose = isinstance(value, exp.Binary | exp.Predicate | exp.Not | exp.Neg)
    return exp.Paren(this=value) if is_loose or is_negative else value


def binary(kind: type[exp.Binary], left: Sql | float, right: Sql | float) -> Sql:
    a, b = (operand(own if isinstance(own, Sql) else number(own)) for own in (left, right))
    # Without `typed`, some dialects would cast again, or turn a division by zero into NULL.
    return (
        exp.Div(this=a, expression=b, typed=True) if kind is exp.Div else kind(this=a, expression=b)
    )


def times(left: Sql | float, right: Sql | float) -> Sql:
    return binary(exp.Mul, left, right)


def less(value: Sql, amount: float) -> Sql:
    return binary(exp.Sub, value, amount) if amount else value


def chained(kind: type[exp.Binary], values: Iterable[Sql]) -> Sql:
    """A sum, a product or a conjunction of one or more values."""
    values = list(values)
    if len(values) > _RUN:
        return chained(
            kind, (chained(kind, values[k : k + _RUN]) for k in range(0, len(values), _RUN))
        )
    if len(values) == 1:
        return values[0]
    return reduce(lambda a, b: kind(this=a, expression=b), map(operand, values))


def cases(
    branches: Sequence[tuple[Sql, Sql]], otherwise: Sql | None = None, of: Sql | None = None
) -> Sql:
    """A CASE, on conditions or on the values `of` something."""
    if not branches:
        return otherwise or exp.Null()
    ifs = [exp.If(this=when, true=then) for when, then in branches]
    return exp.Case(this=of, ifs=ifs, default=otherwise)


def is_known(value: Sql) -> Sql:
    return exp.Not(this=exp.Is(this=operand(value), expression=exp.Null()))


def remainder(value: Sql, divisor: Sql) -> Sql:
    """With the divisor's sign, as in R and Polars."""
    return binary(exp.Sub, value, times(divisor, exp.Floor(this=binary(exp.Div, value, divisor))))


def polynomial(x: Sql, falling: Sequence[float]) -> Sql:
    """By Horner's rule, from the coefficients of falling powers."""
    first = next((k for k, own in enumerate(falling) if own), len(falling) - 1)
    result = number(falling[first])
    for coefficient in falling[first + 1 :]:
        result = binary(exp.Add, coefficient, times(x, result))
    return result


def is_finite(value: Sql) -> Sql:
    return binary(exp.LTE, exp.Abs(this=value), sys.float_info.max)


# Outside their domains, databases variously give NULL, an infinity or an error. These give NULL.
def log(value: Sql) -> Sql:
    return cases([(binary(exp.GT, value, 0), exp.Ln(this=value))])


def root(value: Sql) -> Sql:
    return cases([(binary(exp.GTE, value, 0), exp.Sqrt(this=value))])


def divisor(value: Sql) -> Sql:
    is_constant = isinstance(value.this if isinstance(value, exp.Cast) else value, exp.Literal)
    return value if is_constant else exp.Nullif(this=value, expression=number(0))
