"""Writing frames: Parquet with its provenance, and text that stays text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.errors import DataError, warn
from polars_poisson.core.levels import labels
from polars_poisson.io.faults import reading, without_secrets
from polars_poisson.io.inputs import Data
from polars_poisson.io.spreadsheets import inert
from polars_poisson.io.table import Frame
from polars_poisson.model.one_way import one_way
from polars_poisson.model.queries import NullCount
from polars_poisson.model.requests import Prediction
from polars_poisson.model.rows import predicted
from polars_poisson.model.scoring import Scorer
from polars_poisson.model.summary import Summary, cells

_MOST_ROWS = 60
_PROBE_BYTES = 2**20
SUFFIXES = (".parquet", ".arrow", ".ipc", ".feather", ".csv", ".tsv")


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
            inert(query).sink_csv(path, separator="," if suffix == ".csv" else "\t")
        else:
            query.sink_ipc(path)


def shrinkage_frames(fit: Fit) -> dict[str, pl.DataFrame]:
    """Those that this kind of model has, by name."""
    spec = fit.model.spec
    verbs = [fit.smooths] * spec.formula.has_smooths + [fit.path] * bool(spec.penalty)
    verbs += [fit.variances, fit.random_effects] * spec.formula.has_random
    return {verb.__name__: verb() for verb in verbs}


def one_ways(fit: Fit, rows: Data, names: Sequence[str], unseen: str) -> pl.DataFrame:
    """The tables behind one-way charts, one below another."""
    tables = [one_way(Scorer(fit.model), rows, name, 10, unseen) for name in names]
    return pl.concat(
        table[:, 1:].select(
            pl.lit(name).alias("variable"), pl.lit(labels(table[:, 0])).alias("level"), pl.all()
        )
        for name, table in zip(names, tables, strict=True)
    )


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
