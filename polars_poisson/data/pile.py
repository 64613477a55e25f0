"""What the first pass keeps of the rows: their cells, themselves, or past the budget a sample."""

from dataclasses import dataclass, replace

from polars_poisson.core.arrays import thinned
from polars_poisson.core.blocks import BLOCK_ROWS
from polars_poisson.core.parallel import merge, merge_all
from polars_poisson.data.cells import as_cells, to_cells
from polars_poisson.data.reader import Batch, join_batches
from polars_poisson.data.totals import LevelTotals, level_totals

_LEAST_SAMPLE, _MOST_BATCHES = 4_000_000, 64


@dataclass(frozen=True)
class Thinned:
    """One row in `stride` of those seen so far. The stride doubles whenever they outgrow `room`."""

    batches: tuple[Batch, ...]
    stride: int
    room: float

    def at(self, stride: int, first: int) -> tuple[Batch, ...]:
        """Each batch keeps other places, since daily files often list the same units in order."""
        if (step := stride // self.stride) == 1:
            return self.batches
        kept = (
            batch.take(thinned(len(batch.block), step, k // self.stride))
            for k, batch in enumerate(self.batches, first)
        )
        return tuple(batch for batch in kept if len(batch.block))

    def __add__(self, other: "Thinned") -> "Thinned":
        stride = max(self.stride, other.stride)
        whole = sum(b.block.nbytes * own.stride for own in (self, other) for b in own.batches)
        while whole > stride * self.room:
            stride *= 2
        batches = self.at(stride, 0) + other.at(stride, len(self.batches))
        is_scattered = len(batches) > _MOST_BATCHES
        return Thinned((join_batches(batches),) if is_scattered else batches, stride, self.room)


@dataclass(frozen=True)
class Pile:
    """Batches held in memory. Past the budget they spill, and only level totals remain.

    So does a `sample`, if they were all rows and `keeps_sample`.
    """

    exact: bool
    budget: float
    batches: tuple[Batch, ...] = ()
    has_cells: bool = False
    spilled: tuple[LevelTotals, ...] | None = None
    keeps_sample: bool = True
    sample: Thinned | None = None

    @property
    def nbytes(self) -> int:
        return sum(batch.block.nbytes for batch in self.batches)

    def level_totals(self) -> tuple[LevelTotals, ...]:
        return merge_all([self.spilled, *map(level_totals, self.batches)]) or ()

    def spill(self) -> "Pile":
        keeps, room = self.keeps_sample and not self.has_cells, max(self.budget / 4, _LEAST_SAMPLE)
        sample = (
            (self.sample or Thinned((), 1, room)) + Thinned(self.batches, 1, room)
            if keeps
            else None
        )
        return Pile(self.exact, self.budget, (), False, self.level_totals(), keeps, sample)

    def compacted(self) -> "Pile":
        if not self.has_cells or len(self.batches) == 1:
            return self
        joined = join_batches([as_cells(batch, self.exact) for batch in self.batches])
        return replace(self, batches=(to_cells(joined, self.exact),))

    def __add__(self, other: "Pile") -> "Pile":
        pile = replace(
            self,
            batches=self.batches + other.batches,
            has_cells=self.has_cells or other.has_cells,
            spilled=merge(self.spilled, other.spilled),
            keeps_sample=self.keeps_sample and other.keeps_sample,
            sample=merge(self.sample, other.sample),
        )
        # Merging needs room of its own, so cells get a third of the budget.
        if pile.spilled is not None or pile.nbytes > self.budget / (3 if pile.has_cells else 1):
            return pile.spill()
        lengths = [len(batch.block) for batch in pile.batches]
        return pile.compacted() if sum(lengths) > 2 * lengths[0] + 8 * BLOCK_ROWS else pile
