"""From the sheets of text files or workbooks to one typed table."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from polars_poisson.core.columns import column, require_columns
from polars_poisson.core.errors import DataError, listing
from polars_poisson.io.columnar import refuse_missing
from polars_poisson.io.delimited import scan_delimited
from polars_poisson.io.faults import reading
from polars_poisson.io.layout import Sheet
from polars_poisson.io.listing import File
from polars_poisson.io.options import ReadOptions, unclear
from polars_poisson.io.table import Part, Table, Used
from polars_poisson.io.text import not_in_encoding
from polars_poisson.io.text_types import Typer, as_number, cleaned, distinct_values
from polars_poisson.io.totals import ROW, find_totals, find_unlabelled_total
from polars_poisson.io.workbooks import read_workbook

# Text below this size is parsed once and kept; above it, it is scanned on every pass.
_PARSE_ONCE_BYTES = 2**30
_FILE = "<file>"
# A row's number is its place in its file, after this many for each earlier file.
_ROWS_PER_FILE = 2**40

Finish = Callable[[pl.LazyFrame], pl.LazyFrame]


def read_sheets(files: Sequence[File], options: ReadOptions, used: Used) -> Table:
    name = ", ".join(file.path for file in files[:3])
    with reading(name):
        try:
            return _read(files, options, used, parse_fractions=True)
        except pl.exceptions.ComputeError:  # A later row is unlike the first ones.
            pass
        try:
            return _read(files, options, used, parse_fractions=False)
        except pl.exceptions.ComputeError as error:
            if "utf-8" in str(error).lower():
                raise not_in_encoding(name, options.encoding) from None
            raise DataError(
                f"A row of {name!r} has more fields than its header, or a stray quotation mark. "
                "Put values that hold the separator or a quote in double quotes."
            ) from error


def _sheet(file: File, options: ReadOptions, used: Used, parse_fractions: bool) -> Sheet:
    if file.format == "workbook":
        sheet = read_workbook(file, options, used)
    else:
        sheet = scan_delimited(file, options, parse_fractions=parse_fractions)
    own = sheet.rows.collect_schema()
    keys = {name: pl.lit(text, pl.String) for name, text in file.keys.items() if name not in own}
    return replace(sheet, rows=sheet.rows.with_columns(**keys))


def _spelt_alike(sheets: Sequence[Sheet]) -> list[Sheet]:
    """With the column names of the first file that has them."""
    names, result = dict[str, None](), []
    for sheet in sheets:
        own = sheet.rows.collect_schema().names()
        rows = (
            Used.of([name for name in names if name not in own]).respelt(sheet.rows, [*own])
            if not set(own) <= set(names)
            else sheet.rows
        )
        names |= dict.fromkeys(rows.collect_schema())
        result.append(replace(sheet, rows=rows))
    return result


def _read(
    files: Sequence[File], options: ReadOptions, used: Used, *, parse_fractions: bool
) -> Table:
    sheets = _spelt_alike([_sheet(file, options, used, parse_fractions) for file in files])
    refuse_missing(
        used, {f.path: s.rows.collect_schema() for f, s in zip(files, sheets, strict=True)}
    )
    is_small = (size := sum(sheet.size for sheet in sheets)) < _PARSE_ONCE_BYTES
    raws = [sheet.rows for sheet in sheets]
    raws = [frame.lazy() for frame in pl.collect_all(raws)] if is_small else raws
    schema = pl.concat(raws, how="diagonal_relaxed").collect_schema()
    _check_names(schema.names(), options, used)
    raws = [
        pl.concat([pl.LazyFrame(schema=schema), rows], how="diagonal_relaxed")
        if len(raws) > 1
        else rows
        for rows in raws
    ]
    joint = Sheet(
        rows=pl.concat(raws),
        separator=sheets[0].separator,
        quoted=frozenset().union(*(sheet.quoted for sheet in sheets)),
        quotes_text=any(sheet.quotes_text for sheet in sheets),
        whole=frozenset.intersection(*(sheet.whole for sheet in sheets)),
        size=size,
    )
    left_out = sum((sheet.left_out for sheet in sheets), Counter[str]())
    values = _values(joint, options)
    numbered = [
        rows.with_row_index(ROW).with_columns(
            pl.col(ROW).cast(pl.Int64) + k * _ROWS_PER_FILE, pl.lit(str(k)).alias(_FILE)
        )
        for k, rows in enumerate(raws)
    ]
    if options.totals != "keep" and len(
        totals := _totals(pl.concat(numbered), values, len(files), options)
    ):
        raws = [
            rows.filter(~pl.col(ROW).is_in(totals.implode())).drop(ROW, _FILE) for rows in numbered
        ]
        joint, left_out["total row"] = replace(joint, rows=pl.concat(raws)), len(totals)
        values = _values(joint, options)
    # A key that is now a number and now a word is a label.
    needed = used.among(schema) - {name for file in files for name in file.keys}
    finish = _typing(joint, values, options, needed)
    frame = finish(joint.rows)
    parts = [
        Part(file.path, partial(pl.LazyFrame.lazy, finish(rows)))
        for file, rows in zip(files, raws, strict=True)
    ]
    return Table(
        frame.collect(engine="in-memory").lazy() if is_small else frame,
        parts,
        left_out,
        is_text=True,
    )


def _check_names(names: Sequence[str], options: ReadOptions, used: Used) -> None:
    for name in names if used.is_open else used.names or ():
        alike = [other for other in names if other.casefold() == name.casefold()]
        if len(alike) > 1 and options.case is None:
            problem = f"The column names {listing(alike)} differ only in case."
            raise unclear(problem, ("case", "to 'keep' if they are different columns"))


def _values(sheet: Sheet, options: ReadOptions) -> dict[str, pl.DataFrame]:
    """The distinct values of each column of text, unless all are plain whole numbers."""
    schema = sheet.rows.collect_schema()
    texts = [name for name, dtype in schema.items() if dtype == pl.String]
    likely = [name for name in texts if name in sheet.whole]

    def is_whole(text: pl.Expr) -> pl.Expr:
        is_padded = text.str.starts_with("0") & (text.str.len_bytes() > 1)
        return (
            (text.cast(pl.Int64, strict=False).count() == text.count())
            & ~is_padded.any()
            & (text.str.len_bytes().max() < 19)
        )

    def distinct(names: Sequence[str]) -> list[pl.Expr]:
        return [column(name).unique().implode() for name in names]

    rows = sheet.rows.collect(engine="in-memory") if sheet.size < _PARSE_ONCE_BYTES else sheet.rows
    # Reading the fractions too shows at once whether they all are.
    fractions = [column(name).count() for name, dtype in schema.items() if dtype == pl.Float64]
    others = [name for name in texts if name not in likely]
    checks = (is_whole(column(name)).alias(name) for name in likely)
    found = rows.select(*checks, *fractions, *distinct(others)).lazy().collect().to_dict()
    if late := [name for name in likely if not found[name].item()]:
        found |= rows.select(distinct(late)).lazy().collect().to_dict()
    return {
        name: distinct_values(found[name][0].to_frame("raw"), options) for name in (*others, *late)
    }


def _totals(
    rows: pl.LazyFrame, values: Mapping[str, pl.DataFrame], files: int, options: ReadOptions
) -> pl.Series:
    levels = {name: own["v"].drop_nulls() for name, own in values.items()}
    numbers = {}
    for name in rows.drop(ROW, _FILE).collect_schema():
        if name not in values:
            numbers[name] = column(name).cast(pl.Float64, strict=False)
        elif 2 * (own := values[name])[
            mark := max(".,", key=lambda mark: own[mark].count())
        ].count() > len(levels[name]):
            numbers[name] = as_number(column(name), options.decimal or mark)
    numbers = {
        name: own for name, own in numbers.items() if not rows.collect_schema()[name].is_temporal()
    }
    rows = rows.with_columns(cleaned(column(name), options).alias(name) for name in values)
    dates = [name for name, dtype in rows.collect_schema().items() if dtype.is_temporal()]
    keys = dict.fromkeys([_FILE] * (files > 1) + dates, pl.Series([], dtype=pl.String))
    found = find_totals(rows, levels | keys, numbers, options.totals)
    texts = [name for name in values if name not in numbers]
    if (
        len(found)
        or not texts
        or len(numbers) < 2
        or not all(values[name]["v"].has_nulls() for name in texts)
    ):
        return found
    return find_unlabelled_total(rows, texts, numbers, options.totals)


def _typing(
    sheet: Sheet, values: Mapping[str, pl.DataFrame], options: ReadOptions, needed: set[str]
) -> Finish:
    """Unclear columns that are not `needed` stay text."""
    schema, typer = sheet.rows.collect_schema(), Typer(sheet, options, values)
    as_text = Used.of(options.text).matched(schema)
    require_columns(set(options.text) - set(as_text), schema)
    columns = {}
    for name, dtype in schema.items():
        is_text = name in as_text.values()
        if name in values:
            try:
                columns[name] = typer.expression(name, is_text=is_text)
            except DataError:
                if name in needed:
                    raise
                columns[name] = typer.as_text(name)
        elif is_text:
            columns[name] = cleaned(column(name).cast(pl.String), options)
        elif dtype == pl.String:
            number = column(name).cast(pl.Int64)
            codes = [word for word in options.na if re.fullmatch(r"-?\d+", word)]
            columns[name] = pl.when(~column(name).is_in(codes)).then(number) if codes else number
        elif dtype.is_numeric() and (
            codes := [word for word in options.na if re.fullmatch(r"-?[\d.]*\d", word)]
        ):
            columns[name] = pl.when(
                ~column(name).cast(pl.Float64).is_in(list(map(float, codes)))
            ).then(column(name))
    unnamed = [
        n for n, own in values.items() if re.fullmatch(r"column_\d+", n) and not own["v"].count()
    ]

    def finish(rows: pl.LazyFrame) -> pl.LazyFrame:
        typed = rows.with_columns(expr.alias(name) for name, expr in columns.items())
        return typed.drop(unnamed).filter(pl.any_horizontal(pl.all().is_not_null()))

    return finish
