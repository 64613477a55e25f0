"""The numbers of `glance`, always for the rows, also where the solver saw cells."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import total
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.data.totals import Totals
from polars_poisson.families.poisson import POISSON
from polars_poisson.solver.climbing import Problem, constant
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution

# Differences of sums are trusted while rounding stays below about 1e-9 of the result.
_MOST_CANCELLATION = 1e6
# Pearson's statistic below this share of the events is what rounding leaves of an exact fit.
_EXACT_FIT = 1e-20


class Statistics(NamedTuple):
    nobs: PerGroup
    n_dropped: PerGroup
    n_separated: PerGroup
    n_cells: PerGroup
    rank: PerGroup
    df_residual: PerGroup
    df_null: PerGroup
    deviance: PerGroup
    null_deviance: PerGroup
    pearson_chi2: PerGroup
    dispersion: PerGroup
    scale: PerGroup
    scaled_deviance: PerGroup
    log_lik: PerGroup
    log_lik_kernel: PerGroup
    aic: PerGroup
    bic: PerGroup
    theta: PerGroup
    theta_std_error: PerGroup
    converged: PerGroup
    iterations: PerGroup


class _Losses(NamedTuple):
    loss: PerGroup
    deviance: PerGroup
    pearson: PerGroup
    null: PerGroup


def _row_losses(solution: Solution, log_rate: PerGroup, block: Block) -> _Losses:
    own = POISSON.terms(block, solution.evaluate(block).etas[:1])
    null = POISSON.terms(block, [np.full(block.y.shape, along_rows(log_rate))])
    return _Losses(own.loss, own.loss, own.pearson, null.loss)


def separated_rows(predictor: Predictor, block: Block) -> PerGroup:
    signs = Products(predictor.design, block).limit_signs(predictor.directions)
    return total((signs < 0) * 1.0, block.multiplicity)


def _within_cells(totals: Totals, cells: Block) -> float:
    """The deviance of the rows about their cells' rates, which no model can reduce."""
    between = scipy.special.xlogy(cells.y, cells.y / cells.exposure).sum()
    return float(2 * (totals.y_log_y - totals.y_log_exposure - between))


def _losses(data: FitData, problem: Problem, solution: Solution) -> _Losses:
    totals, intercept = data.totals, data.encoding.parts[0].intercept
    log_rate = np.log(totals.events / totals.exposure) * intercept
    fitted = totals.events * (1 + log_rate) - totals.exposure * np.exp(log_rate)
    null = 2 * (totals.y_log_y - totals.y_log_exposure - fitted)
    found = _Losses(solution.loss, solution.deviance, solution.pearson, null)
    if cells := data.cells if isinstance(data, Dataset) and data.has_totals else None:
        deviance = found.loss + _within_cells(totals, cells.block)
        found = found._replace(loss=deviance, deviance=deviance)
    size = abs(totals.y_log_y) + abs(totals.y_log_exposure) + totals.events
    if np.any(size > _MOST_CANCELLATION * (found.deviance if cells else null)):
        rows = data.rows() if cells else problem.source
        exact = rows.reduce(partial(_row_losses, solution, log_rate), solution.block_rows)
        found = exact if solution.family.sums_suffice else found._replace(null=exact.null)
    null = solution.family.null_deviance(problem, constant(log_rate, free=intercept), found.null)
    return _Losses(*(np.maximum(own, 0) for own in found._replace(null=null)))


def statistics(data: FitData, problem: Problem, solution: Solution) -> Statistics:
    totals, family, count = data.totals, solution.family, solution.count
    loss, deviance, pearson, null = _losses(data, problem, solution)
    residual = totals.nobs - solution.rank
    dispersion = pearson / np.where(residual > 0, residual, np.nan)
    estimated = np.where(pearson > _EXACT_FIT * totals.events, dispersion, np.nan)
    variance = 1.0 if family.has_likelihood else estimated
    log_lik = (totals.saturated if family.has_likelihood else np.nan) - loss / 2
    parameters = solution.rank + family.extra_parameters
    found = Statistics(
        nobs=totals.nobs,
        n_dropped=data.n_dropped,
        n_separated=problem.source.reduce(partial(separated_rows, count))
        if count.directions
        else 0,
        n_cells=data.n_cells,
        rank=solution.rank,
        df_residual=residual,
        df_null=totals.nobs - data.encoding.parts[0].intercept,
        deviance=deviance,
        null_deviance=null,
        pearson_chi2=pearson,
        dispersion=dispersion,
        scale=np.sqrt(variance),
        scaled_deviance=deviance / variance,
        log_lik=log_lik,
        log_lik_kernel=(totals.y_log_y - totals.events - loss / 2) / variance,
        aic=2 * parameters - 2 * log_lik,
        bic=np.log(totals.nobs) * parameters - 2 * log_lik,
        theta=family.theta,
        theta_std_error=solution.theta_std_error,
        converged=solution.converged,
        iterations=solution.iterations,
    )
    zeros = np.zeros(np.shape(residual))[()]
    return Statistics(*(zeros + value for value in found))
