"""Profile limits of many coefficients at once, by the method of Venzon and Moolgavkar (1988).

Each limit is a point where the loss has risen by the cutoff and the other coefficients are at their
best. Steps on the fit's own information find it, so a pass needs no curvature and serves them all.
"""

from functools import partial

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block, Source
from polars_poisson.families.base import Family
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution

_MOST_PASSES = 20
# Limits at a time, and those times rows: a few such arrays stay in a core's cache.
_LIMITS, _ENTRIES = 64, 130_000
# A last step along the profile, in standard errors, and the loss that the others could still save.
_LAST_STEP, _LAST_GAIN = 1e-3, 1e-7


def _rises(family: Family, count: Predictor, moves: Array, block: Block) -> tuple[Array, Array]:
    products = Products(count.design, block)
    eta, rises, scores = count.fitted(products), np.zeros(moves.shape[1]), np.zeros(moves.shape)
    step = max(_ENTRIES // _LIMITS, 2 * max([0, *(own.size for own in products.layout.sheets)]))
    for rows in (slice(start, start + step) for start in range(0, len(block), step)):
        part = block.take(rows)
        for some in (slice(start, start + _LIMITS) for start in range(0, len(rises), _LIMITS)):
            rise, own = family.moved_terms(
                part, eta[rows], products.predict_each(moves[:, some], rows)
            )
            rises[some] += rise
            scores[:, some] += products.transposed_each(own, rows)
    return rises, scores


def can_serve(solution: Solution) -> bool:
    design = solution.count.design
    return solution.family.has_maximum and not (design.derived or design.layout.absorbed)


@np.errstate(all="ignore")
def joint_limits(source: Source, solution: Solution, columns: Array, root: float) -> Array:
    """Lower and upper limits, where the loss has risen by `root` squared. NaN if not found."""
    count, bread, family = solution.count, solution.bread, solution.family.for_profile()
    places = np.searchsorted(count.free, columns).repeat(2)
    variances = bread[places, places]
    paths = bread[places] / variances[:, None]
    moves = paths * (np.tile([-root, root], len(columns)) * np.sqrt(variances))[:, None]
    found, active = np.full(len(places), np.nan), np.arange(len(places))
    last, last_gain, stride = np.zeros(moves.shape), np.ones(len(places)), np.ones(len(places))
    for _ in range(_MOST_PASSES):
        if not len(active):
            break
        own = np.arange(len(active)), places[active]
        kernel = partial(
            _rises, family, count, count.design.spread(moves[active], count.free).T.copy()
        )
        rises, scores = source.reduce(kernel, solution.block_rows)
        scores = scores[count.free].T
        steps = scores @ bread
        slopes = steps[own] / variances[active]
        steps -= paths[active] * steps[own][:, None]
        gains = np.vecdot(scores, steps)
        # What is left of the last step says how far the information is off in its direction.
        left = np.vecdot(scores, last[active]) / last_gain[active]
        stride[active] = np.clip(stride[active] / np.maximum(1 - left, 0.25), 0.1, 4)
        roots = np.sqrt(rises - gains * stride[active])
        held = moves[active][own]
        along = np.clip((roots - root) * roots / slopes / held, -0.5, 1)
        is_done = abs(along * held) < _LAST_STEP * np.sqrt(variances[active])
        is_done &= (gains < _LAST_GAIN * root**2) & (
            abs(along) * np.sqrt(abs(gains)) < _LAST_GAIN * root
        )
        found[active[is_done]] = (held * (1 + along))[is_done]
        moves[active] = (moves[active] + steps * stride[active, None]) * (1 + along[:, None])
        last[active], last_gain[active] = steps, np.maximum(gains, np.finfo(float).tiny)
        active = active[~is_done & np.isfinite(moves[active]).all(axis=1)]
    return np.asarray(count.coefficients[columns, None] + found.reshape(-1, 2))
