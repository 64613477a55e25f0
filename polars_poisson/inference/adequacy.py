"""Whether the Poisson model fits: goodness of fit, dispersion, and whether its errors hold."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import TINY, count_mean
from polars_poisson.inference.covariance.leverage import Leverage, RandomShare
from polars_poisson.inference.estimates import Estimates
from polars_poisson.solver.products import Form
from polars_poisson.solver.solution import Solution

_LOG_MEANS = np.linspace(-20, 5, 2_501)
# Errors are doubted if robust ones differ by this factor, and chance gives that less than once in
# this many times on either side.
_MATERIAL_RATIO, RARITY = 1.2, 200
# Expected squared scores below this mean that every row is fitted exactly.
_NO_SPREAD = 1e-6
# So many rows settle the ratio, unless Pearson's statistic hints at something that they missed.
ENOUGH_ROWS, _SUSPECT_DISPERSION = 250_000, 1.5
_TOO_SMALL = "The counts are too small for the chi-square: {}. Aggregate with to_cells first."


@cache
def _deviance_excess() -> Array:
    """The exact mean of one row's deviance, less the 1 that the chi-square assumes."""
    k, mean = np.arange(300.0)[:, None], np.exp(_LOG_MEANS)
    chance = np.exp(k * _LOG_MEANS - mean - scipy.special.gammaln(k + 1))
    excess: Array = (chance * POISSON.unit_deviance(k, mean)).sum(axis=0) - 1
    return excess


def _fitted(solution: Solution, block: Block) -> Array:
    return count_mean(solution.evaluate(block).etas[0], block.exposure)


def _small_count_sums(solution: Solution, block: Block) -> Array:
    mean = scaled(_fitted(solution, block), block.weight)
    counts = block.multiplicity * (mean > 0)
    mean = np.maximum(mean, TINY)
    place = (np.log(mean) - _LOG_MEANS[0]) / (_LOG_MEANS[1] - _LOG_MEANS[0])
    excess = _deviance_excess().take(np.rint(place).astype(np.intp), mode="clip")
    if mean.max() > np.exp(_LOG_MEANS[-1]):
        excess = np.where(place > len(_LOG_MEANS), 1 / (6 * mean), excess)
    return np.array([counts @ excess, counts @ (1 / mean)])


def goodness_of_fit(estimates: Estimates, dataset: Dataset) -> pl.DataFrame:
    statistics, solution, family = estimates.statistics, estimates.solution, estimates.spec.family
    rows = statistics.nobs - statistics.n_separated
    df = (
        rows - solution.effects_rank - sum(len(predictor.free) for predictor in solution.predictors)
    )
    df = df if solution.shrinkage is None else round(rows - solution.edf)
    messages: list[str | None]
    if df <= 0:
        messages = ["The model is saturated, so there is nothing to test."] * 2
    elif not family.fixes_variance:
        messages = [
            f"The {family.name} family estimates its own dispersion, so there is nothing to test."
        ] * 2
    else:
        bias, extra_variance = dataset.rows().reduce(
            partial(_small_count_sums, solution), solution.block_rows
        )
        shift, inflation = bias / np.sqrt(2 * df), 1 + extra_variance / (2 * rows)
        messages = [
            _TOO_SMALL.format(f"its mean is off by {abs(shift):.1f} standard deviations")
            if abs(shift) > 0.5
            else None,
            _TOO_SMALL.format(f"its variance is {inflation:.1f} times as large")
            if inflation > 2
            else None,
        ]
    values = np.array([statistics.deviance, statistics.pearson_chi2])
    p_values = np.where(
        [message is None for message in messages], scipy.special.chdtrc(df, values), np.nan
    )
    return output(
        test=["deviance", "pearson"],
        statistic=values,
        df=np.full(2, df),
        p_value=p_values,
        message=messages,
    )


def _dispersion_sums(solution: Solution, block: Block) -> Array:
    y, mean = floats(block.y), np.maximum(_fitted(solution, block), TINY)
    excess = ((y - mean) ** 2 - y) / mean
    return np.array([total(excess, block.freq), total(excess**2, block.freq)])


def dispersion_test(estimates: Estimates, dataset: Dataset) -> pl.DataFrame:
    """Cameron and Trivedi's (1990) test: the mean of ((y - mu)^2 - y) / mu is 0 under Poisson."""
    if not estimates.spec.family.fixes_variance:
        raise FitError(
            f"The dispersion test is for family='poisson', not {estimates.spec.family.name!r}."
        )
    solution, nobs = estimates.solution, estimates.statistics.nobs
    first, second = dataset.rows().reduce(partial(_dispersion_sums, solution), solution.block_rows)
    if solution.shrinkage:  # Many effects leave the residuals too small, each by its leverage.
        first += solution.edf
    mean = first / nobs if estimates.statistics.df_residual > 0 else np.nan
    with np.errstate(all="ignore"):
        statistic = mean / np.sqrt((second - first * mean) / (nobs - 1) / nobs)
    return output(estimate=mean + 1, statistic=statistic, p_value=scipy.special.ndtr(-statistic))


def _spread_sums(solution: Solution, leverage: Leverage, scale: Array, block: Block) -> Array:
    """Squared scores, their mean under the model, and their variance, all weighted by x'Bx."""
    single, family = replace(block, freq=None), solution.family
    products, etas = solution.evaluate(single)
    reach, score = leverage(products[0]), family.scores(single, etas)[0]
    variance, cumulant = (
        scaled(k, block.weight) for k in family.score_cumulants(etas, block.exposure)
    )
    kept = np.maximum(1 - reach * variance, 0)  # A row pulls the fit towards itself.
    if (
        not family.has_likelihood
    ):  # The fourth cumulant of a negative binomial with this dispersion.
        variance, cumulant = variance * scale**2, 6 * cumulant * scale**6
    parts = score**2, variance * kept, reach * kept**2 * (cumulant + 2 * variance**2)
    return np.array([total(reach * part, block.freq) for part in parts])


def error_ratio(estimates: Estimates, data: FitData | None) -> PerGroup:
    """Robust errors over the model's own, on average. NaN unless the two clearly differ.

    Pearson's ratio would not do: a short exposure with an event makes it huge, and moves no error.
    """
    found = estimates.statistics
    if data is None or estimates.covariance.vcov.is_robust or estimates.spec.penalty:
        return found.nobs * np.nan
    if not isinstance(data, Dataset):
        return _error_ratio(estimates, data.rows())
    ratio = _error_ratio(estimates, data.some_rows(ENOUGH_ROWS))
    is_suspect = found.dispersion > _SUSPECT_DISPERSION * found.scale**2
    if np.isnan(ratio) and is_suspect and data.first_pass.read > ENOUGH_ROWS:
        return _error_ratio(estimates, data.rows())
    return ratio


def _error_ratio(estimates: Estimates, rows: Source) -> PerGroup:
    solution, found, count = estimates.solution, estimates.statistics, estimates.solution.count
    size = len(count.free)
    form = Form.of(count.design, count.free, estimates.covariance.bread[..., :size, :size])
    kernel = partial(
        _spread_sums,
        solution,
        Leverage(form, RandomShare.of(solution, count)),
        along_rows(found.scale),
    )
    observed, expected, variance = rows.reduce(kernel, solution.block_rows)
    is_known = (found.df_residual > 0) & (expected > _NO_SPREAD * found.scale**2) & (variance > 0)
    with np.errstate(all="ignore"):
        ratio, shape = np.sqrt(observed / expected), expected**2 / variance
        below = scipy.special.gammainc(shape, shape * ratio**2)
    is_high = (ratio > _MATERIAL_RATIO) & (1 - below < 1 / RARITY)
    # Absorbed effects pull too, and so make the scores of a true model look small.
    is_low = (
        (ratio > 0)
        & (ratio < 1 / _MATERIAL_RATIO)
        & (below < 1 / RARITY)
        & (not count.design.layout.absorbed)
    )
    return np.where(is_known & (is_high | is_low), ratio, np.nan)[()]
