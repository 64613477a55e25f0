"""Exact detection of aliased columns and separated rows.

The likelihood has no maximum exactly when some direction d has x'd = 0 on every row with events,
x'd <= 0 on the others, and x'd < 0 on some. So if the event rows alone have full rank, there is
nothing to find. Otherwise d lies in their null space, and a linear program over a few of the
other rows proposes one, which a pass over all rows then confirms or refutes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from polars_poisson.core.blocks import Array, Block, Source
from polars_poisson.core.errors import FitError
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import balanced, null_space
from polars_poisson.solver.products import SIGN_TOLERANCE, Products
from polars_poisson.solver.rank import Rows, Span, span
from polars_poisson.solver.solution import Predictor, probe

_WITNESSES = 200
_MAX_PASSES = 1_000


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
    if not (directions := _directions(source, design, events.null)):
        return predictor
    kept = span(source, design, everywhere.free, Rows(directions=directions))
    return replace(
        predictor,
        design=kept.design,
        free=kept.free,
        separated=np.flatnonzero(kept.null.any(axis=0)),
        directions=directions,
        limit_probe=probe(kept.null),
    )


def of_span(found: Span) -> Predictor:
    predictor = Predictor.of(found.design, found.free)
    return replace(predictor, aliased=found.dependent, alias_probe=probe(found.null))


def _directions(source: Source, design: Design, basis: Array) -> tuple[Array, ...]:
    found: tuple[Array, ...] = ()

    def witnesses(direction: Any, positive_only: bool) -> Array:
        kernel = partial(_witnesses, design, found, basis, direction, positive_only)
        rows = np.concatenate([np.zeros((0, len(basis))), *source.reduce(kernel)])
        return np.unique(rows, axis=0)[: max(10 * _WITNESSES, 2 * len(basis))]

    # The usual case needs no search: indicators of levels that have no events.
    lone = np.count_nonzero(basis, axis=1) == 1
    lone &= ~basis[:, : design.layout.width][:, design.layout.is_numeric].any(axis=1)
    if lone.any() and not any("sum" in term.codings for term in design.layout.terms):
        found, basis = (-np.abs(basis[lone]).sum(axis=0),), basis[~lone]
    rows = np.zeros((0, len(basis)))
    for _ in range(_MAX_PASSES):
        if not len(basis) or not len(rows := rows if len(rows) else witnesses(probe(basis), False)):
            return found
        weights, tight = _most_separated(rows)
        if tight.any():  # No direction moves these rows, so search only where they are zero.
            basis, rows = _combined(null_space(rows[tight]), basis), rows[:0]
            continue
        direction = _combined(weights[None], basis)[0]
        if len(against := witnesses(direction, True)):
            rows = np.concatenate([rows, against])
        elif found and np.array_equal(direction, found[-1]):
            break  # What it moves is lost in rounding.
        else:
            found, rows = (*found, direction), rows[:0]
    raise FitError(
        "Too few events for this model, and rounding hides which rows are separated. Drop terms, "
        "or "
        "centre columns whose values lie far from zero."
    )


def _combined(weights: Array, vectors: Array) -> Array:
    """`weights @ vectors`, with what cancels set to exactly zero."""
    result = weights @ vectors
    noise = SIGN_TOLERANCE * (np.abs(weights) @ np.abs(vectors))
    return np.where(np.abs(result) > noise, result, 0.0)


def _witnesses(
    design: Design,
    found: tuple[Array, ...],
    basis: Array,
    direction: Array,
    positive_only: bool,
    block: Block,
) -> list[Array]:
    """Some distinct rows that feel `direction` and are not yet separated, in `basis`."""
    products = Products(design, block)
    signs = products.signs(direction)
    felt = (signs > 0) if positive_only else (signs != 0)
    at = np.flatnonzero(felt & (block.y == 0) & (products.limit_signs(found) == 0))
    if not len(at):
        return []
    _, distinct = np.unique(products.predict(direction)[at], return_index=True)
    picks = np.linspace(0, len(distinct) - 1, min(len(distinct), max(_WITNESSES, len(basis))))
    rows = Products(design, block.take(at[distinct[picks.round().astype(int)]])).rows()
    rows = _combined(rows, basis.T)
    return [rows[rows.any(axis=1)]]


def _most_separated(rows: Array) -> tuple[Array, Array]:
    """Weights that send as many rows below zero as can be, and the rows that must stay there."""
    scaled, scale = balanced(rows)
    count, size = rows.shape
    if size == 1:
        return -np.sign(rows[0]), np.full(count, rows.min() < 0 < rows.max())
    result = scipy.optimize.linprog(
        np.r_[np.zeros(size), -np.ones(count)],
        A_ub=scipy.sparse.hstack([scipy.sparse.csr_array(scaled), scipy.sparse.eye_array(count)]),
        b_ub=np.zeros(count),
        bounds=[(None, None)] * size + [(0, 1)] * count,
    )
    if not result.success:
        raise FitError(f"The search for separated rows failed: {result.message}")
    weights = np.where(np.abs(result.x[:size]) > 1e-11, result.x[:size], 0.0)
    return weights / scale, result.x[size:] < 0.5
