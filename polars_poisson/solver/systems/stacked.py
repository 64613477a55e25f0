"""Rank and separation for all groups of a stack at once.

This settles the plain cases: columns that are exactly dependent, and cells without events. A group
that leaves any doubt is fitted alone, with the full care of `rank` and `separation`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, joint_codes
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import leave_alone
from polars_poisson.solver.climbing import Problem, Regression
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Products, Ray
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.dense import cross_tables, joint_matrix

# A column with less than the first share of its squared length to itself may be dependent. With
# less than the second, normal equations lose too many digits.
_DEPENDENT_PIVOT, _SOUND_PIVOT = 1e-12, 1e-7
# What normal equations with sound pivots leave of a ray of unit size, and of its terms.
_RAY_NOISE, _RAY_SHARE = 1e-11, 1e-10
_SCREENED_ROWS = 6  # For each column.


def stack_ray(vectors: Array) -> Ray:
    return Ray(vectors, _RAY_NOISE, _RAY_SHARE)


class _Span(NamedTuple):
    """`probe` is a generic vector among those that the rows do not feel."""

    keep: Array
    probe: Ray
    is_doubtful: Array


def _span(products: Products, predictor: Predictor, rows: Array) -> _Span:
    """Sweep each group's Gram matrix in term order. Columns are the predictor's free ones."""
    assert predictor.active is not None
    gram = joint_matrix([predictor], cross_tables([products], [rows * 1.0]))
    lengths = np.sqrt(np.maximum(gram.diagonal(0, -2, -1), 0))
    scale = 1 / np.where(lengths > 0, lengths, 1.0)
    work = np.ascontiguousarray((gram * scale[:, None] * scale[..., None]).transpose(1, 2, 0))
    keep, probe = predictor.active.T.copy(), np.zeros(work.shape[1:])
    is_doubtful = np.zeros(len(gram), bool)
    for k, weight in enumerate(np.random.default_rng(0).uniform(1, 2, len(work))):
        is_dependent = keep[k] & (work[k, k] < _DEPENDENT_PIVOT)
        keep[k] &= ~is_dependent
        is_doubtful |= keep[k] & (work[k, k] < _SOUND_PIVOT)
        if is_dependent.any():  # The earlier rows now hold its regression on the kept columns.
            probe[:k] -= weight * work[:k, k] * keep[:k] * is_dependent
            probe[k] += weight * is_dependent
        row = np.divide(work[k, k:], work[k, k], out=np.zeros(work[k, k:].shape), where=keep[k])
        work[:, k:] -= work[:, k, None] * row
        work[k, k:] = row
    probe[np.abs(probe) < _SOUND_PIVOT] = 0
    ray = stack_ray(predictor.design.spread(probe.T * scale, predictor.free))
    if probe.any():
        is_doubtful |= (products.signs(ray) * rows).any(axis=-1)
    return _Span(keep.T, ray, is_doubtful)


def _empty_cells(design: Design, columns: Array, block: Block) -> Array:
    """For each row, in how many terms of factors alone its cell has no events."""
    counts, groups = np.zeros(block.y.shape), np.arange(len(block))[:, None]
    for term in design.layout.terms:
        if term.factors and not term.values and np.isin(term.columns, columns).all():
            sizes = [design.layout.sizes[factor] for factor in term.factors]
            cells = joint_codes(
                [block.codes[factor] for factor in term.factors], sizes
            ) + groups * prod(sizes)
            events = Scatter(cells.ravel(), len(block) * prod(sizes))(block.y.ravel())
            counts += events.take(cells) == 0
    return counts


def _first_rows_suffice(start: Predictor, block: Block) -> bool:
    """Full rank on a few event rows of every group rules out aliasing and separation."""
    rows, layout = _SCREENED_ROWS * len(start.free), start.design.layout
    if layout.expanded or 2 * rows > block.y.shape[-1]:  # A few rows often miss a level.
        return False
    head = block.take(np.s_[:, :rows])
    found = _span(Products(start.design, head), start, (head.y > 0) & (head.multiplicity > 0))
    return not ((found.keep != start.active).any() or found.is_doubtful.any())


def _identified(start: Predictor, may_separate: bool, block: Block) -> Predictor:
    assert start.active is not None
    if _first_rows_suffice(start, block):
        return start
    products, is_real = Products(start.design, block), block.multiplicity > 0
    events = _span(products, start, is_real & (block.y > 0)) if may_separate else None
    if events and not (events.keep != start.active).any():
        leave_alone(events.is_doubtful)
        return start

    def marked(free: Array) -> Array:
        return start.design.spread(free, start.free).astype(bool)

    everywhere = _span(products, start, is_real)
    is_doubtful, aliased = everywhere.is_doubtful, start.active & ~everywhere.keep
    predictor = replace(
        start,
        active=everywhere.keep,
        rank=everywhere.keep.sum(axis=-1),
        aliased=marked(aliased),
        alias_probe=everywhere.probe if aliased.any() else None,
    )
    if events and (empty := _empty_cells(start.design, start.free, block)).any():
        # The indicator of a term's cell is a combination of the model's columns.
        lowering = Regression.of(products, -empty, is_real * 1.0).added_to(predictor).coefficients
        direction = Ray(np.where(np.abs(lowering) > _SOUND_PIVOT, lowering, 0), _SOUND_PIVOT)
        kept = _span(products, predictor, is_real & (empty == 0))
        is_doubtful |= kept.is_doubtful | (products.signs(direction) != -np.sign(empty)).any(
            axis=-1
        )
        predictor = replace(
            predictor,
            active=kept.keep,
            separated=kept.probe.vector != 0,
            directions=(direction,),
            limit_probe=kept.probe,
        )
    if events:  # Any other separation needs a search.
        assert predictor.active is not None
        is_doubtful |= events.is_doubtful | (
            events.keep.sum(axis=-1) < predictor.active.sum(axis=-1)
        )
    leave_alone(is_doubtful)
    return predictor


def identify_stack(problem: Problem, columns: Sequence[Array]) -> list[Predictor]:
    predictors = []
    for part, (design, free, owned) in enumerate(
        zip(problem.designs, columns, problem.owned, strict=True)
    ):
        start = Predictor.of(design, free, owned.shape[:1])
        start = replace(start, active=owned[:, free], rank=owned[:, free].sum(axis=-1))
        predictors.append(problem.source.reduce(partial(_identified, start, part == 0)))
    return predictors


def sound(solution: Solution) -> Solution:
    """A group counts as converged only if its equations kept enough digits."""
    is_adrift = not solution.family.has_maximum
    return replace(
        solution, converged=solution.converged & ((solution.pivot > _SOUND_PIVOT) | is_adrift)
    )
