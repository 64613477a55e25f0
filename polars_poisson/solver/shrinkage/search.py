"""The search for the precisions of smooths and random factors, above the one Newton loop."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Resident
from polars_poisson.core.errors import FitError
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.linalg import cholesky
from polars_poisson.solver.newton import Point, Precision, maximise
from polars_poisson.solver.shrinkage.laplace import Evaluation, Laplace
from polars_poisson.solver.shrinkage.posterior import posterior
from polars_poisson.solver.shrinkage.scanning import Scales, rivals, scanned
from polars_poisson.solver.shrinkage.start import unshrunk_fit
from polars_poisson.solver.shrinkage.system import ShrunkSystem
from polars_poisson.solver.solution import Solution

# The last step is still taken, so the answers are far closer than these.
_OF_CHEAP, _OF_COSTLY, _COSTLY_WORK = 1e-7, 1e-3, 100_000
# A change in the height of a variance, or of a curve, counts as this change in a predictor.
_OF_VARIANCE, _OF_CURVE = 0.5, 0.1
_START_ROUNDS, _START_CHANGE = 12, 0.02
# The most that a step moves a height, and the curvature that keeps a flat one still.
_LONGEST_STEP, _DAMPING = 2.0, 1e-7
# A criterion that is lower by less than this is the same minimum.
_TIE = 1e-6
# One that is lower by this is surely another.
_OTHER_MINIMUM = 1e-2
_ONE_STEP = Precision(0.0)
# At a minimum a curve's penalty is about its degrees of freedom. This share of them is nothing.
_NO_PENALTY, _SOME_FREEDOM = 0.05, 0.5


class _Found(NamedTuple):
    at: Evaluation
    mode: Array
    heights: Array
    value: float
    converged: bool
    iterations: int


class _Search:
    """Quasi-Newton steps over the outer columns and the heights, which must not fall below 0.

    The heights that are `held` stay where they start.
    """

    def __init__(
        self, laplace: Laplace, scales: Scales, start: Array, tolerance: float, held: Array
    ) -> None:
        self.laplace, self.scales, self.start, self.held = laplace, scales, start, held
        self.size, self.precision = len(laplace.outer), Precision(tolerance, rough=True)
        self.last: tuple[Array, Array, Evaluation] | None = None
        self.correction: Array | float = 0.0
        self.running_off = np.zeros(len(held), bool)

    def _runs_off(self, at: Evaluation) -> Array:
        """Which curves the criterion would free further, though their penalty is already nothing.

        With very few events it falls for ever, as the curve becomes a spike at each of them.
        """
        freedom = np.zeros(len(at.logs))
        for k, term in enumerate(self.laplace.shrinking.terms):
            freedom[k] = 0 if term.is_random else at.freedom[k]
        is_unbound = at.pulls @ at.mode / at.scale < _NO_PENALTY * freedom
        return np.asarray((freedom > _SOME_FREEDOM) & is_unbound & (at.gradient[self.size :] > 0))

    def _predicted(self, position: Array, logs: Array) -> Array:
        if self.last is None:
            return self.start
        before, _, at = self.last
        step = np.r_[(position - before)[: self.size], np.clip(logs - at.logs, -1, 1)]
        return at.mode + self.laplace.tangent(at, step)

    def _hessian(self, position: Array, gradient: Array, rough: Array) -> Array:
        """The rough one, plus what BFGS updates have shown it to miss."""
        hessian = rough + self.correction
        if cholesky(hessian) is None:
            hessian = rough
        if self.last:
            step, rise = position - self.last[0], gradient - self.last[1]
            expected = hessian @ step
            if np.abs(step[self.size :]).max() > _LONGEST_STEP / 2:
                hessian = rough
            elif rise @ step > 0 < expected @ step:
                hessian = hessian + np.outer(rise, rise) / (rise @ step)
                hessian -= np.outer(expected, expected) / (expected @ step)
            else:  # The criterion bends downwards, so longer steps are safe.
                hessian = hessian / 2
        self.correction = hessian - rough
        return hessian

    def _step(self, position: Array, gradient: Array, hessian: Array) -> Array:
        sizes = np.sqrt(np.abs(hessian.diagonal()))
        roots, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        roots = np.sqrt(np.maximum(np.abs(roots), np.finfo(float).eps))
        target = -(gradient / sizes) @ vectors / roots
        step: Array = vectors @ (target / roots) / sizes
        high = np.where(np.arange(len(step)) < self.size, np.inf, _LONGEST_STEP)
        low = np.where(np.isinf(high), -np.inf, np.maximum(-position, -_LONGEST_STEP))
        if ((step < low) | (step > high)).any():
            bounds = low * sizes, high * sizes
            found = scipy.optimize.lsq_linear(
                (vectors * roots).T, target, bounds, "bvls", tol=1e-14
            )
            step = np.where(found.active_mask < 0, low, np.clip(found.x / sizes, low, high))
        return step

    def __call__(self, position: Array, ceiling: float) -> Point:
        laplace, heights = self.laplace, np.maximum(position[self.size :], 0)
        logs = self.scales.to_logs(heights)
        at = laplace.at_mode(self._predicted(position, logs), logs, self.precision)
        if at is None or not (at.value <= ceiling and np.isfinite(at.gradient).all()):
            return Point(np.inf, position)
        self.running_off = self._runs_off(at)
        slopes = np.r_[np.ones(self.size), self.scales.slopes(heights) * ~self.held]
        gradient, rough = slopes * at.gradient, laplace.rough_hessian(at) * np.outer(slopes, slopes)
        rough += np.diag(np.r_[np.zeros(self.size), np.full(len(logs), _DAMPING)])
        step = self._step(position, gradient, self._hessian(position, gradient, rough))
        step[self.size :][self.held] = 0
        self.last = position, gradient, at
        assert laplace.system.extents is not None
        reach = [_OF_VARIANCE if own.is_random else _OF_CURVE for own in laplace.shrinking.terms]
        extents = np.r_[
            laplace.system.extents[laplace.outer], reach, np.ones(len(logs) - len(reach))
        ]
        decrement = abs(gradient @ step)
        # In its own standard errors, a step along a flat direction is no change.
        change = min((np.abs(step) * extents).max(), np.sqrt(decrement))
        return Point(
            at.value, step, decrement, change, information=at, halt=bool(self.running_off.any())
        )

    def run(self, logs: Array) -> _Found | None:
        start = np.r_[self.start[self.laplace.outer], self.scales.to_heights(logs)]
        position, point, converged, iterations = maximise(self, start, self.precision)
        if point.information is None or point.halt:
            return None
        heights = np.maximum(position[self.size :], 0)
        mode = self._predicted(position, self.scales.to_logs(heights))
        value = point.loss - converged * point.decrement
        return _Found(point.information, mode, heights, value, bool(converged), int(iterations))


def _alternated(
    laplace: Laplace,
    position: Array,
    logs: Array | None,
    theta: float,
    mean: float,
    tolerance: float,
    rounds: int = _START_ROUNDS,
) -> tuple[Array, Array, Scales]:
    """A start: a Newton step for all coefficients and a scan of the precisions take turns."""
    own = [np.log(min(theta, 1e4 * max(mean, 1)))] * laplace.family.extra_parameters
    family = laplace.family_at(np.array([0.0, *own]))  # Expected curvature is the steadier.
    for _ in range(rounds):
        found = laplace.system.information(family, position)
        scales = Scales.of(laplace, found, mean)
        logs = np.r_[scales.logs[: len(laplace.places)], own] if logs is None else logs
        logs = scanned(laplace, found, logs, scales)
        objective = laplace.objective(
            logs, laplace.columns[: 0 if laplace.system.may_shift else None]
        )
        point = (objective := replace(objective, family=family))(position)
        if point.change < _START_CHANGE or rounds == 1:
            return position + point.step * (point.change > tolerance), logs, scales
        position = maximise(objective, position, _ONE_STEP, limit=2).position
    assert logs is not None
    return position, logs, scales


def _searched(
    laplace: Laplace, scales: Scales, position: Array, logs: Array, tolerance: float
) -> tuple[_Found, Array]:
    """The lowest minimum, and which curves are held at their smoothest because they have none."""
    held, smoothest = np.zeros(len(logs), bool), scales.to_logs(np.zeros(len(logs)))
    search = _Search(laplace, scales, position, tolerance, held)
    while (best := search.run(np.where(held, smoothest, logs))) is None:
        if not search.running_off.any():
            raise FitError(
                "The shrunk terms have no best fit from any start. "
                "Check the scale of the counts, exposure and offset."
            )
        held = held | search.running_off
        search = _Search(laplace, scales, position, tolerance, held)
    for _ in logs:  # A lower minimum has rivals of its own.
        at, before = best.at, best.value
        for start in rivals(laplace, at.curvature.information, at.logs, scales, held):
            other = _Search(laplace, scales, best.mode, tolerance, held).run(start)
            is_lower = other and (other.value < best.value - _TIE or not best.converged)
            if other and other.converged and is_lower:
                best = other
        if best.value > before - _OTHER_MINIMUM:
            break
    return best, held


@np.errstate(all="ignore")
def solve_shrunk(problem: Problem, columns: Array) -> Solution:
    """Fit the given columns, with the precisions that are best by the Laplace approximation."""
    assert problem.shrinking
    shrinking, source, layout = problem.shrinking, problem.source, problem.designs[0].layout
    shrunk = np.concatenate([term.places for term in shrinking.terms])
    shrunk, sample = shrunk[shrunk < layout.width], problem.sample()
    predictor, theta = unshrunk_fit(problem, sample, np.setdiff1d(columns, shrunk), shrunk)
    system = ShrunkSystem(source, predictor)
    if system.n_levels and system.places.has_sparse and isinstance(source, Resident):
        system.source = source.sorted_by(layout.absorbed[0])
    position, logs = np.zeros(len(system.slots)), None
    is_cheap = shrinking.n_cells + layout.width**2 / 4 < _COSTLY_WORK
    tolerance = _OF_CHEAP if is_cheap else _OF_COSTLY
    alternated = partial(_alternated, theta=theta, mean=problem.mean, tolerance=tolerance)
    if sample and not system.n_levels:
        quarter = source.sample(source.length // 4) if isinstance(source, Resident) else None
        for rows, rounds in ((sample, _START_ROUNDS), (quarter, 1)):
            if rows and (rows is sample or rows.length > 2 * sample.length):
                share = shrinking._replace(nobs=rows.length, within_cells=0.0)
                pilot = Laplace(ShrunkSystem(rows, predictor), problem.family, share)
                position, logs, _ = alternated(pilot, position, logs, rounds=rounds)
    laplace = Laplace(system, problem.family, shrinking, sample)
    position, logs, scales = alternated(laplace, position, logs)
    best, held = _searched(laplace, scales, position, logs, tolerance)
    logs = np.where(best.heights > 0, scales.to_logs(best.heights), np.inf)
    solution = posterior(laplace, best.at, best.mode, logs, best.value, tolerance)
    assert solution.shrinkage
    return replace(
        solution,
        converged=np.bool_(best.converged),
        iterations=best.iterations,
        shrinkage=replace(solution.shrinkage, held=tuple(np.flatnonzero(held).tolist())),
    )
