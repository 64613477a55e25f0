"""Models with absorbed factors: the same objective and loop, with a step from `LevelSystem`.

The design's first column is the constant. It helps to condition the others, and is never free.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, floats, look_up, or_ones, scaled, total
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Resident, Source, join_blocks
from polars_poisson.core.parallel import Largest, each, fold, listed
from polars_poisson.solver.climbing import Problem, Regression
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.linalg import independent, remainders, without_noise
from polars_poisson.solver.newton import Point, Precision, maximise
from polars_poisson.solver.objective import Objective, PenaltyTerms, RowModel, Sums
from polars_poisson.solver.products import Products, Ray, assemble
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.dense import cross_tables
from polars_poisson.solver.systems.level_graph import Connections, connections
from polars_poisson.solver.systems.level_system import (
    WITHIN_FLOOR,
    Effort,
    LevelSystem,
    Weigh,
    Weighed,
)

# The accuracy of the inner solves: for first steps, for later ones, for steps that may show
# separation, for the columns of large data, and for those of small or weakly connected data.
_LOOSE, _EARLY, _WATCHFUL, _FINE, _TIGHT = 1 / 30, 1e-3, 1e-6, 1e-7, 1e-10
_TRUSTED_STEPS = 5
# With few columns, a second round of the start saves a Newton step, if it moves rows by so little.
_FEW_COLUMNS, _SHORT_STEP = 8, 0.1
# Directions come from an iterative solve, and are of unit size.
_RAY_NOISE = 1e-7
# What the iterative solves leave in a step, and in a null vector, as shares of the largest entry.
_STEP_NOISE, _NULL_NOISE = 1e-9, 1e-6


def _ray(vector: Array) -> Ray:
    return Ray(vector, _RAY_NOISE, _RAY_NOISE)


def gather(source: Source) -> Block:
    """All rows as one block: the inner solves read them too often to stream."""
    block = join_blocks(source.reduce(listed, 2**62))
    return replace(block, codes=tuple(code.astype(np.int32, copy=False) for code in block.codes))


def _per_row(block: Block, design: Design, function: Any) -> Array:
    return np.concatenate(each(lambda part: function(Products(design, part)), block.split()))


def row_weights(
    family: RowModel, predictor: Predictor, move: Array | None, products: Products
) -> Weighed:
    terms = family.terms(products.block, [predictor.fitted(products, move)])
    return Weighed(terms.curvatures[0], terms.scores[0], terms.loss, terms.pearson)


class _AbsorbedSystem:
    """Positions are full vectors in solver coordinates: columns, then effects."""

    def __init__(self, block: Block, predictor: Predictor, effort: Effort) -> None:
        self.block, self.predictor, self.effort = block, predictor, effort
        self.plain = Design(predictor.design.layout)
        self.tolerance, self.steps = _LOOSE, 0
        self.direction: Array | None = None

    def moved(self, position: Array) -> tuple[Predictor]:
        coefficients = self.predictor.coefficients + self.predictor.design.to_model(position)
        return (replace(self.predictor, coefficients=coefficients),)

    def sums(self, family: RowModel, position: Array) -> Sums:
        predictor = self.predictor
        weigh = partial(row_weights, family, predictor, position)
        system = LevelSystem(self.block, predictor.design, predictor.free, weigh, self.effort)
        return Sums(system.loss, system.pearson, system.totals[0].sum(), system.right, system)

    def penalised(self, sums: Sums, terms: PenaltyTerms) -> Sums:
        free = self.predictor.free
        sums.score[free] += terms.score[free]
        sums.information.gram[free, free] += terms.curvature[free]
        return sums

    def reject(self) -> None:
        """Nothing is kept from one position to the next."""

    def point(self, family: RowModel, position: Array, sums: Sums) -> Point:
        system, design = sums.information, self.predictor.design
        step, solved = system.with_columns.solve(sums.score, self.tolerance)
        self.steps += 1
        if self.steps > _TRUSTED_STEPS or self.effort.explicit:
            change = self._watched(design.to_model(step), design.to_model(position))
        else:  # A bound will do, with a column's extent put at four times its typical size.
            typical = np.sqrt(system.gram.diagonal() / system.gram[0, 0])
            change = 4 * np.abs(step[: len(typical)]) @ typical
            change += sum(np.abs(step[effects]).max() for effects in design.layout.effects)
        # Early steps need little accuracy. One that will not shrink may be a separating one.
        early = float(np.clip(change * _LOOSE, _EARLY, _LOOSE))
        self.tolerance = _WATCHFUL if self.steps > _TRUSTED_STEPS else early
        return Point(
            loss=sums.loss,
            step=step,
            decrement=abs(sums.score @ step) if solved else np.inf,
            change=change if solved else max(change, _EARLY),
            weight=sums.weight,
            pearson=sums.pearson,
            information=system,
            halt=self.direction is not None,
        )

    def _watched(self, move: Array, position: Array) -> float:
        """How far a step moves the rows. Moves that mostly lower rows without events are tested."""
        fall, rise = fold(partial(_movement, self.plain, move), self.block.split()).value
        if fall > 0.3 and rise < fall / 100:
            self.direction = self._separating(move / fall, 10 * rise / fall + _STEP_NOISE, rounds=1)
        if fall > 0.3 and self.direction is None and self.steps >= 8 and self.steps % 4 == 0:
            # Rows that vanish at very different rates spoil the steps, but not the path so far.
            self.direction = self._separating(position / self.steps, 0, rounds=20)
        return float(max(fall, rise))

    def _separating(self, direction: Array, margin: float, rounds: int) -> Array | None:
        """Make a direction zero on the rows that it does not lower, and see what is left."""
        block, plain = self.block, self.plain
        along = _per_row(block, plain, partial(Products.predict, coefficients=direction))
        falling = (along < -margin) & (block.y == 0)
        for _ in range(rounds):
            others = block.take(np.flatnonzero(~falling))
            direction = _unfelt(others, self.predictor, direction, self.effort)
            along = _per_row(block, plain, partial(Products.predict, coefficients=direction))
            signs = _per_row(block, plain, partial(Products.signs, ray=_ray(direction)))
            if along.min() > -0.01 or signs[~falling].any():
                return None
            if signs.max() <= 0:
                return direction
            falling &= signs < 0
        return None


def _movement(design: Design, move: Array, block: Block) -> Largest:
    """The most that a row without events falls, and the most that any row moves otherwise."""
    change = Products(design, block).predict(move)
    eventful = (change * (block.y > 0)).min()
    return Largest(np.array([-change.min(), max(change.max(), -eventful)]))


def _unit_weights(vector: Array, products: Products) -> Weighed:
    return Weighed(np.ones(len(products.block)), products.predict(vector))


def _unfelt(block: Block, predictor: Predictor, vector: Array, effort: Effort) -> Array:
    """The part of a vector of coefficients that the block's rows do not feel."""
    for _ in range(2):
        weigh: Weigh = partial(_unit_weights, vector)
        system = LevelSystem(block, predictor.design, predictor.free, weigh, effort)
        felt = system.with_columns.solve(system.right, _TIGHT)[0]
        vector = vector - predictor.design.to_model(felt)
        left = _per_row(
            block, Design(predictor.design.layout), partial(Products.predict, coefficients=vector)
        )
        if abs(left).max(initial=0) < _RAY_NOISE / 100:
            break
    return vector


class _Within(NamedTuple):
    """Columns with the factors removed. `keep` marks those that are left with anything."""

    design: Design
    gram: Array
    keep: Array
    null: Array
    pearson: float


def _within(system: LevelSystem, weigh: Weigh) -> _Within:
    design, free, reduced = system.design, system.free, system.effects_only
    tolerance = _TIGHT if system.effort.explicit or len(system.block) < 100_000 else _FINE
    solve = partial(reduced.solve, tolerance=tolerance)
    if system.effort.explicit and len(free):
        solve(system.level_sums(0))  # Fill the shared caches before the threads start.
    means = each(lambda position: solve(system.level_sums(position))[0], range(len(free)))
    residuals = design.spread(np.eye(len(free)), free) - np.reshape(
        means, (-1, design.layout.length)
    )
    design = design.deriving(free, residuals)

    def kernel(part: Block) -> tuple[tuple[Array, ...], float]:
        weighed = weigh(products := Products(design, part))
        return products.cross(products, weighed.weights), weighed.pearson

    tables, pearson = fold(kernel, system.block.split(design.block_rows))
    gram = assemble(tables, design)[np.ix_(free, free)]
    lengths = system.gram.diagonal()[free]
    keep = independent(gram, WITHIN_FLOOR * lengths)
    null = without_noise(remainders(gram, keep), np.sqrt(lengths))
    null = design.to_model(design.spread(null, free))
    return _Within(design, gram[np.ix_(keep, keep)], keep, null, pearson)


def dependent_columns(source: Source, design: Design) -> tuple[Array, Array]:
    """The columns that earlier ones and any absorbed factors determine, and their null vectors."""
    found = span(source, design.narrow, np.arange(design.layout.width), Rows())
    if not design.layout.absorbed:
        return found.dependent, found.null
    unit, free = partial(_unit_weights, np.zeros(design.layout.length)), found.free[1:]
    _, _, keep, null, _ = _within(
        LevelSystem(gather(source), found.design, free, unit, Effort()), unit
    )
    absorbed, settled = free[~keep], found.null.copy()
    for column, vector in zip(absorbed, null, strict=True):
        settled -= settled[:, column, None] * vector
    return np.r_[found.dependent, absorbed], np.concatenate([settled, null])


def _level_sums(layout: Layout, k: int, amount: Callable[[Block], Array], block: Block) -> Array:
    factor, size = layout.absorbed[k], layout.sizes[layout.absorbed[k]]
    parts = block.split(max(4 * BLOCK_ROWS, 4 * size))
    return fold(lambda part: Scatter(part.codes[factor], size)(amount(part)), parts)


def _swept(block: Block, predictor: Predictor, events: list[Array], rounds: int) -> Predictor:
    """A start: each factor in turn matches its levels' events, which has a closed form.

    Between such rounds, the columns take a Newton step with the effects held.
    """
    layout, coefficients = predictor.design.layout, predictor.coefficients.copy()

    def expected(products: Products) -> Array:
        part = products.block
        return scaled(scaled(np.exp(products.predict(coefficients)), part.exposure), part.mass)

    means = replace(block, exposure=_per_row(block, Design(layout), expected))
    # The factor with most levels goes last, as its effects are the most moved by the others'.
    order = np.argsort(list(map(len, events))).tolist()
    for left in reversed(range(rounds)):
        for k in order:
            totals = _level_sums(layout, k, attrgetter("exposure"), means)
            ratio = np.divide(events[k], totals, out=np.ones(len(totals)), where=events[k] > 0)
            coefficients[layout.effects[k]] += np.log(ratio)
            if left or k != order[-1]:
                each(partial(_rescale, ratio, layout.absorbed[k]), means.split())
        if left:
            coefficients[: layout.width] += _stepped_columns(means, predictor)
    return replace(predictor, coefficients=coefficients)


def _stepped_columns(means: Block, predictor: Predictor) -> Array:
    """A short step, by which the means, which stand in the block's exposure, are moved too."""
    layout = predictor.design.layout
    design = Design(Layout(layout.terms, layout.sizes))

    def sums(part: Block) -> Regression:
        products, mean = Products(design, part), or_ones(part.exposure, part.y)
        right = products.transposed(scaled(part.y, part.mass) - mean)
        return Regression(right, cross_tables([products], [mean]))

    def rescale(part: Block) -> None:
        mean = or_ones(part.exposure, part.y)
        mean *= np.exp(Products(design, part).predict(step))

    found, start = fold(sums, means.split()), Predictor.of(design, np.r_[0, predictor.free])
    step = found.added_to(start).coefficients
    if not step @ found.right < _SHORT_STEP**2 * total(or_ones(means.exposure, means.y)):
        return np.zeros(len(step))
    each(rescale, means.split())
    return step


def _rescale(ratio: Array, factor: int, means: Block) -> None:
    mean = or_ones(means.exposure, means.y)
    mean *= look_up(ratio, means.codes[factor])


def _lowered(block: Block, design: Design, direction: Array) -> Array:
    layout = design.layout
    if direction[: layout.width].any() or not np.isin(direction, (0, -1)).all():
        return np.asarray(
            _per_row(block, design, partial(Products.signs, ray=_ray(direction))) != 0
        )
    pairs = zip(layout.effects, layout.absorbed, strict=True)  # Only levels without events.
    marks = (look_up(direction[at] < 0, block.codes[k]) for at, k in pairs if direction[at].any())
    return reduce(np.logical_or, marks)


def _connections(design: Design, block: Block, used: int) -> Connections:
    layout = design.layout
    codes = [block.codes[factor] for factor in layout.absorbed]
    return connections(codes, [layout.sizes[factor] for factor in layout.absorbed], used)


@dataclass
class _Turns:
    """A `Refit` of the rows that are not separated."""

    block: Block
    predictor: Predictor
    effort: Effort
    precision: Precision
    converged: bool = True
    iterations: int = 0

    def __call__(self, family: RowModel | None) -> Source:
        block, design = self.block, Design(self.predictor.design.layout)
        if family:
            system = _AbsorbedSystem(block, self.predictor, self.effort)
            ascent = maximise(
                Objective(system, family), np.zeros(design.layout.length), self.precision
            )
            (self.predictor,), self.converged = system.moved(ascent.position), ascent.converged
            self.iterations += ascent.iterations
        means = scaled(np.exp(_per_row(block, design, self.predictor.fitted)), block.exposure)
        return Resident([Block((), (), block.y, means, block.weight, block.freq)])


def solve_absorbed(problem: Problem, columns: Array, start: Array | None = None) -> Solution:
    """Fit `columns` beside the factors. `start` holds the values of the other columns."""
    everything, effort, plain = gather(problem.source), Effort(), problem.designs[0].narrow
    columns = np.union1d([0], columns).astype(np.intp)
    sample = Resident([everything]).sample(32_768)
    found = span(sample, plain, columns, Rows()) if sample else None
    if found is None or len(found.dependent):
        found = span(Resident([everything]), plain, columns, Rows())
    predictor = Predictor.of(found.design, found.free[1:])
    if start is not None:
        predictor = replace(predictor, coefficients=start)
    # The last sums are taken again after the last step, which may therefore be longer.
    precision = replace(problem.precision, change=30 * problem.precision.change)
    block, iterations = everything, 0
    directions: tuple[Ray, ...] = ()
    factors = range(len(plain.layout.absorbed))
    events = [
        _level_sums(plain.layout, k, lambda part: scaled(part.y, part.mass), block) for k in factors
    ]
    direction: Array | None = np.concatenate(
        [np.zeros(plain.layout.width), *(-floats(own == 0) for own in events)]
    )
    while direction is not None:
        if direction.any():
            directions += (_ray(direction),)
            block = block.take(np.flatnonzero(~_lowered(block, plain, direction)))
        rounds = 2 if sample and start is not None and plain.layout.width <= _FEW_COLUMNS else 1
        system = _AbsorbedSystem(block, _swept(block, predictor, events, rounds), effort)
        system.tolerance = _EARLY if rounds > 1 else _LOOSE
        objective = Objective(system, problem.family.to_start_from(), problem.penalty)
        ascent = maximise(objective, np.zeros(plain.layout.length), precision)
        (predictor,), direction = system.moved(ascent.position), system.direction
        iterations += ascent.iterations
    point = ascent.point
    loss = np.maximum(point.loss - (point.decrement if ascent.converged else 0), 0)
    solution = Solution(
        problem.family,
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
    levels, turns = point.information, _Turns(block, predictor, effort, precision)
    if own := problem.family.with_effects(problem, turns):
        predictor, converged = turns.predictor, solution.converged & own.converged & turns.converged
        solution = replace(own, converged=converged, iterations=iterations + turns.iterations)
        weigh = partial(row_weights, own.family, predictor, None)
        levels = LevelSystem(block, predictor.design, predictor.free, weigh, effort)
    predictor = replace(predictor, aliased=plain.marks(found.dependent), directions=directions)
    solution = _identified(replace(solution, predictors=(predictor,)), everything, levels)
    if problem.penalty:
        curvature = np.diag(problem.penalty.weights[solution.count.free])
        solution = replace(solution, information=solution.information + curvature)
    return solution


def _identified(solution: Solution, everything: Block, system: LevelSystem) -> Solution:
    """Settle the rank and the status of each column, now that the separated rows are known."""
    predictor, block, effort = solution.count, system.block, system.effort
    free, layout, directions = predictor.free, predictor.design.layout, predictor.directions
    weigh = partial(row_weights, solution.family, replace(predictor, directions=()), None)
    design, information, keep, null, pearson = _within(system, weigh)
    spanned, separated = keep, free[:0]
    if directions and not keep.all():
        unit: Weigh = partial(_unit_weights, np.zeros(layout.length))
        spanned = _within(LevelSystem(everything, predictor.design, free, unit, effort), unit).keep
        felt = null[spanned[~keep]][:, free] * np.sqrt(
            system.gram.diagonal()[free] + np.finfo(float).tiny
        )
        felt = np.abs(felt) > _NULL_NOISE * np.abs(felt).max(axis=1, keepdims=True)
        separated = free[spanned & (felt.any(axis=0) | ~keep)]
    coefficients = predictor.coefficients.copy()
    for column, vector in zip(free[~keep][::-1], null[::-1], strict=True):
        coefficients -= coefficients[column] * vector
    rows = [(everything, layout.length - layout.width)]
    rows += [(block, sum(map(np.count_nonzero, system.totals)))] * bool(directions)
    graphs = each(lambda own: _connections(design, *own), rows)
    graph, kept_graph = graphs[0], graphs[-1]
    _anchor(coefficients, design, kept_graph, system.totals)
    aliased = np.union1d(np.flatnonzero(predictor.aliased), free[~spanned])
    probe = None
    if len(layout.absorbed) == 2 and keep.all() and not len(aliased):
        if not kept_graph.is_connected:  # Each connected set has a constant of its own.
            shifts = np.random.default_rng(0).uniform(1, 2, layout.length)
            first, second = (shifts[sets] for sets in kept_graph.sets[0])
            probe = np.r_[np.zeros(layout.width), first - 1.5, 1.5 - second]
    elif not (kept_graph.is_connected and keep.all()) or len(aliased):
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
        aliased=design.marks(aliased),
        separated=design.marks(separated),
        directions=directions,
        limit_probe=None if probe is None else _ray(probe),
    )
    return replace(
        solution,
        predictors=(predictor,),
        information=information,
        pearson=pearson,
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
