"""The negative binomial, and the search for its highest maximum over theta.

For any one theta the likelihood has a single maximum, but over theta it can have several. Rows
with large means, if they happen to fit, make one at infinity while the others ask for a small
theta. So the likelihood is profiled over a grid, unless the data is large and plainly has one peak.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.group_axis import PerGroup, along_rows, chosen, revised
from polars_poisson.core.parallel import Largest
from polars_poisson.families.base import Family
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import (
    HUGE,
    TINY,
    by_count,
    count_mean,
    positive_mean,
    saturated,
)
from polars_poisson.families.theta import (
    GRID_STEP,
    FreeTheta,
    HeldTheta,
    Sketch,
    grid,
    half_deviance,
    saturated_gap,
)
from polars_poisson.solver.climbing import Problem, Refit, climb, climb_cold, constant
from polars_poisson.solver.linalg import dips
from polars_poisson.solver.newton import PILOT, ROUGH_LOSS
from polars_poisson.solver.objective import CurvatureSlopes, RowTerms
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.dense import cross_tables, joint_matrix

# Past this, a Newton search from an earlier theta is on its way to infinity.
_HUGE_THETA = 1e6
# The moment estimate is a poor start below this.
_LEAST_START = 0.02
# About seven standard errors of the score test for overdispersion.
_PLAIN_EXCESS = 10
_LAST_STEP = 1e-6
# A gain in loss below the first, or a slope at the boundary below the second, is rounding error.
_TIE, _FLAT = 1e-7, 1e-9
# Beside absorbed factors: the most turns, a settled log theta, and the slowest rate to extrapolate.
_THETA_ROUNDS, _SAME_THETA, _SLOWEST = 100, 1e-8, 0.98


@dataclass(frozen=True, eq=False)
class NegativeBinomial(Family):
    """Variance mu + mu^2 / theta. `MASS::glm.nb` takes errors from the `expected` curvature.

    Theta is given here, so the loss of `terms` is the family's own deviance.
    """

    size: PerGroup = np.nan
    expected: bool = True

    name, title = "negbin", "Negative binomial regression"
    extra_parameters, at_boundary = 1, POISSON.name
    takes_absorbed = takes_shrinkage = True
    per_group = ("size",)

    @property
    def theta(self) -> PerGroup:
        return self.size

    @property
    def _theta(self) -> Array:
        return along_rows(np.minimum(self.size, HUGE))

    def with_theta(self, theta: PerGroup) -> "NegativeBinomial":
        return NegativeBinomial(theta)

    def for_profile(self) -> "NegativeBinomial":
        return replace(self, expected=False)

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, mean = floats(block.y), block.mass, positive_mean(etas[0], block.exposure)
        spread = self._theta + mean
        share = scaled(self._theta / spread, mass)
        score, curvature = (y - mean) * share, mean * share
        if not self.expected:
            curvature *= (self._theta + y) / spread
        loss = 2 * total(half_deviance(y, mean, self._theta)[0], mass)
        return RowTerms(loss, total((y - mean) / mean, score), (score,), (curvature,))

    def observed(self) -> HeldTheta:
        return HeldTheta(self.size)

    def curvature_slopes(self, block: Block, eta: Array) -> CurvatureSlopes:
        mean, theta = count_mean(eta, block.exposure), self._theta
        share, shifted = theta / (theta + mean), theta + block.y
        weights = scaled(mean * share * shifted / (theta + mean), block.mass)
        by_theta = 2 * mean / (theta + mean) - block.y / shifted
        slopes = 2 * share - 1, 1 - 6 * share * (1 - share), by_theta
        return CurvatureSlopes(weights, *(weights * slope for slope in slopes))

    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        if not (problem.is_small or problem.is_pilot):
            # Plain overdispersion needs the Poisson fit only as a start.
            rough = POISSON.from_scratch(replace(problem, precision=PILOT), predictors)
            if rough.converged:
                sums = problem.source.reduce(partial(_poisson_sums, rough, False), rough.block_rows)
                is_plain = sums.excess > _PLAIN_EXCESS * sums.squares**0.5
                start = NegativeBinomial(sums.moment_theta if is_plain else np.inf)
                return start.from_start(problem, rough.predictors)
        return _from_poisson(problem, POISSON.from_scratch(problem, predictors))

    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        if not problem.is_small and np.isfinite(self.size):
            # The sums are taken again after the last step, which may therefore be longer.
            precision = replace(problem.precision, change=max(problem.precision.change, _LAST_STEP))
            local = _local_maximum(
                replace(problem, precision=precision), predictors[0], self.size, limit=12
            )
            if local.converged and local.family.theta < _HUGE_THETA:
                settled, sketch = _settled(problem, local)
                if sketch and not sketch.has_rival(local.family.theta):
                    return settled
        return _from_poisson(problem, POISSON.from_start(problem, predictors))

    def to_start_from(self) -> Family:
        return POISSON if np.isnan(self.size) else self

    def with_effects(self, problem: Problem, refit: Refit) -> Solution | None:
        """Theta and the means take turns, as in `glm.nb`. Secant steps speed that up."""
        if not np.isnan(self.size):
            return None

        def best_theta(family: Family, means: Source) -> Solution:
            return family.from_start(
                replace(problem, source=means, designs=(fixed.design,)), [fixed]
            )

        fixed = constant(0.0, free=False)
        found, tried = best_theta(self, refit(None)), list[tuple[float, float]]()
        for _ in range(_THETA_ROUNDS):
            if np.isinf(found.family.theta) and not tried:
                return found
            log_theta = np.log(min(found.family.theta, _HUGE_THETA**2))
            given, answered = np.diff(tried[-2:], axis=0)[0] if len(tried) > 1 else (0, 0)
            if given and -1 < (rate := answered / given) < _SLOWEST:
                log_theta += np.clip((log_theta - tried[-1][0]) * rate / (1 - rate), -1, 1)
            found = best_theta(
                found.family, refit(NegativeBinomial(np.exp(log_theta), expected=False))
            )
            tried.append((log_theta, np.log(min(found.family.theta, _HUGE_THETA**2))))
            if abs(tried[-1][1] - log_theta) < 30 * max(problem.precision.change, _SAME_THETA):
                return found
        return replace(found, converged=False)

    def null_deviance(self, problem: Problem, constant: Predictor, poisson: PerGroup) -> PerGroup:
        parts = problem.for_loss(), self.for_profile(), [constant]
        return revised(poisson, np.isfinite(self.size), lambda pick: climb(*pick(parts)).loss)

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        mean = count_mean(etas[0], exposure)
        share = self._theta / (self._theta + mean)
        variance = mean * share
        return variance, variance * (share**2 + 6 * variance / self._theta)

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        deviance: Array = 2 * half_deviance(y, np.maximum(mean, TINY), self._theta)[0]
        return deviance

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        deviance = self.unit_deviance(k, count_mean(etas[0], exposure))
        probability: Array = np.exp(saturated(k) + saturated_gap(k, self._theta) - deviance / 2)
        return probability

    def notes(self) -> Iterator[tuple[PerGroup, str]]:
        text = "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
        yield np.isinf(self.size), text


class _AtPoisson(NamedTuple):
    """`excess` is the slope of the likelihood in 1 / theta at the Poisson boundary."""

    excess: PerGroup
    squares: PerGroup
    largest: Largest
    sketch: Sketch | None

    @property
    @np.errstate(all="ignore")
    def moment_theta(self) -> PerGroup:
        return np.maximum(self.squares / self.excess, _LEAST_START)


def _poisson_sums(poisson: Solution, sketched: bool, block: Block) -> _AtPoisson:
    y, mean = floats(block.y), count_mean(poisson.evaluate(block).etas[0], block.exposure)
    return _AtPoisson(
        excess=total((y - mean) ** 2 - y, block.mass),
        squares=total(mean**2, block.mass),
        largest=Largest(np.array([y.max(), np.nanmax(mean, initial=0)])),
        sketch=Sketch.of(block, mean) if sketched else None,
    )


def _from_poisson(problem: Problem, poisson: Solution) -> Solution:
    kernel = partial(_poisson_sums, poisson, not problem.is_small)
    sums = problem.source.reduce(kernel, poisson.block_rows)
    boundary = replace(poisson, family=NegativeBinomial(np.full_like(poisson.loss, np.inf)[()]))
    rises = (sums.excess > _FLAT * sums.squares / np.maximum(problem.mean, 1)) & poisson.converged
    start = sums.moment_theta
    best = revised(boundary, rises, lambda pick: _off_boundary(*pick((problem, boundary, start))))
    if sums.sketch and best.converged:
        if problem.is_pilot:
            return best
        settled, sketch = _settled(problem, best) if rises else (best, sums.sketch)
        if sketch and not sketch.has_rival(best.family.theta):
            return settled
    best = _profiled(problem, poisson.count, grid(*sums.largest.value), best)
    is_inside = np.isfinite(best.family.theta)
    return revised(best, is_inside, lambda pick: _settled(*pick((problem, best)))[0])


def _off_boundary(problem: Problem, boundary: Solution, theta: PerGroup) -> Solution:
    """The boundary is no maximum here, so it does not count as converged."""
    local = _local_maximum(problem, boundary.count, theta, limit=30)
    is_better = local.converged & (local.loss < boundary.loss + _TIE)
    return chosen(is_better, local, replace(boundary, converged=is_better & False))


def _saturated_loss(theta: float, block: Block) -> PerGroup:
    (gap,) = by_count(block.y, lambda counts: [saturated_gap(counts, np.asarray(theta))])
    return -2 * total(gap, block.mass)


def _at_theta(problem: Problem, theta: float, start: Predictor, poisson: Predictor) -> Solution:
    family = NegativeBinomial(np.full_like(problem.rate, theta)[()], expected=False)
    fit = climb(problem, family, [start], limit=25)
    return revised(fit, ~fit.converged, lambda pick: climb_cold(*pick((problem, family, poisson))))


def _profiled(problem: Problem, poisson: Predictor, thetas: Array, best: Solution) -> Solution:
    """Fit each theta in turn, and then climb from every dip in the loss."""
    rough, start, least = replace(problem, precision=ROUGH_LOSS), poisson, best.loss
    starts, losses = [], []
    for theta in thetas:
        # No coefficients do better than the saturated model, whose loss rises as theta falls.
        floor = problem.source.reduce(partial(_saturated_loss, theta))
        if np.all(floor > least):
            break
        fit = _at_theta(rough, theta, start, poisson)
        starts.append(start := chosen(fit.converged, fit.count, start))
        losses.append(np.where(fit.converged, fit.loss + floor, np.inf))
        least = np.minimum(least, losses[-1])
    for k, is_dip in enumerate(dips(np.array(losses))):
        distance = np.log(best.family.theta / thetas[k])
        is_known = (distance > -GRID_STEP) & ((distance < GRID_STEP) | (k == 0))
        is_new = is_dip & ~(is_known & best.converged & (losses[k] >= best.loss - _TIE))
        parts = problem, starts[k], np.full_like(problem.rate, thetas[k])[()], best
        best = revised(best, is_new, lambda pick: _from_dip(*pick(parts)))  # noqa: B023
    return best


def _from_dip(problem: Problem, count: Predictor, theta: PerGroup, best: Solution) -> Solution:
    local = _local_maximum(problem, count, theta)
    margin = np.where(best.converged, _TIE, -_TIE)
    return chosen(local.converged & (local.loss < best.loss - margin), local, best)


def _local_maximum(
    problem: Problem, count: Predictor, theta: PerGroup, limit: int = 100
) -> Solution:
    joint = climb(problem, FreeTheta(), [count, constant(np.log(theta))], limit)
    if joint.information is None:
        return replace(joint, family=NegativeBinomial(theta), predictors=(joint.count,))
    with np.errstate(all="ignore"):
        theta = np.exp(joint.predictors[1].coefficients[..., 0])
        error = theta / np.sqrt(joint.information[..., -1, -1])
    return replace(
        joint,
        family=NegativeBinomial(theta),
        predictors=(joint.count,),
        information=joint.information[..., :-1, :-1],
        theta_std_error=error,
        last_step=joint.last_step[..., :-1],
        extents=joint.extents[..., :-1],
    )


class _AtTheta(NamedTuple):
    sketch: Sketch | None
    deviance: PerGroup = None
    pearson: PerGroup = None
    tables: tuple[tuple[Array, ...], ...] | None = None


def _theta_sums(solution: Solution, sketched: bool, informed: bool, block: Block) -> _AtTheta:
    products, etas = solution.evaluate(block)
    sketch = Sketch.of(block, count_mean(etas[0], block.exposure)) if sketched else None
    if not informed:
        return _AtTheta(sketch)
    terms = solution.family.terms(block, etas)
    return _AtTheta(sketch, terms.loss, terms.pearson, cross_tables(products, terms.curvatures))


def _settled(problem: Problem, local: Solution) -> tuple[Solution, Sketch | None]:
    """With the deviance and the expected information at the final theta, as `glm.nb` has them."""
    kernel = partial(_theta_sums, local, not problem.is_small, not problem.precision.loss_only)
    sums = problem.source.reduce(kernel, local.block_rows)
    if sums.tables:
        information = joint_matrix(local.predictors, sums.tables)
        local = replace(
            local, information=information, deviance=sums.deviance, pearson=sums.pearson
        )
    return local, sums.sketch
