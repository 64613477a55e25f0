"""Exact detection of aliased columns and separated rows.

The likelihood has no maximum exactly when some direction d has x'd = 0 on every row with events,
x'd <= 0 on the others, and x'd < 0 on some. So if the event rows alone have full rank, there is
nothing to find. Otherwise d lies in their null space, and a few of the other rows propose one,
which a pass over all rows then confirms or refutes.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.errors import FitError
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import nonnegative_least_squares, null_space
from polars_poisson.solver.products import CANCELLATION, Products, Ray
from polars_poisson.solver.rank import Rows, Span, generic_ray, span
from polars_poisson.solver.solution import Predictor

_WITNESSES = 200
_MAX_PASSES = 300
# Between rows and directions of unit length, a cosine below this is a right angle.
_RIGHT_ANGLE = 1e-8
_LEAST_SIGNAL = 1e6


def identify(source: Source, design: Design, columns: Array) -> Predictor:
    """A predictor over `columns` whose free part has a unique, finite maximum."""
    events = span(source, design, columns, Rows(events=True))
    if not len(events.dependent):
        return Predictor.of(events.design, events.free)
    everywhere = span(source, design, columns, Rows())
    predictor = of_span(everywhere)
    if len(events.free) >= len(everywhere.free):
        return predictor
    if len(everywhere.dependent):
        events = span(source, design, everywhere.free, Rows(events=True))
    if not (directions := _directions(source, design, _Space(events.null, events.noise))):
        return predictor
    kept = span(source, design, everywhere.free, Rows(directions=directions))
    return replace(
        predictor,
        design=kept.design,
        free=kept.free,
        separated=design.marks(kept.touched),
        directions=directions,
        limit_probe=kept.probe,
    )


def of_span(found: Span) -> Predictor:
    predictor = Predictor.of(found.design, found.free)
    return replace(predictor, aliased=found.design.marks(found.dependent), alias_probe=found.probe)


class _Space(NamedTuple):
    """The directions that are still possible: a basis, and the noise of each of its vectors."""

    basis: Array
    noise: Array

    def combined(self, weights: Array) -> "_Space":
        basis, terms = weights @ self.basis, np.abs(weights) @ np.abs(self.basis)
        basis[np.abs(basis) < CANCELLATION * terms] = 0
        return _Space(basis, np.abs(weights) @ self.noise)

    def coordinates(self, rows: Array) -> Array:
        along = rows @ self.basis.T
        noise = self.noise + CANCELLATION * (np.abs(rows) @ np.abs(self.basis).T)
        return np.where(np.abs(along) > noise, along, 0.0)


def _directions(source: Source, design: Design, space: _Space) -> tuple[Ray, ...]:
    found: tuple[Ray, ...] = ()

    def witnesses(ray: Ray, *, positive_only: bool) -> Array:
        kernel = partial(_witnesses, design, found, space, ray, positive_only)
        rows = np.concatenate([np.zeros((0, len(space.basis))), *source.reduce(kernel)])
        rows = np.unique(rows, axis=0)
        return rows[_spread_out(len(rows), max(10 * _WITNESSES, 2 * len(space.basis)))]

    # The usual case needs no search: indicators of levels that have no events.
    lone = np.count_nonzero(space.basis, axis=1) == 1
    lone &= ~space.basis[:, design.layout.is_numeric].any(axis=1)
    if lone.any() and not any("sum" in term.codings for term in design.layout.terms):
        found = (Ray(-np.abs(space.basis[lone]).sum(axis=0)),)
        space = _Space(space.basis[~lone], space.noise[~lone])
    rows = np.zeros((0, 0))
    for _ in range(_MAX_PASSES):
        if len(space.basis) and not len(rows):
            rows = witnesses(generic_ray(*space), positive_only=False)
        if not len(rows):
            return found
        ray = _proposed(space, rows)
        if ray is None:  # No direction moves these rows, so search only where they are zero.
            space, rows = space.combined(null_space(rows)), rows[:0]
        elif len(against := witnesses(ray, positive_only=True)):
            rows = np.concatenate([rows, against])
        else:
            found, rows = (*found, ray), rows[:0]
    raise FitError(
        "Too few events for this model, and rounding hides which rows are separated. Drop terms."
    )


def _spread_out(length: int, most: int) -> Array:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def _witnesses(
    design: Design,
    found: tuple[Ray, ...],
    space: _Space,
    ray: Ray,
    positive_only: bool,
    block: Block,
) -> list[Array]:
    """Some distinct rows that feel the ray and are not yet separated, in the space's basis."""
    products = Products(design, block)
    signs = products.signs(ray)
    felt = (signs > 0) if positive_only else (signs != 0)
    at = np.flatnonzero(felt & (block.y == 0) & (products.limit_signs(found) == 0))
    if not len(at):
        return []
    _, distinct = np.unique(products.predict(ray.vector)[at], return_index=True)
    picks = distinct[_spread_out(len(distinct), max(_WITNESSES, len(space.basis)))]
    rows = space.coordinates(Products(design, block.take(at[picks])).rows())
    return [rows[rows.any(axis=1)]]


def _proposed(space: _Space, rows: Array) -> Ray | None:
    """A ray that lowers some of the rows and raises none, if there is one.

    Either the rows cancel with weights of at least 1, and none can be lowered. Or their shortest
    such sum makes no obtuse angle with any of them, and its opposite is the ray.
    """
    # A vector that the rows barely feel must not be blown up, with its noise.
    scale = np.maximum(np.abs(rows).max(axis=0), _LEAST_SIGNAL * space.noise)
    scale[~rows.any(axis=0)] = np.inf
    scaled = rows / scale
    scaled /= np.abs(scaled).max(axis=1, keepdims=True)
    # Angles mean most in coordinates in which the rows are spread evenly.
    left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
    rank = np.count_nonzero(sizes > _RIGHT_ANGLE * sizes[0])
    units = left[:, :rank] / np.linalg.norm(left[:, :rank], axis=1, keepdims=True)
    # The last equation puts a price on weights so large that they would magnify rounding error.
    system = np.vstack([units.T, np.full(len(units), _RIGHT_ANGLE)])
    extra = nonnegative_least_squares(system, np.r_[-units.sum(axis=0), 0])
    shortest = (1 + extra) @ units
    is_lowered = units @ shortest > _RIGHT_ANGLE * (1 + len(units)) + CANCELLATION * extra.sum()
    if not is_lowered.any():
        return None
    weights = -(shortest / sizes[:rank]) @ right[:rank] / scale
    (vector,), (noise,) = space.combined(weights[None])
    along = rows @ weights
    # The errors of the weights reach every row, also those that should not move.
    noise += 10 * np.abs(along[~is_lowered]).max(initial=0) + CANCELLATION * np.abs(along).max()
    return Ray(vector, float(noise)) if along.min() < -10 * noise else None
