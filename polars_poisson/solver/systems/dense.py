"""Normal equations as one dense matrix, or as one for each group of a stack."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.group_axis import PerGroup, along_rows, revised
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.linalg import solver_of
from polars_poisson.solver.newton import Point
from polars_poisson.solver.objective import PenaltyTerms, RowModel, Sums
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.solution import Predictor, free_part, free_slices, within_active

Tables = tuple[tuple[Array, ...], ...]

# Below this pivot a Newton step has lost more than half its digits.
LOST_PIVOT = 1e-8
# Old information is kept while each step shrinks by this factor, and no pivot is below the second.
_BRISK_RATE, _STEADY_PIVOT = 0.05, 1e-5
# With so many columns a pass with curvature costs ten without, and a slower rate will do.
WIDE, _STEADY_RATE = 500, 0.8


def cross_tables(
    products: Sequence[Products], weights: Sequence[Array], *, single: bool = False
) -> Tables:
    """Tables for every pair of predictors, given the upper triangle of the row weights."""
    pairs = combinations_with_replacement(products, 2)
    return tuple(
        a.cross(b, weight, single=single) if weight.ndim else ()
        for (a, b), weight in zip(pairs, weights, strict=True)
    )


def joint_matrix(predictors: Sequence[Predictor], tables: Tables) -> Array:
    """Summed `cross_tables` as one matrix over the free columns of all predictors."""
    count, blocks = len(predictors), {}
    for (i, j), table in zip(combinations_with_replacement(range(count), 2), tables, strict=True):
        a, b = predictors[i], predictors[j]
        if table:
            block = assemble(table, a.design, None if i == j else b.design)
        else:
            block = np.zeros((*a.coefficients.shape[:-1], len(a.free), len(b.free)))
        if block.shape[-2:] != (len(a.free), len(b.free)):
            block = block[..., a.free[:, None], b.free]
        blocks[j, i], blocks[i, j] = block.swapaxes(-1, -2), block
    grid = [[blocks[i, j] for j in range(count)] for i in range(count)]
    return within_active(predictors, grid[0][0] if count == 1 else np.block(grid))


class _BlockSums(NamedTuple):
    loss: PerGroup
    pearson: PerGroup
    weight: PerGroup
    scores: tuple[Array, ...]
    tables: Tables | None
    extents: tuple[Largest, ...] | None


def _block_sums(
    family: RowModel,
    predictors: Sequence[Predictor],
    moves: Sequence[Array],
    measure: bool,
    curvature: bool,
    single: bool,
    block: Block,
) -> _BlockSums:
    products = [Products(predictor.design, block) for predictor in predictors]
    etas = [p.fitted(x, move) for p, x, move in zip(predictors, products, moves, strict=True)]
    terms = family.terms(block, etas)
    return _BlockSums(
        loss=terms.loss,
        pearson=terms.pearson,
        weight=total(terms.curvatures[0]),
        scores=tuple(x.transposed(score) for x, score in zip(products, terms.scores, strict=True)),
        tables=cross_tables(products, terms.curvatures, single=single) if curvature else None,
        extents=tuple(Largest(x.extents()) for x in products) if measure else None,
    )


class DenseSystem:
    """Positions are in free solver coordinates.

    While steps are short but above `reuse_above`, they reuse the last information matrix.
    `single` is that of `Products.cross`.
    """

    def __init__(
        self,
        source: Source,
        predictors: Sequence[Predictor],
        *,
        may_halt: bool = False,
        reuse_above: float | None = None,
        single: bool = False,
    ) -> None:
        self.source, self.predictors = source, predictors
        self.may_halt, self.reuse_above, self.single = may_halt, reuse_above, single
        self.history: list[Point] = []
        self.slices = free_slices(predictors)
        self.origin = np.zeros((*predictors[0].coefficients.shape[:-1], self.slices[-1].stop))
        self.extents: PerGroup = None
        self._last: tuple[Array, Sums] | None = None

    def moved(self, position: Array) -> tuple[Predictor, ...]:
        pairs = zip(self.predictors, self.slices, strict=True)
        return tuple(predictor.moved(position[..., part]) for predictor, part in pairs)

    def _needs_curvature(self) -> bool:
        """Whether the last information matrix will no longer do. The final step needs its own."""
        if self.reuse_above is None or not self.history:
            return True
        last = self.history[-1]
        # Fresh steps converge quadratically, and the others at a steady rate.
        rate = last.change / 2 if last.is_exact else 2 * last.change / self.history[-2].change
        is_wide = len(self.predictors[0].design.dense_slots) > WIDE
        return bool(
            (rate > _STEADY_RATE and not last.is_exact if is_wide else rate > _BRISK_RATE)
            or rate * last.change < (2 - is_wide) * self.reuse_above
            or last.pivot < _STEADY_PIVOT
        )

    def _summed(
        self, source: Source, family: RowModel, predictors: Sequence[Predictor], position: Array
    ) -> Sums:
        pairs = zip(predictors, self.slices, strict=True)
        moves = [p.design.spread(position[..., part], p.free) for p, part in pairs]
        kernel = partial(
            _block_sums,
            family,
            predictors,
            moves,
            self.extents is None,
            self._needs_curvature(),
            self.single,
        )
        sums = source.reduce(kernel, predictors[0].design.block_rows)
        if sums.extents:
            self.extents = free_part(predictors, [own.value for own in sums.extents])
        information = joint_matrix(predictors, sums.tables) if sums.tables else None
        return Sums(
            sums.loss, sums.pearson, sums.weight, free_part(predictors, sums.scores), information
        )

    def sums(self, family: RowModel, position: Array) -> Sums:
        """Once most groups of a stack have stopped moving, only the others are summed again."""
        parts = self.source, family, self.predictors, position
        if self._last and 2 * (moving := (position != self._last[0]).any(axis=1)).sum() <= len(
            position
        ):
            sums = revised(self._last[1], moving, lambda pick: self._summed(*pick(parts)))
        else:
            sums = self._summed(*parts)
        self._last = (position, sums) if position.ndim > 1 else None
        return sums

    def penalised(self, sums: Sums, terms: PenaltyTerms) -> Sums:
        count, score = self.predictors[0], sums.score.copy()
        first = np.arange(len(count.free))
        score[..., first] += count.free_part(terms.score)
        if (information := sums.information) is not None:
            information = information.copy()
            information[..., first, first] += count.free_part(terms.curvature)
        return sums._replace(score=score, information=information)

    def reject(self) -> None:
        self.history = []

    def point(self, family: RowModel, position: Array, sums: Sums) -> Point:
        is_exact = sums.information is not None
        information = sums.information if is_exact else self.history[-1].information
        if is_exact:
            self._solve = solver_of(information)
        solved = self._solve(sums.score[..., None])
        step = solved.values[..., 0]
        changes, overreach = np.abs(step) * self.extents, 1.0
        if len(self.slices) > 1:
            later = np.s_[..., self.slices[0].stop :]
            travelled = (np.abs(position) * self.extents)[later].max(axis=-1, initial=0)
            overreach = np.maximum(
                changes[later].max(axis=-1, initial=0) / family.longest_step(travelled), 1
            )
        point = Point(
            loss=sums.loss,
            step=step / along_rows(overreach),
            decrement=np.vecdot(sums.score, step),
            change=changes.max(axis=-1, initial=0) / overreach,
            weight=sums.weight,
            pivot=solved.pivot,
            pearson=sums.pearson,
            information=information,
            halt=self.may_halt and solved.pivot < LOST_PIVOT,
            is_exact=is_exact,
        )
        self.history = [*self.history[-1:], point]
        return point
