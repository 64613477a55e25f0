"""Rows of numbers that add up by key, across batches and workers."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter
from polars_poisson.data.keys import group_ids

_FEW_KEYS = 10_000


def distinct(keys: pl.DataFrame) -> tuple[Array, pl.DataFrame]:
    """Each row's place among the distinct keys, and those in level order."""
    if not keys.height:
        return np.zeros(keys.height, np.intp), keys
    ids, count = group_ids(keys, keys.columns)
    rows = np.empty(count, np.intp)
    rows[ids] = np.arange(len(ids))
    return ids, keys[rows]


def summed_by(ids: Array, count: int, rows: Array) -> Array:
    return Scatter(ids, count)(np.ones(len(ids)), np.ascontiguousarray(rows, float))


@dataclass(frozen=True)
class KeyedSums:
    """Pairs of keys and their rows, which are summed whenever they have doubled."""

    parts: tuple[tuple[pl.DataFrame, Array], ...]

    def summed(self) -> tuple[pl.DataFrame, Array]:
        keys, rows = zip(*self.parts, strict=True)
        ids, found = distinct(pl.concat(keys))
        return found, summed_by(ids, found.height, np.concatenate(rows))

    def __add__(self, other: "KeyedSums") -> "KeyedSums":
        both = KeyedSums(self.parts + other.parts)
        sizes = [len(rows) for _, rows in both.parts]
        return KeyedSums((both.summed(),)) if sum(sizes) > 2 * sizes[0] + _FEW_KEYS else both
