"""Wald statistics and limits, under whichever covariance the fit has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError, UsageError, check_conf_level, suggestion, warn
from polars_poisson.inference.estimates import COMPONENTS, FEWEST_CLUSTERS, Covariance, Estimates
from polars_poisson.solver.linalg import cholesky, solve_symmetric

_UNDEFINED_VARIANCE = (
    "The robust variance is undefined, negative or zero (a saturated model, a row that is fitted "
    "exactly, too few clusters, or a factor clustered on itself)"
)


def why_undefined(covariance: Covariance) -> str:
    if not covariance.has_too_few_clusters:
        return _UNDEFINED_VARIANCE
    return (
        f"{covariance.cluster[0]!r} has only {covariance.n_clusters} clusters, and errors need "
        f"{FEWEST_CLUSTERS}. Survey PSUs are often numbered within strata: if these are, pass "
        f"cluster='stratum:{covariance.cluster[0]}'. The robust variance is undefined"
    )


def cutoff(conf_level: float, degrees: Any = np.inf) -> Any:
    check_conf_level(conf_level)
    if np.isinf(degrees).all():
        return -scipy.special.ndtri((1 - conf_level) / 2)
    return -scipy.special.stdtrit(degrees, (1 - conf_level) / 2)


def wald_columns(
    estimate: Array,
    std_error: Array,
    degrees: Any,
    conf_level: float,
    *,
    exponentiate: bool = False,
) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        statistic, margin = estimate / std_error, cutoff(conf_level, degrees) * std_error
        if np.isinf(degrees).all():
            tail = scipy.special.ndtr(-np.abs(statistic))
        else:
            tail = scipy.special.stdtr(degrees, -np.abs(statistic))
        shown: Any = np.exp if exponentiate else np.asarray
        return {
            "estimate": shown(estimate),
            "std_error": std_error,
            "statistic": statistic,
            "p_value": 2 * tail,
            "conf_low": shown(estimate - margin),
            "conf_high": shown(estimate + margin),
        }


def std_errors(estimates: Estimates, solver_rows: Array) -> Array:
    variances = estimates.covariance.variances(solver_rows)
    if (
        estimates.covariance.is_robust
        and np.isnan(variances[np.isfinite(solver_rows).all(axis=1)]).any()
    ):
        warn(f"{why_undefined(estimates.covariance)}, so some errors are null.")
    errors: Array = np.sqrt(variances)
    return errors


def combinations(estimates: Estimates, rows: Array) -> tuple[Array, Array]:
    """Linear functions of the formula's coefficients and their errors; NaN where not estimable."""
    rows = estimates.as_fitted(rows)
    rows = np.where(estimates.estimable(rows)[:, None], rows, np.nan)
    return rows @ estimates.coefficients, std_errors(estimates, estimates.to_solver(rows))


def term_labels(estimates: Estimates) -> list[str]:
    """Names that are unique over both parts: those of the zero part start with `zero_`."""
    return [
        f"{COMPONENTS[part]}_{name.name}" if part else name.name for part, name in estimates.names
    ]


def contrast(
    estimates: Estimates, weights: Mapping[str, float], exponentiate: bool, conf_level: float
) -> pl.DataFrame:
    places = {name: k for k, name in enumerate(term_labels(estimates))}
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
    return output(**numbers)


def wald_statistic(estimates: Estimates, rows: Array) -> float:
    """The chi-square for the hypothesis that these linear functions are all zero."""
    if not len(rows):
        return 0.0
    if not estimates.estimable(rows).all():
        warn("A Wald test is null: it involves separated coefficients. Use test='lr'.")
        return np.nan
    solver, covariance = estimates.to_solver(rows), estimates.covariance
    variance, values = solver @ covariance.matrix @ solver.T, rows @ estimates.coefficients
    if covariance.floor is not None:
        margin = variance - solver @ covariance.floor @ solver.T
        if not np.isfinite(margin).all() or cholesky(margin) is None:
            warn(f"{why_undefined(estimates.covariance)}, so a Wald test is null.")
            return np.nan
    return float(values @ solve_symmetric(variance, values[:, None]).values[:, 0])


def covariance_frame(estimates: Estimates) -> pl.DataFrame:
    shown = estimates.status != "absorbed"
    solver = estimates.to_solver(estimates.as_fitted(np.eye(len(shown))[shown]))
    solver[np.isnan(estimates.std_errors[shown])] = np.nan
    matrix = solver @ estimates.covariance.matrix @ solver.T
    names = [name for name, wanted in zip(term_labels(estimates), shown, strict=True) if wanted]
    columns = (
        pl.Series(n, row, nan_to_null=True)
        for n, row in zip(names, (matrix + matrix.T) / 2, strict=True)
    )
    return pl.DataFrame([pl.Series("term", names, pl.String), *columns])
