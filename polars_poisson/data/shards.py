"""Data split by key columns, in pieces that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import column
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.counting import Tally
from polars_poisson.data.keys import Runs, group_ids
from polars_poisson.data.reader import needed_columns
from polars_poisson.data.sources import InMemory, Input, Partitions, Scan, collect
from polars_poisson.data.spec import Spec

T = TypeVar("T")

# A value in memory, with its copies while it is sorted and stacked.
_BYTES_PER_VALUE = 24


@dataclass(frozen=True, eq=False)
class Shard:
    """Whole groups in memory. `first` is the number of the first one among all groups."""

    frame: pl.DataFrame
    by: tuple[str, ...]
    first: int

    @cached_property
    def runs(self) -> Runs:
        return Runs(*group_ids(self.frame, self.by))

    @cached_property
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


class _Query(NamedTuple):
    """Whole groups of a scan, not yet read. It pickles, so that a worker can read it."""

    rows: pl.LazyFrame
    keys: pl.DataFrame
    first: int
    is_large: bool


def rows_of(frame: pl.LazyFrame, keys: pl.DataFrame) -> pl.LazyFrame:
    on = list(map(column, keys.columns))
    return frame.join(keys.lazy(), on=on, how="semi", nulls_equal=True, maintain_order="left")


def _queries(
    source: Scan | Partitions, names: Sequence[str], by: tuple[str, ...], budget: float
) -> Iterator[_Query]:
    rows = source.frame.select(map(column, names))
    counts = collect(
        Tally(by, {"<rows>": None}).query(source if isinstance(source, Partitions) else rows)
    )
    ends, room = counts["<rows>"].cum_sum().to_numpy(), budget // (_BYTES_PER_VALUE * len(names))
    first = 0
    while first < len(ends):
        stop = int(np.searchsorted(ends, room + (ends[first - 1] if first else 0), side="right"))
        keys = counts[first : max(stop, first + 1)].drop("<rows>")
        yield _Query(
            rows if keys.height == counts.height else rows_of(rows, keys),
            keys,
            first,
            stop <= first,
        )
        first += keys.height


def _read(query: _Query) -> Shard | LargeGroup:
    if query.is_large:
        return LargeGroup(Scan(query.rows), query.keys, query.first)
    return Shard(collect(query.rows), tuple(query.keys.columns), query.first)


def _names(spec: Spec, also: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*spec.by, *needed_columns(spec), *also]))


def shards(
    source: Input, spec: Spec, budget: float, also: Sequence[str] = ()
) -> Iterator[Shard | LargeGroup]:
    """The groups of `spec.by`, in order, with the model's columns and `also` these."""
    if isinstance(source, InMemory):
        return iter([Shard(source.frame.select(map(column, _names(spec, also))), spec.by, 0)])
    return map(_read, _queries(source, _names(spec, also), spec.by, budget))


@single_threaded_blas()
def _on_query(task: Callable[[Shard | LargeGroup], T], query: _Query) -> T:
    return task(_read(query))


def over_shards(
    source: Input,
    spec: Spec,
    budget: float,
    task: Callable[[Shard | LargeGroup], T],
    also: Sequence[str] = (),
) -> list[T]:
    """`task` of each shard, in order. With an executor, a worker reads and does each."""
    if not isinstance(source, Partitions):
        return list(map(task, shards(source, spec, budget, also)))
    queries = list(_queries(source, _names(spec, also), spec.by, budget))
    return list(source.submitted(partial(_on_query, task), queries))
