"""Finding the table among the rows of a text file or a sheet: its header, and where it ends."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from polars_poisson.core.errors import DataError, listing
from polars_poisson.io.options import ReadOptions, unclear

Rows = Sequence[Sequence[str]]

SAMPLE_ROWS = 60
# Put before a word such as NA that was in quotes, and so is a label.
QUOTED = "\x1f"
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?\s*")
_NOTE_HEADING = re.compile(r"(?i)\s*(?:(?:foot)?notes?|sources?|caveats?)\s*:")
_NOTE_MARK = re.compile(r"\s*(?:---|```|[*†‡©]|# |\[\w\]|\(\w\) )")


@dataclass(frozen=True)
class Sheet:
    """A table whose columns are text, unless its file leaves no doubt of their type.

    `separator` is empty for a workbook. Of the columns that look like numbers, `quoted` are in
    quotes; `quotes_text` says that other numbers are not. `whole` begin with whole numbers.
    """

    rows: pl.LazyFrame
    separator: str = ""
    left_out: Counter[str] = field(default_factory=Counter)
    quoted: frozenset[str] = frozenset()
    quotes_text: bool = False
    whole: frozenset[str] = frozenset()
    size: int = 0


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _filled(row: Sequence[str]) -> set[int]:
    return {k for k, cell in enumerate(row) if cell.strip()}


def header_row(rows: Rows, options: ReadOptions, path: str) -> int:
    """The first row that is as wide as the table: titles and notes are narrower."""
    filled = list(map(_filled, rows))
    occupied = [k for k, cells in enumerate(filled) if cells and k >= (options.skip_rows or 0)]
    if not occupied:
        raise DataError(f"{path!r} has no rows.")
    if options.skip_rows is not None:
        return occupied[0]
    body = occupied[len(occupied) // 2 :]
    fields = Counter(len(rows[k]) for k in body).most_common(1)[0][0]
    used = set().union(*(filled[k] for k in body if len(rows[k]) == fields))
    header = next((k for k in occupied if used <= filled[k]), occupied[0])
    above = [k for k in occupied if k < header]
    like_data = any(map(is_number, rows[header]))
    if above and above[-1] == header - 1 and filled[header - 1] != {0}:
        # R and pandas leave the name of the row labels empty, or leave it out.
        lacks_one_name = len(used - filled[header - 1]) == 1
        if lacks_one_name and (like_data or len(rows[header - 1]) == fields):
            header, like_data = above.pop(), False
    if any(len(filled[k]) > (1 if like_data else max(2, len(used) // 2)) for k in above):
        problem = f"It is not clear which row of {path!r} holds the column names."
        raise unclear(problem, ("skip_rows", "to the number of rows above them"))
    return header


def column_names(header: Sequence[str], path: str) -> list[str]:
    names = [cell.strip() or f"column_{k + 1}" for k, cell in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path!r} has more than one column called {listing(twice)}.")
    return names


def count_notes(head: Rows, tail: Rows) -> int:
    """How many of the last rows are notes below the table. `head` shows what its rows are like.

    They start at a row that is plainly no data, and no row of data comes after them.
    """
    body = [row for row in head if len(_filled(row)) > 1 and not _NOTE_HEADING.match(row[0])]
    width = Counter(map(len, body)).most_common(1)[0][0] if body else 1
    firsts = {row[0].strip() for row in body[1:] if len(row) == width}
    has_numbers = any(is_number(cell) for row in body for cell in row)

    def is_data(row: Sequence[str]) -> bool:
        if not body:
            return bool(_filled(row)) and not is_note(row, after_gap=False)
        is_like = len(row) <= width + 1 and (not has_numbers or any(map(is_number, row)))
        return len(_filled(row)) > 1 and is_like and not _NOTE_HEADING.match(row[0])

    def is_note(row: Sequence[str], *, after_gap: bool) -> bool:
        if 0 not in _filled(row) or (text := row[0].strip()) in firsts:
            return False
        if _NOTE_HEADING.match(text) or (_NOTE_MARK.match(text) and len(_filled(row)) == 1):
            return True
        is_prose = len(text.split()) > 2
        if len(_filled(row)) > 1 or not body:
            return is_prose and after_gap and bool(body)
        is_unlike = bool(re.search(r"[^\W\d]{4}", text)) and not any(
            re.search(r"[^\W\d]{4}| ", own) for own in firsts
        )
        return (
            len(row) < width
            or (is_prose and after_gap)
            or (is_unlike and (is_prose or firsts == {""}))
        )

    last = max((k for k, row in enumerate(tail) if is_data(row)), default=-1)
    for k in range(last + 1, len(tail)):
        if is_note(tail[k], after_gap=k > 0 and not _filled(tail[k - 1])):
            return len(tail) - k
    return 0


def count_filled(rows: Rows) -> int:
    return sum(bool(_filled(row)) for row in rows)
