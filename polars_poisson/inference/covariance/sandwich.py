"""Covariances as bread, meat, bread. The unit is always the row, never the cell."""

from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.core.errors import FitError, UsageError, check_choice
from polars_poisson.data.dataset import Dataset
from polars_poisson.inference.covariance.clusters import cluster_meat
from polars_poisson.inference.covariance.leverage import EXACT_FIT, MAX_SIDE_LEVELS, Leverage
from polars_poisson.inference.estimates import Covariance
from polars_poisson.solver.families import Family
from polars_poisson.solver.likelihood import cross_tables, joint_matrix
from polars_poisson.solver.linalg import inverse, symmetric
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Solution

VCOV_KINDS = ("model", "HC0", "HC1", "HC2", "HC3")
LEVERAGE_KINDS = ("HC2", "HC3")
# Each combination of ways costs a pass.
MAX_WAYS = 8


def check_vcov(kind: str, cluster: tuple[str, ...], family: str) -> None:
    check_choice("vcov", kind, VCOV_KINDS)
    if len(cluster) > MAX_WAYS:
        raise UsageError(f"cluster= takes at most {MAX_WAYS} ways.")
    if kind in LEVERAGE_KINDS and (cluster or family == "zip"):
        other = "cluster=" if cluster else "family='zip', which has no leverage"
        raise UsageError(f"vcov={kind!r} is not supported with {other}. Use 'HC0' or 'HC1'.")


def meat_tables(
    kind: str,
    family: Family,
    leverage: Leverage | None,
    products: list[Products],
    etas: list[Array],
) -> tuple[Any, Any]:
    """Sums of squared scores, and the information of the rows that are fitted exactly."""
    block, exact = products[0].block, None
    single = replace(block, freq=None)
    scores, times = family.scores(single, etas), block.freq
    if leverage:
        curvature = family.curvature(single, etas)
        hat = leverage(products[0]) * curvature
        if (is_exact := hat > EXACT_FIT).any():
            exact, hat = cross_tables(products, [curvature * is_exact]), hat * ~is_exact
        inflation = 1 / (1 - hat)
        times = scaled(inflation if kind == "HC2" else inflation * inflation, times)
    weights = [scaled(a * b, times) for a, b in combinations_with_replacement(scores, 2)]
    return cross_tables(products, weights), exact


def _block_meat(
    kind: str, solution: Solution, leverage: Leverage | None, block: Block
) -> tuple[Any, Any]:
    return meat_tables(kind, solution.family, leverage, *solution.evaluate(block))


def sandwich(
    kind: str,
    cluster: tuple[str, ...],
    bread: Array,
    meat: Array,
    exact: Array | None,
    statistics: Any,
    mean: Any,
) -> Covariance:
    """Also takes a leading axis of fits, with `statistics` and the `mean` count as arrays."""
    nobs, residual = statistics["nobs"], np.asarray(statistics["df_residual"])
    correction = (nobs - bool(cluster)) / np.maximum(residual, 1) if kind == "HC1" else 1.0
    correction = np.where(residual > 0, correction, np.nan)[..., None, None]
    usual = np.asarray(statistics["pearson_chi2"] / nobs)
    if exact is not None:
        exact = 1e9 * usual[..., None, None] * symmetric(bread @ exact @ bread)
    matrix = correction * symmetric(bread @ meat @ bread)
    return Covariance(bread, matrix, np.asarray(1e-11 * usual + 1e-20 * mean), exact, kind, cluster)


def model_covariance(information: Array, statistics: Any) -> Covariance:
    bread, scale = inverse(information), np.asarray(statistics["scale"])[..., None, None]
    return Covariance(bread, bread if (scale == 1).all() else bread * scale**2)


def covariance(
    solution: Solution, dataset: Dataset, statistics: Any, kind: str, cluster: tuple[str, ...]
) -> Covariance:
    """`sandwich::vcovHC` and `vcovCL`, except that rows of zero weight do not count."""
    if kind == "model" and not cluster:
        return model_covariance(solution.information, statistics)
    predictors, exact, counts = solution.predictors, None, tuple[int, ...]()
    if cluster:
        meat, counts = cluster_meat(solution, dataset, cluster)
    else:
        leverage = (
            Leverage.of(solution, solution.count, dataset) if kind in LEVERAGE_KINDS else None
        )
        if kind in LEVERAGE_KINDS and leverage is None:
            raise FitError(
                f"vcov={kind!r} needs leverage, which is computed only while the absorbed factors "
                "other "
                f"than the largest have at most {MAX_SIDE_LEVELS:,} levels. Use 'HC1' or cluster=."
            )
        tables, exact = dataset.rows().reduce(
            partial(_block_meat, kind, solution, leverage), solution.block_rows
        )
        meat, exact = joint_matrix(predictors, tables), exact and joint_matrix(predictors, exact)
    totals = dataset.first_pass.totals
    errors = sandwich(
        kind,
        cluster,
        inverse(solution.information),
        meat,
        exact,
        statistics,
        totals.events / totals.nobs,
    )
    errors = replace(errors, cluster_counts=counts)
    return replace(errors, matrix=errors.matrix * np.nan) if errors.has_too_few_clusters else errors
