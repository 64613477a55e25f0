"""Writing frames: Parquet with its provenance, and text that stays text."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, UsageError, warn
from polars_poisson.core.levels import is_text
from polars_poisson.io.faults import reading, without_secrets
from polars_poisson.io.inputs import Data
from polars_poisson.io.table import Frame
from polars_poisson.model.queries import NullCount
from polars_poisson.model.requests import Prediction
from polars_poisson.model.rows import predicted
from polars_poisson.model.scoring import Scorer
from polars_poisson.model.summary import Summary, cells

_MOST_ROWS = 60
_PROBE_BYTES = 2**20
SUFFIXES = (".parquet", ".arrow", ".ipc", ".feather", ".csv", ".tsv")


def check_suffix(path: str) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise UsageError(
            f"The name of {without_secrets(path)!r} must end in one of {', '.join(SUFFIXES)}."
        )
    return suffix


def _inert(text: pl.Expr) -> pl.Expr:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    risky = (
        text.str.contains(r"^\s*[=+\-@]|^[\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    )
    return pl.when(risky).then("'" + text).otherwise(text)


@contextmanager
def _blaming(path: Path, source: str) -> Iterator[None]:
    """Polars reports a failed read and a failed write alike, so try whether the file can grow."""
    try:
        with reading(source):
            yield
    except DataError:
        with path.open("ab") as file:
            file.write(bytes(_PROBE_BYTES))
        raise


def write_frame(
    frame: Frame, path: Path, *, source: str, formula: str = "", suffix: str = ".parquet"
) -> None:
    query = frame.lazy()
    with _blaming(path, source):
        if suffix == ".parquet":
            facts = {
                "formula": formula,
                "version": version("polars_poisson"),
                "input": without_secrets(source),
            }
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


def shrinkage_frames(fit: Fit) -> dict[str, pl.DataFrame]:
    """Those that this kind of model has, by name."""
    spec = fit.model.spec
    verbs = [fit.smooths] * spec.formula.has_smooths + [fit.path] * bool(spec.penalty)
    verbs += [fit.variances, fit.random_effects] * spec.formula.has_random
    return {verb.__name__: verb() for verb in verbs}


def write_scores(
    fit: Fit, data: Data, request: Prediction, path: Path, *, source: str, suffix: str = ".parquet"
) -> None:
    """Say how many predictions are null, and why. Nothing but nulls is a failure."""
    nulls = NullCount()
    rows = predicted(Scorer(fit.model), data, request, nulls)
    write_frame(rows, path, source=source, formula=fit.formula, suffix=suffix)
    if nulls.causes.total() == nulls.rows > 0:
        raise DataError(f"{nulls} Nothing was written.")
    if nulls.causes:
        warn(str(nulls))


def frame_text(frame: pl.DataFrame, title: str = "") -> str:
    """A table for a terminal."""
    more = [f"... and {frame.height - _MOST_ROWS:,} more rows."] * (frame.height > _MOST_ROWS)
    return Summary([title], [frame.columns, *cells(frame.head(_MOST_ROWS))], more).text()
