"""The likelihood of a model with dense normal equations, summed over blocks."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from polars_poisson.core.arrays import Array, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.families import Family
from polars_poisson.solver.linalg import solve_symmetric
from polars_poisson.solver.newton import Point
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.solution import Predictor

# Below this pivot a Newton step has lost more than half its digits.
LOST_PIVOT = 1e-8


def cross_tables(products: Sequence[Products], weights: Sequence[Array]) -> tuple[Any, ...]:
    """Tables for every pair of predictors, given the upper triangle of the row weights."""
    pairs = combinations_with_replacement(products, 2)
    return tuple(a.cross(b, weight) for (a, b), weight in zip(pairs, weights, strict=True))


def joint_matrix(predictors: Sequence[Predictor], tables: Sequence[Any]) -> Array:
    """Summed `cross_tables` as one matrix over the free columns of all predictors."""
    count = len(predictors)
    grid: list[list[Any]] = [[None] * count for _ in predictors]
    for (i, j), table in zip(combinations_with_replacement(range(count), 2), tables, strict=True):
        a, b = predictors[i], predictors[j]
        block = assemble(table, a.design, None if i == j else b.design)
        if block.shape[-2:] != (len(a.free), len(b.free)):
            block = block[..., a.free[:, None], b.free]
        grid[j][i], grid[i][j] = block.swapaxes(-1, -2), block
    joint: Array = grid[0][0] if count == 1 else np.block(grid)
    return joint


def free_part(predictors: Sequence[Predictor], vectors: Sequence[Array]) -> Array:
    pairs = zip(predictors, vectors, strict=True)
    return np.concatenate([vector[..., predictor.free] for predictor, vector in pairs], axis=-1)


def free_slices(predictors: Sequence[Predictor]) -> list[slice]:
    ends = accumulate((len(predictor.free) for predictor in predictors), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def block_sums(
    family: Family,
    predictors: Sequence[Predictor],
    moves: Sequence[Array],
    measure: bool,
    curvature: bool,
    block: Block,
    products: Sequence[Products] | None = None,
) -> tuple[Any, ...]:
    products = products or [Products(predictor.design, block) for predictor in predictors]
    etas = [p.fitted(x, move) for p, x, move in zip(predictors, products, moves, strict=True)]
    terms = family.terms(block, etas)
    scores = tuple(x.transposed(score) for x, score in zip(products, terms.scores, strict=True))
    extents = tuple(Largest(x.extents()) for x in products) if measure else None
    tables = cross_tables(products, terms.curvatures) if curvature else None
    return terms.loss, terms.pearson, total(terms.curvatures[0]), scores, tables, extents


class Likelihood:
    """Evaluates moves, in free solver coordinates, away from the predictors' coefficients.

    While steps are short but above `reuse_above`, they reuse the last information matrix.
    """

    def __init__(
        self,
        source: Source,
        family: Family,
        predictors: Sequence[Predictor],
        *,
        may_halt: bool = False,
        reuse_above: float | None = None,
    ) -> None:
        self.source, self.family, self.predictors = source, family, predictors
        self.may_halt, self.reuse_above = may_halt, reuse_above
        self.history: list[Point] = []
        self.slices = free_slices(predictors)
        self.extents: Any = None

    @property
    def origin(self) -> Array:
        return np.zeros((*self.predictors[0].coefficients.shape[:-1], self.slices[-1].stop))

    def moved(self, position: Array) -> tuple[Predictor, ...]:
        pairs = zip(self.predictors, self.slices, strict=True)
        return tuple(predictor.moved(position[..., part]) for predictor, part in pairs)

    def sums(self, moves: Sequence[Array], curvature: bool) -> tuple[Any, ...]:
        measure = self.extents is None
        kernel = partial(block_sums, self.family, self.predictors, moves, measure, curvature)
        return self.source.reduce(kernel, self.predictors[0].design.block_rows)

    def _needs_curvature(self) -> bool:
        """Whether the last information matrix will no longer do. The final step needs its own."""
        if self.reuse_above is None or not self.history:
            return True
        last = self.history[-1]
        # Fresh steps converge quadratically, and the others at a steady rate.
        rate = last.change / 2 if last.is_exact else 2 * last.change / self.history[-2].change
        return bool(rate > 0.05 or rate * last.change < 2 * self.reuse_above or last.pivot < 1e-5)

    def __call__(self, position: Array, ceiling: Any = np.inf) -> Point:
        pairs = zip(self.predictors, self.slices, strict=True)
        moves = [p.design.spread(position[..., part], p.free) for p, part in pairs]
        loss, pearson, weight, scores, tables, extents = self.sums(moves, self._needs_curvature())
        if extents:
            self.extents = free_part(self.predictors, [extent.value for extent in extents])
        if position.ndim == 1 and not (loss <= ceiling and np.isfinite(loss)):
            self.history = []
            return Point(loss, position)
        score = free_part(self.predictors, scores)
        information = (
            joint_matrix(self.predictors, tables) if tables else self.history[-1].information
        )
        solved = solve_symmetric(information, score[..., None])
        step = solved.values[..., 0]
        decrement, changes = np.vecdot(score, step), np.abs(step) * self.extents
        later = np.s_[..., self.slices[0].stop :]
        travelled = (np.abs(position) * self.extents)[later].max(initial=0)
        overreach = changes[later].max(initial=0) / self.family.longest_step(travelled)
        point = Point(
            loss=loss,
            step=step / overreach if overreach > 1 else step,
            decrement=decrement,
            change=changes.max(axis=-1, initial=0) / (overreach if overreach > 1 else 1),
            weight=weight,
            pivot=solved.pivot,
            pearson=pearson,
            information=information,
            halt=self.may_halt and solved.pivot < LOST_PIVOT,
            is_exact=tables is not None,
        )
        self.history = [*self.history[-1:], point]
        return point
