"""Blocks of encoded rows, and the one operation that the solver asks of data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import scipy
from numpy.typing import NDArray

from polars_poisson.core.parallel import WORKERS, each, fold

Array = NDArray[Any]
T = TypeVar("T")
Coding = Literal["treatment", "full", "sum"]

BLOCK_ROWS = 65_536
# Up to this a batch may be one of several that Polars is streaming, on all cores already.
MORSEL_ROWS = 4 * BLOCK_ROWS
_MOST_SHARED = 2**20 - 1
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

    def take(self, rows: slice | Array) -> "Block":
        if isinstance(rows, slice):
            return self._with_arrays(array[rows] for array in self._arrays)
        return self._with_arrays(look_up(array, rows, axis=0) for array in self._arrays)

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
        return [self.take(part) for part in even_slices(len(self), rows)]


def even_slices(length: int, rows: int) -> list[slice]:
    """Slices of at most `rows`, as many for one core as for another."""
    pieces = max(1, -(-length // rows))
    if pieces > 1:
        pieces += -pieces % WORKERS
    return [slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)]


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


class Resident:
    """Blocks held in memory."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.length = sum(map(len, blocks))

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        return fold(kernel, [part for block in self.blocks for part in block.split(rows)])

    def sample(self, rows: int) -> "Resident | None":
        stride = self.length // rows
        if stride < 4:
            return None
        return Resident([join_blocks([b.take(thinned(len(b), stride)) for b in self.blocks])])


def thinned(length: int, stride: int) -> Array:
    """One row in `stride`, in short runs: cheap to read, yet spread over sorted data."""
    rows: Array = (np.arange(0, length, 32 * stride)[:, None] + np.arange(32)).ravel()
    return rows[: np.searchsorted(rows, length)]


def floats(array: Array) -> Array:
    return array.astype(np.float64, copy=False)


def scaled(array: Array, factor: Array | None) -> Array:
    return array if factor is None else np.multiply(array, factor, dtype=np.float64)


def or_ones(array: Array | None, like: Array) -> Array:
    return np.ones(like.shape) if array is None else floats(array)


def total(array: Array, weights: Array | None = None) -> Any:
    """The weighted sum along the last axis."""
    if weights is None:
        return array.sum(axis=-1)
    # Of NumPy's products, only `dot` releases the GIL when its result is small.
    return np.dot(array, weights) if weights.ndim == 1 else np.vecdot(array, weights)


def times_vector(matrix: Array, weights: Array) -> Any:
    """A matrix times a vector, or each of a stack of matrices times its own."""
    return total(matrix, weights if weights.ndim == 1 else weights[..., None, :])


def look_up(table: Array, codes: Array, axis: int | None = None) -> Array:
    """`table[codes]` for codes that are known to be in range, without the cost of checking."""
    return table.take(codes, axis=axis, mode="clip")


def joint_codes(codes: Sequence[Array], sizes: Sequence[int]) -> Array:
    """One code for each combination of levels, with the first factor fastest."""
    cells = float(np.prod(sizes, dtype=np.float64))
    dtype = np.uint16 if cells < 2**16 else np.int32 if cells < 2**31 else np.int64
    joint: Array = codes[-1].astype(dtype)
    for code, size in zip(codes[-2::-1], sizes[-2::-1], strict=True):
        joint *= size
        np.add(joint, code, out=joint, casting="unsafe")
    return joint


class Scatter:
    """Sums by code. Long inputs go through a sparse product, which releases the GIL."""

    def __init__(self, codes: Array, size: int) -> None:
        self.codes, self.size = codes, size
        self._matrix: Any = None

    def __call__(self, weights: Array, columns: Array | None = None) -> Array:
        """Sum `weights` by code, or `weights` times each column of a row-major matrix."""
        length = len(self.codes)
        if columns is None and not 8_192 <= length <= _MOST_SHARED:
            return floats(np.bincount(self.codes, weights, self.size))
        if self._matrix is None:
            starts, ones = _unit_columns(length)
            indices = self.codes.astype(np.int32, copy=False)
            self._matrix = scipy.sparse.csc_array((ones, indices, starts), (self.size, length))
        if columns is None:
            self._matrix.data = _unit_columns(length)[1]
            columns = floats(weights)
        else:
            self._matrix.data = np.ascontiguousarray(weights, np.float64)
        sums: Array = self._matrix @ columns
        return sums


@cache
def _unit_arrays(bits: int) -> tuple[Array, Array]:
    return np.arange(2**bits + 1, dtype=np.int32), np.ones(2**bits)


def _unit_columns(length: int) -> tuple[Array, Array]:
    """The column starts and entries of a sparse matrix with a single 1 in each column."""
    if length > _MOST_SHARED:
        return np.arange(length + 1, dtype=np.int32), np.ones(length)
    starts, ones = _unit_arrays(length.bit_length())
    return starts[: length + 1], ones[:length]
