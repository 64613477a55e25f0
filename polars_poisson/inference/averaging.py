"""The log rate if every row had a setting, averaged over the data, and its gradient."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, joint_codes, scaled, total
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.data.totals import risk_and_events
from polars_poisson.inference.curves import Curve
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.settings import Axis
from polars_poisson.inference.vanishing import Vanishing
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Solution, free_part

# The most entries in a table of settings, cells and columns.
_MOST_ENTRIES = 20_000_000


class LogRates(NamedTuple):
    """For every setting, last axis fastest. The gradient by any effects may be one row for all."""

    values: Array
    by_column: Array
    by_effect: Array


class _Sums(NamedTuple):
    """Per setting, the expected events if all rows had it, and their gradient."""

    events: Array
    gradients: Array
    exposure: PerGroup


def _set(block: Block, axes: Sequence[Axis], setting: Sequence[Array | int]) -> Block:
    for axis, at in zip(axes, setting, strict=True):
        block = axis.set_in(block, at)
    return block


def _by_effect(products: Products, cells: Array, count: int, mean: Array) -> list[Array]:
    sizes = [products.layout.sizes[factor] for factor in products.layout.absorbed]
    return [
        Scatter(joint_codes([levels, cells], [size, count]), size * count)(mean).reshape(
            count, size
        )
        for levels, size in zip(products.levels, sizes, strict=True)
    ]


def _each_setting(
    solution: Solution,
    axes: Sequence[Axis],
    settings: Array,
    vanishing: Vanishing | None,
    block: Block,
) -> _Sums:
    events, gradients, family = [], [], solution.family
    for setting in settings:
        products = [Products(p.design, _set(block, axes, setting)) for p in solution.predictors]
        etas = [p.extrapolated(x) for p, x in zip(solution.predictors, products, strict=True)]
        if vanishing:
            vanishing.open_unsure(etas[0], products[0], block)
        etas[0] = np.where(
            family.has_run_off(solution.predictors, etas, block.exposure)
            & (not family.is_proportional),
            np.nan,
            etas[0],
        )
        mean = scaled(family.mean(etas, block.exposure), block.mass)
        slopes = zip(products, family.log_mean_slopes(etas, block.exposure), strict=True)
        gradient = free_part(
            solution.predictors, [x.transposed(scaled(mean, s)) for x, s in slopes]
        )
        effects = [
            own[0] for own in _by_effect(products[0], np.zeros(len(block), np.uint8), 1, mean)
        ]
        events.append(total(mean))
        gradients.append(np.concatenate([gradient, *effects], axis=-1))
    return _Sums(
        np.stack(events, axis=-1), np.stack(gradients, axis=-2), total(risk_and_events(block)[0])
    )


def _each_cell(
    solution: Solution, axes: Sequence[Axis], slots: Sequence[int], block: Block
) -> _Sums:
    """At the first setting, for each combination of the factors in these slots."""
    count = solution.count
    products = Products(count.design.narrow, _set(block, axes, [0] * len(axes)))
    sizes = [products.layout.sizes[slot] for slot in slots]
    cells = Scatter(joint_codes([block.codes[slot] for slot in slots], sizes), math.prod(sizes))
    mean = scaled(solution.family.mean([count.fitted(products)], block.exposure), block.mass)
    columns = products.design.cells_to_solver(products.by_key(cells, mean))[count.free].T
    gradients = np.hstack([columns, *_by_effect(products, cells.codes, cells.size, mean)])
    return _Sums(cells(mean), gradients, total(risk_and_events(block)[0]))


def rows_at(
    estimates: Estimates,
    axes: Sequence[Axis],
    settings: Array,
    codes: dict[int, Array] | None = None,
) -> Array:
    """The count part's columns at each setting, with any other `codes`, and the rest at zero."""
    zeros, encoding = np.zeros(len(settings), np.intp), estimates.encoding
    values = sum(item.size for item in encoding.learnt if not item.is_factor)
    own = tuple((codes or {}).get(slot, zeros) for slot in range(len(encoding.factors)))
    block = _set(Block(own, (zeros,) * values, zeros), axes, list(settings.T))
    rows = Products(estimates.solution.count.design, block).rows()
    return np.pad(rows, ((0, 0), (0, len(estimates.names) - rows.shape[1])))


def modifiers(estimates: Estimates, axes: Sequence[Axis]) -> set[int] | None:
    """The variables that decide by how much a setting multiplies a row's rate. None if all do."""
    positions = {i for axis in axes for i in axis.positions}
    later = {i for part in estimates.encoding.parts[1:] for term in part.terms for i in term}
    is_product = estimates.spec.family.is_proportional and not positions & later
    if not is_product or any(axis.mixed for axis in axes):
        return None
    terms = (term for term in estimates.encoding.parts[0].terms if positions & set(term))
    return {i for term in terms for i in term} - positions


def is_determined(estimates: Estimates) -> bool:
    return not np.isin(estimates.status, (Status.ALIASED, Status.SEPARATED)).any()


def _by_cells(
    estimates: Estimates,
    source: Source,
    axes: Sequence[Axis],
    settings: Array,
    slots: Sequence[int],
) -> _Sums:
    """Where only factors modify the settings, one pass serves them all."""
    solution, sizes = estimates.solution, [estimates.encoding.sizes[slot] for slot in slots]
    cells = source.reduce(partial(_each_cell, solution, axes, slots), solution.block_rows)
    places = np.tile(np.arange(len(cells.events)), len(settings))
    codes = dict(zip(slots, np.unravel_index(places, sizes, order="F"), strict=True))
    rows = rows_at(estimates, axes, settings.repeat(len(cells.events), axis=0), codes)
    shifts = rows.reshape(len(settings), len(cells.events), -1) - rows[: len(cells.events)]
    ratios = np.exp(shifts @ estimates.coefficients)
    gradients, moved = (
        ratios @ cells.gradients,
        np.einsum("kc,kcj->kj", ratios * cells.events, shifts),
    )
    gradients[:, : len(solution.count.free)] += estimates.to_solver(moved)
    return _Sums(ratios @ cells.events, gradients, cells.exposure)


def _along_curve(
    estimates: Estimates, source: Source, others: Sequence[Axis], curve: Curve
) -> _Sums:
    """One pass for each setting of the other axes serves all values of a number."""
    found = []
    for setting in np.ndindex(*map(len, others)):
        kernel = partial(_on_curve, curve, others, setting)
        found.append(source.reduce(kernel, curve.block_rows))
    events, sums, exposure = zip(*found, strict=True)
    columns, effects = np.split(np.vstack(sums), [len(estimates.names)], axis=1)
    gradients, count = estimates.to_solver(columns), estimates.solution.count
    if effects.size:  # A derived column is made of the effects too.
        added = np.zeros(columns.shape)
        for at, combination in zip(count.design.derived_at, count.design.derived, strict=True):
            added[:, at] = effects @ combination[columns.shape[1] :]
        gradients += added[:, count.free]
    return _Sums(np.concatenate(events), np.hstack([gradients, effects]), exposure[0])


def _on_curve(curve: Curve, axes: Sequence[Axis], setting: Sequence[int], block: Block) -> _Sums:
    return _Sums(*curve.totals(_set(block, axes, setting)), total(risk_and_events(block)[0]))


def _summed(estimates: Estimates, data: FitData, axes: Sequence[Axis], settings: Array) -> _Sums:
    solution, encoding, others = estimates.solution, estimates.encoding, modifiers(estimates, axes)
    is_simple = isinstance(data, Dataset) and not any(axis.mixed for axis in axes)
    is_plain = is_simple and is_determined(estimates) and solution.count.limit_probe is None
    if is_plain and others and len(solution.predictors) == 1:
        cells = math.prod(encoding.learnt[i].size for i in others)
        size = cells * (len(settings) * len(estimates.names) + solution.count.design.layout.length)
        if size < _MOST_ENTRIES and all(encoding.learnt[i].is_factor for i in others):
            slots = [encoding.slots[i] for i in others]
            return _by_cells(estimates, data.source(), axes, settings, slots)
    vanishing = Vanishing.of(solution.count, source := data.source())
    is_grid = len(settings) == math.prod(map(len, axes)) > 1
    if is_simple and is_grid and not axes[-1].codes:
        curve = Curve(solution, axes[-1], vanishing)
        if is_plain or curve.keeps_to_the_data:
            return _along_curve(estimates, source, axes[:-1], curve)
    if not any(axis.mixed for axis in axes):
        return source.reduce(
            partial(_each_setting, solution, axes, settings, vanishing), solution.block_rows
        )
    assert isinstance(data, Dataset)
    found = []
    for setting in settings:
        own = encoding
        for axis, at in zip(axes, setting.tolist(), strict=True):
            own = axis.read_as(own, at) if axis.mixed else own
        found.append(
            data.source(own).reduce(
                partial(_each_setting, solution, axes, setting[None], vanishing)
            )
        )
    return _Sums(
        np.concatenate([f.events for f in found]),
        np.concatenate([f.gradients for f in found]),
        found[0].exposure,
    )


def _leaders(estimates: Estimates, rows: Array) -> tuple[Array, Array]:
    """One of each set of settings that no ray tells apart, and each setting's set.

    Within a set, the same rows are separated or not estimable, and the others differ by one ratio.
    """
    rows, marks = rows[:, : estimates.solution.count.design.layout.width], [np.zeros(len(rows))]
    for ray in estimates.solution.count.rays:
        vector = ray.vector[: rows.shape[1]]
        along, size = rows @ vector, abs(rows) @ abs(vector)
        along[abs(along) <= ray.noise + ray.share * size] = 0
        marks.append(along)
    return np.unique(marks, axis=1, return_index=True, return_inverse=True)[1:]


@np.errstate(all="ignore")
def log_rates(estimates: Estimates, data: FitData | None, axes: Sequence[Axis]) -> LogRates:
    """Without data they are relative to the first setting, so the model may have no modifiers."""
    settings = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1).T
    width, is_plain = (
        estimates.solution.information.shape[-1],
        data is None or is_determined(estimates),
    )
    shifts_suffice = data is None or (
        modifiers(estimates, axes) == set() and (is_plain or not estimates.groups)
    )
    leaders, sets = np.arange(len(settings)), np.zeros(1, int)
    if shifts_suffice:
        rows = rows_at(estimates, axes, settings)
        leaders, sets = (sets, sets) if is_plain else _leaders(estimates, rows)
    values, gradients = np.zeros(1), np.zeros((1, width))
    if data:
        events, gradients, exposure = _summed(estimates, data, axes, settings[leaders])
        events = np.where(events > 0, events, np.nan)  # A level without events has no estimate.
        values, gradients = np.log(events / along_rows(exposure)), gradients / events[..., None]
    columns, effects = np.split(gradients, [width], axis=-1)
    if not shifts_suffice:
        return LogRates(values, columns, effects)
    shifts = rows - rows[leaders[sets]]
    if is_plain:
        shifts = np.where(estimates.estimable(shifts)[..., None], shifts, np.nan)
    values = values[..., sets] + np.vecdot(shifts, estimates.coefficients[..., None, :])
    return LogRates(
        values, columns[..., sets, :] + estimates.to_solver(shifts), effects[..., sets, :]
    )
