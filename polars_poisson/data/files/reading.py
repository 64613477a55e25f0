"""From a path, glob or folder to a LazyFrame."""

import glob
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from polars_poisson.core.columns import as_names
from polars_poisson.core.errors import DataError, UsageError, listing, suggestion
from polars_poisson.data.files.options import ReadOptions
from polars_poisson.data.files.sheets import not_in_encoding, read_workbook, scan_delimited
from polars_poisson.data.files.types import typed

FilePath = str | PathLike[str]

_FORMATS = {
    **dict.fromkeys((".parquet", ".pq", ".parq", ""), "parquet"),  # Hive writes no suffix.
    **dict.fromkeys((".arrow", ".ipc", ".feather"), "ipc"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
}
# Text below this size is parsed once and kept; above it, it is scanned on every pass.
_PARSE_ONCE_BYTES = 256 * 2**20


@contextmanager
def reading(what: object = None, *, system_errors: bool = True) -> Iterator[None]:
    """Report a failure to read as a `DataError`. Without `system_errors`, only those of Polars."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        if isinstance(error, OSError) and not system_errors:
            raise
        name = "the data" if what is None else repr(str(what))
        reason = str(error).partition("\n\n")[0]
        raise DataError(f"Cannot read {name}: {reason}") from error


def find_files(source: FilePath | Sequence[FilePath]) -> list[Path]:
    if not isinstance(source, str | PathLike):
        return [path for item in source for path in find_files(item)]
    root = Path(source).expanduser()
    if root.is_file():
        return [root]
    if root.is_dir():
        # Writers leave markers and unfinished parts under names that start like this.
        visible = (
            p for p in root.rglob("*") if not any(n[0] in "._" for n in p.relative_to(root).parts)
        )
        found = [path for path in visible if path.suffix.lower() in _FORMATS and path.is_file()]
        found = [path for path in found if _format(path) == "parquet"] or found
    else:
        found = [Path(name) for name in glob.glob(fspath(root), recursive=True)]  # noqa: PTH207
    if not (files := sorted(path for path in found if path.is_file())):
        raise DataError(f"There is no data file at {fspath(source)!r}.")
    return files


def _format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise DataError(
            f"Cannot tell the format of {str(path)!r}. Use one of {listing(_FORMATS, 20)}."
        )
    return _FORMATS[path.suffix.lower()]


def check_same_columns(name: object, schema: pl.Schema, first: object, expected: pl.Schema) -> None:
    for column in {**expected, **schema}:
        if schema.get(column) != expected.get(column):
            here, there = (s.get(column, "missing") for s in (schema, expected))
            raise DataError(
                f"The schemas differ: column {column!r} is {here} in {str(name)!r} "
                f"but {there} in {str(first)!r}."
            )


def scan_binary(files: Sequence[Path], *, hive: bool = True) -> pl.LazyFrame:
    scan: Any = pl.scan_parquet if _format(files[0]) == "parquet" else pl.scan_ipc
    hive = hive and "=" in str(files[0].parent)
    frame: pl.LazyFrame = scan([p.absolute() for p in files], hive_partitioning=hive, glob=False)
    return frame


def _hive_keys(path: Path) -> dict[str, str]:
    pairs = (part.partition("=") for part in path.parent.parts if "=" in part)
    return {key: unquote(value) for key, _, value in pairs}


def is_binary(path: Path) -> bool:
    return _format(path) in ("parquet", "ipc")


def scan_files(
    files: Sequence[Path], options: ReadOptions, used: Collection[str] | None
) -> pl.LazyFrame:
    kinds = {_format(path) for path in files}
    if len(kinds) > 1:
        raise DataError(f"The files are of different formats: {listing(sorted(kinds))}.")
    frames, schemas, separator = [], [], ""
    for path in files:
        with reading(path):
            if is_binary(path):
                frames.append(scan_binary([path], hive=False))
            else:
                frame, separator = (scan_delimited if "text" in kinds else read_workbook)(
                    path, options
                )
                keys = _hive_keys(path).items()
                frames.append(
                    frame.with_columns(
                        pl.lit(v).alias(k) for k, v in keys if k not in frame.collect_schema()
                    )
                )
            schemas.append(frames[-1].collect_schema())
        check_same_columns(path, schemas[-1], files[0], schemas[0])
    if is_binary(files[0]):
        return scan_binary(files)
    small = sum(path.stat().st_size for path in files) < _PARSE_ONCE_BYTES
    name = ", ".join(map(str, files[:3]))
    with reading(name):
        raw = pl.concat(frames, how="diagonal")
        try:
            table = typed(raw.collect().lazy() if small else raw, options, used, separator)
        except pl.exceptions.ComputeError as error:
            if "utf-8" in str(error).lower():
                raise not_in_encoding(name, options.encoding) from None
            if not re.search("more fields|extra.columns|malformed|escaped", str(error)):
                raise
            raise DataError(
                f"A row of {name!r} has more fields than its header, or a stray quotation mark. "
                "Put values that hold the separator or a quote in double quotes."
            ) from None
        return table.collect().lazy() if small else table


def read(
    source: FilePath | Sequence[FilePath], *, used: Collection[str] | None = None, **options: Any
) -> pl.LazyFrame:
    """Read Parquet, Arrow IPC, CSV or a workbook, from files, a glob or a hive folder.

    Text files may have a BOM, a title above the header, empty rows, padding and any common
    separator. What can be read in two ways raises a `DataError` that names one of the options.

    Parameters
    ----------
    used
        The columns that must be unambiguous, by default all. Other unclear ones stay text.
    **options
        `separator`; `decimal` (`"."` or `","`); `encoding`; `na`, the words for a missing value;
        `text`, columns to keep as text; `date_format`, such as `"%d/%m/%Y"`; `case` (`"keep"` or
        `"lower"`) for labels that differ only in case; `sheet`; `skip_rows` above the header.
    """
    for name in options:
        if name not in (known := ReadOptions.__dataclass_fields__):
            raise UsageError(f"There is no option {name!r}. {suggestion(name, known)}")
    options |= {name: as_names(options[name]) for name in ("na", "text") if name in options}
    return scan_files(find_files(source), ReadOptions(**options), used)
