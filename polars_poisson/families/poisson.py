"""The Poisson family, and its quasi-likelihood twin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import revised
from polars_poisson.families.base import Family
from polars_poisson.families.special import (
    count_mean,
    finite_log1p,
    log_probability,
    poisson_deviance,
    positive_mean,
)
from polars_poisson.solver.climbing import Problem, climb, climb_cold
from polars_poisson.solver.objective import CurvatureSlopes, RowTerms
from polars_poisson.solver.solution import Predictor, Solution

# log costs a third of log1p, and for such counts it loses no digit of the loss that matters.
_MANY_ROWS, _SMALL_COUNT, _JUST_ABOVE_ONE = 4_096, 1_000, 1 + 2.0**-52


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
        if y.size > _MANY_ROWS and block.y.max() < _SMALL_COUNT:
            logs = np.log(np.add(ratio, _JUST_ABOVE_ONE, out=ratio), out=ratio)
        else:
            logs = finite_log1p(ratio)
        loss = 2 * (total(logs, scaled(y, mass)) - total(score))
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

    # These two cost far less than the loss does.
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
