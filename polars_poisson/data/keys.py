"""Rows numbered by their key columns, in level order."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, joint_codes
from polars_poisson.core.columns import column, unnamed
from polars_poisson.core.levels import label_expr, level_order
from polars_poisson.data.factors import code_type, factorize


def _ranks(series: pl.Series) -> tuple[Array, int]:
    """Each row's place in level order, with null last, and the number of places."""
    codes, values = factorize(series.drop_nulls())
    places = np.empty(len(values), code_type(len(values) + 1))
    places[level_order(values).to_numpy()] = np.arange(len(values))
    if not series.has_nulls():
        return places.take(codes), len(values)
    ranks = np.full(len(series), len(values), places.dtype)
    ranks[series.is_not_null().to_numpy()] = places.take(codes)
    return ranks, len(values) + 1


def _occurring(ids: Array, count: int) -> Array:
    used = np.zeros(count, bool)
    used[ids[: 20 * count]] = True  # Often enough to see them all.
    if not used.all():
        used[ids] = True
    return used


def group_ids(frame: pl.DataFrame, keys: Sequence[str]) -> tuple[Array, int]:
    """Each row's group, numbered in level order with the first key slowest, and their count."""
    ids, count = None, 1
    for key in keys:
        ranks, size = _ranks(unnamed(frame.get_column(key)))
        ids = ranks if ids is None else joint_codes([ranks, ids], [size, count])
        count = count * size
        if count > 2 * len(ids) + 1_000:
            distinct, ids = np.unique(ids, return_inverse=True)
            count = len(distinct)
        elif not (used := _occurring(ids, count)).all():
            ids, count = (used.cumsum() - 1).take(ids), int(used.sum())
    assert ids is not None
    return ids.astype(code_type(count), copy=False), count


class Runs:
    """The rows of each group, from every row's group."""

    def __init__(self, ids: Array, count: int) -> None:
        self.ids, self.sizes = ids, np.bincount(ids, minlength=count)
        self.starts = self.sizes.cumsum() - self.sizes
        self.order = np.argsort(ids, kind="stable")

    def __getitem__(self, group: int) -> Array:
        return self.order[self.starts[group] : self.starts[group] + self.sizes[group]]


def find_groups(frame: pl.DataFrame, keys: pl.DataFrame) -> Array:
    """Each row's place among `keys`, or -1. Keys of another type are matched by label."""

    def comparable(side: pl.DataFrame) -> pl.DataFrame:
        return side.select(
            (
                column(name)
                if frame.schema[name] == dtype
                else label_expr(column(name), side.schema[name])
            ).alias(str(k))
            for k, (name, dtype) in enumerate(keys.schema.items())
        )

    rows, known = comparable(frame), comparable(keys).with_row_index()
    found = rows.join(known, on=rows.columns, how="left", nulls_equal=True, maintain_order="left")
    return found["index"].cast(pl.Int64).fill_null(-1).to_numpy()
