"""The user's data, in memory, as a scan or in partitions, behind one way to fold over it."""

import multiprocessing
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeVar
from uuid import uuid4

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.blocks import even_slices
from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, UsageError, listing, warn
from polars_poisson.core.parallel import merge_all, single_threaded_blas
from polars_poisson.core.progress import tracked
from polars_poisson.data.files.options import ReadOptions
from polars_poisson.data.files.reading import (
    FilePath,
    check_same_columns,
    find_files,
    is_binary,
    reading,
    scan_binary,
    scan_files,
)

T = TypeVar("T")
Frame = pl.DataFrame | pl.LazyFrame


class ArrowData(Protocol):
    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...


Data = Frame | ArrowData | FilePath | Sequence[FilePath | Frame]

_RESIDENT_BATCH_ROWS = 8_000_000
_SCAN_BATCH_VALUES = 8_000_000
_TASKS_IN_FLIGHT = 1_024
_PATIENCE_SECONDS = 20


def _is_paths(data: object) -> bool:
    items = data if isinstance(data, list | tuple) else [data]
    return bool(items) and all(isinstance(item, str | PathLike) for item in items)


def as_frame(
    data: Any, used: Collection[str] | None = None, options: Mapping[str, Any] | None = None
) -> Frame:
    """Frames stay as they are, Arrow data becomes a DataFrame and paths a LazyFrame."""
    if isinstance(data, Frame):
        return data
    if isinstance(data, str) and "://" in data:
        return pl.scan_parquet(data)
    if _is_paths(data):
        return scan_files(find_files(data), ReadOptions(**options or {}), used)
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        return pl.DataFrame(data)
    if isinstance(data, list | tuple) and data:
        return pl.concat([as_frame(part, used).lazy() for part in data])
    if type(data).__module__.startswith("pyarrow") and hasattr(data, "to_batches"):
        return pl.scan_pyarrow_dataset(data)
    raise UsageError(f"Expected a Polars frame, Arrow data or a path, not {type(data).__name__}.")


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
    """Remembers its files as they were, to say which of them have changed."""

    def __init__(self, files: Sequence[Path] = (), name: str = "The source") -> None:
        self._name, self._stamps = name, {path: _stamp(path) for path in files}

    def suspects(self) -> str:
        changed = [str(path) for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        return listing(changed) or self._name


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


class InMemory(_Watched):
    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__()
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
    def __init__(self, frame: pl.LazyFrame, files: Sequence[Path] = (), plan: str = "") -> None:
        scanned = re.search(r"SCAN (\[.*\])", plan)
        super().__init__(files, f"The source {scanned[1]}" if scanned else "The source")
        self.frame, self.files, self.schema = frame, files, schema_of(frame)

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
            for path in self.files:  # Polars does not say which file is damaged.
                with reading(path):
                    deque(scan_binary([path]).collect_batches(), maxlen=0)
            raise

    def fold(
        self, selection: Selection, kernel: Callable[[pl.DataFrame], T], rows: int | None = None
    ) -> T:
        return merge_all(map(kernel, tracked(self.batches(selection), "Reading rows", rows, len)))


@dataclass(frozen=True)
class Partition:
    name: str
    source: Path | Frame

    def scan(self) -> pl.LazyFrame:
        return scan_binary([self.source]) if isinstance(self.source, Path) else self.source.lazy()


def _partition_schema(partition: Partition) -> pl.Schema:
    with reading(partition.name):
        return partition.scan().collect_schema()


def _on_partition(
    job: Callable[[pl.LazyFrame], T], first: str, schema: pl.Schema, partition: Partition
) -> T:
    check_same_columns(partition.name, _partition_schema(partition), first, schema)
    try:
        return job(partition.scan())
    except DataError as error:
        raise DataError(f"In {partition.name!r}: {error}", error.failures) from None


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

    def __init__(self, data: Any, executor: Executor) -> None:
        _check_workers(executor)
        self.executor, self.partitions = executor, []
        for k, item in enumerate(data if isinstance(data, list | tuple) else [data]):
            if _is_paths(item) and "://" not in str(item):
                for path in find_files(item):
                    source = path.absolute() if is_binary(path) else as_frame(path)
                    self.partitions.append(Partition(str(path), source))
            else:
                name = item if isinstance(item, str) else f"partition {k}"
                self.partitions.append(Partition(name, as_frame(item)))
        if not self.partitions:
            raise DataError("There are no partitions to read.")
        super().__init__([own.source for own in self.partitions if isinstance(own.source, Path)])
        self.schema = _partition_schema(self.partitions[0])

    @property
    def frame(self) -> pl.LazyFrame:
        return pl.concat([partition.scan() for partition in self.partitions], how="diagonal")

    def map(self, job: Callable[[pl.LazyFrame], T]) -> Iterator[T]:
        """`job` of every partition, in order, with a bounded number of results waiting."""
        task = partial(_on_partition, job, self.partitions[0].name, self.schema)
        waiting: deque[Future[T]] = deque()

        def results() -> Iterator[T]:
            for partition in self.partitions:
                # A new callable each time, or Dask would answer from an earlier pass's result.
                waiting.append(self.executor.submit(_Once(task), partition))
                if len(waiting) >= _TASKS_IN_FLIGHT:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

        try:
            yield from tracked(results(), "Reading partitions", len(self.partitions))
        finally:
            for future in waiting:
                future.cancel()

    def fold(
        self, selection: Selection, kernel: Callable[[pl.DataFrame], T], rows: int | None = None
    ) -> T:
        return merge_all(self.map(partial(_fold_scan, selection, kernel)))


class _Once:
    def __init__(self, task: Callable[[Partition], Any]) -> None:
        self.task, self.token = task, uuid4().hex

    def __call__(self, partition: Partition) -> Any:
        return self.task(partition)


Input = InMemory | Scan | Partitions
"""Rows that can be read again. `fold` merges a kernel over at least one batch, in order."""


def open_input(
    data: Any, used: Collection[str] | None = None, executor: Executor | None = None
) -> Input:
    if isinstance(data, Input):
        return data
    if executor is not None:
        return Partitions(data, executor)
    frame = as_frame(data, used)
    if isinstance(frame, pl.DataFrame):
        return InMemory(frame)
    with reading():
        # A DataFrame that was only made lazy needs no copy in batches.
        if (plan := frame.explain(optimized=False)).startswith("DF "):
            return InMemory(frame.collect(engine="in-memory"))
    local = _is_paths(data) and "://" not in str(data)
    return Scan(
        frame, [path for path in find_files(data) if is_binary(path)] if local else (), plan
    )


def narrowed(source: Input, names: Sequence[str]) -> Input:
    """A source that holds no other columns. A scan of files holds none to begin with."""
    frame = source.frame.select(map(column, dict.fromkeys(names)))
    if isinstance(frame, pl.LazyFrame) and "SCAN" in frame.explain(optimized=False):
        return source if isinstance(source, Scan) else Scan(frame)
    return InMemory(collect(frame))
