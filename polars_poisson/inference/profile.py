"""Profile-likelihood limits: where the deviance has risen by the square of the normal cutoff."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import FitError, UsageError, warn
from polars_poisson.core.progress import tracked
from polars_poisson.data.dataset import Dataset
from polars_poisson.inference.covariance.base import ModelBased
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.refit import problem_of, recoded, restricted
from polars_poisson.inference.statistics import separated_rows
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.climbing import Problem, climb, climb_cold
from polars_poisson.solver.separation import identify
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.systems.absorbed import solve_absorbed

_MAX_DOUBLINGS = 60
# A difference in the root of the loss that is more than the precision of the fits.
_CLEAR_RISE = 0.01
_SAME_LOSS, _ROOT_PRECISION = 1e-6, 1e-8
# How often the way to a value may be halved before its fit is given up.
_MAX_SPLITS = 8


class _Profile:
    """Fits with one coefficient held at a value. As in `MASS`, theta stays as it is.

    Far from the estimate, a fit converges only from a good start. So each sets out from the
    nearest ones that are done, and a long way is taken in stages.
    """

    def __init__(self, problem: Problem, full: Solution, column: int) -> None:
        self.problem, self.full, self.column = problem, full, column
        count, design = full.count, problem.designs[0]
        self.family = full.family.for_profile() or full.family
        self.others = np.setdiff1d(np.flatnonzero(~count.aliased), [column])
        simple = count.is_regular or design.layout.absorbed
        self.reduced = count if simple else identify(problem.source, design, self.others)
        self.done: dict[float, Array] = {}

    def _start(self, value: float) -> Array | None:
        """On the line through the two nearest fits."""
        nearest = sorted(self.done, key=lambda other: abs(other - value))[:2]
        if len(nearest) < 2:
            return self.done[nearest[0]].copy() if nearest else None
        (a, first), (b, second) = ((other, self.done[other]) for other in nearest)
        start: Array = first + (second - first) * (value - a) / (b - a)
        return start

    def _attempts(self, value: float) -> Iterator[Solution]:
        problem, count, design = self.problem, self.full.count, self.problem.designs[0]
        held = design.spread(np.array([value]), np.array([self.column]))
        if (start := self._start(value)) is not None:
            start[self.column] = value
        if design.layout.absorbed:
            for own in (start, held):
                if own is not None:
                    yield solve_absorbed(problem, self.others, own)
            return
        reduced = replace(self.reduced, free=np.intersect1d(self.reduced.free, self.others))
        if count.is_regular:
            tangent = restricted(self.full, count.free != self.column, held - count.coefficients)
            yield climb(problem, self.family, tangent)
        if start is not None:
            yield climb(problem, self.family, [replace(reduced, coefficients=start)])
        yield climb_cold(problem, self.family, replace(reduced, coefficients=held))

    def is_flat(self) -> bool:
        """Whether the same rows are separated with the coefficient held, so that it is free."""
        start = float(self.full.count.coefficients[self.column])
        solution = next(self._attempts(start))
        held, free = (
            self.problem.source.reduce(partial(separated_rows, own.count))
            for own in (solution, self.full)
        )
        return bool(held == free)

    def loss(self, value: float, limit: float, splits: int = _MAX_SPLITS) -> float:
        """A fit that has not converged bounds the loss from above, which may be enough to know."""
        least = np.inf
        for solution in self._attempts(value):
            if solution.converged:
                self.done[value] = solution.count.coefficients
                return float(solution.loss)
            least = np.fmin(least, solution.loss)
        if least < self.full.deviance + _SAME_LOSS:
            return float(least)
        if not splits:
            raise FitError("A fit along the profile likelihood did not converge.")
        estimate = float(self.full.count.coefficients[self.column])
        near = min(self.done or [estimate], key=lambda other: abs(other - value))
        is_further = abs(value - estimate) > abs(near - estimate)
        if (halfway := self.loss((near + value) / 2, limit, splits - 1)) > limit and is_further:
            return halfway  # The profile is convex, so it only rises from there.
        return self.loss(value, limit, splits - 1)


def _crossing(rise: Callable[[float], float], start: float, step: float) -> float:
    """The root of a function that increases in the direction of `step`, searched from `start`."""
    inside = rise(start) < 0
    near, stride = start, step if inside else -step
    for _ in range(_MAX_DOUBLINGS):
        if (rise(near + stride) < 0) != inside:
            return float(
                scipy.optimize.brentq(rise, near, near + stride, xtol=_ROOT_PRECISION * abs(step))
            )
        near, stride = near + stride, 2 * stride
    return step * np.inf


def _limits(estimates: Estimates, problem: Problem, column: int, z: float) -> tuple[float, float]:
    full, scale = estimates.solution, estimates.statistics.scale
    profile, limit = _Profile(problem, full, column), full.deviance + (z * scale) ** 2
    estimate, error = estimates.coefficients[column], estimates.std_errors[column]

    @cache
    def rise(value: float) -> float:
        return float(np.sqrt(max(profile.loss(value, limit) - full.deviance, 0)) / scale - z)

    if estimates.status[column] == Status.OK:
        low, high = (
            _crossing(rise, estimate + side * z * error, side * error / 8) for side in (-1, 1)
        )
        return low, high
    # The others may be able to separate the rows without it. Otherwise it runs off one way.
    if profile.is_flat():
        return -np.inf, np.inf
    for distance in 2.0 ** np.arange(_MAX_DOUBLINGS):
        below, above = rise(estimate - distance), rise(estimate + distance)
        if abs(below - above) > _CLEAR_RISE:
            end = _crossing(rise, estimate, np.sign(above - below))
            return (-np.inf, end) if below < above else (end, np.inf)
    return -np.inf, np.inf


def check_profile(estimates: Estimates) -> None:
    if (family := estimates.spec.family).for_profile() is None:
        raise UsageError(f"conf_method='profile' is not supported with family={family.name!r}.")
    if estimates.covariance.vcov.is_design:
        raise UsageError("Profile limits need a likelihood, and a survey has none.")
    if estimates.spec.is_shrunk:
        raise UsageError("conf_method='profile' is not supported with s(), (1 | g) or penalty=.")
    if estimates.covariance.vcov.is_robust:
        raise UsageError(
            "Profile limits trust the likelihood, so they cannot use robust errors. Call "
            "with_vcov('model') first."
        )


def profile_limits(estimates: Estimates, dataset: Dataset, conf_level: float) -> Array:
    """Lower and upper limits, a row for each coefficient."""
    check_profile(estimates)
    limits = np.full((len(estimates.status), 2), np.nan)
    if estimates.statistics.scale > 0:
        z, width = cutoff(conf_level), len(limits)

        @cache
        def fitted(at_zero: bool) -> tuple[Estimates, Problem]:
            own = dataset.uncentred() if at_zero else dataset
            problem = problem_of(own, own.source())
            return recoded(
                estimates, own, problem, ModelBased()
            ) if at_zero else estimates, problem.for_loss()

        columns = np.flatnonzero(np.isin(estimates.status, (Status.OK, Status.SEPARATED))).tolist()
        for column in tracked(columns, "Profiling", len(columns)):
            try:
                with np.errstate(all="ignore"):
                    at_zero = estimates.centring_reaches(np.arange(width) == column)
                    limits[column] = _limits(*fitted(at_zero), column, z)
            except FitError as error:
                warn(f"The limits of {estimates.names[column][1].name!r} are null. {error}")
    return limits
