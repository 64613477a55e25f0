"""Normal equations of many rows, with a sample to say how they change between passes.

A pass gives the score exactly. The sample adds what Newton's step misses, and how the information
moves along the step. So far from the maximum a pass needs no curvature, and the last pass need not
be quite at it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Resident, Source
from polars_poisson.solver.linalg import solve_symmetric
from polars_poisson.solver.newton import Point
from polars_poisson.solver.objective import RowModel, Sums
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.dense import DenseSystem

# The share of a change that is left after a step on the sample's information.
_LEFT = 0.15
# So near the maximum, one step on the information of all rows all but reaches it.
_NEAR = 0.12
# A sample whose information is off by more than this share, in any column, is no guide.
_ASTRAY = 0.7
# How many times nearer to the maximum the sample brings the last information: this over that share,
# within limits. Rows that are only a few times the sample's take another pass instead.
_SLACK, _SLACKS, _CHEAP_STRIDE = 5.0, (30.0, 250.0), 10
_MOST_PASSES = 7
# Reading is most of a streamed pass, so it pays to hope that `distance` is this much too high.
_HOPE = 4
# In single precision, rounding grows by a column's variance inflation, and sums must be in range.
_MOST_INFLATION, _SINGLE_RANGE = 100, 1e20


class Pilot(NamedTuple):
    """A sample that has been fitted. `distance` is how far the first step is likely to go."""

    sample: Source
    extents: Array
    distance: float
    is_well_conditioned: bool

    @classmethod
    def of(cls, sample: Source, rough: Solution) -> "Pilot":
        variances, own = np.abs(rough.bread.diagonal()), rough.information.diagonal()
        # The largest of several coefficients' errors is about twice a standard one.
        distance = 2 * np.quantile(np.sqrt(variances) * rough.extents, 0.9)
        is_sound = (
            (own > 1 / _SINGLE_RANGE) & (own < _SINGLE_RANGE) & (variances * own < _MOST_INFLATION)
        )
        return cls(sample, rough.extents, float(distance), bool(is_sound.all()))


class GuidedSystem(DenseSystem):
    """It goes on as a `DenseSystem` if the sample proves unlike the rows, or progress is slow."""

    def __init__(
        self,
        source: Source,
        predictors: Sequence[Predictor],
        pilot: Pilot,
        goal: float,
        *,
        may_halt: bool = False,
    ) -> None:
        """`goal` is the change at which the climb ends."""
        super().__init__(source, predictors, may_halt=may_halt, single=pilot.is_well_conditioned)
        self.guide: DenseSystem | None = DenseSystem(pilot.sample, predictors, single=self.single)
        self.distance, self.goal, self.passes = pilot.distance, goal, 0
        if len(pilot.extents) == len(self.origin):  # A family may have added a parameter since.
            self.extents = pilot.extents
        self.offset: Array | None = None  # What the sample's information lacks.
        # Each column's information over the sample's share.
        self.shares = np.ones(len(self.origin))
        self.slack, self.left = 1.0, _LEFT

    def _needs_curvature(self) -> bool:
        if self.guide is None:
            return True
        hope = 1 if isinstance(self.source, Resident) else _HOPE
        return self.distance < (_NEAR if self.offset is None else hope * self.slack * self.goal)

    def reject(self) -> None:
        if self.guide:
            self.guide, self.extents, self.single = None, None, False

    def point(self, family: RowModel, position: Array, sums: Sums) -> Point:
        self.passes += 1
        if self.guide and (guided := self._guided(self.guide, family, position, sums)):
            return guided
        if self.guide:
            self.reject()
            sums = self.sums(family, position)
        return super().point(family, position, sums)

    def _guided(
        self, guide: DenseSystem, family: RowModel, position: Array, sums: Sums
    ) -> Point | None:
        near, is_exact = guide.sums(family, position), sums.information is not None
        stride = sums.weight / near.weight
        if is_exact:
            self.shares = abs(sums.information.diagonal() / near.information.diagonal()) / stride
        mismatch = abs(1 / self.shares - 1).max()
        if not mismatch < _ASTRAY:
            return None
        scales = np.outer(*[np.sqrt(stride * self.shares)] * 2)
        if is_exact:
            self.offset = sums.information - scales * near.information
        offset = 0.0 if self.offset is None else self.offset
        here = scales * near.information + offset
        first = super().point(family, position, sums._replace(information=here))
        if first.halt or not (first.pivot > 0 and self.passes <= _MOST_PASSES):
            return None
        far = guide.sums(family, position + first.step)
        information = scales * far.information + offset
        missed = far.score - near.score + near.information @ first.step
        score = sums.score - here @ first.step + stride * self.shares * missed
        second = solve_symmetric(information, score[:, None]).values[:, 0]
        if not (np.abs(second) * self.extents).max() <= first.change:
            return None
        if is_exact:  # The sample now errs only about how the information moves.
            self.left = mismatch * first.change
            self.slack = np.clip(_SLACK / mismatch, *_SLACKS) if stride > _CHEAP_STRIDE else 1.0
        self.distance = self.left * first.change
        return replace(
            first,
            step=first.step + second,
            pearson=sums.pearson + stride * (far.pearson - near.pearson),
            information=information,
            is_exact=is_exact,
            slack=self.slack,
        )
