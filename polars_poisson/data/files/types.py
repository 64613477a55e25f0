"""Giving types to columns of text, without guessing where two readings are possible."""

import re
from collections.abc import Collection
from contextlib import suppress

import polars as pl

from polars_poisson.core.columns import column, require_columns
from polars_poisson.core.errors import DataError, listing
from polars_poisson.data.files.options import ReadOptions, unclear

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
    "T%H:%M:%S%.fZ",
    " %H:%M",
    "T%H:%M:%S%.f%#z",
    " %H:%M:%S%.f%#z",
)
_DATE_LIKE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ]?[A-Za-z]{3,9}[- ]?\d{2,4}|[A-Za-z]{3,9} "
    r"\d{1,2},? \d{4})"
)
_SUMMARY_ROW = r"(?i)^((grand )?totals?|sum|all|overall)\W*$"
_PROFILE_VALUES = 100_000


def _as_number(text: pl.Expr, decimal: str) -> pl.Expr:
    """Null unless the text is a number with this decimal mark and whole groups of thousands."""
    groupers, mark = f"[{_GROUPERS[decimal]}]", re.escape(decimal)
    text = text.str.replace("−", "-", literal=True)
    grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({groupers}\d{{3}})+({mark}\d*)?$")
    plain = pl.when(grouped).then(text.str.replace_all(groupers, ""))
    bare = plain.when(~text.str.contains(groupers)).then(text)
    return bare.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def typed(
    raw: pl.LazyFrame, options: ReadOptions, used: Collection[str] | None, separator: str
) -> pl.LazyFrame:
    """Trim, drop empty rows and type every column. Unclear ones not `used` stay text."""
    schema = raw.collect_schema()
    require_columns(options.text, schema)
    texts = [name for name, dtype in schema.items() if dtype == pl.String]
    trimmed = {name: column(name).str.strip_chars() for name in texts}
    lf = raw.with_columns(
        pl.when(~text.is_in(["", *options.na])).then(text).alias(name)
        for name, text in trimmed.items()
    ).filter(pl.any_horizontal(pl.all().is_not_null()))
    _check_names(list(schema), options, used)
    profiles = _profiles(lf, texts)
    typer = _Typer(lf, options, profiles, separator)
    columns = []
    for name in texts:
        try:
            columns.append(typer.expression(name).alias(name))
        except DataError:
            if used is None or name in used:
                raise
    as_text = [column(name).cast(pl.String) for name in options.text if name not in texts]
    unnamed = [n for n in texts if re.fullmatch(r"column_\d+", n) and not profiles[n]["filled"]]
    table = lf.with_columns(*columns, *as_text).drop(unnamed)
    _refuse_totals(table)
    return table


def _check_names(names: list[str], options: ReadOptions, used: Collection[str] | None) -> None:
    for name in names if used is None else used:
        alike = [other for other in names if other.casefold() == name.casefold()]
        if len(alike) > 1 and options.case is None:
            problem = f"The column names {listing(alike)} differ only in case."
            raise unclear(problem, ("case", "to 'keep' if they are different columns"))


def _refuse_totals(table: pl.LazyFrame) -> None:
    """A row of sums, called a total or with no label, would count everything twice."""
    schema = table.collect_schema()
    texts = [column(name) for name, dtype in schema.items() if dtype == pl.String]
    numbers = [column(name) for name, dtype in schema.items() if dtype.is_numeric()]
    if not (texts and numbers):
        return
    named = pl.any_horizontal(text.str.contains(_SUMMARY_ROW) for text in texts).fill_null(False)
    nameless = pl.all_horizontal(text.is_null() for text in texts)
    suspects = (
        table.with_columns(named.alias("<named>")).filter(named | nameless).head(50).collect()
    )
    if suspects.is_empty():
        return
    *sums, height = (
        table.select(*(own.sum() for own in numbers), pl.len().alias("<rows>")).collect().row(0)
    )
    halves = [
        (2 * own - whole).abs() < 1e-4 * abs(whole)
        for own, whole in zip(numbers, sums, strict=True)
    ]
    found = (
        pl.when("<named>")
        .then(pl.any_horizontal(halves))
        .otherwise(pl.all_horizontal(halves) & (len(halves) > 1))
    )
    if height > 2 and not (rows := suspects.filter(found).drop("<named>")).is_empty():
        raise DataError(
            f"The row {listing(rows.row(0))} holds the totals of the others. Delete it."
        )


def _profiles(lf: pl.LazyFrame, names: list[str]) -> dict[str, dict[str, int]]:
    """One pass that settles the columns of plain numbers."""
    counts = [
        pl.struct(
            filled=text.count(),
            whole=text.cast(pl.Int64, strict=False).count(),
            numbers=text.cast(pl.Float64, strict=False).count(),
            coded=text.str.contains(r"^0\d|^\d{19,}$").sum(),
            grouped=text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$").sum(),
        ).alias(str(k))
        for k, text in enumerate(map(column, names))
    ]
    return dict(zip(names, lf.select(counts).collect().row(0), strict=True)) if names else {}


class _Typer:
    def __init__(
        self,
        lf: pl.LazyFrame,
        options: ReadOptions,
        profiles: dict[str, dict[str, int]],
        separator: str,
    ) -> None:
        self.options, self.profiles, self.separator = options, profiles, separator
        others = [name for name, p in profiles.items() if p["numbers"] < p["filled"]]
        queries = [
            lf.group_by(v=column(name)).len().drop_nulls().top_k(_PROFILE_VALUES, by="len")
            for name in others
        ]
        readings = {mark: _as_number(pl.col("v"), mark) for mark in ".,"}
        found = pl.collect_all([query.with_columns(**readings).sort("v") for query in queries])
        self.values = dict(zip(others, found, strict=True))
        self.marks = {options.decimal} if options.decimal else self._marks_in_use()

    def _marks_in_use(self) -> set[str]:
        """The decimal marks that some column of numbers can only be read with."""
        plain = (p for p in self.profiles.values() if p["numbers"] == p["filled"])
        marks = {"."} if any(p["numbers"] > p["whole"] + p["grouped"] for p in plain) else set()
        for values in self.values.values():
            fitting = [mark for mark in ".," if not values[mark].has_nulls()]
            marks.update(fitting if len(fitting) == 1 else ())
        return marks

    def expression(self, name: str) -> pl.Expr:
        text, profile = column(name), self.profiles[name]
        if name in self.options.text or not profile["filled"]:
            return text
        if name not in self.values:
            if profile["coded"] and profile["numbers"] == profile["filled"]:
                return text  # Leading zeros and very long digits mark codes, such as postcodes.
            if profile["whole"] == profile["filled"]:
                return text.cast(pl.Int64)
            # Semicolons go with decimal commas, and so with points between thousands.
            doubt = "," in self.marks or (self.separator == ";" and not self.marks)
            if not doubt or profile["numbers"] > profile["whole"] + profile["grouped"]:
                return text.cast(pl.Float64)
            return self._number(name, [".", ","], "1.234")
        values = self.values[name]
        if fitting := [mark for mark in ".," if not values[mark].has_nulls()]:
            differing = values.filter(pl.col(".") != pl.col(","))["v"]
            if not self.separator and differing.cast(pl.Float64, strict=False).count():
                raise DataError(
                    f"Column {name!r} mixes number cells with numbers typed as text. Make them "
                    "all numbers."
                )
            return self._number(name, fitting if len(differing) else fitting[:1], differing.first())
        if values["v"].str.to_lowercase().is_in(["true", "false"]).all():
            return text.str.to_lowercase() == "true"
        if (dates := self._dates(name, values)) is not None:
            return dates
        self._check_stray_words(name, values)
        return self._levels(name, values["v"])

    def _number(self, name: str, fitting: list[str], example: object) -> pl.Expr:
        marks = fitting if len(fitting) == 1 else list(self.marks)
        if len(marks) != 1:
            problem = (
                f"Column {name!r} holds values like {example!r}, which could be decimals or "
                "thousands."
            )
            raise unclear(problem, ("decimal", "to '.' or ','"))
        number = _as_number(column(name), marks[0])
        # A value that the profile did not see must fail, not turn into a null.
        return pl.coalesce(number, pl.when(number.is_null()).then(column(name)).cast(pl.Float64))

    def _dates(self, name: str, values: pl.DataFrame) -> pl.Expr | None:
        text, given = values["v"], self.options.date_format
        dated = text.str.contains(_DATE_LIKE)
        if not given and values["len"].filter(dated).sum() * 2 <= values["len"].sum():
            return None
        readings: dict[str, pl.Series] = {}
        for form in ([given] if given else []) + [day + time for day in _DAYS for time in _TIMES]:
            with suppress(pl.exceptions.PolarsError):
                parsed = text.str.to_datetime(form, time_unit="us")
                is_new = not any(parsed.equals(other) for other in readings.values())
                if is_new and (parsed.dt.year() >= 1000).all() and given not in readings:
                    readings[form] = parsed
        if not readings and not dated.any():
            return None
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
        dates = column(name).str.to_datetime(
            form, time_unit="us", time_zone="UTC" if "z" in form else None
        )
        return dates.dt.date() if (parsed.dt.truncate("1d") == parsed).all() else dates

    def _check_stray_words(self, name: str, values: pl.DataFrame) -> None:
        words = values.filter(pl.col(".").is_null() & pl.col(",").is_null())
        share = float(words["len"].sum()) / float(values["len"].sum())
        if words.is_empty():
            raise DataError(f"Column {name!r} mixes decimal points and decimal commas.")
        if words.height < values.height and (share <= 0.5 or words.height == 1):
            problem = f"Column {name!r} holds numbers, but also {listing(words['v'])}."
            raise unclear(problem, ("na", "to words that mean missing"), ("text", "to its name"))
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
        text = column(name)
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
