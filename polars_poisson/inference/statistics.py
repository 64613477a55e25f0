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
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import positive_mean
from polars_poisson.solver.climbing import Problem, constant
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution

# Differences of sums are trusted while rounding stays below about 1e-9 of the result.
_MOST_CANCELLATION = 1e6
# Pearson's statistic below this share of the events is what rounding leaves of an exact fit.
_EXACT_FIT = 1e-20
_LEAST_RELATIVE_RESIDUAL = -0.9  # As in mgcv.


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
    edf: PerGroup
    events: PerGroup


class _Losses(NamedTuple):
    loss: PerGroup
    deviance: PerGroup
    pearson: PerGroup
    null: PerGroup


def _row_losses(solution: Solution, log_rate: PerGroup, block: Block) -> _Losses:
    own = POISSON.terms(block, solution.evaluate(block).etas[:1])
    null = POISSON.terms(block, [np.full(block.y.shape, along_rows(log_rate))])
    return _Losses(own.loss, own.loss, own.pearson, null.loss)


def _relative_residuals(solution: Solution, block: Block) -> float:
    """For Fletcher's (2012) correction of Pearson's dispersion, which mgcv makes."""
    mean = positive_mean(solution.evaluate(block).etas[0], block.exposure)
    return float(total(block.y / mean - 1, block.freq))


def separated_rows(predictor: Predictor, block: Block) -> PerGroup:
    signs = Products(Design(predictor.design.layout), block).limit_signs(predictor.directions)
    return total((signs < 0) * 1.0, block.multiplicity)


def within_cells(data: FitData) -> float:
    """The deviance of the rows about their cells' rates, which no model can reduce."""
    if not (isinstance(data, Dataset) and data.cells and data.has_totals):
        return 0.0
    totals, cells = data.totals, data.cells.block
    between = scipy.special.xlogy(cells.y, cells.y / cells.exposure).sum()
    return float(2 * (totals.y_log_y - totals.y_log_exposure - between))


def _losses(data: FitData, problem: Problem, solution: Solution) -> _Losses:
    totals, intercept = data.totals, data.encoding.parts[0].intercept
    log_rate = np.log(totals.events / totals.exposure) * intercept
    fitted = totals.events * (1 + log_rate) - totals.exposure * np.exp(log_rate)
    null = 2 * (totals.y_log_y - totals.y_log_exposure - fitted)
    found = _Losses(solution.loss, solution.deviance, solution.pearson, null)
    if cells := isinstance(data, Dataset) and data.has_totals:
        deviance = found.loss + within_cells(data)
        found = found._replace(loss=deviance, deviance=deviance)
    size = abs(totals.y_log_y) + abs(totals.y_log_exposure) + totals.events
    if np.any(size > _MOST_CANCELLATION * (found.deviance if cells else null)):
        rows = data.rows() if cells else problem.source
        exact = rows.reduce(partial(_row_losses, solution, log_rate), solution.block_rows)
        found = exact if solution.family.sums_suffice else found._replace(null=exact.null)
    null = solution.family.null_deviance(problem, constant(log_rate, free=intercept), found.null)
    return _Losses(found.loss, *(np.maximum(own, 0) for own in found._replace(null=null)[1:]))


def statistics(data: FitData, problem: Problem, solution: Solution) -> Statistics:
    totals, family, count = data.totals, solution.family, solution.count
    loss, deviance, pearson, null = _losses(data, problem, solution)
    parameters = solution.shrinkage.parameters if solution.shrinkage else solution.rank
    left, loss = totals.nobs - solution.edf, loss + (solution.marginal_loss - solution.loss)
    residual, dispersion = totals.nobs - parameters, pearson / np.where(left > 0, left, np.nan)
    if data.spec.formula.has_random and not data.spec.formula.has_smooths:
        residual -= family.extra_parameters  # glmmTMB counts theta here, and glm.nb does not.
    if data.spec.formula.has_smooths and not family.has_likelihood:
        excess = data.rows().reduce(partial(_relative_residuals, solution), solution.block_rows)
        dispersion /= 1 + max(excess / totals.nobs, _LEAST_RELATIVE_RESIDUAL)
    estimated = np.where(pearson > _EXACT_FIT * totals.events, dispersion, np.nan)
    variance = 1.0 if family.has_likelihood else estimated
    log_lik = (totals.saturated if family.has_likelihood else np.nan) - loss / 2
    parameters = parameters + family.extra_parameters
    found = Statistics(
        nobs=totals.nobs,
        n_dropped=data.n_dropped,
        n_separated=problem.source.reduce(partial(separated_rows, count))
        if count.directions
        else 0,
        n_cells=data.n_cells,
        rank=solution.rank - ("theta" in family.parts),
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
        edf=solution.edf - ("theta" in family.parts),
        events=totals.events,
    )
    zeros = np.zeros(np.shape(residual))[()]
    return Statistics(*(zeros + value for value in found))
