"""Data split by key columns, in pieces that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import column
from polars_poisson.data.keys import Runs, group_ids
from polars_poisson.data.reader import needed_columns
from polars_poisson.data.sources import InMemory, Input, Scan, collect
from polars_poisson.data.spec import Spec


@dataclass(frozen=True, eq=False)
class Shard:
    """Whole groups in memory. `first` is the number of the first one among all groups."""

    frame: pl.DataFrame
    by: tuple[str, ...]
    first: int

    @cached_property
    def runs(self) -> Runs:
        return Runs(*group_ids(self.frame, self.by))

    @property
    def keys(self) -> pl.DataFrame:
        first: Array = self.runs.order[self.runs.starts]
        return self.frame.select(map(column, self.by))[first]

    def input(self, group: int) -> Input:
        return InMemory(self.frame[self.runs[group]])


@dataclass(frozen=True, eq=False)
class LargeGroup:
    """One group that is itself too large for memory."""

    scan: Scan
    keys: pl.DataFrame
    first: int

    def input(self, group: int) -> Input:
        return self.scan


def shards(
    source: Input, spec: Spec, by: tuple[str, ...], budget: float, also: Sequence[str] = ()
) -> Iterator[Shard | LargeGroup]:
    names = list(dict.fromkeys([*by, *needed_columns(spec), *also]))
    frame = source.frame.select(map(column, names))
    if isinstance(frame, pl.DataFrame):
        yield Shard(frame, by, 0)
        return
    counts = collect(frame.group_by(map(column, by)).len("<rows>"))
    counts = counts[np.argsort(group_ids(counts, by)[0])]
    ends, room = counts["<rows>"].cast(pl.Int64).cum_sum().to_numpy(), budget // (24 * len(names))
    first = 0
    while first < len(ends):
        stop = int(np.searchsorted(ends, room + (ends[first - 1] if first else 0), side="right"))
        keys = counts[first : max(stop, first + 1)].drop("<rows>")
        on = list(map(column, by))
        own = (
            frame
            if keys.height == counts.height
            else frame.join(keys.lazy(), on=on, how="semi", nulls_equal=True, maintain_order="left")
        )
        yield Shard(collect(own), by, first) if stop > first else LargeGroup(Scan(own), keys, first)
        first += keys.height
