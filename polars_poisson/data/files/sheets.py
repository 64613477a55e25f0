"""Finding the table in a CSV file or a workbook. Its columns come back untyped."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from polars_poisson.core.errors import DataError, UsageError, listing
from polars_poisson.data.files.options import ReadOptions, unclear

_SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 60
_SEPARATORS = (",", ";", "\t", "|")


def _header_row(rows: Sequence[Sequence[str | None]], options: ReadOptions, path: Path) -> int:
    """The first row that is as wide as the table: titles and notes are narrower."""
    filled = [{k for k, cell in enumerate(row) if cell and cell.strip()} for row in rows]
    occupied = [k for k, cells in enumerate(filled) if cells and k >= (options.skip_rows or 0)]
    if not occupied:
        raise DataError(f"{str(path)!r} has no rows.")
    if options.skip_rows is not None:
        return occupied[0]
    body = occupied[len(occupied) // 2 :]
    fields = Counter(len(rows[k]) for k in body).most_common(1)[0][0]
    used = set().union(*(filled[k] for k in body if len(rows[k]) == fields))
    header = next((k for k in occupied if used <= filled[k]), occupied[0])
    above = [k for k in occupied if k < header]
    like_data = any(re.fullmatch(r"[-+]?[\d.,]+", (cell or "").strip()) for cell in rows[header])
    if above and above[-1] == header - 1 and filled[header - 1] != {0}:
        # R and pandas leave the name of the row labels empty, or leave it out.
        lacks_one_name = len(used - filled[header - 1]) == 1
        if lacks_one_name and (like_data or len(rows[header - 1]) == fields):
            header, like_data = above.pop(), False
    if any(len(filled[k]) > (1 if like_data else max(2, len(used) // 2)) for k in above):
        problem = f"It is not clear which row of {str(path)!r} holds the column names."
        raise unclear(problem, ("skip_rows", "to the number of rows above them"))
    return header


def _names(header: Sequence[str | None], path: Path) -> list[str]:
    names = [(cell or "").strip() or f"column_{k + 1}" for k, cell in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{str(path)!r} has more than one column called {listing(twice)}.")
    return names


def not_in_encoding(path: Path | str, encoding: str) -> DataError:
    problem = f"{str(path)!r} is not {encoding.upper()} text."
    return unclear(problem, ("encoding", "to its encoding, such as cp1252 or utf-16"))


def scan_delimited(path: Path, options: ReadOptions) -> tuple[pl.LazyFrame, str]:
    """The table, and its separator."""
    from clevercsv import Detector

    is_utf8 = options.encoding.lower().replace("-", "") in ("utf8", "utf8sig")
    try:
        with path.open(encoding="utf-8-sig" if is_utf8 else options.encoding) as file:
            sample = file.read(_SAMPLE_CHARACTERS)
            # Polars scans UTF-8 with line feeds only; anything else is decoded in memory.
            source = path if is_utf8 and file.newlines != "\r" else (sample + file.read()).encode()
    except UnicodeError:
        raise not_in_encoding(path, options.encoding) from None
    except LookupError:
        raise UsageError(f"encoding={options.encoding!r} is not a known encoding.") from None
    if "\0" in sample:
        raise not_in_encoding(path, options.encoding)
    lines = io.StringIO(sample).readlines()[: _SAMPLE_ROWS + (options.skip_rows or 0)]
    separator = options.separator and options.separator.replace("\\t", "\t")
    if separator is None:
        dialect = Detector().detect("".join(lines[-_SAMPLE_ROWS:]), delimiters=_SEPARATORS)
        separator = (dialect and dialect.delimiter) or ","
    reader = csv.reader(lines, delimiter=separator)
    try:
        rows = [(row, reader.line_num) for row in reader]
    except csv.Error as error:
        raise DataError(f"{str(path)!r} is not a CSV file: {error}.") from None
    at = _header_row([row for row, _ in rows], options, path)
    header, body = rows[at][0], [(row, line) for row, line in rows[at + 1 :] if any(row)]
    if not body:
        raise DataError(f"{str(path)!r} has no rows below its header.")
    if all(len(row) == len(header) + 1 and row[-1] for row, _ in body):
        header = ["", *header]
    if wide := [line for row, line in body[:-1] if any(row[len(header) :])]:
        raise DataError(
            f"Line {wide[0]} of {str(path)!r} has more fields than its header. Quote values "
            "that "
            f"hold {separator!r}."
        )
    width = max(len(row) for row, _ in rows[at:] if not any(row[len(header) :]))
    names = _names(header + [""] * (width - len(header)), path)
    table = pl.scan_csv(
        source,
        has_header=False,
        separator=separator,
        skip_lines=rows[at][1],
        schema=dict.fromkeys(names, pl.String),
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )
    return table, separator


def read_workbook(path: Path, options: ReadOptions) -> tuple[pl.LazyFrame, str]:
    """The table, and an empty separator."""
    try:
        import fastexcel
    except ImportError:
        raise UsageError("Reading a workbook needs the package's extra `excel`.") from None
    try:
        book = fastexcel.read_excel(path)
        heads = {
            name: book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string", n_rows=rows)
            for name in ([options.sheet] if options.sheet else book.sheet_names)
            if (rows := _SAMPLE_ROWS + (options.skip_rows or 0))
        }
        filled = [name for name, head in heads.items() if head.height] or list(heads)[:1]
        if len(filled) > 1:
            raise unclear(f"{str(path)!r} has the sheets {listing(filled)}.", ("sheet", "to one"))
        cells = heads[filled[0]].to_polars().rows()
        at = _header_row(cells, options, path)
        sheet = book.load_sheet(
            filled[0], header_row=None, skip_rows=at + 1, schema_sample_rows=None
        )
        frame: pl.DataFrame = sheet.to_polars()
    except fastexcel.FastExcelError as error:
        raise DataError(f"Cannot read {str(path)!r}: {error}") from None
    frame.columns = _names(cells[at], path)
    # A workbook stores dates as times, and whole numbers as floats.
    days = [
        s.dt.date() for s in frame if s.dtype == pl.Datetime and (s.dt.truncate("1d") == s).all()
    ]
    whole = [
        s.cast(pl.Int64)
        for s in frame
        if s.dtype.is_float() and ((s % 1 == 0) & (s.abs() < 2**53)).all()
    ]
    return frame.with_columns(*days, *whole).lazy(), ""
