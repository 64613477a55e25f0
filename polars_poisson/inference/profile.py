"""Profile-likelihood limits: where the deviance has risen by the square of the normal cutoff."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import scipy

from polars_poisson.core.blocks import Array
from polars_poisson.core.errors import FitError, UsageError, warn
from polars_poisson.core.progress import tracked
from polars_poisson.data.dataset import Dataset
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.refit import for_loss, problem_of, restricted
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.absorbed import solve_absorbed
from polars_poisson.solver.families import NegativeBinomial
from polars_poisson.solver.separation import identify
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.solve import Problem, climb, climb_cold

_MAX_DOUBLINGS = 60


def _refitter(problem: Problem, full: Solution, column: int) -> Callable[[float], Solution]:
    """Fits with one coefficient held at a value. As in `MASS`, theta stays as it is."""
    count, design = full.count, problem.designs[0]
    family = (
        replace(full.family, expected=False)
        if isinstance(full.family, NegativeBinomial)
        else full.family
    )
    others = np.setdiff1d(np.arange(design.layout.width), np.r_[count.aliased, column])
    simple = count.is_regular or design.layout.absorbed
    reduced = count if simple else identify(problem.source, design, others)

    def refit(value: float) -> Solution:
        held = design.spread(np.array([value]), np.array([column]))
        if design.layout.absorbed:
            held[others] = count.coefficients[others]
            return solve_absorbed(problem.source, design, others, problem.precision, held)
        if count.is_regular:
            start = restricted(full, count.free != column, held - count.coefficients)
            if (warm := climb(problem, family, start)).converged:
                return warm
        return climb_cold(
            problem,
            replace(reduced, coefficients=held, free=np.intersect1d(reduced.free, others)),
            family,
        )

    return refit


def _crossing(rise: Callable[[float], float], start: float, step: float) -> float:
    """The root of a function that increases in the direction of `step`, searched from `start`."""
    inside = rise(start) < 0
    near, stride = start, step if inside else -step
    for _ in range(_MAX_DOUBLINGS):
        if (rise(near + stride) < 0) != inside:
            return float(scipy.optimize.brentq(rise, near, near + stride, xtol=1e-8 * abs(step)))
        near, stride = near + stride, 2 * stride
    return step * np.inf


def _limits(estimates: Estimates, problem: Problem, column: int, z: float) -> tuple[float, float]:
    full, scale = estimates.solution, estimates.statistics["scale"]
    refit = _refitter(problem, full, column)
    estimate, error = estimates.coefficients[column], estimates.std_errors[column]

    @cache
    def rise(value: float) -> float:
        solution = refit(value)
        if (
            not solution.converged
            and np.isfinite(solution.loss)
            and solution.loss < full.deviance + (z * scale) ** 2
        ):
            raise FitError("A fit along the profile likelihood did not converge.")
        return float(
            np.sqrt(np.clip(np.nan_to_num(solution.loss - full.deviance, nan=1e300), 0, 1e300))
            / scale
            - z
        )

    if estimates.status[column] == "ok":
        low, high = (
            _crossing(rise, estimate + side * z * error, side * error / 8) for side in (-1, 1)
        )
        return low, high
    # A separated coefficient runs off one way, unless the others can separate the rows without it.
    runs = next((np.sign(d[column]) for d in full.count.directions if d[column]), 0)
    if not runs or (rise(estimate) < 1e-4 - z and rise(estimate - 30 * runs) < 1e-4 - z):
        return -np.inf, np.inf
    limit = _crossing(rise, estimate, -runs)
    return (-np.inf, limit) if runs < 0 else (limit, np.inf)


def check_profile(estimates: Estimates) -> None:
    if estimates.spec.family == "zip":
        raise UsageError("conf_method='profile' is not supported with family='zip'.")
    if estimates.covariance.is_robust:
        raise UsageError(
            "Profile limits trust the likelihood, so they cannot use robust errors. Call "
            "with_vcov('model') first."
        )


def profile_limits(estimates: Estimates, dataset: Dataset, conf_level: float) -> Array:
    """Lower and upper limits, a row for each coefficient."""
    check_profile(estimates)
    limits = np.full((len(estimates.status), 2), np.nan)
    if estimates.statistics["scale"] > 0:
        problem = for_loss(problem_of(dataset, dataset.source()))
        of_column = partial(_limits, estimates, problem, z=cutoff(conf_level))
        columns = np.flatnonzero(np.isin(estimates.status, ("ok", "separated"))).tolist()
        for column in tracked(columns, "Profiling", len(columns)):
            try:
                with np.errstate(all="ignore"):
                    limits[column] = of_column(column)
            except FitError as error:
                warn(f"The limits of {estimates.names[column][1].name!r} are null. {error}")
    return limits
