"""The one objective: a family's loss over some rows, plus any penalty, as a system sums it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.solver.newton import Point
from polars_poisson.solver.solution import Predictor

# Stands for a curvature that is zero in every row, whose products need not be formed.
NO_CURVATURE = np.zeros(())


class RowTerms(NamedTuple):
    """Sums over a block, and per row the derivatives by each linear predictor.

    A `loss` is twice the distance in log-likelihood from the saturated Poisson model, so for the
    Poisson it is the deviance, and it compares across families.
    """

    loss: PerGroup
    pearson: PerGroup
    scores: tuple[Array, ...]
    curvatures: tuple[Array, ...]  # The upper triangle, row by row.

    @classmethod
    def weighted(
        cls,
        loss: PerGroup,
        pearson: PerGroup,
        scores: Sequence[Array],
        curvatures: Sequence[Array],
        mass: Array | None,
    ) -> "RowTerms":
        return cls(
            loss,
            pearson,
            tuple(scaled(s, mass) for s in scores),
            tuple(scaled(c, mass) if c.ndim else c for c in curvatures),
        )


class CurvatureSlopes(NamedTuple):
    """Each row's observed curvature, its two derivatives by the predictor, and one by log theta."""

    curvature: Array
    first: Array
    second: Array
    by_theta: Array | None = None


class RowModel:
    """All that the solver knows of a family."""

    # Whether, once separated rows are gone, the likelihood must have a finite maximum.
    has_maximum: ClassVar[bool] = True

    @abstractmethod
    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms: ...

    def longest_step(self, travelled: Array) -> Array:
        """The most that a step may move a linear predictor after the first."""
        return np.full(travelled.shape, np.inf)


class PenaltyTerms(NamedTuple):
    """What a penalty adds, for each coefficient of its predictor."""

    loss: PerGroup
    score: Array
    curvature: Array


@dataclass(frozen=True)
class Ridge:
    """Adds the first predictor's squared coefficients to the loss, each times its weight.

    A column with a weight must have no part in a derived one.
    """

    weights: Array

    def terms(self, predictor: Predictor) -> PenaltyTerms:
        pull = self.weights * predictor.coefficients
        return PenaltyTerms(np.vecdot(pull, predictor.coefficients), -pull, self.weights)


class Sums(NamedTuple):
    """`weight` is the total curvature. `information` is None where the last one will do."""

    loss: PerGroup
    pearson: PerGroup
    weight: PerGroup
    score: Array
    information: Any


class System(Protocol):
    """Normal equations in one form: dense, stacked, or with absorbed factors.

    A position is a move away from the coefficients that the system's predictors have.
    """

    def moved(self, position: Array) -> tuple[Predictor, ...]: ...
    def sums(self, family: RowModel, position: Array) -> Sums: ...
    def penalised(self, sums: Sums, terms: PenaltyTerms) -> Sums: ...
    def point(self, family: RowModel, position: Array, sums: Sums) -> Point: ...
    def reject(self) -> None:
        """Hear that the last position was no better."""


@dataclass(frozen=True)
class Objective:
    system: System
    family: RowModel
    penalty: Ridge | None = None

    def __call__(self, position: Array, ceiling: PerGroup = np.inf) -> Point:
        sums = self.system.sums(self.family, position)
        if self.penalty:
            terms = self.penalty.terms(self.system.moved(position)[0])
            sums = self.system.penalised(sums._replace(loss=sums.loss + terms.loss), terms)
        if position.ndim == 1 and not (sums.loss <= ceiling and np.isfinite(sums.loss)):
            self.system.reject()
            return Point(sums.loss, position)
        return self.system.point(self.family, position, sums)
