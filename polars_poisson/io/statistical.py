"""Stata, SPSS and SAS files. Value labels become ordered levels, and missing codes null."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.io.faults import from_extra, reading
from polars_poisson.io.listing import File
from polars_poisson.io.storage import Cloud
from polars_poisson.io.table import Used


def _catalog(file: File) -> str | None:
    """SAS keeps its value labels in a file of their own."""
    if isinstance(file.storage, Cloud) or not file.path.lower().endswith(".sas7bdat"):
        return None
    own = Path(file.path).with_suffix(".sas7bcat")
    return next((str(path) for path in (own, own.with_stem("formats")) if path.exists()), None)


def _labels(variable: Mapping[str, Any], catalog: Mapping[str, Any]) -> dict[float, str]:
    """In the order of their codes, without those of missing values."""
    given = catalog.get(variable["name"]) or variable.get("value_labels") or {}
    codes = pl.Series(list(map(str, given)), dtype=pl.String).cast(pl.Float64, strict=False)
    missing, span = variable.get("missing_doubles") or [], (1.0, 0.0)
    if variable.get("missing_range"):
        span, missing = (missing[0], missing[1]), missing[2:]
    labels = {
        code: label
        for code, label in zip(codes, given.values(), strict=True)
        if code is not None
        and code == code
        and code not in missing
        and not span[0] <= code <= span[1]
    }
    uses = Counter(labels.values())
    return {
        code: f"{text} ({code:g})" if uses[text] > 1 else text
        for code, text in sorted(labels.items())
    }


def scan_statistical(used: Used, files: Sequence[File]) -> pl.LazyFrame:
    """A column is a factor only if all its values have labels: age with "89 or older" is not."""
    (file,) = files
    readstat = from_extra("polars_readstat", "stats", "Reading a Stata, SPSS or SAS file")
    path = file.absolute
    with reading(file.path, (Exception,)):
        options = {"storage_options": file.storage.polars_options, "missing_string_as_null": True}
        reader = readstat.ScanReadstat(path, catalog=_catalog(file), preserve_order=True, **options)
        frame: pl.LazyFrame = readstat.scan_readstat(path, preserve_order=True, **options)
        schema, catalog = frame.collect_schema(), reader.catalog_labels or {}
        variables = reader.metadata.get("variables") or reader.metadata["columns"]
        labelled = {
            variable["name"]: labels
            for variable in variables
            if variable["name"] in used.among(schema)
            and schema[variable["name"]].is_numeric()
            and (labels := _labels(variable, catalog))
        }
        codes = {name: column(name).cast(pl.Float64) for name in labelled}
        is_covered = frame.select(
            codes[name].is_in(list(own)).all() for name, own in labelled.items()
        ).collect()
    return frame.with_columns(
        codes[name].replace_strict(own, return_dtype=pl.Enum(list(own.values())))
        for name, own in labelled.items()
        if is_covered[name].item()
    )
