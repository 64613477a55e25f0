"""The Poisson family, and its quasi-likelihood twin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup, revised
from polars_poisson.families.base import Family
from polars_poisson.families.special import (
    TINY,
    count_mean,
    finite_log1p,
    log_probability,
    poisson_deviance,
    positive_mean,
)
from polars_poisson.solver.climbing import Problem, climb, climb_cold
from polars_poisson.solver.objective import CurvatureSlopes, RowTerms
from polars_poisson.solver.solution import Predictor, Solution

# For such counts the loss needs no log of a mean, and loses no digit that matters without it.
_MANY_ROWS, _SMALL_COUNT = 4_096, 1_000


def _gain_of_saturation(block: Block) -> PerGroup:
    """The total of y log(y / exposure), which no coefficient changes. NaN for large counts."""
    if _gain_of_saturation not in block.memo:
        rows, gain = replace(block, codes=(), values=()).with_events, np.nan
        if rows.y.max(initial=0) < _SMALL_COUNT:
            rates = np.maximum(y := floats(rows.y), TINY)
            rates = rates if rows.exposure is None else rates / rows.exposure
            gain = total(np.log(rates, out=rates), scaled(y, rows.mass))
        block.memo[_gain_of_saturation] = gain
    return block.memo[_gain_of_saturation]


@dataclass(frozen=True, eq=False)
class Poisson(Family):
    name, title = "poisson", "Poisson regression"
    sums_suffice = takes_absorbed = takes_shrinkage = True
    fixes_variance = True
    remedies: ClassVar[tuple[str, ...]] = ("quasipoisson", "negbin")

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, mean = floats(block.y), block.mass, positive_mean(etas[0], block.exposure)
        residual = y - mean
        ratio, score = residual / mean, scaled(residual, mass)
        pearson = total(ratio, score)
        gain = (
            _gain_of_saturation(block) - total(etas[0], scaled(y, mass))
            if y.size > _MANY_ROWS
            else np.nan
        )
        if not np.isfinite(gain).all():
            gain = total(finite_log1p(ratio), scaled(y, mass))
        loss = 2 * (gain - total(score))
        if block.square is not None:  # The rows also scatter within their cells.
            within = np.maximum(scaled(block.square, block.exposure) - y * y, 0)
            pearson += total(within / mean)
        return RowTerms(loss, pearson, (score,), (scaled(mean, mass),))

    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        return climb_cold(problem, self, predictors[0])

    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        warm = climb(problem, self, predictors)
        return revised(
            warm, ~warm.converged, lambda pick: self.from_scratch(*pick((problem, predictors)))
        )

    # These three cost far less than the loss does.
    def moved_terms(self, block: Block, eta: Array, moves: Array) -> tuple[Array, Array]:
        events, mean = scaled(floats(block.y), block.mass), self.curvature(block, [eta])
        gain, ratios = np.dot(events, moves), np.exp(moves, out=moves)
        rise = 2 * (np.dot(mean, ratios) - mean.sum() - gain)
        ratios *= -mean[:, None]
        return rise, np.add(ratios, events[:, None], out=ratios)

    def scores(self, block: Block, etas: Sequence[Array]) -> tuple[Array, ...]:
        return (scaled(block.y - count_mean(etas[0], block.exposure), block.mass),)

    def curvature(self, block: Block, etas: Sequence[Array]) -> Array:
        return scaled(count_mean(etas[0], block.exposure), block.mass)

    def curvature_slopes(self, block: Block, eta: Array) -> CurvatureSlopes:
        return CurvatureSlopes(weights := self.curvature(block, [eta]), weights, weights)

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        mean = count_mean(etas[0], exposure)
        return mean, mean

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        return poisson_deviance(y, mean)

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        probability: Array = np.exp(log_probability(k, count_mean(etas[0], exposure)))
        return probability


@dataclass(frozen=True, eq=False)
class QuasiPoisson(Poisson):
    name, title = "quasipoisson", "Quasi-Poisson regression"
    whole_counts = has_likelihood = False
    fixes_variance = False
    remedies = ()


POISSON = Poisson()
