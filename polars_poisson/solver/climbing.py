"""A problem, and the climb from one start to the nearest maximum of its likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polars_poisson.core.arrays import floats, scaled
from polars_poisson.core.blocks import Block, Resident, Source, Term
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.families import (
    POISSON,
    Family,
)
from polars_poisson.solver.likelihood import Likelihood, cross_tables, joint_matrix
from polars_poisson.solver.linalg import solve_symmetric
from polars_poisson.solver.newton import Ascent, Precision, maximise
from polars_poisson.solver.products import Products
from polars_poisson.solver.rank import reconditioned
from polars_poisson.solver.solution import Predictor, Solution

CONSTANT = Design(Layout([Term((), (), (), np.zeros(1, np.intp))], ()))
ROUGH = Precision(3e-2)
_RECONDITIONINGS = 3
_SMALL_ROWS = 3_000


@dataclass(frozen=True, eq=False)
class Problem:
    """A model to fit. `rate` and `mean` are the pooled events per exposure and per block row."""

    source: Source
    family: str
    designs: tuple[Design, ...]
    rate: float
    mean: float
    precision: Precision

    @property
    def is_small(self) -> bool:
        """Whether passes are so cheap that a search from many starts costs next to nothing."""
        return isinstance(self.source, Resident) and self.source.length <= _SMALL_ROWS

    def sample(self) -> Resident | None:
        return self.source.sample(max(32_768, 300 * self.designs[0].layout.width))


def climb(
    problem: Problem, family: Family, predictors: Sequence[Predictor], limit: int = 100
) -> Solution:
    return climb_with_details(problem, family, predictors, limit)[0]


def climb_with_details(
    problem: Problem, family: Family, predictors: Sequence[Predictor], limit: int
) -> tuple[Solution, Likelihood, Ascent]:
    precision = replace(problem.precision, accept_boundary=not family.has_maximum)
    # Reusing curvature takes more passes, which pays only where curvature dominates a pass.
    costly = isinstance(problem.source, Resident) and problem.source.length > 100_000
    layout = predictors[0].design.layout
    costly &= bool(layout.sheets) or layout.width > 64 or precision.loss_only
    iterations, reuse = 0, precision.change if costly else None
    for attempt in range(_RECONDITIONINGS + 1):
        may_halt = len(predictors) == 1 and attempt < _RECONDITIONINGS
        likelihood = Likelihood(
            problem.source, family, predictors, may_halt=may_halt, reuse_above=reuse
        )
        ascent = maximise(likelihood, likelihood.origin, precision, limit)
        point, predictors = ascent.point, likelihood.moved(ascent.position)
        iterations += int(ascent.iterations)
        if not point.halt:
            break
        design = reconditioned(predictors[0].design, predictors[0].free, point.information)
        predictors = (replace(predictors[0], design=design),)
    loss = max(float(point.loss - (point.decrement if ascent.converged else 0)), 0.0)
    solution = Solution(
        family=family,
        predictors=tuple(predictors),
        information=point.information,
        loss=loss,
        deviance=loss,
        pearson=float(point.pearson),
        converged=bool(ascent.converged),
        iterations=iterations,
    )
    return solution, likelihood, ascent


def working_sums(
    predictor: Predictor, floor: Any, block: Block, products: Products | None = None
) -> tuple[Any, ...]:
    """The weighted regression of log rates on the columns: R's first step."""
    products = products or Products(predictor.design, block)
    mean = floats(block.y) + floor
    response = np.log(mean if block.exposure is None else mean / block.exposure) - floor / mean
    eta = predictor.fitted(products)
    weights = scaled(mean * np.isfinite(eta), block.mass)
    response -= np.nan_to_num(eta, neginf=0)
    return products.transposed(weights * response), cross_tables([products], [weights])


def regression_start(predictor: Predictor, sums: tuple[Any, ...]) -> Predictor:
    score, tables = sums
    solved = solve_symmetric(joint_matrix([predictor], tables), score[..., predictor.free, None])
    return predictor.moved(solved.values[..., 0])


def climb_cold(problem: Problem, predictor: Predictor, family: Family = POISSON) -> Solution:
    """The fit from scratch. Columns that are not free keep their coefficients."""
    coefficients = predictor.coefficients.copy()
    coefficients[predictor.free] = 0
    predictor = replace(predictor, coefficients=coefficients)
    pooled = None
    if not coefficients.any() and has_intercept(predictor):
        pooled = predictor.moved(np.log(problem.rate) * (predictor.free == 0))
    if pooled and problem.mean < 2:  # Small counts say little about their own log rate.
        return climb(problem, family, [pooled])
    kernel = partial(working_sums, predictor, min(0.1, problem.mean / 2))
    sums = problem.source.reduce(kernel, predictor.design.block_rows)
    solution = climb(problem, family, [regression_start(predictor, sums)])
    # The regression can put a far row's mean so high that Newton never gets it down.
    return climb(problem, family, [pooled]) if pooled and not solution.converged else solution


def has_intercept(predictor: Predictor) -> bool:
    return predictor.design.layout.has_constant and 0 in predictor.free[:1]


def _constant_sums(predictor: Predictor, shift: float, block: Block) -> tuple[Any, ...]:
    products, ones = Products(predictor.design, block), np.ones(len(block))
    return products.transposed(shift * ones), cross_tables([products], [ones])


def shifted(source: Source, predictor: Predictor, shift: float) -> Predictor:
    """The predictor moved by a constant, as nearly as its columns allow."""
    if has_intercept(predictor):
        return predictor.moved(shift * (predictor.free == 0))
    return regression_start(predictor, source.reduce(partial(_constant_sums, predictor, shift)))
