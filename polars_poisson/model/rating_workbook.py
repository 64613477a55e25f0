"""The table of relativities as an Excel workbook."""

import re
from collections.abc import Collection
from pathlib import Path

import polars as pl

from polars_poisson.core.errors import printable
from polars_poisson.data.spec import Spec
from polars_poisson.inference.relativities import BASE
from polars_poisson.io.spreadsheets import workbook, write_sheet
from polars_poisson.model.summary import heading

_MOST_SHEETS, _NAME_LENGTH = 100, 27
_WHOLE, _ABOUT = "Relativities", "About"
_USE = (
    "A row's rate is the product of the relativities whose level it has, or whose level is empty.",
    "A relativity with a unit is first raised to the power of that unit.",
    "An empty relativity could not be estimated.",
)


def _sheet_name(factor: str, taken: Collection[str]) -> str:
    """Excel limits its length and its signs, ignores case, and keeps `History` for itself."""
    name = re.sub(r"[\[\]:*?/\\']", " ", printable(factor))[:_NAME_LENGTH].strip() or "factor"
    is_free = name.casefold() not in {"history", *map(str.casefold, taken)}
    return name if is_free else f"{name}~{len(taken)}"


def write_rating_workbook(table: pl.DataFrame, spec: Spec, per: float, path: Path) -> None:
    """The whole table first, then a sheet for each factor, and one on how to use them."""
    names = [_WHOLE, _ABOUT]
    factors = table.filter(pl.col("factor") != BASE, pl.col("level").is_not_null())
    with workbook(path) as book:
        write_sheet(book, _WHOLE, table)
        for own in factors.partition_by("factor")[:_MOST_SHEETS]:
            names.append(_sheet_name(own["factor"][0], names))
            write_sheet(book, names[-1], own)
        lines = [*heading(spec), f"The base rate is per {per:,g} of exposure.", *_USE]
        write_sheet(book, _ABOUT, pl.DataFrame({"The model": lines}))
