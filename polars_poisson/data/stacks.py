"""Many small groups as stacks: padded to one length, in the columns of one shared encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, floats, scaled
from polars_poisson.core.blocks import Stack
from polars_poisson.core.errors import DataError
from polars_poisson.core.group_axis import leave_alone
from polars_poisson.core.parallel import WORKERS
from polars_poisson.data.basis_learning import learn_stacked_basis
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.encoder import encode_known
from polars_poisson.data.factors import Factor, factorize
from polars_poisson.data.keys import Runs
from polars_poisson.data.learning import check_square, learn
from polars_poisson.data.reader import Batch, Reader
from polars_poisson.data.shards import Shard
from polars_poisson.data.sources import InMemory
from polars_poisson.data.spec import LARGEST, Spec
from polars_poisson.data.totals import (
    LevelTotals,
    Totals,
    level_totals,
    risk_and_events,
    row_totals,
)
from polars_poisson.formula.encoding import Encoding

# Past these a group is as quick to fit by itself, with factors kept as codes.
_MAX_WIDTH, _MAX_VALUES = 64, 100_000
_CHUNK_VALUES = 800_000


def can_stack(spec: Spec) -> bool:
    """Whether every group's columns are a subset of the columns of all groups together."""
    is_plain = all(variable.kind != "score" for variable in spec.formula.variables)
    expressions = (own for own in spec.measures.values() if isinstance(own, pl.Expr))
    is_by_row = all(own.meta.is_row_separable() for own in expressions)
    has_own_reference = LARGEST in spec.reference.values()
    has_boundary = any(own.boundary for own in spec.formula.variables)
    is_special = spec.formula.parts[0].absorbed or spec.is_shrunk or spec.survey or has_boundary
    return is_plain and is_by_row and not (has_own_reference or is_special)


@dataclass(frozen=True, eq=False)
class ShardRows:
    """The usable rows of a shard, by group. `kept` marks them in its frame; None means all."""

    shard: Shard
    spec: Spec
    batch: Batch
    kept: Array | None
    runs: Runs

    @classmethod
    def of(cls, shard: Shard, spec: Spec) -> "ShardRows | None":
        reader = Reader(spec, shard.frame.schema)
        batch, kept, _, failures = reader(InMemory(shard.frame).whole(reader.selection))
        failures.raise_if_any()
        runs = shard.runs if kept is None else Runs(shard.runs.ids[kept], len(shard.runs.sizes))
        # Sorted at once, while a column is in cache. That is far quicker than a stack at a time.
        return None if batch is None else cls(shard, spec, batch.take(runs.order), kept, runs)

    def shared_encoding(self) -> Encoding | None:
        """With the levels of all groups, and no bases yet. None if it cannot serve."""
        levels = dict(zip(self.batch.levels, level_totals(self.batch), strict=True))
        try:
            check_square(self.spec.formula, {key: own.values for key, own in levels.items()})
            encoding = learn(self.spec, levels, lambda _: None)[0]
        except DataError:  # Each group will say so for itself.
            return None
        return None if encoding.total_width > _MAX_WIDTH or 1 in encoding.sizes else encoding

    def chunks(self, groups: Array, width: int) -> list[Array]:
        """The small ones of these groups, in equal shares for the cores, and of similar sizes."""
        sizes = self.runs.sizes
        small = groups[(sizes[groups] > 0) & (sizes[groups] * width <= _MAX_VALUES)]
        if not len(small):
            return []
        small = small[np.argsort(sizes[small], kind="stable")]
        work = (np.maximum(sizes[small], width) * (width + 2)).cumsum()
        shares = WORKERS * -(-work[-1] // (WORKERS * _CHUNK_VALUES))
        # A chunk also ends where its padding would grow fourfold.
        labels = (work - 1) * shares // work[-1] + np.log2(sizes[small] / sizes[small[0]]).astype(
            int
        ) // 2
        return np.split(small, np.flatnonzero(np.diff(labels)) + 1)

    @cached_property
    def _keys(self) -> dict[str, Factor]:
        return {}

    def key(self, name: str) -> Factor:
        if name not in self._keys:
            column = self.shard.frame.get_column(name)
            codes, values = factorize(column if self.kept is None else column.filter(self.kept))
            self._keys[name] = Factor(codes.take(self.runs.order), values)
        return self._keys[name]

    def stacked(self, groups: Array, encoding: Encoding) -> "StackData":
        """Learns a basis for each group, unless the encoding has them already."""
        sizes = self.runs.sizes[groups, None]
        places = np.arange(sizes.max())
        rows = self.runs.starts[groups, None] + np.minimum(places, sizes - 1)
        block = self.batch.block.take(rows)
        block = replace(block, y=floats(block.y), freq=scaled(floats(places < sizes), block.freq))
        batch = replace(self.batch, block=block)
        learnt = (
            replace(item, basis=learn_stacked_basis(item.variable, batch))
            if item.variable.is_learnt and item.basis is None
            else item
            for item in encoding.learnt
        )
        encoding = replace(encoding, learnt=tuple(learnt))
        block = encode_known(encoding, batch, np.arange(len(groups))[:, None])[0]
        return StackData(self, groups, rows, encoding, Stack(replace(block, columns={})))


@dataclass(frozen=True, eq=False)
class StackData:
    """What `Dataset` is to one fit. `places` gives each padded row's place among the shard's."""

    shard_rows: ShardRows
    groups: Array
    places: Array
    encoding: Encoding
    stack: Stack

    per_group = ("groups", "places", "encoding", "stack")

    @property
    def spec(self) -> Spec:
        return self.shard_rows.spec

    @property
    def schema(self) -> pl.Schema:
        return self.shard_rows.shard.frame.schema

    @property
    def n_cells(self) -> Array:
        return self.shard_rows.runs.sizes.take(self.groups)

    @property
    def n_dropped(self) -> Array:
        dropped: Array = self.shard_rows.shard.runs.sizes.take(self.groups) - self.n_cells
        return dropped

    @property
    def dropped(self) -> dict[str, int]:
        return {}

    @cached_property
    def totals(self) -> Totals:
        return Totals(
            *np.broadcast_arrays(*row_totals(self.spec.family.whole_counts, self.stack.block))
        )

    @cached_property
    def level_totals(self) -> list[LevelTotals]:
        block, totals = self.stack.block, []
        amounts = risk_and_events(block) if block.codes else ()
        for item, codes in zip(self.encoding.factors, block.codes, strict=True):
            assert item.levels is not None
            cells = np.arange(len(block))[:, None] * item.size + codes
            scatter = Scatter(cells.ravel(), len(block) * item.size)
            totals.append(
                LevelTotals(
                    item.levels, *(scatter(a.ravel()).reshape(-1, item.size) for a in amounts)
                )
            )
        return totals

    def check_levels(self) -> None:
        """A group with one level of a factor, or without its named reference, must say so."""
        for item, totals in zip(self.encoding.factors, self.level_totals, strict=True):
            is_named = item.variable.source.text in self.spec.reference
            seen = totals.exposure > 0
            leave_alone((seen.sum(axis=1) < 2) | (is_named & ~seen[:, 0]))

    def source(self) -> Stack:
        return self.stack

    def rows(self) -> Stack:
        return self.stack

    def keyed(self, names: Sequence[str]) -> tuple[Stack, list[int]]:
        """As `Dataset.keyed`."""
        keys, block = list(map(self.shard_rows.key, names)), self.stack.block
        codes = (*block.codes, *(key.codes.take(self.places) for key in keys))
        return Stack(replace(block, codes=codes)), [len(key.values) for key in keys]


FitData = Dataset | StackData
