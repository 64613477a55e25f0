"""Small operations on arrays, in the forms that are quick and release the GIL."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from polars_poisson.core.parallel import WORKERS

Array = NDArray[Any]

_MOST_SHARED = 2**20 - 1


def even_slices(length: int, rows: int) -> list[slice]:
    """Slices of at most `rows`, as many for one core as for another."""
    pieces = max(1, -(-length // rows))
    if pieces > 1:
        pieces += -pieces % WORKERS
    return [slice(length * i // pieces, length * (i + 1) // pieces) for i in range(pieces)]


def thinned(length: int, stride: int, phase: int = 0) -> Array:
    """One row in `stride`, in short runs: cheap to read, yet spread over sorted data."""
    starts = np.arange(32 * (phase % stride), length, 32 * stride)
    rows: Array = (starts[:, None] + np.arange(32)).ravel()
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


def uniform_at(positions: Array) -> Array:
    """A draw between 0 and 1 that each position always gets, by SplitMix64's mixing."""
    mixed = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(((mixed >> np.uint64(12)) + 0.5) / 2.0**52)


def joint_codes(codes: Sequence[Array], sizes: Sequence[int]) -> Array:
    """One code for each combination of levels, with the first factor fastest."""
    cells = math.prod(map(int, sizes))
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
