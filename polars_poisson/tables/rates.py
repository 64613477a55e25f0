"""Counts over time at risk, and their ratios, without a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.columns import Names, as_names, column, output, require_columns, with_keys
from polars_poisson.core.errors import DataError, check_conf_level, check_per, suggestion
from polars_poisson.core.levels import label, labels
from polars_poisson.data import rules
from polars_poisson.data.counting import Amount, Tally, check_cell_count
from polars_poisson.data.keys import group_ids
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.sources import as_frame, collect, schema_of
from polars_poisson.data.survey import Survey, check_survey
from polars_poisson.io.inputs import Data, keeps_laziness
from polars_poisson.io.table import Frame
from polars_poisson.tables.crosstabs import WHOLE_COUNTS, frequency, times
from polars_poisson.tables.odds import ratio_columns
from polars_poisson.tables.survey_means import survey_rates

COUNTS = (*rules.AMOUNT, WHOLE_COUNTS)
Finish = Callable[..., pl.DataFrame]
"""Takes the keys of the cells, and their events, exposure and numbers of dropped rows."""


@keeps_laziness
def events_and_exposure(
    data: Data,
    count: Measure,
    exposure: Measure,
    keys: tuple[str, ...],
    freq: Measure | None,
    finish: Finish,
    known: tuple[str, ...] = (),
    *,
    uncounted: bool = False,
) -> Frame:
    """Totals by key. A row that lacks either its count or its exposure gives neither.

    Nor does one with a null in a `known` key. With `uncounted`, `finish` also gets the exposure of
    the rows that lack their count.
    """
    frame = as_frame(data, [*keys, *measure_columns(count, exposure, freq)])
    require_columns(keys, schema := schema_of(frame))
    events, time = Amount.of(count, schema), Amount.of(exposure, schema)
    rows, required = frequency(freq, schema, whole=True)
    required += events.must_be(COUNTS) + time.must_be(rules.EXPOSURE, events.values)
    whole = pl.all_horizontal(
        own.is_not_null() for own in (events.values, time.values, *map(column, known))
    )
    sums = {
        "<events>": times(pl.when(whole).then(events.values.cast(pl.Float64)), rows),
        "<exposure>": times(pl.when(whole).then(time.values.cast(pl.Float64)), rows),
        "<dropped>": ~whole,
    }
    if uncounted:
        lost = pl.when(events.values.is_null()).then(time.values.cast(pl.Float64))
        sums["<uncounted>"] = times(lost, rows)

    def finished(cells: pl.DataFrame) -> pl.DataFrame:
        amounts = [floats(cells[name].to_numpy()) for name in sums]
        with np.errstate(all="ignore"):
            return finish(cells.drop(*sums), *amounts)

    return Tally(keys, sums, required).query(frame, finished)


def exact_limits(events: Array, conf_level: float) -> tuple[Array, Array]:
    """Garwood's (1936) limits for a Poisson mean."""
    tail = (1 - conf_level) / 2
    low = np.where(events > 0, scipy.special.gammaincinv(events, tail), 0.0)
    return low, scipy.special.gammainccinv(events + 1, tail)


def positive(values: Array) -> Array:
    return np.where(values > 0, values, np.nan)


@keeps_laziness
def rates(
    data: Data,
    count: Measure,
    exposure: Measure,
    by: Names = (),
    per: float = 1,
    conf_level: float = 0.95,
    *,
    freq: Measure | None = None,
    survey: Survey | None = None,
) -> Frame:
    """Events per `per` units of exposure, with exact limits. A LazyFrame stays lazy.

    With `survey`, the totals are weighted, and `std_error` gives limits on the log scale.

    Examples
    --------
    >>> by_age = valve.poisson.rates("Deaths", "TimeAtRisk", by="Age", per=1000)
    >>> by_age.select("Age", pl.col("rate", "conf_high").round(2)).rows()
    [('<55', 1.5, 3.49), ('55+', 5.22, 8.48)]
    """
    check_per(per)
    check_conf_level(conf_level)
    check_survey(survey, freq=freq)
    if survey:
        return survey_rates(data, count, exposure, as_names(by), per, conf_level, survey)

    def finish(keys: pl.DataFrame, events: Array, time: Array, dropped: Array) -> pl.DataFrame:
        rate, low, high = (
            per * value / positive(time) for value in (events, *exact_limits(events, conf_level))
        )
        return with_keys(
            keys,
            output(
                events=events,
                exposure=time,
                rate=rate,
                conf_low=low,
                conf_high=high,
                n_dropped=dropped,
            ),
        )

    return events_and_exposure(data, count, exposure, as_names(by), freq, finish)


def as_grid(
    keys: pl.DataFrame, rows: tuple[str, ...], columns: tuple[str, ...], *amounts: Array
) -> tuple[Any, ...]:
    """The keys of the rows and of the columns, then each amount as a matrix."""
    ids, sides = [], []
    for names in (rows, columns):
        own = (
            group_ids(keys, names)[0]
            if names and keys.height
            else np.zeros(len(amounts[0]), np.intp)
        )
        ids.append(own)
        sides.append(
            keys[np.unique(own, return_index=True)[1], list(names)] if names else pl.DataFrame()
        )
    shape = tuple(int(own.max()) + 1 if len(own) else 0 for own in ids)
    check_cell_count({" and ".join(rows + columns): shape[0] * shape[1]})
    grids = [np.zeros(shape) for _ in amounts]
    for grid, amount in zip(grids, amounts, strict=True):
        grid[tuple(ids)] = amount
    return *sides, *grids


def _exact_ratios(a: Array, t: Array, b: float, u: float, conf_level: float) -> dict[str, Array]:
    """Given their sum, one count is binomial."""
    tail, known = (1 - conf_level) / 2, (a + b > 0) & (t * u > 0)
    low = np.where(a > 0, scipy.special.betaincinv(a, b + 1, tail), 0.0)
    high = np.where(b > 0, scipy.special.betainccinv(a + 1, b, tail), 1.0)
    tests = (
        scipy.stats.binomtest(int(k), int(k + b), s / (s + u)).pvalue if ok else np.nan
        for k, s, ok in zip(a, t, known, strict=True)
    )
    odds = {"estimate": a / b, "conf_low": low / (1 - low), "conf_high": high / (1 - high)}
    return {name: np.where(known, value * u / t, np.nan) for name, value in odds.items()} | {
        "p_value": np.fromiter(tests, float)
    }


def rate_ratios(
    data: Data,
    count: Measure,
    exposure: Measure,
    factor: str,
    strata: Names = None,
    *,
    reference: Any = None,
    conf_level: float = 0.95,
    freq: Measure | None = None,
) -> pl.DataFrame:
    """Each level's rate over that of the first level, or of `reference`.

    Crude ratios have the exact limits and test of R's `poisson.test`. With `strata` they are
    Mantel-Haenszel's, with the variance of Greenland and Robins (1985).
    """
    check_conf_level(conf_level)
    layers = as_names(strata)

    def finish(keys: pl.DataFrame, *amounts: Array) -> pl.DataFrame:
        sides, _, events, time, dropped = as_grid(keys, (factor,), layers, *amounts)
        levels = labels(sides[factor])
        if len(levels) < 2:
            nothing = ratio_columns(np.zeros(0), np.zeros(0), np.zeros(0), conf_level)
            return output(level=[], versus=[], **nothing, n_dropped=[])
        if reference is not None and label(reference) not in levels:
            raise DataError(
                f"{factor!r} has no level {reference!r}. "
                f"{suggestion(label(reference), levels.drop_nulls())}"
            )
        base = 0 if reference is None else levels.to_list().index(label(reference))
        others = np.delete(np.arange(len(levels)), base)
        a, t, b, u = events[others], time[others], events[base], time[base]
        if layers:
            both = np.where(t + u > 0, t + u, 1)
            top, bottom = (a * u / both).sum(axis=1), (b * t / both).sum(axis=1)
            numbers = ratio_columns(
                top, bottom, ((a + b) * t * u / both**2).sum(axis=1) / (top * bottom), conf_level
            )
        else:
            numbers = _exact_ratios(a[:, 0], t[:, 0], b[0], u[0], conf_level)
        lost = dropped.sum(axis=1)
        return output(
            level=levels[others],
            versus=levels[[base] * len(others)],
            **numbers,
            n_dropped=lost[others] + lost[base],
        )

    result = collect(
        events_and_exposure(
            data, count, exposure, as_names([factor, *layers]), freq, finish, layers
        )
    )
    if result.is_empty():
        raise DataError(f"{factor!r} has fewer than two levels.")
    return result
