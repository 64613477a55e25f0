"""The zero-inflated Poisson's highest maximum.

A zero is either a count or structural, and each choice can be a maximum of its own: one far row
with no events may bend the whole count part, or be written off. So the climb starts from several
readings of the zeros, unless the data is large and no row has much say in its own prediction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Source
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.climbing import (
    ROUGH,
    Problem,
    climb_cold,
    climb_with_details,
    regression_start,
    shifted,
)
from polars_poisson.solver.families import ZeroInflated, count_mean
from polars_poisson.solver.likelihood import cross_tables, free_slices, joint_matrix
from polars_poisson.solver.linalg import inverse
from polars_poisson.solver.newton import Precision
from polars_poisson.solver.products import Form, Products
from polars_poisson.solver.solution import Predictor, Solution

T = TypeVar("T")

_START = Precision(0.1, rough=True)
# A row's log-likelihood bends upwards by less than about 1, so it can make a second maximum only
# where the variance of its predictor is near that.
_SWAYING_VARIANCE = 1.0
# The weight left to zeros in the start that writes them off. It keeps the rank as it is.
_WRITTEN_OFF = 1e-9
_TILTED_COLUMNS, _TILT = 6, 3.0
# A gain in loss below this is within the precision of a fit at its boundary.
_TIE = 1e-6


def from_scratch(problem: Problem, count: Predictor, zero: Predictor) -> Solution:
    poisson = climb_cold(replace(problem, precision=_START), count)
    return from_start(problem, _inflated(problem.source, poisson, zero))


def from_start(problem: Problem, start: Sequence[Predictor]) -> Solution:
    best, extents = _local_maximum(problem, start)
    if best.converged and not problem.is_small:
        is_pilot = problem.precision is ROUGH
        if is_pilot or not _is_swayed(problem.source, best, extents):
            return best
    count, zero = start
    for other in _other_starts(problem, count, replace(zero, coefficients=0 * zero.coefficients)):
        found = _local_maximum(problem, other)[0]
        # Of two that are level, one that has converged is the better.
        margin = _TIE if best.converged or not found.converged else -_TIE
        if found.loss < best.loss - margin or not np.isfinite(best.loss):
            best = found
    return best


def _zero_sums(poisson: Solution, block: Block) -> Array:
    """How many more zeros there are than a Poisson fit expects, and how many other counts."""
    none = np.exp(-count_mean(poisson.evaluate(block)[1][0], block.exposure))
    return np.array([total((block.y == 0) - none, block.mass), total(1 - none, block.mass)])


def _share(source: Source, poisson: Solution) -> float:
    extra_zeros, others = source.reduce(partial(_zero_sums, poisson), poisson.block_rows)
    return float(np.clip(1.5 * extra_zeros / others, 0.05, 0.9))


def _inflated(source: Source, poisson: Solution, zero: Predictor) -> list[Predictor]:
    share = _share(source, poisson)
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

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        return self.source.reduce(partial(_without_zeros, kernel), rows)

    def sample(self, rows: int) -> None:
        return None


def _logistic_sums(zero: Predictor, block: Block) -> tuple[Array, tuple[Array, ...]]:
    """The first step of a logistic regression of the zeros, as if all were structural."""
    products, weights = Products(zero.design, block), scaled(np.full(len(block), 0.25), block.mass)
    score = scaled(floats(block.y == 0) - 0.5, block.mass)
    return products.transposed(score), cross_tables([products], [weights])


def _other_starts(problem: Problem, count: Predictor, zero: Predictor) -> Iterator[list[Predictor]]:
    source, rough = problem.source, replace(problem, precision=_START)
    poisson = climb_cold(rough, count)
    events = climb_cold(replace(rough, source=_EventRows(source), mean=max(problem.mean, 2)), count)
    logistic = regression_start(zero, source.reduce(partial(_logistic_sums, zero)))
    inflated = _inflated(source, poisson, zero)
    yield inflated
    yield [events.count, logistic]
    yield [poisson.count, logistic]
    yield _inflated(source, events, zero)
    yield [poisson.count, shifted(source, zero, -_TILT)]
    for tilted in _tilted(source, inflated[1]):
        yield [poisson.count, tilted]


def _column_sums(zero: Predictor, block: Block) -> tuple[Array, tuple[Array, ...], int]:
    products, ones = Products(zero.design, block), np.ones(len(block))
    return products.transposed(ones), cross_tables([products], [ones]), len(block)


def _tilted(source: Source, zero: Predictor) -> Iterator[Predictor]:
    """Zero parts that rise, or fall, steeply along one column."""
    sums, tables, rows = source.reduce(partial(_column_sums, zero))
    means = sums[zero.free] / rows
    variances = joint_matrix([zero], tables).diagonal() / rows - means**2
    for k in np.flatnonzero(variances > 1e-9 * means**2)[:_TILTED_COLUMNS]:
        for slope in np.array([_TILT, -_TILT]) / np.sqrt(variances[k]):
            moved = zero.moved(slope * (np.arange(len(means)) == k))
            yield shifted(source, moved, -slope * means[k] - _TILT / 2)


def _variance_of_zeros(solution: Solution, forms: Sequence[Form], block: Block) -> Largest:
    if not len(zeros := block.take(np.flatnonzero(block.y == 0))):
        return Largest(0.0)
    pairs = zip(solution.predictors, forms, strict=True)
    return Largest(max(Products(p.design, zeros).quadratic(form).max() for p, form in pairs))


def _is_swayed(source: Source, solution: Solution, extents: Array) -> bool:
    predictors, covariance = solution.predictors, inverse(solution.information)
    pairs = list(zip(predictors, free_slices(predictors), strict=True))
    # A bound on any row's error often saves the pass. A row has one column of each term.
    reach = extents * np.sqrt(np.abs(covariance.diagonal()))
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


def _local_maximum(problem: Problem, start: Sequence[Predictor]) -> tuple[Solution, Array]:
    """Also gives a bound on each free column.

    Coefficients that are still drifting when the likelihood has settled are at a boundary.
    """
    solution, likelihood, ascent = climb_with_details(problem, ZeroInflated(), start, limit=200)
    predictors = list(solution.predictors)
    if solution.converged:
        spread = np.sqrt(np.abs(inverse(solution.information).diagonal()))
        loose = np.maximum(np.abs(ascent.point.step) / 0.1, spread / 1e5) * likelihood.extents > 1
        for k, (predictor, part) in enumerate(zip(predictors, likelihood.slices, strict=True)):
            drifting = predictor.free[loose[part]]
            units = predictor.design.spread(np.eye(len(drifting)), drifting)
            touched = np.flatnonzero(predictor.design.to_model(units).any(axis=0))
            predictors[k] = replace(predictor, separated=np.union1d(predictor.separated, touched))
    return replace(solution, predictors=tuple(predictors), deviance=np.nan), likelihood.extents
