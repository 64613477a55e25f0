"""Output for spreadsheets, in which text stays text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import OutputError
from polars_poisson.core.levels import is_text, labels
from polars_poisson.io.faults import from_extra

_MOST_ROWS, _WIDEST = 1_048_575, 50


def _quoted(text: pl.Expr) -> pl.Expr:
    risky = (
        text.str.contains(r"^\s*[=+\-@]|^[\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    )
    return pl.when(risky).then("'" + text).otherwise(text)


def inert(rows: pl.LazyFrame) -> pl.LazyFrame:
    """For CSV: a spreadsheet would run text that starts like a formula, unless a quote is first."""
    schema = rows.collect_schema()
    names = pl.DataFrame({"name": schema.names()}).select(_quoted(pl.col("name"))).to_series()
    values = (
        _quoted(column(name).cast(pl.String)) if is_text(dtype) else column(name)
        for name, dtype in schema.items()
    )
    return rows.select(value.alias(name) for value, name in zip(values, names, strict=True))


@contextmanager
def workbook(path: Path) -> Iterator[Any]:
    xlsxwriter = from_extra("xlsxwriter", "report", "Writing a workbook")
    options = {"constant_memory": True, "nan_inf_to_errors": True}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as book:
        yield book


def write_sheet(book: Any, name: str, frame: pl.DataFrame) -> Any:
    """Numbers as numbers, and all else as text."""
    if frame.height > _MOST_ROWS:
        raise OutputError(f"A sheet holds {_MOST_ROWS:,} rows, and there are {frame.height:,}.")
    sheet, bold = book.add_worksheet(name), book.add_format({"bold": True, "bottom": 1})
    columns = [own if own.dtype.is_numeric() else labels(own) for own in frame]
    for k, (title, own) in enumerate(zip(frame.columns, columns, strict=True)):
        longest = (
            11
            if own.dtype.is_numeric()
            else own.str.len_chars().fill_null(0).to_numpy().max(initial=0)
        )
        sheet.set_column(k, k, min(max(len(title), longest) + 2, _WIDEST))
        sheet.write_string(0, k, title, bold)
    writers = [
        sheet.write_number if own.dtype.is_numeric() else sheet.write_string for own in columns
    ]
    for row, values in enumerate(zip(*columns, strict=True), 1):
        for k, value in enumerate(values):
            if value is not None and value != "":
                writers[k](row, k, value)
    sheet.freeze_panes(1, 0)
    return sheet
