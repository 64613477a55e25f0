"""The fit without the shrunk terms. Only its columns can be aliased, or separate any rows."""

from dataclasses import replace

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Resident
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.newton import PILOT
from polars_poisson.solver.products import Ray
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.separation import identify, of_span
from polars_poisson.solver.solution import Predictor


def unshrunk_fit(
    problem: Problem, sample: Resident | None, columns: Array, shrunk: Array
) -> tuple[Predictor, float]:
    """A rough fit of `columns` and its theta. The `shrunk` ones are free too, but still at zero."""
    layout = problem.designs[0].layout
    is_wanted = problem.designs[0].marks(columns)
    terms = [term for term in layout.terms if is_wanted[term.columns].any()]
    used = np.sort(np.concatenate([columns[:0], *(term.columns for term in terms)]))
    terms = [replace(term, columns=np.searchsorted(used, term.columns)) for term in terms]
    design, columns = Design(Layout(terms, layout.sizes)), np.searchsorted(used, columns)
    pilot, rough = replace(problem, designs=(design,), precision=PILOT, shrinking=None), None
    if sample and not len((events := span(sample, design, columns, Rows(events=True))).dependent):
        rough = problem.family.from_scratch(replace(pilot, source=sample), [of_span(events)])
    if rough is None or not rough.converged:
        rough = problem.family.from_scratch(pilot, [identify(problem.source, design, columns)])
    count = rough.count if rough.converged else rough.count.at_zero()
    return _widened(count, problem.designs[0], used, shrunk), rough.family.theta


def _widened(own: Predictor, design: Design, used: Array, shrunk: Array) -> Predictor:
    def spread(vector: Array) -> Array:
        return design.spread(vector, used)

    def ray(short: Ray) -> Ray:
        return short._replace(vector=spread(short.vector))

    derived_at = tuple(used[list(own.design.derived_at)].tolist())
    return Predictor(
        design=Design(design.layout, derived_at, tuple(map(spread, own.design.derived))),
        free=np.union1d(used[own.free], shrunk),
        coefficients=spread(own.coefficients),
        rank=own.rank,
        aliased=design.marks(used[own.aliased]),
        separated=design.marks(used[own.separated]),
        directions=tuple(map(ray, own.directions)),
        alias_probe=own.alias_probe and ray(own.alias_probe),
        limit_probe=own.limit_probe and ray(own.limit_probe),
    )
