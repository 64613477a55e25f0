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
_FOOTER = re.compile(
    r"(?i)\s*(?:(?:(?:foot)?notes?|sources?)\s*$|last update|(?:data )?extracted on|special value)"
)
# The start of a date such as May 12, 2023, whose year looks like a field.
_ENDS_IN_DAY = re.compile(r" (?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z.]*(?: \d\d?)?$")
_YEAR = re.compile(r"\s*(?:19|20)\d\d\s*")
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
    numbers = {k for k, cell in enumerate(rows[header]) if is_number(cell)}
    like_data = bool(numbers)
    # Columns of labels or flags may have no name. Years, though, may be names themselves.
    naming = [
        k
        for k in above
        if len(rows[k]) == fields and numbers <= filled[k] != {0}
        if not any(map(is_number, rows[k]))
    ]
    if len(naming) == 1 and not all(_YEAR.fullmatch(rows[header][k]) for k in numbers):
        header, like_data = naming[0], False
    elif above and above[-1] == header - 1 and filled[header - 1] != {0}:
        # R and pandas leave the name of the row labels empty, or leave it out.
        lacks_one_name = len(used - filled[header - 1]) == 1
        if lacks_one_name and (like_data or len(rows[header - 1]) == fields):
            header, like_data = header - 1, False
    widest_title = 1 if like_data else max(2, len(used) // 2)
    if any(
        len(filled[k]) > widest_title or (filled[k] == filled[header] and len(rows[k]) == fields)
        for k in above
        if k < header
    ):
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
    has_later_numbers = any(is_number(cell) for row in body for cell in row[1:])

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

    def is_full(row: Sequence[str]) -> bool:
        """Below a heading such as Notes, a number does not suffice to make a row data."""
        has_values = any(map(is_number, row[1:])) or not has_later_numbers
        return is_data(row) and len(row) >= width and has_values and not _ENDS_IN_DAY.search(row[0])

    gaps = [False, *(not _filled(row) for row in tail)]
    full = max((k for k, row in enumerate(tail) if is_full(row)), default=len(tail))
    headings = (
        k
        for k, row in enumerate(tail)
        if k > full and row and (_NOTE_HEADING.match(row[0]) or (gaps[k] and _FOOTER.match(row[0])))
    )
    end = next(headings, len(tail))
    last = max((k for k in range(end) if is_data(tail[k])), default=-1)
    notes = (k for k in range(last + 1, end) if is_note(tail[k], after_gap=gaps[k]))
    return len(tail) - next(notes, end)


def count_filled(rows: Rows) -> int:
    return sum(bool(_filled(row)) for row in rows)
