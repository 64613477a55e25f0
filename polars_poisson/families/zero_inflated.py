"""Zero-inflated counts, and the search for their highest maximum.

A zero is either a count or structural, and each choice can be a maximum of its own: one far row
with no events may bend the whole count part, or be written off. So the climb starts from several
readings of the zeros, unless the data is large and no row has much say in its own prediction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, floats, or_ones, scaled, total
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Source
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.core.parallel import Largest
from polars_poisson.families.counts import Counts, Pieces
from polars_poisson.families.modified import (
    TwoPart,
    WithTheta,
    central_moments,
    with_zero_part,
)
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import (
    count_mean,
    logistic,
)
from polars_poisson.solver.climbing import Problem, Regression, climb_cold, shifted
from polars_poisson.solver.newton import ROUGH_LOSS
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
# A column whose variance is below this share of its squared mean is constant.
_CONSTANT = 1e-9


@dataclass(frozen=True, eq=False)
class ZeroInflated(TwoPart):
    """Poisson counts mixed with structural zeros, whose log odds are the second predictor."""

    name, title = "zip", "Zero-inflated Poisson regression"
    parts: ClassVar[tuple[str, ...]] = ("count", "zero")
    default_zero = "~ 1"
    remedies: ClassVar[tuple[str, ...]] = ("zinb",)
    drift_message = (
        "The zero part is at its boundary: the probability of a structural zero runs to 0 or 1 for "
        "some or all rows, so {names} cannot be estimated. Simplify zero=, or use a family without "
        "it."
    )

    def modified(
        self, block: Block, etas: Sequence[Array], counts: Counts, own: Pieces
    ) -> tuple[Pieces, Array]:
        is_zero, (prior, prior_cost) = block.y == 0, logistic(etas[1])
        # Given a zero, the chance that it is a count and not structural.
        counted, counted_gain = logistic(-own.loss / 2 - etas[1])
        counted = np.where(is_zero, counted, 1.0)
        doubt = counted * (1 - counted)
        shared = [doubt * score for score in own.scores]
        pairs = zip(
            own.curvatures, combinations_with_replacement(range(len(shared)), 2), strict=True
        )
        curvatures = tuple(counted * c - shared[i] * own.scores[j] for c, (i, j) in pairs)
        own = own._replace(scores=tuple(counted * s for s in own.scores), curvatures=curvatures)
        loss = np.where(is_zero, -2 * (etas[1] + counted_gain), own.loss) + 2 * prior_cost
        return with_zero_part(
            own, loss, 1 - counted - prior, shared, prior * (1 - prior) - doubt
        ), 1 - prior

    def positive_share(self, etas: Sequence[Array], counts: Counts) -> Array:
        return np.asarray(scipy.special.expit(-etas[1]))

    def log_mean_slopes(
        self, etas: Sequence[Array], exposure: Array | None
    ) -> tuple[Array | None, ...]:
        return None, -scipy.special.expit(etas[1]), *(0 * eta for eta in etas[2:])

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        counts = self.counts(etas, exposure)
        mean, at_risk, (second, _, fourth) = (
            counts.mean,
            self.positive_share(etas, counts),
            central_moments(counts),
        )
        # A zero scores as a count of zero would, times the chance that it is one.
        none, share = np.exp(counts.log_zero), scipy.special.expit(counts.log_zero - etas[1])
        size = 1 / (1 + mean / counts.theta)
        second = at_risk * (second - none * mean**2 * (1 - share)) * size**2
        fourth = at_risk * (fourth - none * mean**4 * (1 - share**3)) * size**4
        return second, fourth - 3 * second**2

    def objection(self, response: str, zeros: PerGroup) -> tuple[PerGroup, str]:
        return (
            zeros == 0,
            f"{response} has no zeros, so there are none to inflate. Use family='poisson' or "
            "'negbin'.",
        )

    def first_start(self, problem: Problem, predictors: Sequence[Predictor]) -> list[Predictor]:
        count, zero, *theta = predictors
        poisson = climb_cold(replace(problem, precision=ROUGH_LOSS), POISSON, count)
        return [*_inflated(problem.source, poisson, zero), *theta]

    def other_starts(
        self, problem: Problem, predictors: Sequence[Predictor], best: Solution
    ) -> Iterator[list[Predictor]]:
        is_large = not problem.is_small and best.converged
        if not (is_large and (problem.is_pilot or not _is_swayed(problem.source, best))):
            count, zero, *theta = predictors
            yield from ([*start, *theta] for start in _other_starts(problem, count, zero.at_zero()))


@dataclass(frozen=True, eq=False)
class ZeroInflatedNegbin(WithTheta, ZeroInflated):
    name, title = "zinb", "Zero-inflated negative binomial regression"
    parts = ("count", "zero", "theta")
    twin, at_boundary = ZeroInflated(), ZeroInflated.name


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
class EventRows:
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
    positive = replace(rough, source=EventRows(source), mean=np.maximum(problem.mean, 2))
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
    if problem.is_small:
        yield from ([poisson.count, step] for step in _steps(source, zero))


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


def _beyond_events(zero: Predictor, block: Block) -> tuple[Largest, Largest]:
    """On either side of each column: the outermost row with events, and the nearest zero beyond."""
    columns = Products(zero.design, block).solver_rows()[..., zero.free[:_TILTED_COLUMNS]]
    sides, is_real = np.stack([columns, -columns], axis=-3), block.multiplicity > 0
    edge = np.where(((block.y > 0) & is_real)[..., None, :, None], sides, -np.inf).max(axis=-2)
    beyond = (sides > edge[..., None, :]) & is_real[..., None, :, None]
    return Largest(edge), Largest(np.where(beyond, -sides, -np.inf).max(axis=-2))


def _steps(source: Source, zero: Predictor) -> Iterator[Predictor]:
    """Zero parts that write off just the zeros beyond all events, along one column."""
    edges, nearest = (own.value for own in source.reduce(partial(_beyond_events, zero)))
    gaps = -nearest - edges
    for side, k in np.argwhere(np.isfinite(gaps).reshape(-1, *gaps.shape[-2:]).any(axis=0)):
        is_there = np.isfinite(gaps[..., side, k]) & (gaps[..., side, k] > 0)
        slope = np.where(is_there, 2 * _TILT / gaps[..., side, k], 0.0)
        move = along_rows(slope * (1 - 2 * side)) * (np.arange(len(zero.free)) == k)
        yield shifted(source, zero.moved(move), -slope * edges[..., side, k] - _TILT)


def _variance_of_zeros(solution: Solution, forms: Sequence[Form], block: Block) -> Largest:
    if not len(zeros := block.take(np.flatnonzero(block.y == 0))):
        return Largest(0.0)
    pairs = zip(solution.predictors, forms, strict=False)
    return Largest(max(Products(p.design, zeros).quadratic(form).max() for p, form in pairs))


def _is_swayed(source: Source, solution: Solution) -> bool:
    predictors, covariance = solution.predictors, solution.bread
    pairs = list(zip(predictors, free_slices(predictors), strict=True))[:2]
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
