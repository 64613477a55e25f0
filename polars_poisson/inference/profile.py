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
from polars_poisson.inference import joint_profile
from polars_poisson.inference.covariance.base import ModelBased
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.refit import problem_of, recoded, restricted
from polars_poisson.inference.statistics import separated_rows
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.climbing import Problem, climb, climb_cold
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.separation import identify, of_span
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.absorbed import solve_absorbed

_MAX_DOUBLINGS = 60
# A coefficient that drifts has stopped well within this many doublings of where it still matters.
_DRIFT_DOUBLINGS = 8
# A difference in the root of the loss that is more than the precision of the fits.
_CLEAR_RISE = 0.01
_SAME_LOSS, _ROOT_PRECISION = 1e-6, 1e-8
# How often the way to a value may be halved before its fit is given up.
_MAX_SPLITS = 8


def _least_loss(full: Solution) -> float:
    return float(full.deviance if full.family.has_deviance else full.loss)


class _Profile:
    """Fits with one coefficient held at a value. As in `MASS`, negbin's theta stays as it is.

    Far from the estimate, a fit converges only from a good start. So each sets out from the
    nearest ones that are done, and a long way is taken in stages.
    """

    def __init__(self, problem: Problem, full: Solution, column: int) -> None:
        self.family, self.full, self.column = full.family.for_profile(), full, column
        self.problem, self.least = replace(problem, family=self.family), _least_loss(full)
        self.estimates = np.concatenate([p.coefficients for p in full.predictors])
        self.ends = np.cumsum([len(p.coefficients) for p in full.predictors])
        self.part = int(np.searchsorted(self.ends, column, "right"))
        own, place = full.predictors[self.part], column - [0, *self.ends][self.part]
        self.others = np.setdiff1d(np.flatnonzero(~own.aliased), [place])
        if not (own.is_regular or own.design.layout.absorbed):
            design = problem.designs[self.part]
            if self.part == 0 and self.family.is_proportional:
                own = identify(problem.source, design, self.others)
            else:
                own = of_span(
                    span(problem.source, design, self.others, Rows(events=self.part == 0))
                )
        self.reduced = list(full.predictors)
        self.reduced[self.part] = replace(own, free=np.intersect1d(own.free, self.others))
        self.done: dict[float, Array] = {}

    def _at(self, coefficients: Array) -> list[Predictor]:
        pairs = zip(self.reduced, np.split(coefficients, self.ends[:-1]), strict=True)
        return [replace(predictor, coefficients=own) for predictor, own in pairs]

    def _start(self, value: float) -> Array | None:
        """On the line through the two nearest fits."""
        nearest = sorted(self.done, key=lambda other: abs(other - value))[:2]
        if len(nearest) < 2:
            return self.done[nearest[0]].copy() if nearest else None
        (a, first), (b, second) = ((other, self.done[other]) for other in nearest)
        start: Array = first + (second - first) * (value - a) / (b - a)
        return start

    def _attempts(self, value: float) -> Iterator[Solution]:
        problem, is_held = self.problem, np.arange(len(self.estimates)) == self.column
        held = is_held * value
        if (start := self._start(value)) is not None:
            start[self.column] = value
        if problem.designs[0].layout.absorbed:
            for own in (start, held):
                if own is not None:
                    yield solve_absorbed(problem, self.others, own)
            return
        if self.family.modifies_zero:
            near = np.where(is_held, value, self.estimates) if start is None else start
            yield self.family.near(problem, self._at(near))
            yield self.family.from_scratch(problem, self._at(held))
            return
        if self.full.count.is_regular:
            keep = self.full.count.free != self.column
            yield climb(problem, self.family, restricted(self.full, keep, held - self.estimates))
        if start is not None:
            yield climb(problem, self.family, self._at(start))
        yield climb_cold(problem, self.family, self._at(held)[0])

    def is_flat(self) -> bool:
        """Whether the same rows are separated with the coefficient held, so that it is free."""
        if self.part or not self.full.count.directions:
            return False
        solution = next(self._attempts(float(self.estimates[self.column])))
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
                self.done[value] = np.concatenate([p.coefficients for p in solution.predictors])
                return float(solution.loss)
            least = np.fmin(least, solution.loss)
        if least < self.least + _SAME_LOSS:
            return float(least)
        if not splits:
            raise FitError("A fit along the profile likelihood did not converge.")
        estimate = float(self.estimates[self.column])
        near = min(self.done or [estimate], key=lambda other: abs(other - value))
        is_further = abs(value - estimate) > abs(near - estimate)
        if (halfway := self.loss((near + value) / 2, limit, splits - 1)) > limit and is_further:
            return halfway  # The profile is convex, so it only rises from there.
        return self.loss(value, limit, splits - 1)


def _crossing(rise: Callable[[float], float], start: float, step: float, doublings: int) -> float:
    """The root of a function that increases in the direction of `step`, searched from `start`."""
    inside = rise(start) < 0
    near, stride = start, step if inside else -step
    for _ in range(doublings):
        if (rise(near + stride) < 0) != inside:
            return float(
                scipy.optimize.brentq(rise, near, near + stride, xtol=_ROOT_PRECISION * abs(step))
            )
        near, stride = near + stride, 2 * stride
    return step * np.inf


def _limits(estimates: Estimates, problem: Problem, column: int, z: float) -> tuple[float, float]:
    full, scale = estimates.solution, estimates.statistics.scale
    profile, limit = _Profile(problem, full, column), _least_loss(full) + (z * scale) ** 2
    estimate, error = estimates.coefficients[column], estimates.std_errors[column]
    doublings = _MAX_DOUBLINGS if full.family.has_maximum else _DRIFT_DOUBLINGS

    @cache
    def rise(value: float) -> float:
        return float(np.sqrt(max(profile.loss(value, limit) - profile.least, 0)) / scale - z)

    if estimates.status[column] == Status.OK:
        low, high = (
            _crossing(rise, estimate + side * z * error, side * error / 8, doublings + 3)
            for side in (-1, 1)
        )
        return low, high
    # The others may be able to separate the rows without it. Otherwise it runs off one way.
    if profile.is_flat():
        return -np.inf, np.inf
    for distance in 2.0 ** np.arange(doublings):
        below, above = rise(estimate - distance), rise(estimate + distance)
        if abs(below - above) > _CLEAR_RISE:
            end = _crossing(rise, estimate, np.sign(above - below), doublings)
            return (-np.inf, end) if below < above else (end, np.inf)
    return -np.inf, np.inf


def check_profile(estimates: Estimates) -> None:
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

        columns = np.flatnonzero(
            np.isin(estimates.status, (Status.OK, Status.SEPARATED)) & estimates.is_listed
        ).tolist()
        if joint_profile.can_serve(estimates.solution):
            own = np.arange(width)
            plain = [
                k
                for k in columns
                if estimates.status[k] == Status.OK and not estimates.centring_reaches(own == k)
            ]
            source, root = fitted(False)[1].source, z * estimates.statistics.scale
            limits[plain] = joint_profile.joint_limits(
                source, estimates.solution, np.array(plain, int), root
            )
        columns = [k for k in columns if np.isnan(limits[k]).any()]
        for column in tracked(columns, "Profiling", len(columns)):
            try:
                with np.errstate(all="ignore"):
                    at_zero = estimates.centring_reaches(np.arange(width) == column)
                    limits[column] = _limits(*fitted(at_zero), column, z)
            except FitError as error:
                warn(f"The limits of {estimates.names[column][1].name!r} are null. {error}")
    return limits
