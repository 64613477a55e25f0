"""Many small Poisson problems at once: the same loop, along a leading axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, floats, or_ones, scaled, total
from polars_poisson.core.blocks import Block, Resident
from polars_poisson.solver.climbing import regression_start, working_sums
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import POISSON
from polars_poisson.solver.likelihood import Likelihood, block_sums, cross_tables
from polars_poisson.solver.newton import Precision, maximise
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor

# A separated problem's steps stay near one. Few iterations keep its vanishing weights far above
# rounding error, so that it cannot seem to converge.
_ITERATIONS = 12
_SOUND_PIVOT = 1e-7


class Stack(NamedTuple):
    """Results per problem. Those that are not `sound` must be fitted singly."""

    coefficients: Array
    information: Array
    present: Array
    deviance: Array
    pearson: Array
    iterations: Array
    sound: Array


class _StackedLikelihood(Likelihood):
    """Once most problems have stopped moving, only the others are summed again."""

    def __init__(self, predictor: Predictor, products: Products) -> None:
        super().__init__(Resident([]), POISSON, [predictor])
        self.products = products
        self.last: Any = None

    def sums(self, moves: Sequence[Array], curvature: bool) -> tuple[Any, ...]:
        (predictor,), (move,), x = self.predictors, moves, self.products
        moving = np.flatnonzero((move != self.last[0]).any(axis=1)) if self.last else move
        if 2 * len(moving) > len(move):
            found = block_sums(
                POISSON, [predictor], moves, self.extents is None, True, x.block, [x]
            )
        else:
            few = replace(predictor, coefficients=predictor.coefficients[moving])
            x = x.of_problems(moving)
            fresh = block_sums(POISSON, [few], [move[moving]], False, True, x.block, [x])
            found = _updated(self.last[1], moving, fresh)
        self.last = move, found
        return found


def _updated(old: Any, at: Array, new: Any) -> Any:
    if isinstance(new, tuple):
        return tuple(_updated(before, at, after) for before, after in zip(old, new, strict=True))
    if new is None:
        return None
    result = old.copy()
    result[at] = new
    return result


def _flat_start(predictor: Predictor, products: Products, events: Array) -> Predictor:
    """One step from a constant rate, which needs no logs, and then the exact intercept.

    Newton's first step finds the slopes well, but always overshoots the intercept.
    """
    block = products.block
    exposure = scaled(or_ones(block.exposure, block.y), block.mass)
    mean = exposure * (events / total(exposure))[:, None]
    score = products.transposed(scaled(block.y, block.mass) - mean)
    start = regression_start(predictor, (score, cross_tables([products], [mean]))).coefficients
    # A long step is no better than none.
    start *= np.minimum(1, 4 / (np.abs(start) * products.extents()).max(axis=1, keepdims=True))
    start[:, 0] += np.log(events / total(np.exp(products.predict(start)), exposure))
    return replace(predictor, coefficients=np.where(events[:, None] > 0, start, np.nan))


def solve_stack(design: Design, block: Block, own_columns: Array) -> tuple[Stack, Products]:
    """Fit every row of a padded block. `own_columns` marks the columns that each problem has."""
    products, width = Products(design, block), design.layout.width
    if not own_columns.all():
        products.dense *= own_columns[:, design.dense_slots, None]
    predictor = Predictor(design, np.arange(width), np.zeros((len(block), width)), width)
    events = total(floats(block.y), block.mass)
    means = events / total(or_ones(block.mass, block.y))
    if not design.layout.has_constant or means.mean() > 20:
        floor = np.minimum(0.1, means / 2)[:, None] + 1e-300
        predictor = regression_start(predictor, working_sums(predictor, floor, block, products))
    else:
        predictor = _flat_start(predictor, products, events)
    likelihood = _StackedLikelihood(predictor, products)
    ascent = maximise(likelihood, likelihood.origin, Precision(1e-7), _ITERATIONS)
    point = ascent.point
    stack = Stack(
        coefficients=predictor.coefficients + ascent.position,
        information=point.information,
        present=point.information.diagonal(axis1=1, axis2=2) > 0,
        deviance=np.maximum(point.loss - point.decrement, 0),
        pearson=point.pearson,
        iterations=ascent.iterations,
        sound=ascent.converged
        & (point.pivot > _SOUND_PIVOT)
        & (events > 0)
        & (point.change < 1e-6),
    )
    return stack, products
