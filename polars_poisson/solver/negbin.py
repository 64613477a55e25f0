"""The negative binomial's highest maximum over theta.

For any one theta the likelihood has a single maximum, but over theta it can have several. Rows
with large means, if they happen to fit, make one at infinity while the others ask for a small
theta. So the likelihood is profiled over a grid, unless the data is large and plainly has one peak.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, floats, or_ones, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.solver.climbing import CONSTANT, ROUGH, Problem, climb, climb_cold
from polars_poisson.solver.families import (
    FreeTheta,
    NegativeBinomial,
    count_mean,
    negbin_loss,
    saturated_gap,
)
from polars_poisson.solver.likelihood import cross_tables, joint_matrix
from polars_poisson.solver.newton import Precision
from polars_poisson.solver.solution import Predictor, Solution

# No peak of the profile is narrower than about one unit of log theta.
_GRID_STEP = 1.0
_LEAST_THETA = 1e-5
# Past this, a Newton search from an earlier theta is on its way to infinity.
_HUGE_THETA = 1e6
# A theta counts as a rival if it changes the weight of some row by this factor, and is within
# this loss of the best before the coefficients have even moved.
_OTHER_WEIGHTS, _RIVAL_LOSS = 4.0, 40.0
# A gain in loss below this is rounding error.
_TIE = 1e-7
# Bins of log(1 + y), and of the log of the residual on either side of zero.
_BINS_PER_UNIT, _COUNT_BINS, _RESIDUAL_BINS, _LEAST_LOG_RESIDUAL = 3, 72, 96, -8


class _Sketch(NamedTuple):
    """The rows as a few hundred typical ones."""

    y: Array
    mean: Array
    mass: Array

    @classmethod
    def of(cls, sums: Array) -> "_Sketch":
        mass, y, mean = sums[:, sums[0] > 0]
        return cls(y / mass, np.maximum(mean / mass, 1e-300), mass)

    def thetas(self) -> Array:
        """From one that is all but Poisson for every row, downwards."""
        top = np.log(20 * max(self.y.max(), min(self.mean.max(), 1e3 * self.y.max())))
        thetas: Array = np.exp(np.arange(top, np.log(_LEAST_THETA), -_GRID_STEP))
        return thetas


def _sketch_sums(block: Block, mean: Array) -> Array:
    y, mass = floats(block.y), or_ones(block.mass, block.y)
    residual = (y - mean).astype(np.float32)  # Single precision halves the cost of the logs.
    size = (np.log(np.abs(residual)) - _LEAST_LOG_RESIDUAL) * _BINS_PER_UNIT
    count = np.log1p(block.y.astype(np.float32)) * _BINS_PER_UNIT
    keys = np.minimum(count, _COUNT_BINS - 1).astype(np.int32) * 2 + (residual > 0)
    keys = keys * _RESIDUAL_BINS + np.clip(size, 0, _RESIDUAL_BINS - 1).astype(np.int32)
    scatter = Scatter(keys, 2 * _COUNT_BINS * _RESIDUAL_BINS)
    return np.array(
        [scatter(mass), scatter(scaled(y, block.mass)), scatter(scaled(mean, block.mass))]
    )


def _has_rival(sketch: _Sketch, theta: float) -> bool:
    """Whether, with the means held as they are, a very different theta does nearly as well."""
    thetas, largest = sketch.thetas(), sketch.mean.max()
    losses = negbin_loss(sketch.y, sketch.mean, thetas[:, None]) @ sketch.mass
    change = np.log1p(largest / thetas) - np.log1p(largest / theta)
    is_other = np.abs(change) > np.log(_OTHER_WEIGHTS)
    is_close = losses < losses.min() + _RIVAL_LOSS
    has_other_dip = len(_dips(losses)) > 1
    return bool(has_other_dip or (is_other & is_close).any())


def _dips(losses: Array) -> Array:
    padded = np.r_[np.inf, losses, np.inf]
    return np.flatnonzero((losses < padded[:-2]) & (losses <= padded[2:]))


def _poisson_sums(poisson: Solution, block: Block) -> tuple[Array, Array]:
    y, mean = floats(block.y), count_mean(poisson.evaluate(block)[1][0], block.exposure)
    moments = np.array([total((y - mean) ** 2 - y, block.mass), total(mean**2, block.mass)])
    return moments, _sketch_sums(block, mean)


def from_poisson(problem: Problem, poisson: Solution) -> Solution:
    sums = problem.source.reduce(partial(_poisson_sums, poisson), poisson.block_rows)
    (excess, squares), sketch = sums[0], _Sketch.of(sums[1])
    best, is_pilot = replace(poisson, theta=np.inf), problem.precision is ROUGH
    # `excess` is the slope of the likelihood in 1 / theta at the Poisson boundary.
    if excess <= 1e-9 * squares / max(1.0, problem.mean):
        if is_pilot or not (problem.is_small or _has_rival(sketch, np.inf)):
            return best
    else:
        local = _local_maximum(problem, poisson.count, max(squares / excess, 0.02), limit=30)
        if local.converged and is_pilot:
            return local
        if local.converged and not problem.is_small:
            settled, own = _settled(problem, local)
            if not (_has_rival(own, local.theta) or poisson.loss < local.loss - _TIE):
                return settled
        # The boundary is no maximum, so whatever the profile finds is better.
        best = (
            local
            if local.converged and local.loss < poisson.loss + _TIE
            else replace(best, converged=False)
        )
    best = _profiled(problem, poisson.count, sketch.thetas(), best)
    return best if np.isinf(best.theta) else _settled(problem, best)[0]


def from_start(problem: Problem, count: Predictor, theta: float) -> Solution | None:
    """The maximum near a good start, if it is plainly the only one."""
    if problem.is_small:
        return None
    local = _local_maximum(problem, count, theta, limit=12)
    if not (local.converged and local.theta < _HUGE_THETA):
        return None
    settled, sketch = _settled(problem, local)
    return None if _has_rival(sketch, local.theta) else settled


def _gap_sums(thetas: Array, block: Block) -> Array:
    counts, places = np.unique(block.y, return_inverse=True)
    mass = Scatter(places, len(counts))(or_ones(block.mass, block.y))
    return np.array([-2 * saturated_gap(floats(counts), theta) @ mass for theta in thetas])


def _profiled(problem: Problem, poisson: Predictor, thetas: Array, best: Solution) -> Solution:
    """Fit each theta in turn, and then climb from every dip in the loss."""
    rough = replace(problem, precision=Precision(0.1, rough=True))
    # No coefficients do better than the saturated model, whose loss rises as theta falls.
    floors = problem.source.reduce(partial(_gap_sums, thetas))
    count, starts, losses = poisson, list[Predictor](), list[float]()
    for theta, floor in zip(thetas, floors, strict=True):
        if floor > min([best.loss, *losses]):
            break
        family = NegativeBinomial(theta, expected=False)
        if not (fit := climb(rough, family, [count], limit=25)).converged:
            fit = climb_cold(rough, poisson, family)
        count = fit.count if fit.converged else count
        starts.append(count)
        losses.append(fit.loss + floor if fit.converged else np.inf)
    for k in _dips(np.array(losses)):
        is_known = (
            abs(np.log(thetas[k] / best.theta)) < _GRID_STEP if np.isfinite(best.theta) else not k
        )
        if is_known and best.converged and losses[k] >= best.loss - _TIE:
            continue
        local = _local_maximum(problem, starts[k], thetas[k])
        if local.converged and local.loss < best.loss - (_TIE if best.converged else -_TIE):
            best = local
    return best


def _local_maximum(problem: Problem, count: Predictor, theta: float, limit: int = 100) -> Solution:
    start = Predictor.of(CONSTANT, np.arange(1)).moved(np.log([theta]))
    joint = climb(problem, FreeTheta(), [count, start], limit)
    theta = float(np.exp(joint.predictors[1].coefficients[0]))
    error = theta / np.sqrt(joint.information[-1, -1]) if joint.converged else np.nan
    family = NegativeBinomial(theta)
    return replace(
        joint, family=family, predictors=(joint.count,), theta=theta, theta_std_error=error
    )


def _settled_sums(solution: Solution, informed: bool, block: Block) -> tuple[Any, ...]:
    products, etas = solution.evaluate(block)
    sketch = _sketch_sums(block, count_mean(etas[0], block.exposure))
    if not informed:
        return sketch, None
    terms = solution.family.terms(block, etas)
    return sketch, (terms.loss, terms.pearson, cross_tables(products, terms.curvatures))


def _settled(problem: Problem, local: Solution) -> tuple[Solution, _Sketch]:
    """With the deviance and the expected information at the final theta, as `glm.nb` has them."""
    informed = not problem.precision.loss_only
    sketch, sums = problem.source.reduce(partial(_settled_sums, local, informed), local.block_rows)
    if sums:
        deviance, pearson, tables = sums
        information = joint_matrix(local.predictors, tables)
        local = replace(
            local, information=information, deviance=float(deviance), pearson=float(pearson)
        )
    return local, _Sketch.of(sketch)
