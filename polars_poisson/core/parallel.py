"""Ordered map and merge on all cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import polars as pl
from threadpoolctl import ThreadpoolController

S = TypeVar("S")
T = TypeVar("T")

WORKERS: int = pl.thread_pool_size()
# glibc keeps freed memory only up to twice the largest block yet freed. Until one has been, it
# hands back, and faults in again, the temporaries of every block.
np.empty(30 * 2**20, np.uint8)
_worker = threading.local()
_pool = ThreadPoolExecutor(WORKERS, "polars_poisson", lambda: setattr(_worker, "inside", True))


@dataclass(frozen=True)
class Largest:
    """A kernel result that merges by maximum."""

    value: Any

    def __add__(self, other: "Largest") -> "Largest":
        return Largest(np.maximum(self.value, other.value))


def merge(left: Any, right: Any) -> Any:
    """Combine two kernel results: tuples by position, lists by joining, the rest by `+`."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple(merge(a, b) for a, b in zip(left, right, strict=True))
    return left + right


def merge_all(results: Iterable[T]) -> T:
    with np.errstate(all="ignore"):
        merged: T = reduce(merge, results)
    return merged


def each(function: Callable[[S], T], items: Sequence[S], *, parallel: bool = True) -> list[T]:
    """`function` of every item, in order."""

    def quietly(item: S) -> T:
        # Trial steps overflow by design; callers test results for finiteness.
        with np.errstate(all="ignore"):
            return function(item)

    if not parallel or min(len(items), WORKERS) < 2 or hasattr(_worker, "inside"):
        return [quietly(item) for item in items]
    with single_threaded_blas():
        return list(_pool.map(quietly, items))


def fold(kernel: Callable[[S], T], items: Sequence[S]) -> T:
    """Merge `kernel` over the items. Shares are fixed, so the same input gives the same bits."""
    if len(items) == 1:
        with np.errstate(all="ignore"):
            return kernel(items[0])
    count = min(WORKERS, len(items))
    shares = [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
    return merge_all(each(lambda share: merge_all(map(kernel, share)), shares))


@cache
def _controller() -> Any:
    import_module("scipy.linalg")  # It brings a BLAS of its own, which must be found too.
    return ThreadpoolController().select(user_api="blas")


_blas_lock = threading.Lock()
_blas_holders: list[Any] = []


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS from competing with our threads. The last caller out restores the setting."""
    with _blas_lock:
        _blas_holders.append(None if _blas_holders else _controller().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            if limit := _blas_holders.pop():
                limit.restore_original_limits()
