"""Poisson models with absorbed factors: the same Newton loop, with a step from `LevelSystem`.

The design's first column is the constant. It helps to condition the others, and is never free.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polars_poisson.core.blocks import (
    Array,
    Block,
    Resident,
    Scatter,
    Source,
    floats,
    join_blocks,
    or_ones,
    scaled,
    total,
)
from polars_poisson.core.parallel import Largest, each, fold
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import POISSON, count_mean
from polars_poisson.solver.level_graph import Connections, connections
from polars_poisson.solver.level_system import WITHIN_FLOOR, Effort, LevelSystem, Weigh
from polars_poisson.solver.linalg import independent, remainders, without_noise
from polars_poisson.solver.newton import Point, Precision, maximise
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.solution import Predictor, Solution

_TIGHT = 1e-10


def _listed(block: Block) -> list[Block]:
    return [block]


def gather(source: Source) -> Block:
    """All rows as one block: the inner solves read them too often to stream."""
    block = join_blocks(source.reduce(_listed, 2**62))
    return replace(block, codes=tuple(code.astype(np.int32, copy=False) for code in block.codes))


def _per_row(block: Block, design: Design, function: Any) -> Array:
    return np.concatenate(each(lambda part: function(Products(design, part)), block.split()))


def poisson_weights(predictor: Predictor, move: Array | None, products: Products) -> Any:
    terms = POISSON.terms(products.block, [predictor.fitted(products, move)])
    return terms.curvatures[0], terms.scores[0], (terms.loss, terms.pearson)


class _Objective:
    """Positions are full vectors in solver coordinates: columns, then effects."""

    def __init__(self, block: Block, predictor: Predictor, effort: Effort) -> None:
        self.block, self.predictor, self.effort = block, predictor, effort
        self.plain = Design(predictor.design.layout)
        self.tolerance, self.steps = 3e-2, 0
        self.direction: Array | None = None

    def __call__(self, position: Array, ceiling: Any) -> Point:
        predictor, design = self.predictor, self.predictor.design
        weigh = partial(poisson_weights, predictor, position)
        system = LevelSystem(self.block, design, predictor.free, weigh, self.effort)
        loss, pearson = system.extra
        if not (loss <= ceiling and np.isfinite(loss)):
            return Point(loss, position)
        step, solved = system.with_columns.solve(system.right, self.tolerance)
        move = design.to_model(step)
        fall, rise = fold(partial(_movement, self.plain, move), self.block.split()).value
        change, self.steps = max(fall, rise), self.steps + 1
        # Early steps need little accuracy. One that will not shrink may be a separating one.
        self.tolerance = 1e-6 if self.steps > 6 else float(np.clip(change / 30, 1e-3, 3e-2))
        if fall > 0.3 and rise < fall / 100:
            self.direction = self._separating(move / fall, rise / fall)
        return Point(
            loss=loss,
            step=step,
            decrement=abs(system.right @ step) if solved else np.inf,
            change=change if solved else max(change, 1e-3),
            weight=system.totals[0].sum(),
            pearson=pearson,
            information=system,
            halt=self.direction is not None,
        )

    def _separating(self, move: Array, rise: float) -> Array | None:
        """Make a step exactly zero on the rows that it hardly moves, and see what is left."""
        block, plain = self.block, self.plain
        falling = _per_row(block, plain, lambda x: x.predict(move)) < -10 * rise - 1e-9
        direction = _unfelt(block.take(np.flatnonzero(~falling)), self.predictor, move, self.effort)
        signs = _per_row(block, plain, lambda x: x.signs(direction))
        depth = -_per_row(block, plain, lambda x: x.predict(direction)).min()
        return (
            direction if depth > 0.01 and signs.max() <= 0 and not signs[~falling].any() else None
        )


def _movement(design: Design, move: Array, block: Block) -> Largest:
    """The most that a row without events falls, and the most that any row moves otherwise."""
    change = Products(design, block).predict(move)
    eventful = (change * (block.y > 0)).min()
    return Largest(np.array([-change.min(), max(change.max(), -eventful)]))


def _unit_weights(vector: Array, products: Products) -> Any:
    return np.ones(len(products.block)), products.predict(vector), None


def _unfelt(block: Block, predictor: Predictor, vector: Array, effort: Effort) -> Array:
    """The part of a vector of coefficients that the block's rows do not feel."""
    for _ in range(2):
        weigh: Weigh = partial(_unit_weights, vector)
        system = LevelSystem(block, predictor.design, predictor.free, weigh, effort)
        felt = system.with_columns.solve(system.right, 1e-7)[0]
        vector = vector - predictor.design.to_model(felt)
    return vector


def _within(system: LevelSystem, weigh: Weigh) -> tuple[Design, Array, Array, Array]:
    """Remove the factors from the columns. Gives their design, Gram, free mask and null space."""
    design, free, reduced = system.design, system.free, system.effects_only
    tolerance = _TIGHT if system.effort.explicit else 1e-8
    solve = partial(reduced.solve, tolerance=tolerance)
    if system.effort.explicit and len(free):
        solve(system.level_sums(0))  # Fill the shared caches before the threads start.
    means = each(lambda position: solve(system.level_sums(position))[0], range(len(free)))
    residuals = design.spread(np.eye(len(free)), free) - np.reshape(
        means, (-1, design.layout.length)
    )
    design = design.deriving(free, residuals)

    def kernel(part: Block) -> tuple[Array, ...]:
        products = Products(design, part)
        return products.cross(products, weigh(products)[0])

    gram = assemble(fold(kernel, system.block.split(design.block_rows)), design)[np.ix_(free, free)]
    lengths = system.gram.diagonal()[free]
    keep = independent(gram, WITHIN_FLOOR * lengths)
    null = without_noise(remainders(gram, keep), np.sqrt(lengths))
    return design, gram[np.ix_(keep, keep)], keep, design.to_model(design.spread(null, free))


def dependent_columns(source: Source, design: Design) -> tuple[Array, Array]:
    """The columns that earlier ones and any absorbed factors determine, and their null vectors."""
    found = span(source, design.narrow, np.arange(design.layout.width), Rows())
    if not design.layout.absorbed:
        return found.dependent, found.null
    unit, free = partial(_unit_weights, np.zeros(design.layout.length)), found.free[1:]
    _, _, keep, null = _within(
        LevelSystem(gather(source), found.design, free, unit, Effort()), unit
    )
    absorbed, settled = free[~keep], found.null.copy()
    for column, vector in zip(absorbed, null, strict=True):
        settled -= settled[:, column, None] * vector
    return np.r_[found.dependent, absorbed], np.concatenate([settled, null])


def _swept(block: Block, predictor: Predictor) -> Predictor:
    """A start: each factor in turn matches its levels' events, which has a closed form."""
    layout, coefficients = predictor.design.layout, predictor.coefficients.copy()
    mean = scaled(or_ones(block.exposure, block.y), block.mass)
    if coefficients.any():
        mean = count_mean(_per_row(block, Design(layout), lambda x: x.predict(coefficients)), mean)
    events = scaled(floats(block.y), block.mass)
    for factor, effects in zip(layout.absorbed, layout.effects, strict=True):
        scatter = Scatter(block.codes[factor], layout.sizes[factor])
        observed, expected = scatter(events), scatter(mean)
        ratio = np.divide(observed, expected, out=np.ones(scatter.size), where=observed > 0)
        coefficients[effects] += np.log(ratio)
        mean = mean * ratio.take(scatter.codes)
    return replace(predictor, coefficients=coefficients)


def _eventless(block: Block, design: Design) -> Array:
    layout, direction = design.layout, np.zeros(design.layout.length)
    for factor, effects in zip(layout.absorbed, layout.effects, strict=True):
        events = Scatter(block.codes[factor], layout.sizes[factor])(block.y)
        direction[effects] = np.where(events == 0, -1.0, 0.0)
    return direction


def _connections(block: Block, design: Design, used: int) -> Connections:
    layout = design.layout
    codes = [block.codes[factor] for factor in layout.absorbed]
    return connections(codes, [layout.sizes[factor] for factor in layout.absorbed], used)


def solve_absorbed(
    source: Source, design: Design, columns: Array, precision: Precision, start: Array | None = None
) -> Solution:
    """Fit `columns` beside the factors. `start` holds the values of the other columns."""
    everything, effort, plain = gather(source), Effort(), design.narrow
    columns = np.union1d([0], columns).astype(np.intp)
    sample = Resident([everything]).sample(32_768)
    found = span(sample, plain, columns, Rows()) if sample else None
    if found is None or len(found.dependent):
        found = span(Resident([everything]), plain, columns, Rows())
    predictor = Predictor.of(found.design, found.free[1:])
    if start is not None:
        predictor = replace(predictor, coefficients=start)
    block, iterations = everything, 0
    directions: tuple[Array, ...] = ()
    direction: Array | None = _eventless(block, plain)
    while direction is not None:
        if direction.any():
            directions += (direction,)
            signs = _per_row(block, plain, partial(Products.signs, direction=direction))
            block = block.take(np.flatnonzero(signs == 0))
        objective = _Objective(block, predictor := _swept(block, predictor), effort)
        ascent = maximise(objective, np.zeros(plain.layout.length), precision)
        moved = predictor.coefficients + predictor.design.to_model(ascent.position)
        predictor, direction = replace(predictor, coefficients=moved), objective.direction
        iterations += int(ascent.iterations)
    point = ascent.point
    loss = max(float(point.loss - (point.decrement if ascent.converged else 0)), 0.0)
    solution = Solution(
        POISSON,
        (predictor,),
        np.zeros((0, 0)),
        loss,
        loss,
        point.pearson,
        ascent.converged,
        iterations,
    )
    if point.information is None:
        return solution
    predictor = replace(predictor, aliased=found.dependent, directions=directions)
    return _identified(replace(solution, predictors=(predictor,)), everything, point.information)


def _identified(solution: Solution, everything: Block, system: LevelSystem) -> Solution:
    """Settle the rank and the status of each column, now that the separated rows are known."""
    predictor, block, effort = solution.count, system.block, system.effort
    free, layout, directions = predictor.free, predictor.design.layout, predictor.directions
    weigh = partial(poisson_weights, replace(predictor, directions=()), None)
    design, information, keep, null = _within(system, weigh)
    spanned, separated = keep, free[:0]
    if directions and not keep.all():
        unit: Weigh = partial(_unit_weights, np.zeros(layout.length))
        spanned = _within(LevelSystem(everything, predictor.design, free, unit, effort), unit)[2]
        felt = null[spanned[~keep]][:, free] * np.sqrt(system.gram.diagonal()[free] + 1e-300)
        felt = np.abs(felt) > 1e-6 * np.abs(felt).max(axis=1, keepdims=True)
        separated = free[spanned & (felt.any(axis=0) | ~keep)]
    coefficients = predictor.coefficients.copy()
    for column, vector in zip(free[~keep][::-1], null[::-1], strict=True):
        coefficients -= coefficients[column] * vector
    graph = kept_graph = _connections(everything, design, layout.length - layout.width)
    if directions:
        kept_graph = _connections(block, design, sum(map(np.count_nonzero, system.totals)))
    _anchor(coefficients, design, kept_graph, system.totals)
    aliased = np.union1d(predictor.aliased, free[~spanned])
    probe = None
    if not (kept_graph.is_connected and keep.all()) or len(aliased):
        generic = np.random.default_rng(0).uniform(1, 2, layout.length)
        lengths = np.sqrt(system.gram.diagonal() / system.gram[0, 0])
        generic[: layout.width] /= np.where(lengths > 0, lengths, 1.0)
        generic[: layout.width] *= np.isin(np.arange(layout.width), np.r_[aliased, free[~keep]])
        probe = _unfelt(block, replace(predictor, free=free[keep]), generic, effort)
    predictor = Predictor(
        design=design,
        free=free[keep],
        coefficients=coefficients,
        rank=graph.rank + int(total(spanned)),
        aliased=aliased,
        separated=separated,
        directions=directions,
        limit_probe=probe,
    )
    return replace(
        solution,
        predictors=(predictor,),
        information=information,
        rank_is_bound=graph.is_bound,
        effects_rank=kept_graph.rank,
    )


def _anchor(
    coefficients: Array, design: Design, graph: Connections, totals: tuple[Array, ...]
) -> None:
    """As with dummies: each later factor's first level, per connected set, has no effect."""
    first, *later = design.layout.effects
    coefficients[first] += coefficients[0]
    coefficients[0] = 0
    for effects, weights, (first_sets, sets) in zip(later, totals[1:], graph.sets, strict=True):
        shift = np.zeros(len(first_sets) + len(sets))
        used = np.flatnonzero(weights > 0)
        labels, earliest = np.unique(sets[used], return_index=True)
        shift[labels] = coefficients[effects][used[earliest]]
        coefficients[effects] -= shift[sets]
        coefficients[first] += shift[first_sets]
