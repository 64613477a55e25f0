"""The linear predictor as lookups and curves, and the prediction that follows from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
import scipy
import sqlglot
from sqlglot import exp

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import UsageError
from polars_poisson.core.levels import labels
from polars_poisson.data.reader import needed_columns
from polars_poisson.formula.bases import Basis, Centred, Polynomial, Smooth
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.syntax import Node
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.model import Model
from polars_poisson.model.requests import Prediction
from polars_poisson.model.to_sql import parts
from polars_poisson.model.to_sql.columns import Columns
from polars_poisson.model.to_sql.parts import Sql, binary, cases, chained, number, refusal, times
from polars_poisson.model.to_sql.variables import Variables, literals
from polars_poisson.solver.products import Ray

MAX_COEFFICIENTS = 100_000
# A row lies along a ray if its terms cancel to this share: a database rounds in another order.
_CANCELLED = 1e-9
# Below this a truncated mean is its first two terms. Above the second, exp(-x) may be an error.
_TINY_MEAN, _UNDERFLOW = 1e-6, 700


def _curve(basis: Basis | None, x: Sql, weights: Array) -> Sql:
    """A basis' columns, each times its weight."""
    if basis is None or isinstance(basis, Centred):
        return times(weights[0], parts.less(x, basis.centre if basis else 0))
    if isinstance(basis, Polynomial):
        return chained(exp.Add, _orthogonal(basis, x, weights))
    knots, pieces = basis.knots, np.einsum("pcj,c->jp", basis.pieces, weights)
    if isinstance(basis, Smooth) and basis.is_cyclic:
        x = parts.remainder(x, number(knots[-1]))
    *inner, last = (
        parts.polynomial(parts.less(x, origin), piece.tolist())
        for origin, piece in zip([knots[0], *knots], pieces, strict=True)
    )
    conditions = [*(binary(exp.LT, x, knot) for knot in knots), binary(exp.GTE, x, knots[-1])]
    return cases(list(zip(conditions, [*inner, last], strict=True)))


def _orthogonal(basis: Polynomial, x: Sql, weights: Array) -> Iterator[Sql]:
    """Each as the product over its roots, which keeps the digits that its powers would lose."""
    links = np.sqrt(basis.norms[1:] / basis.norms[:-1])
    for k, weight in enumerate(weights):
        roots = scipy.linalg.eigvalsh_tridiagonal(basis.centres[: k + 1], links[:k])
        size = number(weight / np.sqrt(basis.norms[k + 1]))
        yield chained(exp.Mul, [size, *(parts.less(x, root) for root in roots)])


class _Linear:
    """x'v for a vector over the coefficients. With `sparse`, its zeros are left out."""

    def __init__(self, variables: Variables, encoding: Encoding, *, sparse: bool = False) -> None:
        self.variables, self.encoding, self.sparse = variables, encoding, sparse

    def terms(self, vector: Array) -> Iterator[Sql]:
        encoding, part = self.encoding, self.encoding.parts[0]
        if start := int(part.intercept):
            yield number(vector[0])
        effects = [*part.absorbed, *([] if encoding.lead is None else [encoding.lead])]
        shaped = [(term, encoding.shape(0, k)) for k, term in enumerate(part.terms)]
        shaped += [((i,), [encoding.learnt[i].size]) for i in effects]
        for term, shape in shaped:
            own = vector[start : (start := start + math.prod(shape))].reshape(shape, order="F")
            if own.size and (own.any() or not self.sparse):
                items = [encoding.learnt[i] for i in term]
                references = [(item.size - n, 0) for item, n in zip(items, shape, strict=True)]
                order = sorted(range(len(term)), key=lambda k: not items[k].variable.reads_levels)
                yield self._term(
                    [items[k] for k in order], np.pad(own, references).transpose(order)
                )

    def _term(self, items: Sequence[Learnt], table: Array) -> Sql:
        """`table` has an axis for each of the items, which start with the factors."""
        if not items:
            return number(float(table))
        item, *rest = items
        source = item.variable.source
        if item.variable.reads_levels:
            table = table if item.scores is None else np.multiply.outer(item.scores, table[0])
            values = {
                level: self._term(rest, own)
                for level, own in zip(item.labels, table, strict=False)
                if own.any() or not self.sparse
            }
            if item.has_spare:
                self.variables.guards[f"{source.text} is known"] = self.variables.is_known(source)
            new = self._term(rest, np.zeros(table.shape[1:])) if item.has_spare else None
            return self.variables.look_up(source, values, number(0) if self.sparse else new)
        x = self.variables.finite(source)
        if not rest:
            return _curve(item.basis, x, table)
        columns = (_curve(item.basis, x, unit) for unit in np.eye(len(table)))
        return chained(exp.Add, map(times, columns, (self._term(rest, own) for own in table)))


def _is_estimable(variables: Variables, encoding: Encoding, ray: Ray) -> Sql:
    terms = [number(0), *_Linear(variables, encoding, sparse=True).terms(ray.vector)]
    size = chained(exp.Add, (exp.Abs(this=term) for term in terms))
    noise = binary(exp.Add, ray.noise, times(max(ray.share, _CANCELLED), size))
    return binary(exp.LTE, exp.Abs(this=chained(exp.Add, terms)), noise)


def _without_zeros(mean: Sql, theta: float) -> Sql:
    """The mean of the counts above zero."""
    log_zero = mean
    if np.isfinite(theta):
        log_zero = times(theta, exp.Ln(this=binary(exp.Add, 1, binary(exp.Div, mean, theta))))
    slope = (1 + (1 / theta if np.isfinite(theta) else 0)) / 2
    limits = [
        (binary(exp.LT, mean, _TINY_MEAN), parts.polynomial(mean, [slope, 1])),
        (binary(exp.GT, log_zero, _UNDERFLOW), mean),
    ]
    return cases(
        limits, binary(exp.Div, mean, binary(exp.Sub, 1, exp.Exp(this=times(-1, log_zero))))
    )


def _of_fit(estimates: Estimates, columns: Columns, request: Prediction) -> Sql:
    spec, count, encoding = estimates.spec, estimates.solution.count, estimates.encoding
    variables, roles = Variables(columns, spec.types), request.roles(spec)
    offsets = [variables.finite(own) for own in spec.formula.offsets if "offset" in roles]
    terms = [*_Linear(variables, encoding).terms(count.coefficients), *offsets] or [number(0)]
    value, exposure = parts.double(chained(exp.Add, terms)), None
    if "exposure" in roles and (measure := spec.measures.get("exposure")) is not None:
        if not isinstance(measure, Node):
            raise refusal("its exposure is more than arithmetic. Make it a column first.")
        exposure = variables.finite(measure)
        variables.guards["exposure"] = binary(exp.GTE, exposure, 0)
    if request.kind == "link":
        value = binary(exp.Add, value, parts.log(exposure)) if exposure else value
    else:
        value = times(exposure, exp.Exp(this=value)) if exposure else exp.Exp(this=value)
        if spec.family.least_count:
            value = _without_zeros(value, float(estimates.statistics.theta))
        if request.kind == "rate" and not spec.family.is_proportional and spec.has_exposure:
            value = binary(exp.Div, value, parts.divisor(exposure or exp.Exp(this=offsets[0])))
        value = value if request.per == 1 else times(request.per, value)
    guards = [_is_estimable(variables, encoding, ray) for ray in count.rays]
    guards = [*columns.guards.values(), *variables.guards.values(), *guards]
    return cases([(chained(exp.And, guards), value)]) if guards else value


def _in_group(variables: Variables, keys: pl.DataFrame) -> Iterator[Sql]:
    tests = []
    for key in keys:
        subject, values = literals(
            variables.column(key.name, key.dtype), labels(key).drop_nulls().to_list()
        )
        known, is_null = iter(values), exp.Not(this=parts.operand(parts.is_known(subject)))
        tests.append(
            [
                is_null if own else binary(exp.EQ, subject, next(known))
                for own in key.alias("").is_null()
            ]
        )
    return (chained(exp.And, own) for own in zip(*tests, strict=True))


def prediction_sql(model: Model, dialect: str, request: Prediction) -> str:
    if model.spec.family.has_components:
        raise refusal(f"family={model.spec.family.name!r} has two parts. Score it with predict().")
    try:
        target = sqlglot.Dialect.get_or_raise(dialect)
    except (ValueError, TypeError) as error:
        raise UsageError(f"dialect= is one of sqlglot's, such as 'postgres'. {error}") from None
    size = sum(own.estimates.solution.count.coefficients.size for own in model.fitted)
    if size > MAX_COEFFICIENTS:
        raise refusal(
            f"it has {size:,} coefficients, past the limit of {MAX_COEFFICIENTS:,}. "
            "Load relativities() into the database, and join them."
        )
    needed = [*model.by, *needed_columns(model.spec, request.roles(model.spec))]
    inputs = set(model.recipe.inputs(needed))
    if len({name.casefold() for name in inputs}) < len(inputs):
        raise refusal("some of its columns differ only in case, which most databases ignore.")
    columns = Columns(model.recipe.leading_to(needed), is_sqlite=target == "sqlite")
    if model.by:
        groups = replace(model, origin=None).groups()
        pairs = zip(_in_group(Variables(columns, {}), model.keys), groups, strict=True)
        whole = cases(
            [(test, _of_fit(own.estimates, columns, request)) for test, own in pairs if own]
        )
    else:
        whole = _of_fit(model.estimates, columns, request)
    try:
        return parts.operand(whole).sql(target, unsupported_level=sqlglot.ErrorLevel.RAISE)
    except sqlglot.errors.UnsupportedError as error:
        raise refusal(f"in {dialect}, {error}") from None
