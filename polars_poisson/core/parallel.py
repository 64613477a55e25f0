"""Ordered map and merge on all cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import import_module
from queue import SimpleQueue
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


class _Threads:
    """A pool of daemon threads. The standard one refuses work once the main thread has ended."""

    def __init__(self, count: int) -> None:
        self._count, self._started, self._lock = count, False, threading.Lock()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def _serve(self) -> None:
        _worker.inside = True
        while True:
            _run(*self._tasks.get())

    def submit(self, task: Callable[[], T]) -> Future[T]:
        with self._lock:
            for _ in range(0 if self._started else self._count):
                threading.Thread(target=self._serve, name="polars_poisson", daemon=True).start()
            self._started = True
        future = Future[T]()
        self._tasks.put((future, task))
        return future


def _run(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


_pool = _Threads(WORKERS)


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
        merged = [merge(a, b) for a, b in zip(left, right, strict=True)]
        return type(left)(*merged) if hasattr(left, "_fields") else tuple(merged)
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

    def on_worker(item: S) -> T:
        with _own_thread_limit():
            return quietly(item)

    with single_threaded_blas():
        futures = [_pool.submit(partial(on_worker, item)) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()


def fold(kernel: Callable[[S], T], items: Sequence[S]) -> T:
    """Merge `kernel` over the items. Shares are fixed, so the same input gives the same bits."""
    if len(items) == 1:
        with np.errstate(all="ignore"):
            return kernel(items[0])
    count = min(WORKERS, len(items))
    shares = [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
    return merge_all(each(lambda share: merge_all(map(kernel, share)), shares))


@cache
def _libraries() -> tuple[Any, Any]:
    """The BLAS libraries with one limit for the process, and those with one for each thread."""
    import_module("scipy.linalg")  # It brings a BLAS of its own, which must be found too.
    blas = ThreadpoolController().select(user_api="blas")
    shared, per_thread = list[str](), list[str]()
    for own in blas.info():
        is_local = own["internal_api"] == "mkl" or own.get("threading_layer") == "openmp"
        (per_thread if is_local else shared).append(own["filepath"])
    return blas.select(filepath=shared), blas.select(filepath=per_thread)


def _own_thread_limit() -> AbstractContextManager[object]:
    per_thread = _libraries()[1]
    return per_thread.limit(limits=1) if per_thread.lib_controllers else nullcontext()


class _SharedLimit:
    """One limit, shared by all callers.

    threadpoolctl heeds only the thread that set a limit, and the last caller out may be another.
    So a thread of its own both sets and lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, ExitStack()
        self._keeper = _Threads(1)

    def _set(self) -> None:
        self._limit.enter_context(_libraries()[0].limit(limits=1))

    def count(self, change: int) -> None:
        with self._lock:
            self._holders += change
            if self._holders == max(change, 0):
                self._keeper.submit(self._set if change > 0 else self._limit.close).result()


_blas = _SharedLimit()


@contextmanager
def single_threaded_blas(*, when: bool = True) -> Iterator[None]:
    """Keep BLAS from competing with our threads. The last caller out restores the setting."""
    if not when:
        yield
        return
    try:
        _blas.count(1)
        with _own_thread_limit():
            yield
    finally:
        _blas.count(-1)
