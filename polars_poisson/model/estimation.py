"""The stages of a fit, joined: solve, summarise, estimate the errors."""

from dataclasses import dataclass, replace

import numpy as np

from polars_poisson.core.blocks import Source
from polars_poisson.core.errors import FitError
from polars_poisson.core.group_axis import leave_alone
from polars_poisson.data.dataset import Dataset, check_events, prepare
from polars_poisson.data.first_pass import FirstPass
from polars_poisson.data.sources import Input
from polars_poisson.data.spec import Spec
from polars_poisson.data.stacks import FitData, StackData
from polars_poisson.formula.centring import uncentring
from polars_poisson.inference.covariance.base import Vcov
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.refit import problem_of
from polars_poisson.inference.statistics import statistics
from polars_poisson.model.penalised import solve_penalised
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.solve import solve


@dataclass(frozen=True)
class Settings:
    """What is asked of a fit beyond its spec."""

    vcov: Vcov
    budget: float


def _solved(data: FitData, source: Source) -> tuple[Problem, Solution]:
    check_events(data.spec, data.totals)
    problem = problem_of(data, source)
    if isinstance(data, Dataset) and data.spec.penalty:
        solution = solve_penalised(data, problem, data.spec.penalty)
    else:
        solution = solve(problem)
    leave_alone(np.logical_not(solution.converged))
    if solution.information is None or not np.isfinite(solution.loss).all():
        raise FitError(
            "The likelihood overflows at every start. "
            "Check the scale of the counts, exposure and offset."
        )
    return problem, replace(solution, last_step=None, extents=None)


def _described(data: FitData, problem: Problem, solution: Solution, vcov: Vcov) -> Estimates:
    found = statistics(data, problem, solution)
    errors = vcov.estimate(solution, data, found)
    return Estimates(
        data.spec, data.encoding, solution, errors, found, data.level_totals, data.dropped
    )


def estimate(
    source: Input, spec: Spec, settings: Settings, first: FirstPass | None = None
) -> tuple[Estimates, Dataset]:
    dataset, blocks = prepare(source, spec, settings.budget, first)
    problem, solution = _solved(dataset, blocks)
    if _centring_moves_aliased(dataset, solution):
        dataset = dataset.uncentred()
        problem, solution = _solved(dataset, dataset.source())
    return _described(dataset, problem, solution, settings.vcov), dataset


def estimate_stack(data: StackData, vcov: Vcov) -> Estimates:
    data.check_levels()
    with np.errstate(all="ignore"):
        return _described(data, *_solved(data, data.source()), vcov)


def _centring_moves_aliased(dataset: Dataset, solution: Solution) -> bool:
    """An aliased column's coefficient is zero, which it must also be about the centres."""
    aliased = np.concatenate([predictor.aliased for predictor in solution.predictors])
    matrix = uncentring(dataset.encoding) if aliased.any() else None
    return matrix is not None and bool(matrix[aliased][:, ~aliased].count_nonzero())


def with_errors(estimates: Estimates, data: FitData | None, vcov: Vcov) -> Estimates:
    assert data is not None
    return replace(
        estimates, covariance=vcov.estimate(estimates.solution, data, estimates.statistics)
    )
