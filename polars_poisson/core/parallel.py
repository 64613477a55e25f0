"""Ordered map and merge on all cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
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


def listed(item: T) -> list[T]:
    """The kernel that gathers its inputs, since lists merge by joining."""
    return [item]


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


class _BlasLimit:
    """One limit, shared by all callers.

    threadpoolctl heeds only the thread that set a limit, and the last caller out may be another.
    So a thread of its own both sets and lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, ExitStack()
        self._keeper = ThreadPoolExecutor(1, "polars_poisson_blas")

    def _set(self) -> None:
        self._limit.enter_context(_controller().limit(limits=1))

    def count(self, change: int) -> None:
        with self._lock:
            self._holders += change
            if self._holders == max(change, 0):
                self._keeper.submit(self._set if change > 0 else self._limit.close).result()


_blas = _BlasLimit()


@contextmanager
def single_threaded_blas(*, when: bool = True) -> Iterator[None]:
    """Keep BLAS from competing with our threads. The last caller out restores the setting."""
    try:
        if when:
            _blas.count(1)
        yield
    finally:
        if when:
            _blas.count(-1)
