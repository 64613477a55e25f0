"""The table in a workbook."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime
from io import BytesIO
from typing import Any

import polars as pl

from polars_poisson.core.errors import DataError, listing, suggestion
from polars_poisson.io.faults import from_extra, reading
from polars_poisson.io.layout import (
    SAMPLE_ROWS,
    Sheet,
    column_names,
    count_filled,
    count_notes,
    header_row,
)
from polars_poisson.io.listing import File
from polars_poisson.io.options import ReadOptions, unclear
from polars_poisson.io.table import Used

Grid = list[list[Any]]

_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?"}
_TAIL_ROWS = 500


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _texts(grid: Grid) -> list[list[str]]:
    return [list(map(_text, row)) for row in grid]


def _address(row: int, column: int) -> str:
    letters = ""
    while column >= 0:
        letters, column = chr(ord("A") + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"


def _holds_table(sheet: Any, used: Used) -> bool:
    head = _texts(sheet.to_python(nrows=SAMPLE_ROWS))
    if used.is_open:
        return sum(sum(bool(cell.strip()) for cell in row) > 1 for row in head) > 1
    return any(used.matched([cell.strip() for cell in row]) for row in head)


def _chosen(book: Any, options: ReadOptions, used: Used, path: str) -> tuple[str, int]:
    """The only sheet with a table, and how many others have anything in them."""
    if options.sheet:
        if options.sheet not in book.sheet_names:
            raise DataError(
                f"{path!r} has no sheet {options.sheet!r}. "
                f"{suggestion(options.sheet, book.sheet_names)}"
            )
        return options.sheet, 0
    sheets = {
        name: sheet
        for name in book.sheet_names
        if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height
    }
    tables = [name for name, sheet in sheets.items() if _holds_table(sheet, used)] or list(sheets)
    if len(tables) > 1:
        raise unclear(f"{path!r} has the sheets {listing(tables)}.", ("sheet", "to one"))
    return (tables or book.sheet_names)[0], max(len(sheets) - 1, 0)


def _grid(content: bytes, options: ReadOptions, used: Used, path: str) -> tuple[Grid, Any, int]:
    """The cells, the merged ranges and the number of other sheets. An error cell holds its name."""
    calamine, fastexcel = (
        from_extra(name, "excel", "Reading a workbook") for name in ("python_calamine", "fastexcel")
    )
    with reading(path, (calamine.CalamineError, fastexcel.FastExcelError)):
        book = calamine.CalamineWorkbook.from_filelike(BytesIO(content))
        name, others = _chosen(book, options, used, path)
        sheet = book.get_sheet_by_name(name, load_merged_cells=not path.lower().endswith(".ods"))
        grid: Grid = sheet.to_python(skip_empty_area=False)
        # Only this library tells an error from an empty cell, and only the other knows of merging.
        again = fastexcel.read_excel(content).load_sheet(
            name, header_row=None, skip_rows=0, dtypes="string"
        )
        errors = again.to_arrow_with_errors()[1] if grid else None
    for error in errors.errors if errors else ():
        row, column = error.position[0], error.position[1] + sheet.start[1]
        if kind := re.search(r"Error\((\w+)\)", error.detail):
            word = _ERRORS.get(kind[1], f"#{kind[1].upper()}!")
            grid[row][column] = "" if word in options.na else f"{word} in {_address(row, column)}"
    return grid, sheet.merged_cell_ranges or (), others


def _spread_merged(grid: Grid, merged: Any, first_row: int) -> None:
    """A label belongs to each row that it spans. A number might be their total instead."""
    for (top, left), (bottom, _) in merged:
        for row in range(top + 1, min(bottom + 1, len(grid))) if top >= first_row else ():
            value = grid[top][left]
            is_number = isinstance(value, int | float)
            grid[row][left] = f"#MERGED! in {_address(row, left)}" if is_number else value


def _column(name: str, cells: Sequence[Any]) -> pl.Series:
    values = [None if cell == "" else cell for cell in cells]
    kinds = set(map(type, values)) - {type(None)}
    if kinds and kinds <= {int, float}:
        numbers = pl.Series(name, values, pl.Float64, strict=False)
        is_whole = ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all()
        return numbers.cast(pl.Int64) if is_whole else numbers
    if kinds == {date, datetime}:
        return pl.Series(name, [v and datetime.fromisoformat(str(v)) for v in values])
    if len(kinds) == 1:
        return pl.Series(name, values)
    return pl.Series(name, [None if v is None else _text(v) for v in values], pl.String)


def read_workbook(file: File, options: ReadOptions, used: Used) -> Sheet:
    with reading(file.path), file.storage.open(file.path) as stream:
        grid, merged, others = _grid(stream.read(), options, used, file.path)
    start = min(
        (k for row in grid[:SAMPLE_ROWS] for k, cell in enumerate(row) if cell != ""), default=0
    )
    head = [row[start:] for row in _texts(grid[: SAMPLE_ROWS + (options.skip_rows or 0)])]
    tail = [row[start:] for row in _texts(grid[-_TAIL_ROWS:])]
    notes = count_notes(head, tail)
    del grid[len(grid) - notes :]
    at = header_row(head[: len(grid)], options, file.path)
    _spread_merged(grid, merged, at + 1)
    names, body = column_names(head[at], file.path), grid[at + 1 :]
    if not body:
        raise DataError(f"{file.path!r} has no rows below its header.")
    columns = [_column(name, [row[start + k] for row in body]) for k, name in enumerate(names)]
    typed_as_text = (
        name for k, name in enumerate(names) if all(isinstance(row[start + k], str) for row in body)
    )
    left_out = {
        "title line": count_filled(head[:at]),
        "note line": count_filled(tail[len(tail) - notes :]),
        "other sheet": others,
    }
    rows = pl.DataFrame(columns)
    has_numbers = any(dtype.is_numeric() for dtype in rows.dtypes)
    return Sheet(rows.lazy(), "", Counter(left_out), frozenset(typed_as_text), has_numbers)
