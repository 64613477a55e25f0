"""The user's data, in memory, as a scan or in partitions, behind one way to fold over it."""

import multiprocessing
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.arrays import even_slices
from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, UsageError, listing, warn
from polars_poisson.core.parallel import merge_all, single_threaded_blas
from polars_poisson.core.progress import tracked
from polars_poisson.io.faults import reading, without_secrets
from polars_poisson.io.inputs import left_out_of, open_table
from polars_poisson.io.storage import is_url
from polars_poisson.io.table import Frame, Part, Table, left_out_text

S = TypeVar("S")
T = TypeVar("T")

_RESIDENT_BATCH_ROWS = 8_000_000
_SCAN_BATCH_VALUES = 8_000_000
_TASKS_IN_FLIGHT = 1_024
_PATIENCE_SECONDS = 20


def as_frame(
    data: Any, used: Collection[str] | None = None, options: Mapping[str, Any] | None = None
) -> Frame:
    return data if isinstance(data, Frame) else open_table(data, used, options).frame


def schema_of(frame: Frame) -> pl.Schema:
    with reading():
        return frame.collect_schema()


def collect(frame: Frame) -> pl.DataFrame:
    with reading():
        return frame if isinstance(frame, pl.DataFrame) else frame.collect()


def like(frame: Frame, result: pl.LazyFrame) -> Frame:
    """The result, collected if the input was a DataFrame."""
    return collect(result) if isinstance(frame, pl.DataFrame) else result


@dataclass(frozen=True)
class Selection:
    """What a pass reads: columns by name, and expressions that may look at whole columns."""

    names: tuple[str, ...]
    computed: Mapping[str, pl.Expr] = field(default_factory=dict)

    def of(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        names = [*self.names, *self.computed]
        return with_computed(frame, self.computed).select(map(column, names))


class _Watched:
    """Remembers its files as they were, to say which of them have changed.

    `left_out` says what they held beside the table.
    """

    def __init__(
        self, parts: Sequence[Part] = (), left_out: str = "", name: str = "The source"
    ) -> None:
        self.parts, self.left_out, self._name = parts, left_out, name
        self._stamps = {part.name: _stamp(part.name) for part in parts}

    def suspects(self) -> str:
        return (
            listing(path for path, stamp in self._stamps.items() if _stamp(path) != stamp)
            or self._name
        )


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class InMemory(_Watched):
    def __init__(self, frame: pl.DataFrame, left_out: str = "") -> None:
        super().__init__(left_out=left_out)
        self.frame, self.schema = frame.clone(), frame.schema

    def whole(self, selection: Selection) -> pl.DataFrame:
        with reading():
            return with_computed(self.frame, selection.computed)

    def batches(self, selection: Selection) -> list[pl.DataFrame]:
        frame = self.whole(selection)
        if frame.height <= _RESIDENT_BATCH_ROWS:
            return [frame]
        return [frame[part] for part in even_slices(frame.height, _RESIDENT_BATCH_ROWS)]

    def fold(
        self, selection: Selection, kernel: Callable[[pl.DataFrame], T], rows: int | None = None
    ) -> T:
        return merge_all(map(kernel, self.batches(selection)))


class Scan(_Watched):
    def __init__(
        self, frame: pl.LazyFrame, parts: Sequence[Part] = (), left_out: str = "", plan: str = ""
    ) -> None:
        scanned = re.search(r"SCAN (\[.*\])", without_secrets(plan))
        super().__init__(parts, left_out, f"The source {scanned[1]}" if scanned else "The source")
        self.frame, self.schema = frame, schema_of(frame)

    def batches(self, selection: Selection) -> Iterator[pl.DataFrame]:
        query = selection.of(self.frame)
        width = len(selection.names) + len(selection.computed)
        size = min(max(_SCAN_BATCH_VALUES // width, 32_768), 1_000_000)
        try:
            with reading():
                batches = iter(query.collect_batches(chunk_size=size))
                first = next(batches, None)
                yield query.clear().collect() if first is None else first
                del first
                yield from batches
        except DataError:
            for part in self.parts:  # Polars does not say which file is damaged.
                with reading(part.name):
                    deque(selection.of(part.scan()).collect_batches(), maxlen=0)
            raise

    def fold(
        self, selection: Selection, kernel: Callable[[pl.DataFrame], T], rows: int | None = None
    ) -> T:
        return merge_all(map(kernel, tracked(self.batches(selection), "Reading rows", rows, len)))


def _on_part(job: Callable[[pl.LazyFrame], T], part: Part) -> T:
    try:
        with reading(part.name):
            rows = part.scan()
        return job(rows)
    except DataError as error:
        raise DataError(f"In {part.name!r}: {error}", error.failures) from None


@single_threaded_blas()
def _fold_scan(selection: Selection, kernel: Callable[[pl.DataFrame], T], frame: pl.LazyFrame) -> T:
    return merge_all(map(kernel, Scan(frame).batches(selection)))


def _is_forked() -> bool:
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) == "fork"


def _check_workers(executor: Executor) -> None:
    answer = executor.submit(_is_forked)
    try:
        answer.result(_PATIENCE_SECONDS)
    except TimeoutError:  # A cluster that scales up from nothing may still answer.
        warn("The executor has not started a task yet. Has it any free workers?")
    if answer.result():
        raise UsageError(
            "The executor's workers are forked, and Polars hangs in a forked process. Use "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )


class Partitions(_Watched):
    """Files or frames that an executor's workers read for themselves."""

    def __init__(self, table: Table, executor: Executor) -> None:
        _check_workers(executor)
        super().__init__(table.parts, left_out_text(table.left_out))
        self.executor = executor
        self.frame = table.frame.lazy()
        self.schema = schema_of(table.frame)

    def submitted(self, task: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
        """`task` of every item, in order, with a bounded number of results waiting."""
        waiting: deque[Future[T]] = deque()

        def results() -> Iterator[T]:
            for item in items:
                # A new token each time, or Dask would answer from an earlier pass's result.
                waiting.append(self.executor.submit(partial(_with_token, task, item, uuid4().hex)))
                if len(waiting) >= _TASKS_IN_FLIGHT:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

        try:
            yield from tracked(results(), "Reading partitions", len(items))
        finally:
            for future in waiting:
                future.cancel()

    def map(self, job: Callable[[pl.LazyFrame], T]) -> Iterator[T]:
        return self.submitted(partial(_on_part, job), self.parts)

    def fold(
        self, selection: Selection, kernel: Callable[[pl.DataFrame], T], rows: int | None = None
    ) -> T:
        return merge_all(self.map(partial(_fold_scan, selection, kernel)))


def _with_token(task: Callable[[S], T], item: S, token: str) -> T:
    return task(item)


Input = InMemory | Scan | Partitions
"""Rows that can be read again. `fold` merges a kernel over at least one batch, in order."""


def open_input(
    data: Any,
    used: Collection[str] | None = None,
    executor: Executor | None = None,
    options: Mapping[str, Any] | None = None,
) -> Input:
    if isinstance(data, Input):
        return data
    if isinstance(data, pl.DataFrame) and executor is None:
        return InMemory(data)
    table = open_table(data, used, options)
    if executor is not None:
        return Partitions(table, executor)
    frame, left_out = table.frame, left_out_text(table.left_out)
    if isinstance(frame, pl.DataFrame):
        return InMemory(frame, left_out)
    with reading():
        plan = frame.explain(optimized=False)
        # A DataFrame that was only made lazy needs no copy in batches.
        if plan.startswith("DF "):
            return InMemory(frame.collect(engine="in-memory"), left_out)
    parts = () if isinstance(data, Frame) else table.parts
    return Scan(frame, parts, left_out or left_out_of(plan), plan)


def narrowed(source: Input, names: Sequence[str]) -> Input | None:
    """A source that holds no other columns, or None if it could hold credentials."""
    frame = source.frame.select(map(column, dict.fromkeys(names)))
    plan = "" if isinstance(frame, pl.DataFrame) else frame.explain(optimized=False)
    if "://" in plan or any(is_url(part.name) for part in source.parts):
        return None
    if "SCAN [" in plan and "in-mem bytes" not in plan:  # It holds only paths.
        return Scan(source.frame.lazy(), left_out=source.left_out, plan=plan)
    return InMemory(collect(frame), source.left_out)
