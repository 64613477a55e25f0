"""The elastic net along a path of strengths, for all rows and for each fold's others at once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, floats, scaled
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.linalg import inverse
from polars_poisson.solver.newton import Point, Precision, maximise
from polars_poisson.solver.objective import RowModel
from polars_poisson.solver.products import Products
from polars_poisson.solver.shrinkage.active_set import minimise
from polars_poisson.solver.shrinkage.records import Shrinkage
from polars_poisson.solver.solution import Predictor
from polars_poisson.solver.systems.dense import Tables, cross_tables, joint_matrix

# A ridge of this share of the lasso moves nothing, but picks the least squares among ties.
_TIE_BREAK = 1e-6
# Shares of the mean weight: the least ridge that rounding leaves room for, and the one that keeps
# a fold's unpenalised coefficients finite.
_LEAST_RIDGE, _FOLD_RIDGE = 1e-11, 1e-8
# Information is stale once any row, or a typical one, has moved this far, or after so many steps.
_STALE_CHANGE, _STALE_TYPICAL, _STALE_STEPS = 0.3, 0.1, 4


class _ModelSums(NamedTuple):
    loss: float
    pearson: float
    score: Array
    tables: Tables | None


def _sums(
    family: RowModel, predictor: Predictor, models: list[tuple[int, Array, bool]], block: Block
) -> tuple[tuple[_ModelSums, ...], Largest]:
    """Each model is the fold that it leaves out, its move, and whether it needs information."""
    products, sums = Products(predictor.design, block), []
    for fold, move, curvature in models:
        rows = block
        if fold >= 0:
            weight = scaled(floats(block.codes[-1] != fold), block.weight)
            rows = replace(block, weight=weight, square=None)
        terms = family.terms(rows, [predictor.fitted(products, move)])
        tables = cross_tables([products], terms.curvatures) if curvature else None
        score = predictor.free_part(products.transposed(terms.scores[0]))
        sums.append(_ModelSums(terms.loss, terms.pearson, score, tables))
    return tuple(sums), Largest(predictor.free_part(products.extents()))


def _held_out(family: RowModel, predictor: Predictor, positions: Array, block: Block) -> Array:
    losses = np.zeros(positions.shape[:2])
    for fold in np.unique(block.codes[-1]).tolist():
        rows = replace(block.take(np.flatnonzero(block.codes[-1] == fold)), square=None)
        products = Products(predictor.design, rows)
        for k, move in enumerate(predictor.design.spread(positions[:, fold], predictor.free)):
            losses[k, fold] = family.terms(rows, [predictor.fitted(products, move)]).loss
    return losses


@dataclass(eq=False)
class _Quadratic:
    """One model's last sums. The `information` is from an earlier position, its `origin`."""

    position: Array
    loss: float = np.nan
    pearson: float = np.nan
    score: Array | None = None
    information: Array | None = None
    origin: Array | None = None
    steps: int = 0
    best: Array | None = None


class Costs(NamedTuple):
    """`sizes` is what each free column is standardised by, and `is_penalised` which count."""

    sizes: Array
    is_penalised: Array
    l1_ratio: float


class Path:
    """The first model has all rows. Each further one lacks a fold, which is a block's last code.

    `weights` holds the total weight of each. Penalised coefficients must start at zero.
    """

    def __init__(
        self,
        source: Source,
        family: RowModel,
        predictor: Predictor,
        costs: Costs,
        weights: Array,
        start: Array | None = None,
    ) -> None:
        self.source, self.family, self.predictor = source, family, predictor
        self.costs, self.weights = costs, weights
        self.models = [
            _Quadratic(np.zeros(len(predictor.free)) if start is None else start) for _ in weights
        ]
        self.extents = np.ones(len(predictor.free))
        self.converged, self.iterations = True, 0

    def _is_stale(self, model: _Quadratic, position: Array) -> bool:
        if model.information is None or model.origin is None or model.steps >= _STALE_STEPS:
            return True
        move, matrix = position - model.origin, model.information
        typical = move @ matrix @ move / (matrix.diagonal() / self.extents**2).max()
        return bool((abs(move) * self.extents).max() > _STALE_CHANGE or typical > _STALE_TYPICAL**2)

    def _update(self, positions: Array, *, exact: bool) -> None:
        wanted = [
            (
                k - 1,
                self.predictor.design.spread(new, self.predictor.free),
                exact or self._is_stale(own, new),
            )
            for k, (own, new) in enumerate(zip(self.models, positions, strict=True))
            if own.score is None or (new != own.position).any()
        ]
        if not wanted:
            return
        kernel = partial(_sums, self.family, self.predictor, wanted)
        found, extents = self.source.reduce(kernel, self.predictor.design.block_rows)
        self.extents = np.where(extents.value > 0, extents.value, 1.0)
        for (fold, *_), sums in zip(wanted, found, strict=True):
            model = self.models[fold + 1]
            model.position, model.score = positions[fold + 1], sums.score
            model.loss, model.pearson, model.steps = sums.loss, sums.pearson, model.steps + 1
            if sums.tables and np.isfinite(sums.loss):
                model.information = joint_matrix([self.predictor], sums.tables)
                model.origin, model.steps = model.position, 0

    def _penalties(self, k: int, strength: float) -> tuple[Array, Array]:
        """For half the loss: the cost of each absolute coefficient, and the ridge."""
        (sizes, is_penalised, l1_ratio), matrix = self.costs, self.models[k].information
        assert matrix is not None
        total, mean = strength * self.weights[k], (matrix.diagonal() / self.extents**2).max()
        ridge = max(total * max(1 - l1_ratio, _TIE_BREAK), _LEAST_RIDGE * mean)
        ridge = np.where(is_penalised, ridge, _FOLD_RIDGE * mean * (k > 0)) * sizes**2
        return total * l1_ratio * sizes * is_penalised, ridge

    def _point(self, strength: float, exact: bool, positions: Array, ceilings: Array) -> Point:
        self._update(positions, exact=exact)
        losses, steps = np.zeros(len(positions)), np.zeros(positions.shape)
        for k, (model, ceiling) in enumerate(np.broadcast(np.array(self.models), ceilings)):
            (costs, ridge), position = self._penalties(k, strength), positions[k]
            losses[k] = model.loss + 2 * costs @ abs(position) + ridge @ position**2
            if losses[k] <= ceiling:
                pull = model.score + model.information @ position
                start = position if model.best is None else model.best
                model.best = minimise(model.information, ridge, pull, costs, start)
                steps[k] = model.best - position
        return Point(losses, steps, change=(abs(steps) * self.extents).max(axis=1, initial=0))

    def strongest(self) -> float:
        """The least strength of a lasso at which every penalised coefficient is zero."""
        self.fit(1e12, 1e-9, exact=True)
        score, (sizes, is_penalised, _) = self.models[0].score, self.costs
        assert score is not None
        pulls = abs(score)[is_penalised] / sizes[is_penalised] / self.weights[0]
        return float(pulls.max(initial=_LEAST_RIDGE))

    def fit(self, strength: float, tolerance: float, *, exact: bool) -> Array:
        """The position of each model. Without `exact`, information is kept while it will do."""
        for model in self.models:
            model.steps = 0
        start = np.array([model.position for model in self.models])
        evaluate = partial(self._point, strength, exact)
        ascent = maximise(evaluate, start, Precision(tolerance, rough=True))
        self.converged &= bool(ascent.converged.all())
        self.iterations = int(ascent.iterations[0])
        return np.array([own.position if own.best is None else own.best for own in self.models])

    def loss(self, position: Array) -> float:
        """Of the first model, at a position near its last."""
        model = self.models[0]
        assert model.information is not None and model.score is not None
        step = position - model.position
        return float(max(model.loss + step @ (model.information @ step - 2 * model.score), 0))

    def held_out(self, positions: Array) -> Array:
        """From the positions at several strengths, the loss of each fold at each."""
        kernel = partial(_held_out, self.family, self.predictor, positions[:, 1:])
        return self.source.reduce(kernel, 4 * self.predictor.design.block_rows)

    def active(self, position: Array, strength: float) -> tuple[Predictor, Array, Shrinkage]:
        """The first model, with only the columns that are not held at zero left free."""
        matrix, keep = self.models[0].information, (position != 0) | ~self.costs.is_penalised
        assert matrix is not None
        ridge = self._penalties(0, strength)[1][keep]
        information = matrix[np.ix_(keep, keep)] + np.diag(ridge)
        edf = float(keep.sum() - ridge @ inverse(information).diagonal())
        predictor = replace(self.predictor.moved(position), free=self.predictor.free[keep])
        return predictor, information, Shrinkage(ridge, edf, edf)
