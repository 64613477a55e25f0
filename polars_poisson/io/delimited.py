"""The table in a text file whose fields lie between separators, or between runs of blanks."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from polars_poisson.core.errors import DataError
from polars_poisson.io.layout import (
    QUOTED,
    SAMPLE_ROWS,
    Rows,
    Sheet,
    column_names,
    count_filled,
    count_notes,
    header_row,
    is_number,
)
from polars_poisson.io.listing import File
from polars_poisson.io.options import MISSING, ReadOptions
from polars_poisson.io.text import (
    SAMPLE_BYTES,
    Content,
    as_utf8,
    not_in_encoding,
    rewritten,
    viewed,
)

_SEPARATORS = ",;\t|"
_BLANKS = " "
_IN_QUOTES = r'"(?:[^"]|"")*"'
_WORD = rf"{_IN_QUOTES}|\S+"
_WELL_QUOTED = re.compile(rf'(?:[^"]|(?<![^,;|\s]){_IN_QUOTES}(?![^,;|\s]))*'.encode())
# Notes may run to this many lines.
_TAIL_LINES = 500
_MISSING_IN_QUOTES = "|".join(map(re.escape, MISSING))


def _with_doubled_quotes(content: Content) -> Content:
    """R's write.table puts a backslash before a quote. But a field may also end in a backslash."""

    def doubled(line: re.Match[bytes]) -> bytes:
        other = line[0].replace(b'\\"', b'""')
        is_escaped = _WELL_QUOTED.fullmatch(other) and not _WELL_QUOTED.fullmatch(line[0])
        return other if is_escaped else line[0]

    with viewed(content) as view:
        if view.find(b"\\") < 0 or view.find(b'\\"') < 0:  # One byte is far faster to find.
            return content
    return rewritten(content, lambda lines: re.sub(rb'(?m)^.*\\".*', doubled, lines))


def _head(content: Content, path: str, options: ReadOptions) -> list[str]:
    with viewed(content) as view:
        sample = (
            view[:SAMPLE_BYTES]
            if len(view) <= SAMPLE_BYTES
            else view[: view.find(b"\n", SAMPLE_BYTES) + 1 or None]
        )
    try:
        text = sample.decode("utf-8-sig")
    except UnicodeError:
        raise not_in_encoding(path, options.encoding) from None
    if text.count("\0") > len(text) // 10:
        raise not_in_encoding(path, options.encoding)
    return re.findall(r"[^\n]*\n|[^\n]+", text)[: SAMPLE_ROWS + (options.skip_rows or 0)]


def _spaced_header(lines: Sequence[str]) -> int | None:
    """The line of the header, if blanks give a table with numbers in it.

    Any title also falls into words, so the header is the line just above the numbers.
    """
    rows = {k: words for k, line in enumerate(lines) if (words := re.findall(_WORD, line))}
    body = [k for k, row in rows.items() if any(map(is_number, row))]
    if not body:
        return None
    width, count = Counter(len(rows[k]) for k in reversed(body)).most_common(1)[0]
    first = next(k for k in body if len(rows[k]) == width)
    above = max((k for k in rows if k < first), default=first)
    header = above if len(rows[above]) in (width - 1, width) else first
    has_separators = bool(set(re.sub(_IN_QUOTES, "", lines[header])) & set(_SEPARATORS)) or any(
        word[-1] in _SEPARATORS for word in rows[first]
    )
    return header if width > 1 and 2 * count >= len(body) and not has_separators else None


def _separator(lines: Sequence[str]) -> str:
    bare = {line: set(re.sub(_IN_QUOTES, "", line)) & set(_SEPARATORS) for line in lines}
    divided = [line for line in lines if bare[line]]
    seen = Counter(mark for line in divided for mark in bare[line])
    # Labels and numbers hold commas far more often than tabs.
    if seen["\t"] > max(1, 0.8 * len(divided)):
        return "\t"
    if _spaced_header(lines) is not None and not any(
        count > 0.8 * len(divided) > 1 and mark != "," for mark, count in seen.items()
    ):
        return _BLANKS
    if len(seen) < 2:
        return next(iter(seen), ",")
    from clevercsv import Detector

    dialect = Detector().detect("".join(divided), delimiters=list(seen))
    return (dialect and dialect.delimiter) or ","


def _blanks_to_tabs(lines: bytes) -> bytes:
    words = pl.Series(lines.decode("utf-8-sig", "replace").split("\n")).str.extract_all(_WORD)
    return str(words.list.join("\t").str.join("\n").item()).encode()


def _split(lines: Sequence[str], separator: str, path: str) -> list[tuple[list[str], int]]:
    """The rows, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator)
    try:
        return [(row, reader.line_num) for row in reader]
    except csv.Error as error:
        raise DataError(f"{path!r} is not a CSV file: {error}.") from None


def _without_notes(content: Content, head: Rows, separator: str, path: str) -> tuple[Content, int]:
    with viewed(content) as view:
        size, lines = len(view), view[-SAMPLE_BYTES:].splitlines(keepends=True)[-_TAIL_LINES:]
    # Each line is split alone, as the tail may begin inside a quoted field.
    tail = [
        _split([line.decode(errors="replace").rstrip("\r\n")], separator, path)[0][0]
        for line in lines
    ]
    count = count_notes(head, tail)
    notes = b"".join(lines[len(lines) - count :])
    # A field with a line break in it is no note.
    if not count or lines[-count - 1 : -count] == [] or lines[-count - 1].count(b'"') % 2:
        return content, 0
    return rewritten(content, end=size - len(notes)), count_filled(tail[-count:])


def _mark_quoted(lines: bytes) -> bytes:
    return re.sub(f'(?<!")"({_MISSING_IN_QUOTES})"(?!")'.encode(), f'"{QUOTED}\\1"'.encode(), lines)


def _described(sheet: Sheet, names: Sequence[str], lines: Sequence[str]) -> tuple[Sheet, list[str]]:
    """With what the first rows show of their quotes and numbers, and the columns of fractions."""
    mark = re.escape(sheet.separator)
    rows = [
        re.findall(rf"(?:^|{mark})({_IN_QUOTES}|[^{mark}]*)", line.rstrip("\r\n")) for line in lines
    ]
    cells = {
        name: [row[k] for row in rows if k < len(row) and row[k]] for k, name in enumerate(names)
    }

    def all_match(pattern: str) -> list[str]:
        return [
            name
            for name, own in cells.items()
            if own and all(re.fullmatch(pattern, cell) for cell in own)
        ]

    whole = all_match(r"-?(0|[1-9]\d{0,17})")
    # Polars parses a column at once if its point cannot be one between thousands.
    fractions = [
        name
        for name in all_match(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
        if any(re.search(r"\.(\d\d?|\d{4,})($|[eE])|^-?0\.", cell) for cell in cells[name])
    ]
    has_bare_numbers = any(is_number(cell) for own in cells.values() for cell in own)
    quoted = frozenset(all_match(rf"{_IN_QUOTES}|{_MISSING_IN_QUOTES}"))
    return replace(
        sheet, quoted=quoted, quotes_text=has_bare_numbers, whole=frozenset(whole)
    ), fractions


def _refuse_gaps(rows: pl.LazyFrame, path: str) -> None:
    """Between blanks, a missing value would move the later ones into the wrong columns."""
    short = rows.filter(pl.first().is_not_null(), pl.last().is_null()).head(1).collect()
    if short.height:
        raise DataError(
            f"The row {' '.join(filter(None, short.row(0)))!r} of {path!r} has fewer values "
            "than the others, and blanks do not show which is missing. Write NA for it."
        )


def scan_delimited(file: File, options: ReadOptions, *, parse_fractions: bool) -> Sheet:
    path, content = file.path, _with_doubled_quotes(as_utf8(file, options.encoding))
    lines = _head(content, path, options)
    separator = (options.separator or _separator(lines[options.skip_rows or 0 :] or [""])).replace(
        "\\t", "\t"
    )
    if is_spaced := separator == _BLANKS:
        if options.skip_rows is None:
            options = replace(options, skip_rows=_spaced_header(lines))
        content, separator = rewritten(content, _blanks_to_tabs), "\t"
        lines = _head(content, path, options)
    content, notes = _without_notes(
        content, [row for row, _ in _split(lines, separator, path)], separator, path
    )
    lines = _head(content, path, options)
    rows = _split(lines, separator, path)
    at = header_row([row for row, _ in rows], options, path)
    header, body = rows[at][0], [(row, line) for row, line in rows[at + 1 :] if any(row)]
    if not body:
        raise DataError(f"{path!r} has no rows below its header.")
    if all(len(row) == len(header) + 1 for row, _ in body) and any(row[-1] for row, _ in body):
        header = ["", *header]  # R names no column for its row names.
    if wide := [line for row, line in body[:-1] if any(row[len(header) :])]:
        raise DataError(
            f"Line {wide[0]} of {path!r} has more fields than its header. Quote values that hold "
            f"{'a blank' if is_spaced else repr(separator)}."
        )
    width = max(len(row) for row, _ in rows[at:] if not any(row[len(header) :]))
    names = column_names(header + [""] * (width - len(header)), path)
    left_out = Counter(
        {"title line": count_filled([row for row, _ in rows[:at]]), "note line": notes}
    )
    sheet, fractions = _described(
        Sheet(pl.LazyFrame(), separator, left_out), names, lines[rows[at][1] :]
    )
    with viewed(content) as view:
        size = len(view)
        has_quotes = sheet.quotes_text and bool(sheet.quoted) and options.na == MISSING
        has_quoted_words = has_quotes and any(
            view.find(f'"{word}"'.encode()) >= 0 for word in MISSING
        )
    is_plain = (
        parse_fractions and not (is_spaced or options.decimal) and set(options.na) <= set(MISSING)
    )
    parsed = {
        name
        for name in fractions
        if is_plain and name.casefold() not in map(str.casefold, options.text)
    }
    table = pl.scan_csv(
        rewritten(content, _mark_quoted) if has_quoted_words else content,
        has_header=False,
        separator=separator,
        skip_lines=rows[at][1],
        schema={name: pl.Float64 if name in parsed else pl.String for name in names},
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )
    if is_spaced:
        _refuse_gaps(table, path)
    return replace(sheet, rows=table, size=size)
