"""Wald statistics and limits, under whichever covariance the fit has."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError, UsageError, check_conf_level, suggestion, warn
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.solver.linalg import solve_symmetric


class Wald(NamedTuple):
    estimate: Array
    std_error: Array
    statistic: Array
    p_value: Array
    conf_low: Array
    conf_high: Array


def cutoff(conf_level: float, degrees: PerGroup = np.inf) -> PerGroup:
    check_conf_level(conf_level)
    if np.isinf(degrees).all():
        return -scipy.special.ndtri((1 - conf_level) / 2)
    return -scipy.special.stdtrit(degrees, (1 - conf_level) / 2)


def wald_columns(
    estimate: Array,
    std_error: Array,
    degrees: PerGroup,
    conf_level: float,
    *,
    exponentiate: bool = False,
) -> Wald:
    with np.errstate(all="ignore"):
        statistic, margin = estimate / std_error, cutoff(conf_level, degrees) * std_error
        if np.isinf(degrees).all():
            tail = scipy.special.ndtr(-np.abs(statistic))
        else:
            tail = scipy.special.stdtr(degrees, -np.abs(statistic))
        values = [estimate, estimate - margin, estimate + margin]
        shown, low, high = map(np.exp, values) if exponentiate else values
        return Wald(shown, std_error, statistic, 2 * tail, low, high)


def std_errors(estimates: Estimates, variances: Array, is_wanted: Array) -> Array:
    is_undefined = np.isnan(variances) & is_wanted
    if estimates.covariance.vcov.is_robust and is_undefined.any():
        warn(f"{_why_undefined(estimates, is_undefined.any(axis=-1))}, so some errors are null.")
    errors: Array = np.sqrt(variances)
    return errors


def _why_undefined(estimates: Estimates, groups: PerGroup) -> str:
    return estimates.covariance.why_undefined(tuple(np.argwhere(groups)[0]))


def combinations(estimates: Estimates, rows: Array) -> tuple[Array, Array]:
    """Linear functions of the formula's coefficients and their errors; NaN where not estimable."""
    rows = estimates.as_fitted(rows)
    rows = np.where(estimates.estimable(rows)[:, None], rows, np.nan)
    values, variances = (
        rows @ estimates.coefficients,
        estimates.covariance.variances(estimates.to_solver(rows)),
    )
    return values, std_errors(estimates, variances, np.isfinite(values))


def contrast(
    estimates: Estimates, weights: Mapping[str, float], exponentiate: bool, conf_level: float
) -> pl.DataFrame:
    places = {name: k for k, name in enumerate(estimates.labels)}
    row = np.zeros((1, len(estimates.names)))
    if not isinstance(weights, Mapping):
        raise UsageError(
            "A contrast maps terms to weights, such as {'age[65+]': 1, 'age[55-64]': -1}."
        )
    references = {f"{item.variable.name}[{item.labels[0]}]" for item in estimates.encoding.factors}
    for name, weight in weights.items():
        if name in references - places.keys():
            continue  # Its coefficient is zero.
        if name not in places:
            raise FitError(f"The model has no coefficient {name!r}. {suggestion(name, places)}")
        row[0, places[name]] = weight
    if not (np.isfinite(row).all() and row.any()):
        raise UsageError("A contrast needs finite weights that are not all zero.")
    if not estimates.estimable(estimates.as_fitted(row))[0]:
        warn("The contrast is null: it depends on aliased or separated coefficients.")
    numbers = wald_columns(
        *combinations(estimates, row), estimates.degrees, conf_level, exponentiate=exponentiate
    )
    return output(**numbers._asdict())


def wald_statistic(estimates: Estimates, rows: Array) -> PerGroup:
    """The chi-square for the hypothesis that these linear functions are all zero."""
    if not rows.size:
        return np.zeros(estimates.groups)
    if (is_null := ~estimates.estimable(rows).all(axis=-1)).any():
        warn("A Wald test is null: it involves separated coefficients. Use test='lr'.")
    solver, covariance = estimates.to_solver(rows), estimates.covariance
    variance = solver @ covariance.matrix @ solver.swapaxes(-1, -2)
    values = rows @ estimates.coefficients[..., None]
    if covariance.floor is not None:
        margin = variance - solver @ covariance.floor @ solver.swapaxes(-1, -2)
        is_defined = np.isfinite(margin).all(axis=(-1, -2)) & (
            solve_symmetric(margin, values).pivot > 0
        )
        if (is_undefined := ~is_defined & ~is_null).any():
            warn(f"{_why_undefined(estimates, is_undefined)}, so a Wald test is null.")
        is_null = is_null | is_undefined
    return np.where(
        is_null, np.nan, (values * solve_symmetric(variance, values).values).sum(axis=(-1, -2))
    )


def covariance_frame(estimates: Estimates) -> pl.DataFrame:
    shown = (estimates.status != Status.ABSORBED) & estimates.is_listed
    solver = estimates.to_solver(estimates.as_fitted(np.eye(len(shown))[shown]))
    solver[np.isnan(estimates.std_errors[shown])] = np.nan
    matrix = solver @ estimates.covariance.matrix @ solver.T
    names = [name for name, wanted in zip(estimates.labels, shown, strict=True) if wanted]
    columns = (
        pl.Series(n, row, nan_to_null=True)
        for n, row in zip(names, (matrix + matrix.T) / 2, strict=True)
    )
    return pl.DataFrame([pl.Series("term", names, pl.String), *columns])
