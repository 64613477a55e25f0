"""The one way in: from whatever a user passes as data to a `Table`."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Concatenate, ParamSpec, Protocol, cast, overload

import polars as pl

from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.io.arrow import from_foreign
from polars_poisson.io.columnar import scan_ipc, scan_parquet, unified
from polars_poisson.io.faults import from_extra, reading, without_secrets
from polars_poisson.io.listing import File, is_delta, list_files, refuse_copies
from polars_poisson.io.options import ReadOptions
from polars_poisson.io.sheets import read_sheets
from polars_poisson.io.statistical import scan_statistical
from polars_poisson.io.storage import FilePath, Storage, as_location, is_cloud, is_url, storage_of
from polars_poisson.io.table import Frame, Part, Table, Used, left_out_text
from polars_poisson.io.text import as_utf8


class ArrowData(Protocol):
    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...


Data = Frame | Table | ArrowData | FilePath | Sequence[FilePath | Frame]

# A query's plan keeps this name through whatever the user adds to it.
_LEFT_OUT_MARK = "<left out of the file: {}>"


def _scan_ndjson(encoding: str, files: Sequence[File]) -> pl.LazyFrame:
    """The types come from all rows, since a late fraction would not fit an early guess."""
    content = as_utf8(files[0], encoding)
    return pl.scan_ndjson(
        content, schema=pl.scan_ndjson(content, infer_schema_length=None).collect_schema()
    )


def _scan_delta(location: str, storage: Storage) -> pl.LazyFrame:
    """At the version that is current now, so that every pass reads the same rows."""
    deltalake = from_extra("deltalake", "delta", "Reading a Delta table")
    with reading(location, (OSError, deltalake.exceptions.DeltaError)):
        table = deltalake.DeltaTable(location, storage_options=storage.polars_options)
        return pl.scan_delta(
            table.table_uri, version=table.version(), storage_options=storage.polars_options
        )


def _of_files(files: Sequence[File], options: ReadOptions, used: Used) -> Table:
    first = files[0]
    if other := next((file for file in files if file.format != first.format), None):
        raise DataError(
            f"The files are of different formats: {first.path!r} and {other.path!r}. Name one kind "
            "with a glob, or pass a list of both."
        )
    if first.format in ("text", "workbook"):
        return read_sheets(files, options, used)
    scanners = {
        "parquet": scan_parquet,
        "ipc": scan_ipc,
        "ndjson": partial(_scan_ndjson, options.encoding),
        "statistical": partial(scan_statistical, used),
    }
    return unified(files, scanners[first.format], used)  # type: ignore[arg-type]


def _whole(name: str, frame: Frame) -> Table:
    return Table(frame, [Part(name, frame.lazy)])


def _of_paths(paths: Sequence[FilePath], options: ReadOptions, used: Used) -> list[Table]:
    """Files of one format make one table, so that their columns get one type."""
    tables, files, left_out = [], dict[str, list[File]](), Counter[str]()
    for location in map(as_location, paths):
        if is_url(location) and not is_cloud(location):
            scan = pl.scan_parquet(
                location, storage_options=dict(options.storage_options or {}) or None
            )
            tables.append(_whole(without_secrets(location), scan))
            continue
        storage = storage_of(location, options.storage_options)
        with reading(location):
            if is_delta(location, storage):
                tables.append(_whole(location, _scan_delta(location, storage)))
                continue
            found = list_files(location, storage)
        files.setdefault(found.files[0].format, []).extend(found.files)
        left_out += found.left_out
    if len(paths) > 1:
        refuse_copies([file for own in files.values() for file in own])
    tables += [_of_files(own, options, used) for own in files.values()]
    tables[0].left_out.update(left_out)
    return [_respelt(table, used) for table in tables]


def _respelt(table: Table, used: Used) -> Table:
    with reading():
        names = table.frame.collect_schema().names()
    if all(name == own for name, own in used.matched(names).items()):
        return table
    parts = [Part(part.name, partial(_respelt_part, part, used, names)) for part in table.parts]
    return replace(table, frame=used.respelt(table.frame.lazy(), names), parts=parts)


def _respelt_part(part: Part, used: Used, names: Sequence[str]) -> pl.LazyFrame:
    return used.respelt(part.scan(), names)


def _of_object(data: object, name: str) -> Table:
    if (frame := data if isinstance(data, Frame) else from_foreign(data)) is None:
        raise UsageError(f"Expected a frame, Arrow data or a path, not {type(data).__name__}.")
    return _whole(name, frame)


def open_table(
    data: Any, used: Collection[str] | None = None, options: Mapping[str, Any] | None = None
) -> Table:
    """Frames stay as they are, Arrow data becomes a DataFrame, and paths a LazyFrame."""
    if isinstance(data, Table):
        return data
    items = data if isinstance(data, list | tuple) else [data]
    if not items:
        raise DataError("There are no files or frames to read.")
    if all(isinstance(item, str | PathLike) for item in items):
        tables = _of_paths(items, ReadOptions.of(options or {}), Used.of(used))
    elif items is not data:
        return _of_object(data, "the frame")
    else:
        tables = [
            open_table(item, used, options)
            if isinstance(item, str | PathLike)
            else _of_object(item, f"partition {k}")
            for k, item in enumerate(items)
        ]
    return _joined(tables)


def _joined(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return replace(tables[0], frame=tables[0].frame.lazy())
    return Table(
        pl.concat([table.frame.lazy() for table in tables]),
        [part for table in tables for part in table.parts],
        sum((table.left_out for table in tables), Counter[str]()),
    )


def marked(table: Table) -> pl.LazyFrame:
    """The rows, in a query from which `left_out_of` can tell what the files held beside them."""
    frame, text = table.frame.lazy(), left_out_text(table.left_out)
    name = _LEFT_OUT_MARK.format(text)
    return frame.with_columns(pl.lit(None).alias(name)).drop(name) if text else frame


def left_out_of(plan: str) -> str:
    return ", ".join(dict.fromkeys(re.findall(_LEFT_OUT_MARK.format(r"([\w ,]+)"), plan)))


def read(source: Data, *, used: Collection[str] | None = None, **options: Any) -> pl.LazyFrame:
    """Read a file, glob, folder, Delta table or URL, or a list of them, or another library's data.

    Text files and workbooks may have a title, notes, totals and empty rows. What can be read in
    two ways raises a `DataError` that names one of the options.

    Parameters
    ----------
    used
        The columns that must be unambiguous, by default all. Other unclear ones stay text. A
        file's column takes the spelling given here, if the two differ only in case.
    **options
        `separator`; `decimal` (`"."` or `","`); `encoding`; `na`, the words for a missing value;
        `text`, columns to keep as text; `date_format`, such as `"%d/%m/%Y"`; `case` (`"keep"` or
        `"lower"`) for labels that differ only in case; `sheet`; `skip_rows` above the header;
        `totals` (`"keep"` or `"drop"`); `storage_options`, as for Polars.
    """
    return marked(open_table(source, used, options))


Arguments = ParamSpec("Arguments")


class KeepsLaziness(Protocol[Arguments]):
    """A verb that gives a DataFrame for a DataFrame, and a LazyFrame for a scan."""

    @overload
    def __call__(
        self, data: pl.DataFrame, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> pl.DataFrame: ...
    @overload
    def __call__(
        self, data: pl.LazyFrame | FilePath, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> pl.LazyFrame: ...
    @overload
    def __call__(self, data: Data, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Frame: ...


def keeps_laziness(verb: Callable[Concatenate[Data, Arguments], Frame]) -> KeepsLaziness[Arguments]:
    return cast("KeepsLaziness[Arguments]", verb)
