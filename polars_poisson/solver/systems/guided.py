"""Normal equations of many rows, with a sample to say how they change between passes.

A pass gives the score exactly. The sample adds what Newton's step misses, and how the information
moves along the step. So far from the maximum a pass needs no curvature, and the last pass need not
be quite at it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Source
from polars_poisson.solver.linalg import solve_symmetric
from polars_poisson.solver.newton import Point
from polars_poisson.solver.objective import RowModel, Sums
from polars_poisson.solver.solution import Predictor
from polars_poisson.solver.systems.dense import DenseSystem

# The share of a change that is left after a step on the sample's information, and about the share
# of its square that is left after a step on that of all rows.
_LEFT = 0.15
# So near the maximum, one step on the information of all rows all but reaches it.
_NEAR = 0.04
# A sample whose information is off by more than this share, in any column, is no guide.
_ASTRAY = 0.7
# How many times nearer to the maximum the sample brings the last information.
_SLACK = 25.0
_MOST_PASSES = 7


class GuidedSystem(DenseSystem):
    """It goes on as a `DenseSystem` if the sample proves unlike the rows, or progress is slow."""

    def __init__(
        self,
        source: Source,
        predictors: Sequence[Predictor],
        sample: Source,
        distance: float,
        *,
        may_halt: bool = False,
    ) -> None:
        """`distance` is the change that the first step is expected to make."""
        super().__init__(source, predictors, may_halt=may_halt)
        self.guide: DenseSystem | None = DenseSystem(sample, predictors)
        self.distance, self.passes = distance, 0
        self.offset: Array | None = None  # What the sample's information lacks.

    def _needs_curvature(self) -> bool:
        if self.guide is None:
            return True
        is_final = self.distance < _NEAR**2 * _LEFT / 3
        return is_final or (self.distance < 2 * _NEAR and self.offset is None)

    def reject(self) -> None:
        self.guide = None

    def point(self, family: RowModel, position: Array, sums: Sums) -> Point:
        self.passes += 1
        if self.guide and (guided := self._guided(self.guide, family, position, sums)):
            return guided
        self.guide = None
        if sums.information is None:
            sums = self.sums(family, position)
        return super().point(family, position, sums)

    def _guided(
        self, guide: DenseSystem, family: RowModel, position: Array, sums: Sums
    ) -> Point | None:
        near, is_exact = guide.sums(family, position), sums.information is not None
        stride = sums.weight / near.weight
        if is_exact:
            self.offset = sums.information - stride * near.information
            if not (abs(self.offset.diagonal()) < _ASTRAY * sums.information.diagonal()).all():
                return None
        offset = np.zeros_like(near.information) if self.offset is None else self.offset
        first = super().point(
            family, position, sums._replace(information=stride * near.information + offset)
        )
        if first.halt or not (first.pivot > 0 and self.passes <= _MOST_PASSES):
            return None
        far = guide.sums(family, position + first.step)
        information = stride * far.information + offset
        score = sums.score + stride * (far.score - near.score) - offset @ first.step
        second = solve_symmetric(information, score[:, None]).values[:, 0]
        if not (np.abs(second) * self.extents).max() <= first.change:
            return None
        self.distance = _LEFT * first.change * (min(first.change / 2, 1) if is_exact else 1)
        if self.offset is not None and not is_exact:
            self.distance *= _LEFT
        return replace(
            first,
            step=first.step + second,
            pearson=sums.pearson + stride * (far.pearson - near.pearson),
            information=information,
            is_exact=is_exact,
            slack=_SLACK,
        )
