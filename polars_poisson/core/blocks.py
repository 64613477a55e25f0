"""Blocks of encoded rows, and the one operation that the solver asks of data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from polars_poisson.core.arrays import Array, even_slices, look_up, or_ones, scaled, thinned
from polars_poisson.core.parallel import each, fold

T = TypeVar("T")
Coding = Literal["treatment", "full", "sum"]

BLOCK_ROWS = 65_536
# Up to this a batch may be one of several that Polars is streaming, on all cores already.
MORSEL_ROWS = 4 * BLOCK_ROWS
_MANY_ROWS = 4_096
_MEASURES = ("y", "exposure", "weight", "freq", "count", "square", "risk")


@dataclass(frozen=True, slots=True)
class Block:
    """Rows, or cells, as parallel arrays. A missing array stands for ones.

    `exposure` includes any offset; `risk` is then the exposure without it. In a block of cells,
    `y`, `exposure` and `risk` are weighted totals, `count` is the number of rows in each cell and
    `square` is their total of y^2 / exposure.
    """

    codes: tuple[Array, ...]
    values: tuple[Array, ...]
    y: Array
    exposure: Array | None = None
    weight: Array | None = None
    freq: Array | None = None
    count: Array | None = None
    square: Array | None = None
    risk: Array | None = None
    # A stack is read so often that it keeps its model columns, and their extents, by layout.
    columns: dict[object, Array] | None = None
    # What has been worked out from these very arrays. A changed copy starts without it.
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    per_group = ("codes", "values", *_MEASURES, "columns")

    def __reduce__(self) -> tuple[type["Block"], tuple[Any, ...]]:
        return Block, (self.codes, self.values, *(getattr(self, name) for name in _MEASURES))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def mass(self) -> Array | None:
        """What multiplies each row's log-likelihood."""
        return self.freq if self.weight is None else scaled(self.weight, self.freq)

    @property
    def multiplicity(self) -> Array:
        """How many of the user's rows each entry stands for."""
        return self.count if self.count is not None else or_ones(self.freq, self.y)

    @property
    def with_events(self) -> "Block":
        """Without the rows that have none, where those are most. For sums that they leave alone."""
        if (
            self.y.ndim > 1
            or len(self) < _MANY_ROWS
            or 2 * np.count_nonzero(self.y[::64]) > len(self) / 64
        ):
            return self
        return self.take(np.flatnonzero(self.y > 0))

    @property
    def _arrays(self) -> list[Array]:
        arrays = [*self.codes, *self.values, *(getattr(self, name) for name in _MEASURES)]
        return [array for array in arrays if array is not None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def _with_arrays(self, arrays: Iterable[Array]) -> "Block":
        """The block with others in place of its `_arrays`."""
        new: Any = iter(arrays)
        codes, values = tuple(islice(new, len(self.codes))), tuple(islice(new, len(self.values)))
        measures: list[Any] = [None if getattr(self, m) is None else next(new) for m in _MEASURES]
        return Block(codes, values, *measures)

    def take(self, rows: slice | tuple[slice, slice] | Array) -> "Block":
        if not isinstance(rows, np.ndarray):
            return self._with_arrays(array[rows] for array in self._arrays)
        pick = partial(look_up, codes=rows, axis=0)
        return self._with_arrays(each(pick, self._arrays, parallel=rows.size > 2 * MORSEL_ROWS))

    def as_groups(self) -> "Block":
        """A stack in which each row is a group."""
        return self._with_arrays(array[:, None] for array in self._arrays)

    def placed(self, places: Array) -> "Block":
        """Each row moved to its place. Into a few hundred runs, this is quicker than `take`."""

        def move(array: Array) -> Array:
            moved = np.empty_like(array)
            moved[places] = array
            return moved

        return self._with_arrays(each(move, self._arrays))

    def split(self, rows: int = BLOCK_ROWS) -> list["Block"]:
        if len(self) <= rows:
            return [self]
        if rows not in self.memo:
            self.memo[rows] = [self.take(part) for part in even_slices(len(self), rows)]
        return list(self.memo[rows])


def join_blocks(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    columns = zip(*(block._arrays for block in blocks), strict=True)
    return blocks[0]._with_arrays(map(np.concatenate, columns))


@dataclass(frozen=True, slots=True)
class Term:
    """Model columns: the coded cells of some factors, times a product of numeric values."""

    factors: tuple[int, ...]
    codings: tuple[Coding, ...]
    values: tuple[int, ...]
    columns: Array


class Source(Protocol):
    """Data that can sum a function over its blocks."""

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        """Merge `kernel`'s results over blocks of at most `rows`. Kernels are pure and pickle."""

    def sample(self, rows: int) -> "Resident | None":
        """About `rows` rows from all over the data, if that is cheap and much less than all."""


def _as_is(block: Block) -> Block:
    return block


class Resident:
    """Blocks held in memory. `finish` adds columns that are too many to keep, to each part."""

    def __init__(self, blocks: Sequence[Block], finish: Callable[[Block], Block] = _as_is) -> None:
        self.blocks, self.finish = blocks, finish
        self.length = sum(map(len, blocks))

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        parts = [part for block in self.blocks for part in block.split(rows)]
        return fold(lambda part: kernel(self.finish(part)), parts)

    def sample(self, rows: int) -> "Resident | None":
        stride = self.length // rows
        if stride < 4:
            return None
        thin = join_blocks([block.take(thinned(len(block), stride)) for block in self.blocks])
        return Resident([thin], self.finish)

    def sorted_by(self, factor: int) -> "Resident":
        block = join_blocks(self.blocks)
        return Resident([block.take(np.argsort(block.codes[factor], kind="stable"))], self.finish)


@dataclass(frozen=True)
class Stack:
    """Many small groups as one block with a leading axis, padded with rows of frequency zero."""

    block: Block

    per_group = ("block",)

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        return fold(kernel, [self.block])

    def sample(self, rows: int) -> None:
        return None
