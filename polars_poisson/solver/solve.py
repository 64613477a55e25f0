"""From a problem to its `Solution`: identify the columns, and let the family climb."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver.climbing import Problem, climb_cold
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.newton import PILOT
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.separation import identify, of_span
from polars_poisson.solver.shrinkage.search import solve_shrunk
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.absorbed import solve_absorbed
from polars_poisson.solver.systems.guided import Pilot
from polars_poisson.solver.systems.stacked import identify_stack, sound


def solve(problem: Problem, columns: Sequence[Array] | None = None) -> Solution:
    """Fit the given columns of each design, by default all of them."""
    columns = columns or [np.arange(design.layout.width) for design in problem.designs]
    source, family, design = problem.source, problem.family, problem.designs[0]
    if problem.is_stacked:
        return sound(family.from_scratch(problem, identify_stack(problem, columns)))
    if problem.shrinking:
        return solve_shrunk(problem, columns[0])
    sample = problem.sample()
    pilot = replace(problem, source=sample, precision=PILOT) if sample else None
    if design.layout.absorbed:
        return solve_absorbed(
            problem, columns[0], _without_effects(pilot, columns[0]) if pilot else None
        )
    # Full rank on a sample's event rows rules out aliasing and separation for all rows.
    if pilot and not len(
        (events := span(pilot.source, design, columns[0], Rows(events=True))).dependent
    ):
        rough = family.from_scratch(pilot, [of_span(events), *_later_parts(pilot, columns)])
        if rough.converged and not any((p.aliased | p.separated).any() for p in rough.predictors):
            guided = replace(problem, pilot=Pilot.of(pilot.source, rough))
            solution = rough.family.from_start(guided, rough.predictors)
            if solution.converged:
                return solution
    return family.from_scratch(
        problem, [identify(source, design, columns[0]), *_later_parts(problem, columns)]
    )


def _later_parts(problem: Problem, columns: Sequence[Array]) -> list[Predictor]:
    pairs = zip(problem.designs[1:], columns[1:], strict=True)
    return [of_span(span(problem.source, design, own, Rows())) for design, own in pairs]


def _without_effects(pilot: Problem, columns: Array) -> Array | None:
    """A start for an absorbed fit: the columns' coefficients with the factors ignored."""
    layout = pilot.designs[0].layout
    plain = Design(Layout(layout.terms, layout.sizes))
    events = span(pilot.source, plain, np.union1d([0], columns), Rows(events=True))
    if len(events.dependent) or events.design.derived:
        return None
    rough = climb_cold(pilot, pilot.family.to_start_from(), of_span(events))
    return (
        np.pad(rough.count.coefficients, (0, layout.length - layout.width))
        if rough.converged
        else None
    )
