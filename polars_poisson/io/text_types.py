"""Giving types to columns of text, without guessing where two readings are possible."""

import re
from collections.abc import Mapping
from contextlib import suppress

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, listing
from polars_poisson.io.layout import QUOTED, Sheet
from polars_poisson.io.options import MISSING, ReadOptions, unclear

_GROUPERS = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_DAYS = [
    *(f"%Y{s}%m{s}%d" for s in "-/."),
    *(
        f"{order}{s}{year}"
        for s in "/.-"
        for order in (f"%d{s}%m", f"%m{s}%d")
        for year in ("%Y", "%y")
    ),
    *("%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%d%B%Y", "%B %d, %Y", "%B %d %Y"),
]
_TIMES = (
    "",
    " %H:%M:%S%.f",
    "T%H:%M:%S%.f",
    "T%H:%M",
    " %H:%M",
    "T%H:%M:%S%.f%#z",
    " %H:%M:%S%.f%#z",
)
_DATE_LIKE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ]?[A-Za-z]{3,9}[- ]?\d{2,4}|[A-Za-z]{3,9} "
    r"\d{1,2},? \d{4})"
)
_ERROR_CELL = r"^#(?:REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!|SPILL!|CALC!)$|^#\S+ in [A-Z]+\d+$"
# Leading zeros and very long digits mark codes, such as postcodes.
_CODE = r"^0\d|^\d{19,}$"


def as_number(text: pl.Expr, decimal: str) -> pl.Expr:
    """Null unless the text is a number with this decimal mark and whole groups of thousands."""
    groupers, mark = f"[{_GROUPERS[decimal]}]", re.escape(decimal)
    text = text.str.replace("−", "-", literal=True)
    grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({groupers}\d{{3}})+({mark}\d*)?$")
    plain = pl.when(grouped).then(text.str.replace_all(groupers, ""))
    bare = plain.when(~text.str.contains(groupers)).then(text)
    return bare.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def cleaned(text: pl.Expr, options: ReadOptions, *, keep: str = "") -> pl.Expr:
    """Trimmed, and null for any word but `keep` that stands for a missing value."""
    trimmed = text.str.strip_chars(None).str.strip_chars_end("\0")
    return pl.when(~trimmed.is_in(["", *(word for word in options.na if word != keep)])).then(
        trimmed
    )


def distinct_values(raw: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    """From a column's values as they stand, `raw`, to `v` cleaned, and read with either mark."""
    values = raw.with_columns(v=cleaned(pl.col("raw"), options))
    number = pl.col("v").str.strip_prefix(QUOTED)
    return values.with_columns(**{mark: as_number(number, mark) for mark in ".,"}).sort("v")


class Typer:
    """`values` holds the `distinct_values` of each column that is not plainly of whole numbers."""

    def __init__(
        self, sheet: Sheet, options: ReadOptions, values: Mapping[str, pl.DataFrame]
    ) -> None:
        self.sheet, self.options, self.raw = sheet, options, values
        is_known = pl.col("v").is_not_null() & ~pl.col("v").str.starts_with(QUOTED)
        self.values = {name: own.filter(is_known) for name, own in values.items()}
        self.marks = {options.decimal} if options.decimal else self._marks_in_use()

    def _marks_in_use(self) -> set[str]:
        """The decimal marks that some column of numbers can only be read with."""
        has_fractions = (
            self.sheet.separator and pl.Float64 in self.sheet.rows.collect_schema().dtypes()
        )
        marks = {"."} if has_fractions else set()
        for values in self.values.values():
            fitting = _fitting_marks(values)
            marks.update(fitting if len(fitting) == 1 else ())
        return marks

    def as_text(self, name: str, *, keep: str = "") -> pl.Expr:
        """Most columns need no cleaning, which would cost as much as reading them."""
        if (
            name in self.raw
            and self.raw[name]
            .select(
                pl.col("raw").eq_missing(pl.col("v")).all()
                & ~pl.col("v").str.starts_with(QUOTED).any()
            )
            .item()
        ):
            return column(name)
        return cleaned(column(name), self.options, keep=keep).str.strip_prefix(QUOTED)

    def _as_value(self, name: str) -> pl.Expr:
        """Among numbers or dates, NA is missing even in quotes."""
        is_marked = self.raw[name]["v"].str.starts_with(QUOTED).any()
        return cleaned(self.as_text(name), self.options) if is_marked else self.as_text(name)

    def _has_na_code(self, name: str) -> bool:
        """Whether NA stands among codes of two capitals, where it may be Namibia."""
        has_na = self.options.na == MISSING and "NA" in self.raw[name]["raw"]
        codes = self.values[name]["v"]
        is_told_apart = (
            self.sheet.separator and self.sheet.quotes_text and name in self.sheet.quoted
        )
        return bool(
            has_na and not is_told_apart and len(codes) and codes.str.contains("^[A-Z]{2}$").all()
        )

    def expression(self, name: str, *, is_text: bool) -> pl.Expr:
        values = self.values[name]
        if is_text or values.is_empty():
            return self.as_text(name, keep="NA" if self._has_na_code(name) else "")
        _refuse_error_cells(name, values["v"])
        if fitting := _fitting_marks(values):
            return self._numbers(name, fitting)
        if values["v"].str.to_lowercase().is_in(["true", "false"]).all():
            return self._as_value(name).str.to_lowercase() == "true"
        if (dates := self._dates(name, values)) is not None:
            return dates
        self._check_stray_words(name, values)
        if self._has_na_code(name):
            problem = f"Column {name!r} holds codes of two letters, so its 'NA' may be one of them."
            raise unclear(
                problem, ("text", "to its name if it is"), ("na", "to NA if it means missing")
            )
        return self._levels(name, values["v"].unique(maintain_order=True))

    def _share(self, name: str, some: pl.DataFrame) -> float:
        """Of the rows that have a value, the share with one of these."""
        if some.height in (0, self.values[name].height):
            return float(bool(some.height))
        own, known = (
            column(name).is_in(v["raw"].implode()).sum() for v in (some, self.values[name])
        )
        return float(self.sheet.rows.select(own / known).collect().item())

    def _numbers(self, name: str, fitting: list[str]) -> pl.Expr:
        values, text = self.values[name], self._as_value(name)
        is_plain = not values["v"].cast(pl.Float64, strict=False).has_nulls()
        if is_plain and values["v"].str.contains(_CODE).any():
            return text
        if not values["v"].cast(pl.Int64, strict=False).has_nulls():
            return text.cast(pl.Int64)
        spellings = values.unique("v", maintain_order=True)
        if (
            name in self.sheet.quoted
            and len(alike := spellings.filter(pl.col(fitting[0]).is_duplicated())["v"])
            and not self.options.decimal
        ):
            if self.sheet.quotes_text:
                return text
            problem = (
                f"Column {name!r} holds {listing(alike[:2])}, which are one number but two codes."
            )
            raise unclear(problem, ("text", "to its name for codes"), ("decimal", "for numbers"))
        differing = values.filter(pl.col(".") != pl.col(","))["v"]
        # Semicolons go with decimal commas, and so with points between thousands.
        has_doubt = "," in self.marks or (self.sheet.separator == ";" and not self.marks)
        if is_plain and (len(fitting) == 1 or not has_doubt):
            return text.cast(pl.Float64)
        if (
            not self.sheet.separator
            and name not in self.sheet.quoted
            and differing.cast(pl.Float64, strict=False).count()
        ):
            raise DataError(
                f"Column {name!r} mixes number cells with numbers typed as text. "
                "Make them all numbers."
            )
        marks = fitting[:1] if len(fitting) == 1 or differing.is_empty() else list(self.marks)
        if len(marks) != 1:
            problem = (
                f"Column {name!r} holds values like {differing[0]!r}, "
                "which could be decimals or thousands."
            )
            raise unclear(problem, ("decimal", "to '.' or ','"))
        number = as_number(text, marks[0])
        is_whole = (
            not values["v"].str.contains(marks[0], literal=True).any()
            and (values[marks[0]] % 1 == 0).all()
        )
        return (
            number.cast(pl.Int64) if is_whole and (values[marks[0]].abs() < 2**53).all() else number
        )

    def _dates(self, name: str, values: pl.DataFrame) -> pl.Expr | None:
        text, given = values["v"], self.options.date_format
        dated = text.str.contains(_DATE_LIKE)
        if not given and self._share(name, values.filter(dated)) <= 0.5:
            return None
        readings: dict[str, pl.Series] = {}
        for form in ([given] if given else []) + _forms(text[0]):
            with suppress(pl.exceptions.PolarsError):
                parsed = text.str.to_datetime(form, time_unit="us")
                is_new = not any(parsed.equals(other) for other in readings.values())
                if is_new and (parsed.dt.year() >= 1000).all() and given not in readings:
                    readings[form] = parsed
        if not readings and not dated.any():
            return None
        if not dated.all() and not readings:
            raise _stray(name, "dates", text.filter(~dated))
        if len(readings) != 1 or ("%y" in next(iter(readings)) and given not in readings):
            why = (
                "the order of day and month, or the century, is open"
                if readings
                else "they are not all valid dates of one form"
            )
            problem = f"Column {name!r} holds dates such as {text[0]!r}, but {why}."
            raise unclear(
                problem, ("date_format", "to a form such as %d/%m/%Y"), ("text", "to its name")
            )
        ((form, parsed),) = readings.items()
        dates = self._as_value(name).str.to_datetime(
            form, time_unit="us", time_zone="UTC" if "z" in form else None
        )
        are_days = "z" not in form and (parsed.dt.truncate("1d") == parsed).all()
        return dates.dt.date() if are_days else dates

    def _check_stray_words(self, name: str, values: pl.DataFrame) -> None:
        is_number = pl.coalesce(".", ",").is_finite().fill_null(False)
        words = values.filter(~is_number)
        if words.is_empty():
            raise DataError(f"Column {name!r} mixes decimal points and decimal commas.")
        if words.height < values.height and (words.height == 1 or self._share(name, words) <= 0.5):
            raise _stray(name, "numbers", words["v"])
        if (
            values["v"]
            .str.contains(r"^[$€£]\s?-?[\d.,]+$|^-?[\d.,]+\s?[%$€£]$|^\([\d.,]+\)$")
            .all()
        ):
            problem = (
                f"Column {name!r} holds numbers with signs around them, such as {words['v'][0]!r}."
            )
            raise unclear(
                f"{problem} Save them as plain numbers if they are.",
                ("text", "to its name if they are labels"),
            )

    def _levels(self, name: str, levels: pl.Series) -> pl.Expr:
        text = self.as_text(name)
        if not levels.equals(
            levels := levels.str.normalize("NFC")
        ):  # An accent can be saved in two ways.
            text, levels = text.str.normalize("NFC"), levels.unique(maintain_order=True)
        if self.options.case == "lower":
            return text.str.to_lowercase()
        folded = levels.str.to_lowercase()
        if self.options.case is None and len(twice := folded.filter(folded.is_duplicated())):
            alike = listing(levels.filter(folded == twice[0]))
            problem = f"Column {name!r} has the levels {alike}, which differ only in case."
            raise unclear(problem, ("case", "to 'lower' to join them or 'keep' to keep them apart"))
        return text


def _refuse_error_cells(name: str, values: pl.Series) -> None:
    errors = values.filter(values.str.contains(_ERROR_CELL))
    if merged := [text.rpartition(" ")[2] for text in errors if text.startswith("#MERGED")]:
        raise DataError(
            f"Column {name!r} has a number that is merged into the cell {listing(merged)}. Give "
            "each row its own, since it could be a label or their total."
        )
    if len(errors):
        problem = f"Column {name!r} holds the spreadsheet error {listing(errors)}. Mend it."
        raise unclear(problem, ("na", "to the error if it means missing"))


def _fitting_marks(values: pl.DataFrame) -> list[str]:
    """The decimal marks with which all values are numbers. Words such as INF alone are not."""
    return [
        mark for mark in ".," if not values[mark].has_nulls() and values[mark].is_finite().any()
    ]


def _forms(example: str) -> list[str]:
    """Only a value with a colon has a time."""
    return [day + time for day in _DAYS for time in (_TIMES if ":" in example else [""])]


def _stray(name: str, kind: str, words: pl.Series) -> DataError:
    problem = f"Column {name!r} holds {kind}, but also {listing(words)}."
    if kind == "numbers" and words.str.contains(r"\d").any():
        return unclear(
            f"{problem} If those are numbers with a flag or a bound, save them as plain numbers.",
            ("text", "to its name if they are labels"),
        )
    return unclear(problem, ("na", "to words that mean missing"), ("text", "to its name"))
