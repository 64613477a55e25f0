"""Sums over rows that no coefficient enters: likelihood constants, level totals, an imprint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, floats, scaled, total
from polars_poisson.core.blocks import BLOCK_ROWS, Block
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.core.levels import labels
from polars_poisson.core.parallel import fold
from polars_poisson.data.cells import cell_sums
from polars_poisson.data.factors import unify
from polars_poisson.data.reader import Batch
from polars_poisson.families.special import saturated_terms

_TABLED_COUNTS = 2_048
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
    y, mass = floats(block.y), block.mass
    if (whole or block.y.dtype.kind != "f") and y.max() < _TABLED_COUNTS:
        index = block.y.astype(np.intp, copy=False)
        y_log_y, saturated = (table.take(index) for table in _count_tables())
    else:
        y_log_y, saturated = saturated_terms(y)
    events = scaled(y, mass)
    if block.exposure is None:
        exposure, y_log_exposure = y.shape[-1] if mass is None else total(mass), 0.0
    else:
        exposure = total(block.exposure, mass)
        y_log_exposure = total(np.log(block.exposure), events)
    return Totals(
        nobs=y.shape[-1] if block.freq is None else total(block.freq),
        zeros=y.shape[-1] - np.count_nonzero(block.y, axis=-1 if y.ndim > 1 else None),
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


def _by_level(sizes: list[int], block: Block) -> tuple[Any, ...]:
    amounts = risk_and_events(block)
    return tuple(
        tuple(map(Scatter(*pair), amounts)) for pair in zip(block.codes, sizes, strict=True)
    )


def level_totals(batch: Batch) -> tuple[LevelTotals, ...]:
    if not batch.levels:
        return ()
    sizes = [len(values) for values in batch.levels.values()]
    sums = fold(partial(_by_level, sizes), batch.block.split(max(2 * BLOCK_ROWS, *sizes)))
    found = [
        LevelTotals(values, *pair) for values, pair in zip(batch.levels.values(), sums, strict=True)
    ]
    return tuple(t if t.exposure.all() else t.take(np.flatnonzero(t.exposure)) for t in found)


def imprint(batch: Batch, factors: int, numbers: int, keys: list[float]) -> Array:
    """Sums that are equal for rows and their cells, in any order, and move if the data does.

    Row 0 holds the sums and row 1 their sizes, against which rounding is judged.
    """
    hashes = (labels(values).hash().to_numpy() for values in list(batch.levels.values())[:factors])
    noise = [1 + (hashed >> np.uint64(11)) / 2.0**53 for hashed in hashes]

    def kernel(block: Block) -> Array:
        sums, mark = cell_sums(block), np.ones(len(block))
        for table, codes in zip(noise, block.codes, strict=False):
            mark += table.take(codes)
        mark *= mark
        plain = [total(mark, values) for values in sums.values()]
        mark *= sums["count"] + sums["y"]
        values = list(map(floats, block.values[:numbers]))
        return np.array(
            [
                plain + [total(x, mark) for x in values],
                plain + [total(np.abs(x), mark) for x in values],
            ]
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
