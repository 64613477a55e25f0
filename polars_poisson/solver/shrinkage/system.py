"""Normal equations with a ridge. A position holds the free columns, then the lead's effects."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.linalg import cholesky, inverse_of_factor
from polars_poisson.solver.newton import Point
from polars_poisson.solver.objective import PenaltyTerms, RowModel, Sums
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.shrinkage.links import LevelCovariance, Links, Places
from polars_poisson.solver.solution import Predictor

# The share of each diagonal entry that is added if rounding has made a matrix indefinite.
_JITTER = 1e-11
# Sums that are scaled by more than this, in logs, lose digits.
_LONGEST_SHIFT = 5.0


class Tables(NamedTuple):
    """X'WX of one block or of all: among the columns, from the lead to them, and of the lead."""

    columns: tuple[Array, ...]
    links: Links
    totals: Array


class Reader:
    """One block at one position."""

    def __init__(self, predictor: Predictor, places: Places, move: Array, block: Block) -> None:
        self.free, self.places, layout = predictor.free, places, predictor.design.layout
        self.products = Products(predictor.design, block)
        self.eta = predictor.fitted(self.products, move)
        levels = self.products.levels
        self.lead = Scatter(levels[0], layout.length - layout.width) if levels else None

    def transposed(self, vector: Array) -> Array:
        by_level = [self.lead(vector)] if self.lead else []
        return np.concatenate([self.products.transposed(vector)[self.free], *by_level])

    def by_level(self, weights: Array) -> tuple[Links, Array]:
        if self.lead is None:
            return Links(len(self.free), np.zeros(0, int), np.zeros((0, 0))), np.zeros(0)
        return self.places.links(self.products, self.lead, weights), self.lead(weights)

    def tables(self, weights: Array) -> Tables:
        return Tables(self.products.cross(self.products, weights), *self.by_level(weights))


class ThetaSums(NamedTuple):
    """By log theta: the score, the curvature, and the curvature shared with each coefficient."""

    score: float
    curvature: float
    shared: Array


class _BlockSums(NamedTuple):
    loss: float
    pearson: float
    score: Array
    tables: Tables
    theta: ThetaSums | None
    extents: Largest | None


def _block_sums(
    family: RowModel, predictor: Predictor, places: Places, move: Array, measure: bool, block: Block
) -> _BlockSums:
    reader = Reader(predictor, places, move, block)
    loss, pearson, scores, curvatures = family.terms(block, [reader.eta])
    theta = None
    if len(scores) > 1:
        theta = ThetaSums(total(scores[1]), total(curvatures[2]), reader.transposed(curvatures[1]))
    extents = Largest(reader.products.extents()) if measure else None
    return _BlockSums(
        loss, pearson, reader.transposed(scores[0]), reader.tables(curvatures[0]), theta, extents
    )


@dataclass(frozen=True, eq=False)
class Information:
    """What the rows say at one position, without any penalty.

    `drift` is how far the lead has been `shifted` since `matrix` and `pearson` were summed.
    """

    position: Array
    loss: float
    pearson: float
    score: Array
    matrix: Array
    links: Links
    totals: Array
    theta: ThetaSums | None
    drift: float = 0.0
    _reduced: dict[float, Array] = field(default_factory=dict)

    def shifted(self, position: Array) -> "Information":
        """For Poisson rows, where only the lead has moved: that scales each level's sums."""
        move = (position - self.position)[len(self.matrix) :]
        rises = self.totals * np.expm1(move)
        events = self.score[len(self.matrix) :] + self.totals
        between = np.divide(np.expm1(move), self.totals, np.zeros(len(move)), where=self.totals > 0)
        return Information(
            position=position,
            loss=self.loss + 2 * (rises - events * move).sum(),
            pearson=self.pearson,
            score=self.score - np.r_[self.links.transposed(np.expm1(move)), rises],
            matrix=self.matrix + self.links.gram(between),
            links=self.links.scaled(np.exp(move)),
            totals=self.totals + rises,
            theta=None,
            drift=np.abs(move).max(),
        )

    @property
    def diagonal(self) -> Array:
        return np.concatenate([self.matrix.diagonal(), self.totals])

    def times(self, vector: Array) -> Array:
        columns, lead = np.split(vector, [len(self.matrix)])
        upper = self.matrix @ columns + self.links.transposed(lead)
        return np.concatenate([upper, self.links.times(columns) + self.totals * lead])

    def reduced(self, precision: float) -> Array:
        """The matrix once a lead of this precision is eliminated."""
        if precision not in self._reduced:
            self._reduced.clear()
            self._reduced[precision] = self.matrix - self.links.gram(1 / (self.totals + precision))
        return self._reduced[precision]


@dataclass(frozen=True, eq=False)
class Curvature:
    """The information plus a ridge, as equations for the lead and for the `inner` columns."""

    information: Information
    ridge: Array
    inner: Array

    @property
    def width(self) -> int:
        return len(self.information.matrix)

    @cached_property
    def noise(self) -> Array:
        return np.asarray(1 / (self.information.totals + self.ridge[self.width :]))

    @cached_property
    def reduced(self) -> Array:
        matrix = self.information.reduced(self.ridge[-1] if len(self.noise) else 0.0)
        return np.asarray(matrix + np.diag(self.ridge[: self.width]))

    @cached_property
    def _factor(self) -> Array:
        matrix = self.reduced
        if len(self.inner) < self.width:
            matrix = matrix[np.ix_(self.inner, self.inner)]
        if (factor := cholesky(matrix)) is None:
            factor = cholesky(matrix + _JITTER * np.diag(self.information.diagonal[self.inner]))
        # LAPACK would copy any other order at each solve.
        return np.asfortranarray(matrix * np.nan if factor is None else factor)

    @property
    def log_determinant(self) -> float:
        return float(2 * np.log(self._factor.diagonal()).sum() - np.log(self.noise).sum())

    @cached_property
    def covariance(self) -> Array:
        """Of the inner columns given the others, which have zeros."""
        inverse = inverse_of_factor(self._factor)
        if len(self.inner) == self.width:
            return inverse
        covariance = np.zeros((self.width, self.width))
        covariance[np.ix_(self.inner, self.inner)] = inverse
        return covariance

    @cached_property
    def levels(self) -> LevelCovariance:
        regression = self.information.links.scaled(self.noise)
        return LevelCovariance(regression, self.noise, np.zeros((0, self.width)))

    def freedom(self) -> Array:
        """The effective degrees of freedom of each inner column, and last of the lead."""
        information, lead = self.information, 0.0
        if len(self.noise):
            lead = float(information.totals @ self.noise)
            if len(self.inner):
                shared = np.vdot(self.covariance, information.links.gram(self.noise**2))
                lead -= self.ridge[-1] * shared
        return np.append(1 - self.ridge[: self.width] * self.covariance.diagonal(), lead)

    def solve(self, right: Array) -> Array:
        """The columns that are not inner stay at zero."""
        links, lead, columns = self.information.links, right[self.width :], np.zeros(self.width)
        if len(self.inner):
            rest = (right[: self.width] - links.transposed(lead * self.noise))[self.inner]
            columns[self.inner] = scipy.linalg.lapack.dpotrs(self._factor, rest, lower=True)[0]
            lead = lead - links.times(columns)
        return np.concatenate([columns, lead * self.noise])


class ShrunkSystem:
    """Steps move the lead and the `inner` columns. The sums of the last position are kept."""

    def __init__(self, source: Source, predictor: Predictor) -> None:
        self.source, self.predictor, design = source, predictor, predictor.design
        self.inner = np.arange(len(predictor.free))
        self.slots = np.r_[predictor.free, design.layout.width : design.layout.length]
        self.n_levels = len(self.slots) - len(self.inner)
        self.places = Places.of(design, predictor.free if self.n_levels else self.inner[:0])
        # Each block makes tables over all levels.
        self.block_rows = max(design.block_rows, 2 * self.n_levels)
        self.may_shift = False
        self.extents: Array | None = None
        self._last: tuple[object, Information] | None = None

    def move(self, position: Array) -> Array:
        return self.predictor.design.spread(position, self.slots)

    def moved(self, position: Array) -> tuple[Predictor]:
        move = self.predictor.design.to_model(self.move(position))
        return (replace(self.predictor, coefficients=self.predictor.coefficients + move),)

    def matrix(self, tables: Tables) -> Array:
        matrix, free = assemble(tables.columns, self.predictor.design), self.predictor.free
        return matrix if len(matrix) == len(free) else matrix[np.ix_(free, free)]

    def information(self, family: RowModel, position: Array) -> Information:
        if self._last and self._last[0] == family:
            last, width = self._last[1], len(self.predictor.free)
            if np.array_equal(last.position, position):
                return last
            is_near = np.abs(position - last.position).max() < _LONGEST_SHIFT
            if self.may_shift and is_near and (last.position == position)[:width].all():
                return last.shifted(position)
        return self.summed(family, position)

    def summed(self, family: RowModel, position: Array) -> Information:
        self._last = None
        parts = family, self.predictor, self.places, self.move(position), self.extents is None
        sums = self.source.reduce(partial(_block_sums, *parts), self.block_rows)
        if sums.extents:
            self.extents = np.r_[sums.extents.value[self.predictor.free], np.ones(self.n_levels)]
        tables = self.matrix(sums.tables), sums.tables.links, sums.tables.totals
        found = Information(position, sums.loss, sums.pearson, sums.score, *tables, sums.theta)
        self._last = family, found
        return found

    def sums(self, family: RowModel, position: Array) -> Sums:
        found = self.information(family, position)
        return Sums(found.loss, found.pearson, 0.0, found.score, found)

    def penalised(self, sums: Sums, terms: PenaltyTerms) -> Sums:
        curvature = Curvature(sums.information, terms.curvature[self.slots], self.inner)
        return sums._replace(score=sums.score + terms.score[self.slots], information=curvature)

    def reject(self) -> None:
        """Every position has information of its own."""

    def point(self, family: RowModel, position: Array, sums: Sums) -> Point:
        step = sums.information.solve(sums.score)
        return Point(
            loss=sums.loss,
            step=step,
            decrement=abs(sums.score @ step),
            change=(np.abs(step) * self.extents).max(),
            information=sums.information,
        )
