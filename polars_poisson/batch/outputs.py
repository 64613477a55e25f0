"""Writing frames: Parquet with its provenance, and text that stays text."""

from importlib.metadata import version
from pathlib import Path

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import UsageError
from polars_poisson.core.levels import is_text
from polars_poisson.data.files.reading import reading
from polars_poisson.data.sources import Frame
from polars_poisson.model.summary import Summary, cells

_MOST_ROWS = 60
SUFFIXES = (".parquet", ".arrow", ".ipc", ".feather", ".csv", ".tsv")


def check_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise UsageError(f"The name of {str(path)!r} must end in one of {', '.join(SUFFIXES)}.")
    return suffix


def _inert(text: pl.Expr) -> pl.Expr:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    risky = (
        text.str.contains(r"^\s*[=+\-@]|^[\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    )
    return pl.when(risky).then("'" + text).otherwise(text)


def write_frame(
    frame: Frame, path: Path, *, source: str, formula: str = "", suffix: str = ".parquet"
) -> None:
    query = frame.lazy()
    with reading(source):
        if suffix == ".parquet":
            facts = {"formula": formula, "version": version("polars_poisson"), "input": source}
            query.sink_parquet(
                path, metadata={f"polars_poisson.{key}": value for key, value in facts.items()}
            )
        elif suffix in (".csv", ".tsv"):
            schema = query.collect_schema()
            names = (
                pl.DataFrame({"name": schema.names()}).select(_inert(pl.col("name"))).to_series()
            )
            values = (
                _inert(column(n).cast(pl.String)) if is_text(dtype) else column(n)
                for n, dtype in schema.items()
            )
            safe = query.select(
                value.alias(name) for value, name in zip(values, names, strict=True)
            )
            safe.sink_csv(path, separator="," if suffix == ".csv" else "\t")
        else:
            query.sink_ipc(path)


def frame_text(frame: pl.DataFrame, title: str = "") -> str:
    """A table for a terminal."""
    more = [f"... and {frame.height - _MOST_ROWS:,} more rows."] * (frame.height > _MOST_ROWS)
    return Summary([title], [frame.columns, *cells(frame.head(_MOST_ROWS))], more).text()
