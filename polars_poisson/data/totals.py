"""Sums over rows that no coefficient enters: likelihood constants, level totals, an imprint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import (
    Array,
    Scatter,
    floats,
    joint_codes,
    look_up,
    scaled,
    total,
)
from polars_poisson.core.blocks import BLOCK_ROWS, Block
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.core.levels import labels
from polars_poisson.core.parallel import fold
from polars_poisson.data.cells import cell_sums
from polars_poisson.data.factors import unify
from polars_poisson.data.reader import Batch
from polars_poisson.families.special import saturated_terms

_TABLED_COUNTS, _BUNDLE_CELLS = 2_048, 8_192
# A number this many times its own range from zero is nearly collinear with a constant.
_FAR = 20
# The imprints of the same rows differ by less than this share, in whatever order they come.
_SAME_IMPRINT = 1e-11


class Totals(NamedTuple):
    """Weighted sums over the rows: numbers, or arrays with one entry per group."""

    nobs: PerGroup
    zeros: PerGroup
    events: PerGroup
    exposure: PerGroup
    y_log_exposure: PerGroup
    y_log_y: PerGroup
    saturated: PerGroup


@cache
def _count_tables() -> tuple[Array, Array]:
    return saturated_terms(np.arange(float(_TABLED_COUNTS)))


def row_totals(whole: bool, block: Block) -> Totals:
    rows, length = replace(block, codes=(), values=()).with_events, block.y.shape[-1]
    y, mass = floats(rows.y), rows.mass
    if (whole or rows.y.dtype.kind != "f") and y.max(initial=0) < _TABLED_COUNTS:
        index = rows.y.astype(np.intp, copy=False)
        y_log_y, saturated = (table.take(index) for table in _count_tables())
    else:
        y_log_y, saturated = saturated_terms(y)
    events = scaled(y, mass)
    if block.exposure is None:
        exposure = length if block.mass is None else total(block.mass)
    else:
        exposure = total(block.exposure, block.mass)
    y_log_exposure = 0.0 if rows.exposure is None else total(np.log(rows.exposure), events)
    return Totals(
        nobs=length if block.freq is None else total(block.freq),
        zeros=length - np.count_nonzero(rows.y, axis=-1 if y.ndim > 1 else None),
        events=total(events),
        exposure=exposure,
        y_log_exposure=y_log_exposure,
        y_log_y=total(y_log_y, mass),
        saturated=total(saturated, mass),
    )


@dataclass(frozen=True)
class LevelTotals:
    """The exposure (without any offset) and the events of each value of a factor."""

    values: pl.Series
    exposure: Array
    events: Array

    per_group = ("exposure", "events")

    def __add__(self, other: "LevelTotals") -> "LevelTotals":
        values, places = unify([self.values, other.values])
        scatter = Scatter(np.concatenate(places), len(values))
        exposure, events = np.r_[self.exposure, other.exposure], np.r_[self.events, other.events]
        return LevelTotals(values, scatter(exposure), scatter(events))

    def take(self, at: Array) -> "LevelTotals":
        return LevelTotals(self.values.gather(at), self.exposure[at], self.events[at])


def risk_and_events(block: Block) -> tuple[Array, Array]:
    mass, risk = block.mass, block.exposure if block.risk is None else block.risk
    exposure = scaled(np.ones(block.y.shape) if risk is None else risk, mass)
    return exposure, scaled(floats(block.y), mass)


def _by_level(sizes: list[int], bundles: list[list[int]], block: Block) -> tuple[Any, ...]:
    amounts, tables = risk_and_events(block), []
    for bundle in bundles:
        scatter = Scatter(_bundled(block, bundle, sizes), math.prod(sizes[k] for k in bundle))
        tables.append(tuple(map(scatter, amounts)))
    return tuple(tables)


def _bundled(block: Block, bundle: list[int], sizes: list[int]) -> Array:
    codes = [block.codes[k] for k in bundle]
    return joint_codes(codes, [sizes[k] for k in bundle]) if codes[1:] else codes[0]


def _bundles(sizes: list[int], rows: int) -> list[list[int]]:
    """Factors that are taken together, by their combinations, which must be few beside the rows."""
    bundles, cells = list[list[int]](), min(_BUNDLE_CELLS, rows // 32)
    for k, size in enumerate(sizes):
        if bundles and size > 1 and size * math.prod(sizes[i] for i in bundles[-1]) <= cells:
            bundles[-1].append(k)
        else:
            bundles.append([k])
    return bundles


def level_totals(batch: Batch) -> tuple[LevelTotals, ...]:
    if not batch.levels:
        return ()
    sizes, block = [len(values) for values in batch.levels.values()], batch.block
    bundles, sums = _bundles(sizes, len(block)), list[Any]()
    tables = fold(partial(_by_level, sizes, bundles), block.split(max(2 * BLOCK_ROWS, *sizes)))
    for bundle, pair in zip(bundles, tables, strict=True):
        cubes = [own.reshape([sizes[k] for k in bundle], order="F") for own in pair]
        for axis in range(len(bundle)):
            others = tuple(k for k in range(len(bundle)) if k != axis)
            sums.append([cube.sum(axis=others) for cube in cubes] if others else pair)
    found = [
        LevelTotals(values, *pair) for values, pair in zip(batch.levels.values(), sums, strict=True)
    ]
    return tuple(t if t.exposure.all() else t.take(np.flatnonzero(t.exposure)) for t in found)


def imprint(batch: Batch, factors: int, numbers: int, keys: list[float], *, sized: bool) -> Array:
    """Sums that are equal for rows and their cells, in any order, and move if the data does.

    Row 0 holds the sums and, if `sized`, row 1 their sizes, against which rounding is judged.
    """
    hashes = (labels(values).hash().to_numpy() for values in list(batch.levels.values())[:factors])
    noise = [1 + (hashed >> np.uint64(11)) / 2.0**53 for hashed in hashes]
    sizes = list(map(len, noise))
    bundles = _bundles(sizes, len(batch.block))
    tables = [reduce(np.add.outer, [noise[k] for k in own]).ravel("F") for own in bundles]

    def kernel(block: Block) -> Array:
        sums, mark = cell_sums(block), np.ones(len(block))
        for table, bundle in zip(tables, bundles, strict=True):
            mark += look_up(table, _bundled(block, bundle, sizes))
        mark *= mark
        plain = [total(mark, values) for values in sums.values()]
        mark *= sums["count"] + sums["y"]
        values = list(map(floats, block.values[:numbers]))
        found = plain + [total(x, mark) for x in values]
        return np.array(
            [found, plain + [total(np.abs(x), mark) for x in values] if sized else found]
        )

    return np.hstack([fold(kernel, batch.block.split()), [keys, keys]])


def same_imprint(first: Array, second: Array | None) -> bool:
    return second is not None and bool(
        (np.abs(first - second)[0] <= _SAME_IMPRINT * first[1]).all()
    )


@dataclass(frozen=True)
class Ends:
    """The least and greatest value of each number, wherever they could show it far from zero."""

    low: Array
    high: Array

    @classmethod
    def of(cls, block: Block) -> "Ends":
        head = np.array([x[:16] for x in block.values] or np.zeros((0, 1)), float)
        ends = cls(head.min(axis=1), head.max(axis=1))
        for k in np.flatnonzero(ends.are_far):
            ends.low[k], ends.high[k] = block.values[k].min(), block.values[k].max()
        return ends

    def __add__(self, other: "Ends") -> "Ends":
        return Ends(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def are_far(self) -> Array:
        far: Array = (self.high - self.low) * _FAR < np.abs(self.low)
        return far

    def centres(self, names: Sequence[str]) -> dict[str, float]:
        """Values this close together lose no digit when their centre is subtracted."""
        chosen = np.flatnonzero(self.are_far & (self.high > self.low))
        return {names[k]: float(self.low[k] / 2 + self.high[k] / 2) for k in chosen.tolist()}
