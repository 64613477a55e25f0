"""The zero-inflated Poisson, and the search for its highest maximum.

A zero is either a count or structural, and each choice can be a maximum of its own: one far row
with no events may bend the whole count part, or be written off. So the climb starts from several
readings of the zeros, unless the data is large and no row has much say in its own prediction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, floats, or_ones, scaled, total
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Source
from polars_poisson.core.group_axis import PerGroup, along_rows, chosen
from polars_poisson.core.parallel import Largest
from polars_poisson.families.base import Family
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import (
    HUGE,
    TINY,
    count_mean,
    logistic,
    poisson_deviance,
    positive_mean,
)
from polars_poisson.solver.climbing import Problem, Regression, climb, climb_cold, shifted
from polars_poisson.solver.newton import ROUGH_LOSS
from polars_poisson.solver.objective import RowTerms
from polars_poisson.solver.products import Form, Products
from polars_poisson.solver.solution import Predictor, Solution, free_slices
from polars_poisson.solver.systems.dense import joint_matrix

T = TypeVar("T")

# A row's log-likelihood bends upwards by less than about 1, so it can make a second maximum only
# where the variance of its predictor is near that.
_SWAYING_VARIANCE = 1.0
# The weight left to zeros in the start that writes them off. It keeps the rank as it is.
_WRITTEN_OFF = 1e-9
_TILTED_COLUMNS, _TILT = 6, 3.0
# A gain in loss below this is within the precision of a fit at its boundary.
_TIE = 1e-6
# Beyond these log odds, a zero part that is at its boundary has run off to certainty.
_CERTAIN_ZERO = 12.0
# A coefficient is adrift if its last step, or its error, could move a row by more than these.
_DRIFTING_STEP, _DRIFTING_ERROR = 0.1, 1e5
# A column whose variance is below this share of its squared mean is constant.
_CONSTANT = 1e-9


@dataclass(frozen=True, eq=False)
class ZeroInflated(Family):
    """Poisson counts mixed with structural zeros, whose log odds are the second predictor."""

    name, title, parts = "zip", "Zero-inflated Poisson regression", ("count", "zero")
    has_maximum = has_deviance = False
    remedies = ("negbin",)
    drift_message = (
        "The zero part is at its boundary: the probability of a structural zero runs to 0 or 1 for "
        "some or all rows, so {names} cannot be estimated. Simplify zero=, or use family='poisson'."
    )

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, is_zero = floats(block.y), block.mass, block.y == 0
        # A far row can be written off as a structural zero, whatever its mean.
        mean = np.minimum(positive_mean(etas[0], block.exposure), HUGE)
        prior, prior_cost = logistic(etas[1])
        # Given a zero, the log odds that it is a count and not structural.
        counted, counted_gain = logistic(-mean - etas[1])
        posterior, at_risk = (1 - counted) * is_zero, np.where(is_zero, counted * mean, mean)
        own = np.where(is_zero, -2 * (etas[1] + counted_gain), poisson_deviance(y, mean))
        expected = mean * (1 - prior)
        pearson = total((y - expected) ** 2 / (expected * (1 + prior * mean) + TINY), mass)
        doubt = posterior * counted
        curvatures = at_risk * (1 - posterior * mean), -doubt * mean, prior * (1 - prior) - doubt
        scores = y - at_risk, posterior - prior
        return RowTerms.weighted(
            total(own + 2 * prior_cost, mass), pearson, scores, curvatures, mass
        )

    def longest_step(self, travelled: Array) -> Array:
        """A steep zero part is far away, so steps may double the way that has been made."""
        return np.asarray(np.maximum(4.0, travelled))

    def structural(self, etas: Sequence[Array]) -> Array:
        probability: Array = scipy.special.expit(etas[1])
        return probability

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        mean: Array = count_mean(etas[0], exposure) * scipy.special.expit(-etas[1])
        return mean

    def log_mean_slopes(self, etas: Sequence[Array]) -> tuple[Array | None, ...]:
        return None, -self.structural(etas)

    def variance(self, etas: Sequence[Array], mean: Array) -> Array:
        variance: Array = mean * (1 + np.exp(etas[1]) * mean)
        return variance

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        mean, at_risk = count_mean(etas[0], exposure), scipy.special.expit(-etas[1])
        # A zero scores as a Poisson zero would, times the chance that it is one.
        none, share = np.exp(-mean), scipy.special.expit(-etas[1] - mean)
        second = at_risk * (mean - none * mean**2 * (1 - share))
        fourth = at_risk * (mean + 3 * mean**2 - none * mean**4 * (1 - share**3))
        return second, fourth - 3 * second**2

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        share = self.structural(etas)
        mixed: Array = (1 - share) * POISSON.probability(k, etas, exposure) + share * (k == 0)
        return mixed

    def has_run_off(self, predictors: Sequence[Predictor], etas: Sequence[Array]) -> Array:
        return along_rows(predictors[1].separated.any(axis=-1)) & (etas[1] > _CERTAIN_ZERO)

    def objection(self, response: str, zeros: PerGroup) -> tuple[PerGroup, str]:
        return (
            zeros == 0,
            f"{response} has no zeros, so there are none to inflate. Use family='poisson'.",
        )

    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        poisson = climb_cold(replace(problem, precision=ROUGH_LOSS), POISSON, predictors[0])
        return self.from_start(problem, _inflated(problem.source, poisson, predictors[1]))

    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        best = climb(problem, self, predictors, limit=200)
        is_large = not problem.is_small and best.converged
        if not (is_large and (problem.is_pilot or not _is_swayed(problem.source, best))):
            count, zero = predictors
            for start in _other_starts(problem, count, zero.at_zero()):
                other = climb(problem, self, start, limit=200)
                # Of two that are level, one that has converged is the better.
                margin = np.where(best.converged | ~other.converged, _TIE, -_TIE)
                best = chosen(
                    (other.loss < best.loss - margin) | ~np.isfinite(best.loss), other, best
                )
        return replace(_with_drift(best), deviance=best.loss * np.nan)


def _zero_sums(poisson: Solution, block: Block) -> Array:
    """How many more zeros there are than a Poisson fit expects, and how many other counts."""
    none = np.exp(-count_mean(poisson.evaluate(block).etas[0], block.exposure))
    return np.array([total((block.y == 0) - none, block.mass), total(1 - none, block.mass)])


def _inflated(source: Source, poisson: Solution, zero: Predictor) -> list[Predictor]:
    extra_zeros, others = source.reduce(partial(_zero_sums, poisson), poisson.block_rows)
    with np.errstate(all="ignore"):
        share = np.clip(1.5 * extra_zeros / others, 0.05, 0.9)
    return [
        shifted(source, poisson.count, -np.log1p(-share)),
        shifted(source, zero, np.log(share / (1 - share))),
    ]


def _without_zeros(kernel: Callable[[Block], T], block: Block) -> T:
    return kernel(
        replace(block, weight=scaled(np.where(block.y > 0, 1, _WRITTEN_OFF), block.weight))
    )


@dataclass(frozen=True)
class _EventRows:
    source: Source

    per_group = ("source",)

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        return self.source.reduce(partial(_without_zeros, kernel), rows)

    def sample(self, rows: int) -> None:
        return None


def _logistic_sums(zero: Predictor, block: Block) -> Regression:
    """The first step of a logistic regression of the zeros, as if all were structural."""
    weights = or_ones(block.mass, block.y) / 4
    return Regression.of(Products(zero.design, block), 4 * floats(block.y == 0) - 2, weights)


def _other_starts(problem: Problem, count: Predictor, zero: Predictor) -> Iterator[list[Predictor]]:
    source, rough = problem.source, replace(problem, precision=ROUGH_LOSS)
    poisson = climb_cold(rough, POISSON, count)
    positive = replace(rough, source=_EventRows(source), mean=np.maximum(problem.mean, 2))
    events = climb_cold(positive, POISSON, count)
    regressed = source.reduce(partial(_logistic_sums, zero)).added_to(zero)
    inflated = _inflated(source, poisson, zero)
    yield inflated
    yield [events.count, regressed]
    yield [poisson.count, regressed]
    yield _inflated(source, events, zero)
    yield [poisson.count, shifted(source, zero, -_TILT)]
    for tilted in _tilted(source, inflated[1]):
        yield [poisson.count, tilted]


class _ColumnSums(NamedTuple):
    rows: PerGroup
    moments: Regression


def _column_sums(zero: Predictor, block: Block) -> _ColumnSums:
    counts = block.multiplicity
    return _ColumnSums(total(counts), Regression.of(Products(zero.design, block), 1.0, counts))


def _tilted(source: Source, zero: Predictor) -> Iterator[Predictor]:
    """Zero parts that rise, or fall, steeply along one column."""
    rows, moments = source.reduce(partial(_column_sums, zero))
    means = zero.free_part(moments.right) / along_rows(rows)
    variances = (
        joint_matrix([zero], moments.tables).diagonal(0, -2, -1) / along_rows(rows) - means**2
    )
    spreads = np.sqrt(np.where(variances > _CONSTANT * means**2, variances, np.inf))
    varies = np.asarray(np.isfinite(spreads).reshape(-1, len(zero.free)).any(axis=0))
    for k in np.flatnonzero(varies)[:_TILTED_COLUMNS]:
        for slope in (_TILT / spreads[..., k], -_TILT / spreads[..., k]):
            moved = zero.moved(along_rows(slope) * (np.arange(len(varies)) == k))
            yield shifted(source, moved, -slope * means[..., k] - _TILT / 2)


def _variance_of_zeros(solution: Solution, forms: Sequence[Form], block: Block) -> Largest:
    if not len(zeros := block.take(np.flatnonzero(block.y == 0))):
        return Largest(0.0)
    pairs = zip(solution.predictors, forms, strict=True)
    return Largest(max(Products(p.design, zeros).quadratic(form).max() for p, form in pairs))


def _is_swayed(source: Source, solution: Solution) -> bool:
    predictors, covariance = solution.predictors, solution.bread
    pairs = list(zip(predictors, free_slices(predictors), strict=True))
    # A bound on any row's error often saves the pass. A row has one column of each term.
    reach = solution.extents * np.sqrt(np.abs(covariance.diagonal()))
    bounds = (
        sum(
            p.design.spread(reach[part], p.free)[term.columns].max(initial=0)
            for term in p.design.layout.terms
        )
        for p, part in pairs
    )
    if max(bounds) ** 2 < _SWAYING_VARIANCE:
        return False
    forms = [Form.of(p.design, p.free, covariance[part, part]) for p, part in pairs]
    largest = source.reduce(partial(_variance_of_zeros, solution, forms), solution.block_rows)
    return not largest.value < _SWAYING_VARIANCE


def _with_drift(solution: Solution) -> Solution:
    """Coefficients that are still moving when the likelihood has settled are at a boundary."""
    if not np.any(solution.converged):
        return solution
    errors = np.sqrt(np.abs(solution.bread.diagonal(0, -2, -1)))
    reach = np.maximum(np.abs(solution.last_step) / _DRIFTING_STEP, errors / _DRIFTING_ERROR)
    is_loose = (reach * solution.extents > 1) & along_rows(solution.converged)
    predictors = []
    for predictor, part in zip(solution.predictors, free_slices(solution.predictors), strict=True):
        design = predictor.design
        made_of = design.to_model(design.spread(np.eye(len(predictor.free)), predictor.free)) != 0
        predictors.append(
            replace(predictor, separated=predictor.separated | (is_loose[..., part] @ made_of))
        )
    return replace(solution, predictors=tuple(predictors))
