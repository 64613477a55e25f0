"""From a design and a family to a `Solution`: identify, start, maximise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver import negbin, zero_inflated
from polars_poisson.solver.climbing import ROUGH, Problem, climb, climb_cold
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.families import POISSON
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.separation import identify, of_span
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.absorbed import solve_absorbed


def solve(problem: Problem, columns: Sequence[Array] | None = None) -> Solution:
    """Fit the given columns of each design, by default all of them."""
    columns = columns or [np.arange(design.layout.width) for design in problem.designs]
    source, design = problem.source, problem.designs[0]
    sample = problem.sample()
    if design.layout.absorbed:
        start = _without_effects(replace(problem, source=sample), columns[0]) if sample else None
        return solve_absorbed(source, design, columns[0], problem.precision, start)
    # Full rank on a sample's event rows rules out aliasing and separation for all rows.
    found = span(sample, design, columns[0], Rows(events=True)) if sample else None
    if sample and found and not len(found.dependent):
        pilot = replace(problem, source=sample, precision=ROUGH)
        rough = _from_scratch(pilot, of_span(found), columns)
        if rough.converged and not any(len(p.aliased) + len(p.separated) for p in rough.predictors):
            solution = resume(problem, rough, rough.predictors)
            if solution.converged:
                return solution
    return _from_scratch(problem, identify(source, design, columns[0]), columns)


def _without_effects(pilot: Problem, columns: Array) -> Array | None:
    """A start for an absorbed fit: the columns' coefficients with the factors ignored."""
    layout = pilot.designs[0].layout
    found = span(
        pilot.source,
        Design(Layout(layout.terms, layout.sizes)),
        np.union1d([0], columns),
        Rows(events=True),
    )
    if len(found.dependent) or found.design.derived:
        return None
    rough = climb_cold(replace(pilot, precision=ROUGH), of_span(found))
    return (
        np.pad(rough.count.coefficients, (0, layout.length - layout.width))
        if rough.converged
        else None
    )


def _from_scratch(problem: Problem, count: Predictor, columns: Sequence[Array]) -> Solution:
    if problem.family == "zip":
        zero = of_span(span(problem.source, problem.designs[1], columns[1], Rows()))
        return zero_inflated.from_scratch(problem, count, zero)
    poisson = climb_cold(problem, count)
    return negbin.from_poisson(problem, poisson) if problem.family == "negbin" else poisson


def resume(problem: Problem, like: Solution, predictors: Sequence[Predictor]) -> Solution:
    """Fit from identified predictors that are near the answer, and from `like`'s theta."""
    if problem.family == "zip":
        return zero_inflated.from_start(problem, predictors)
    if np.isfinite(like.theta) and (near := negbin.from_start(problem, predictors[0], like.theta)):
        return near
    poisson = climb(problem, POISSON, predictors)
    poisson = poisson if poisson.converged else climb_cold(problem, predictors[0])
    return negbin.from_poisson(problem, poisson) if problem.family == "negbin" else poisson
