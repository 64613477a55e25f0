"""Whether two fits describe the same observations, so that their likelihoods can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.columns import unnamed
from polars_poisson.core.errors import FitError, listing
from polars_poisson.core.levels import is_text
from polars_poisson.data.dataset import Passes
from polars_poisson.data.first_pass import dropped_text
from polars_poisson.data.reader import Reader, needed_columns
from polars_poisson.data.sources import Selection

# Columns that neither model reads, such as an id, still tell which rows these are.
_MOST_OTHER_COLUMNS = 4
_PHASE_STEP = 0x9E3779B97F4A7C15
_ROUNDING = 1e-11
# Totals of the same rows differ by less than this, in whatever order they are summed.
SAME_TOTAL = 1e-10


@dataclass(frozen=True)
class _Ties:
    """Sums that tie each count to its row's position, and to its value in some columns.

    Row 0 of `by_column` holds the sums, and row 1 the sizes against which rounding is judged.
    """

    read: int
    by_position: complex
    size: float
    by_column: Array

    def __add__(self, other: "_Ties") -> "_Ties":
        shift = complex(_phases(np.array([self.read]))[0])
        return _Ties(
            self.read + other.read,
            self.by_position + shift * other.by_position,
            self.size + other.size,
            self.by_column + other.by_column,
        )


def _phases(positions: Array) -> Array:
    """Points on the unit circle that multiply as the positions add."""
    turns = positions.astype(np.uint64) * np.uint64(_PHASE_STEP) / 2.0**64
    phases: Array = np.exp(2j * np.pi * turns)
    return phases


def _as_numbers(series: pl.Series) -> Array:
    """Floats stay near themselves, as an unordered sum can change their last digits."""
    series = unnamed(series)
    if series.dtype.is_numeric():
        numbers = series.cast(pl.Float64).to_numpy()
        return np.where(np.isfinite(numbers), numbers, np.pi)
    hashes: Array = (series.cast(pl.String) if is_text(series.dtype) else series).hash().to_numpy()
    return hashes / 2.0**64


def _ties(reader: Reader, names: Sequence[str], frame: pl.DataFrame) -> _Ties:
    batch, kept, _, _ = reader(frame)
    if batch is None:
        return _Ties(frame.height, 0, 0, np.zeros((2, len(names))))
    at = np.arange(frame.height) if kept is None else np.flatnonzero(kept)
    marks = scaled(np.log(batch.block.y + 2.0), batch.block.mass)
    values = [_as_numbers(frame.get_column(name))[at] for name in names]
    by_column = np.array([[marks @ x for x in values], [marks @ np.abs(x) for x in values]])
    return _Ties(frame.height, complex(marks @ _phases(at)), marks.sum(), by_column)


def _read_ties(passes: Passes, names: Sequence[str]) -> _Ties:
    reader = Reader(passes.spec, passes.input.schema)
    own = reader.selection
    selection = Selection(tuple(dict.fromkeys([*own.names, *names])), own.computed)
    return passes.input.fold(selection, partial(_ties, reader, names), passes.first_pass.read)


def _shared_columns(first: Passes, second: Passes) -> tuple[list[str], list[str]]:
    """Those that some model reads, and a few that none does."""
    read = {*needed_columns(first.spec), *needed_columns(second.spec)}
    responses = {
        node.value for own in (first, second) for node in own.spec.formula.response.names()
    }
    shared = [
        name
        for name, dtype in first.input.schema.items()
        if name in second.input.schema.keys() - responses
        and not (dtype.is_nested() or dtype == pl.Object)
    ]
    others = [name for name in shared if name not in read][:_MOST_OTHER_COLUMNS]
    return [name for name in shared if name in read], others


def _check_totals(fits: Sequence[tuple[str, Passes]]) -> None:
    totals = [passes.first_pass.totals for _, passes in fits]
    sums = [(own.nobs, own.events, own.y_log_y, own.saturated) for own in totals]
    if not np.allclose(sums[0], sums[1], rtol=SAME_TOTAL, atol=0):
        raise _refusal(fits, "their counts or weights differ")


def _refusal(fits: Sequence[tuple[str, Passes]], cause: str) -> FitError:
    surveys = [(name, passes.first_pass) for name, passes in fits]
    details = [
        f"{name!r} has {s.totals.nobs:,.0f} rows and {s.totals.events:,.6g} events"
        + (f" (dropped: {dropped_text(s.dropped)})" if s.dropped else "")
        for name, s in surveys
    ]
    return FitError(
        f"The fits are not on the same rows: {cause}. {'; '.join(details)}. Fit both to one "
        "frame, without the rows that either would drop for a null."
    )


def _are_one_reading(first: Passes, second: Passes) -> bool:
    """As for the models of a job, which then need no further pass."""
    roles = [
        [
            own.spec.formula.response.text,
            *(str(own.spec.measures.get(r)) for r in ("weights", "freq")),
        ]
        for own in (first, second)
    ]
    is_whole = not (first.first_pass.dropped or second.first_pass.dropped)
    return first.input is second.input and is_whole and roles[0] == roles[1]


def check_same_rows(a: tuple[str, Passes], b: tuple[str, Passes]) -> None:
    """Rows are the same if their counts go with the same values, in whatever order they come.

    Where a predictor was recoded between the fits, they must come in the same order instead.
    """
    _check_totals([a, b])
    if _are_one_reading(a[1], b[1]):
        return
    read, others = _shared_columns(a[1], b[1])
    first, second = (_read_ties(passes, [*read, *others]) for _, passes in (a, b))
    gaps = np.abs(first.by_column - second.by_column)[0] > _ROUNDING * first.by_column[1]
    moved = [name for name, gap in zip([*read, *others], gaps, strict=True) if gap]
    if len(gaps) and not moved:
        return
    in_step = abs(first.by_position - second.by_position) <= _ROUNDING * first.size
    # One column that differs may have been recoded. If most do, these are other rows.
    are_others = len(moved) > 1 and 2 * len(set(moved) & set(others)) > len(others)
    if in_step and not are_others and not set(moved) & set(a[1].spec.by):
        return
    cause = (
        f"the counts go with other values of {listing(moved)}"
        if moved
        else "the counts come in another order, and no column is shared"
    )
    raise _refusal([a, b], cause)
