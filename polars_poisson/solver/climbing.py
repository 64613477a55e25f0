"""A problem, and the climb from one start to the nearest maximum of its likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from polars_poisson.core.arrays import Array, floats, or_ones, scaled, total
from polars_poisson.core.blocks import Block, Resident, Source, Term
from polars_poisson.core.group_axis import PerGroup, along_rows, revised
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.linalg import solve_symmetric
from polars_poisson.solver.newton import MAX_ITERATIONS, PILOT, Precision, maximise
from polars_poisson.solver.objective import Objective, Ridge, RowModel
from polars_poisson.solver.products import Products
from polars_poisson.solver.rank import reconditioned
from polars_poisson.solver.shrinkage.records import Shrinking
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.dense import (
    WIDE,
    DenseSystem,
    Tables,
    cross_tables,
    joint_matrix,
)
from polars_poisson.solver.systems.guided import GuidedSystem, Pilot

if TYPE_CHECKING:
    from polars_poisson.families.base import Family

_CONSTANT = Design(Layout([Term((), (), (), np.zeros(1, np.intp))], ()))
_RECONDITIONINGS = 3
_SMALL_ROWS = 3_000
# Reusing curvature takes more passes, which pays only for this many rows and columns.
_COSTLY_ROWS, _COSTLY_COLUMNS = 100_000, 64
# Counts with a mean below these say little about their own log rate: in one fit, and in a stack.
_SMALL_MEAN, _SMALL_MEAN_OF_STACK = 2, 20
# A first step that moves a row further than this is no better than none.
_LONGEST_FIRST_STEP = 4
# Fits the means again under a model, or keeps them, and gives rows with those as their exposure.
Refit = Callable[[RowModel | None], Source]


@dataclass(frozen=True, eq=False)
class Problem:
    """A model to fit. `rate` and `mean` are the pooled events per exposure and per block row.

    In a stack, `owned` marks for each design the columns that a group would have alone.
    """

    source: Source
    family: "Family"
    designs: tuple[Design, ...]
    rate: PerGroup
    mean: PerGroup
    precision: Precision
    penalty: Ridge | None = None
    owned: tuple[Array, ...] = ()
    shrinking: Shrinking | None = None
    pilot: Pilot | None = None

    per_group = ("source", "rate", "mean", "owned")

    @property
    def is_stacked(self) -> bool:
        return np.ndim(self.rate) > 0

    @property
    def is_small(self) -> bool:
        """Whether passes are so cheap that a search from many starts costs next to nothing."""
        return self.is_stacked or (
            isinstance(self.source, Resident) and self.source.length <= _SMALL_ROWS
        )

    @property
    def is_pilot(self) -> bool:
        return self.precision is PILOT

    def for_loss(self) -> "Problem":
        return replace(self, precision=replace(self.precision, loss_only=True))

    def sample(self) -> Resident | None:
        return self.source.sample(max(32_768, 300 * self.designs[0].layout.width))


def constant(value: PerGroup, *, free: bool = True) -> Predictor:
    predictor = Predictor.of(_CONSTANT, np.arange(int(free)), np.shape(value))
    return replace(predictor, coefficients=along_rows(value) + 0.0)


def climb(
    problem: Problem, family: RowModel, predictors: Sequence[Predictor], limit: int = MAX_ITERATIONS
) -> Solution:
    """`family` need be a `Family` only if the solution is to describe rows."""
    source, layout = problem.source, predictors[0].design.layout
    precision = replace(problem.precision, accept_boundary=not family.has_maximum)
    is_costly = bool(layout.sheets) or layout.width > _COSTLY_COLUMNS or precision.loss_only
    is_costly &= isinstance(source, Resident) and source.length > _COSTLY_ROWS
    is_costly |= len(layout.dense_columns) > WIDE
    iterations, reuse = 0, precision.change if is_costly else None
    for attempt in range(_RECONDITIONINGS + 1):
        may_halt = len(predictors) == 1 and attempt < _RECONDITIONINGS
        may_halt &= not (problem.is_stacked or problem.penalty)
        system = DenseSystem(
            source, predictors, may_halt=may_halt, reuse_above=reuse, single=problem.is_pilot
        )
        if problem.pilot and not (
            attempt or problem.penalty or precision.rough or precision.loss_only
        ):
            system = GuidedSystem(
                source, predictors, problem.pilot, precision.change, may_halt=may_halt
            )
        ascent = maximise(
            Objective(system, family, problem.penalty), system.origin, precision, limit
        )
        point, predictors = ascent.point, system.moved(ascent.position)
        iterations += ascent.iterations
        if not point.halt:
            break
        design = reconditioned(predictors[0].design, predictors[0].free, point.information)
        predictors = (replace(predictors[0], design=design),)
    # The loss is measured from the saturated Poisson model, which truncated counts can beat.
    loss = point.loss - np.where(ascent.converged, point.decrement, 0)
    return Solution(
        family=cast("Family", family),
        predictors=tuple(predictors),
        information=point.information,
        loss=loss,
        deviance=np.maximum(loss, 0),
        pearson=point.pearson,
        converged=ascent.converged,
        iterations=iterations,
        theta_std_error=loss * np.nan,
        pivot=point.pivot,
        last_step=point.step,
        extents=system.extents,
    )


class Regression(NamedTuple):
    """The sums of a weighted regression on a predictor's columns."""

    right: Array
    tables: Tables

    @classmethod
    def of(cls, products: Products, response: Array | float, weights: Array) -> "Regression":
        return cls(products.transposed(weights * response), cross_tables([products], [weights]))

    def added_to(self, predictor: Predictor) -> Predictor:
        right = predictor.free_part(self.right)[..., None]
        solved = solve_symmetric(joint_matrix([predictor], self.tables), right)
        return predictor.moved(solved.values[..., 0])


def _log_rate_regression(predictor: Predictor, floor: PerGroup, block: Block) -> Regression:
    """R's first step."""
    products, floor = Products(predictor.design, block), along_rows(floor)
    mean, eta = floats(block.y) + floor, predictor.fitted(products)
    response = np.log(mean if block.exposure is None else mean / block.exposure) - floor / mean
    weights = scaled(mean * np.isfinite(eta), block.mass)
    return Regression.of(products, response - np.nan_to_num(eta, neginf=0), weights)


def _from_one_step(predictor: Predictor, block: Block) -> Predictor:
    """For a stack: one step from a constant rate, which needs no logs, then the exact intercept.

    Newton's first step finds the slopes well, but always overshoots the intercept.
    """
    products, events = Products(predictor.design, block), scaled(block.y, block.mass)
    exposure = scaled(or_ones(block.exposure, block.y), block.mass)
    if predictor.directions:
        exposure = exposure * np.isfinite(predictor.fitted(products))
    mean = exposure * along_rows(total(events) / total(exposure))
    step = Regression(products.transposed(events - mean), cross_tables([products], [mean]))
    start = step.added_to(predictor).coefficients
    start *= np.minimum(
        1, _LONGEST_FIRST_STEP / along_rows((np.abs(start) * products.extents()).max(-1))
    )
    start[..., 0] += np.log(total(events) / total(np.exp(products.predict(start)), exposure))
    return replace(predictor, coefficients=start)


def climb_cold(problem: Problem, family: RowModel, predictor: Predictor) -> Solution:
    """The fit from scratch. Columns that are not free keep their coefficients."""
    predictor, source = predictor.at_zero(), problem.source
    can_pool = _has_intercept(predictor) and not predictor.coefficients.any()

    def pooled(problem: Problem, family: RowModel, predictor: Predictor) -> Solution:
        return climb(problem, family, [shifted(problem.source, predictor, np.log(problem.rate))])

    if can_pool and not problem.is_stacked and problem.mean < _SMALL_MEAN:
        return pooled(problem, family, predictor)
    if can_pool and problem.is_stacked and problem.mean.mean() < _SMALL_MEAN_OF_STACK:
        start = source.reduce(partial(_from_one_step, predictor))
    else:
        kernel = partial(_log_rate_regression, predictor, np.minimum(0.1, problem.mean / 2))
        start = source.reduce(kernel, predictor.design.block_rows).added_to(predictor)
    solution = climb(problem, family, [start])
    # The regression can put a far row's mean so high that Newton never gets it down.
    parts = problem, family, predictor
    return revised(solution, ~solution.converged & can_pool, lambda pick: pooled(*pick(parts)))


def _has_intercept(predictor: Predictor) -> bool:
    return predictor.design.layout.has_constant and 0 in predictor.free[:1]


def _constant_regression(predictor: Predictor, shift: PerGroup, block: Block) -> Regression:
    return Regression.of(Products(predictor.design, block), along_rows(shift), block.multiplicity)


def shifted(source: Source, predictor: Predictor, shift: PerGroup) -> Predictor:
    """The predictor moved by a constant, as nearly as its columns allow."""
    if _has_intercept(predictor):
        return predictor.moved(along_rows(shift) * (predictor.free == 0))
    return source.reduce(partial(_constant_regression, predictor, shift)).added_to(predictor)
