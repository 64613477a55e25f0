"""Rates that are comparable between groups whose strata differ in size."""

import re
from typing import Literal

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.columns import Names, as_names, column, output, with_keys
from polars_poisson.core.errors import (
    DataError,
    UsageError,
    check_choice,
    check_conf_level,
    check_per,
    listing,
    warn,
)
from polars_poisson.data import rules
from polars_poisson.data.counting import Amount
from polars_poisson.data.keys import find_groups
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.sources import as_frame, collect, schema_of
from polars_poisson.io.inputs import Data, keeps_laziness
from polars_poisson.io.table import Frame
from polars_poisson.tables.rates import as_grid, events_and_exposure, exact_limits, positive


def _band_edges(schema: pl.Schema, name: str) -> Array | None:
    """For a column of lower ends from `person_time`, the edges that its bands' labels give."""
    bands = schema.get(name.removesuffix("_low"))
    if not (name.endswith("_low") and isinstance(bands, pl.Enum)):
        return None
    edges = bands.categories[1:].str.extract(r"^(-?[\d.]+)(?:--?[\d.]+|\+)$").cast(pl.Float64)
    return None if edges.has_nulls() else edges.to_numpy()


def _check_band_widths(lows: pl.Series, standard: pl.Series, edges: Array | None) -> None:
    """A band matched by its lower end would take the rate of only its first year."""
    own, others = (
        np.unique(side.cast(pl.Float64, strict=False).drop_nulls().to_numpy())
        for side in (lows, standard)
    )
    if edges is not None:
        highs = np.r_[edges, np.inf][edges.searchsorted(own, "right")]
    else:
        own, highs = own[:-1], own[1:]
    inside = others.searchsorted(highs, "left") - others.searchsorted(own, "right")
    if edges is None:
        # Without labels, only a column of ages, all with gaps, is taken for bands.
        inside *= bool(inside.all() and re.search(r"(?i)(^|[^a-z])age|_low$", lows.name))
    if inside.any():
        at = inside.argmax()
        raise DataError(
            f"The standard is finer than the data in {lows.name!r}: the band from {own[at]:g} to "
            f"{highs[at]:g} holds {inside[at] + 1} of its strata, and only the first would count. "
            "Split the data at the standard's breaks, or pool the standard into the data's bands. "
            "If these are single values and no bands, filter the standard to them."
        )


def _check_counted(groups: pl.DataFrame, strata: pl.DataFrame, lacking: Array) -> None:
    """Leaving out a stratum's exposure with its count would shrink the events expected."""
    if lacking.any():
        names = [", ".join(map(str, row)) for row in strata[np.unique(lacking.nonzero()[1])].rows()]
        group = int(lacking.any(axis=1).argmax())
        where = f", as in the group {listing(groups.row(group))}" if groups.width else ""
        raise DataError(
            f"The strata {listing(names)} of {listing(strata.columns)} have exposure but no "
            f"count{where}. If their events are counted in another row, as when only a total is "
            "known, fill in 0 and use method='indirect'. If they are unknown, filter them out."
        )


def _standard_values(
    standard: Data, schema: pl.Schema, strata: pl.DataFrame, name: str, used: Array
) -> Array:
    """The standard's `weight` or `rate` for each stratum of the data."""
    table = collect(as_frame(standard, [*strata.columns, name]))
    if missing := [own for own in (*strata.columns, name) if own not in table]:
        raise DataError(f"The standard lacks the column {listing(missing)}.")
    rules.failures(
        table, Amount.of(name, table.schema).must_be([rules.NOT_NULL, *rules.AMOUNT])
    ).raise_if_any()
    keys = table.select(map(column, strata.columns))
    values = floats(table[name].cast(pl.Float64).to_numpy())
    if keys.is_duplicated().any():
        raise DataError(
            "The standard has the stratum "
            f"{listing(keys.filter(keys.is_duplicated()).row(0))} twice."
        )
    if not values.any():
        raise DataError(f"Every {name} of the standard is 0.")
    for lows in strata.filter(used):
        if lows.dtype.is_numeric():
            _check_band_widths(lows, keys[lows.name], _band_edges(schema, lows.name))
    at = find_groups(strata, keys)
    if len(lacking := np.flatnonzero((at < 0) & used)):
        raise DataError(
            f"The standard lacks the stratum {listing(strata.row(int(lacking[0])))} of "
            f"{listing(strata.columns)}."
        )
    if name == "weight" and len(extra := np.setdiff1d(np.flatnonzero(values), at)):
        raise DataError(
            f"The data has no rows in the standard's stratum {listing(keys.row(int(extra[0])))}, "
            "so its rate is unknown. Filter the standard to the strata that were observed."
        )
    return np.where(at < 0, 0.0, np.r_[values, 0.0][at])


def _direct(
    events: Array, time: Array, weights: Array, conf_level: float
) -> tuple[Array, Array, Array]:
    """With the gamma limits of Fay and Feuer (1997)."""
    each_event = np.where(weights > 0, weights / weights.sum() / positive(time), 0.0)
    rate, variance = (each_event * events).sum(axis=1), (each_event**2 * events).sum(axis=1)
    if np.isnan(rate).any():
        warn(
            "Some standardised rates are null: their group has no exposure in a stratum. Merge "
            "strata, or use method='indirect'."
        )
    largest, tail = each_event.max(axis=1), (1 - conf_level) / 2
    low = np.where(
        rate == 0, 0.0, scipy.special.gammaincinv(rate**2 / variance, tail) * variance / rate
    )
    more, wider = rate + largest, variance + largest**2
    return rate, low, scipy.special.gammainccinv(more**2 / wider, tail) * wider / more


@keeps_laziness
def standardize(
    data: Data,
    count: Measure,
    exposure: Measure,
    *,
    strata: Names,
    by: Names = (),
    standard: Data | None = None,
    method: Literal["direct", "indirect"] = "direct",
    per: float = 1,
    conf_level: float = 0.95,
    freq: Measure | None = None,
) -> Frame:
    """Directly standardised rates, or standardised mortality ratios. A LazyFrame stays lazy.

    Parameters
    ----------
    standard
        A frame of the strata with `weight` (direct) or `rate` (indirect). By default the pooled
        data.
    per
        Rates, in the result and in `standard`, are per this many units of exposure.

    Examples
    --------
    >>> adjusted = valve.poisson.standardize(
    ...     "Deaths", "TimeAtRisk", strata="Age", by="ValveType", per=1000
    ... )
    >>> adjusted["rate"].round(2).to_list()
    [4.02, 2.86]
    """
    check_choice("method", method, ("direct", "indirect"))
    check_per(per)
    check_conf_level(conf_level)
    groups, layers, is_direct = as_names(by), as_names(strata), method == "direct"
    if not layers:
        raise UsageError("strata= must name one or more columns, such as an age band.")

    frame = as_frame(data, [*groups, *layers, *measure_columns(count, exposure, freq)])
    schema = schema_of(frame)

    def finish(keys: pl.DataFrame, *amounts: Array) -> pl.DataFrame:
        rows, columns, events, time, dropped, uncounted = as_grid(keys, groups, layers, *amounts)
        pooled = time.sum(axis=0)
        # A direct rate is null in a group that lacks a stratum, unless all groups lack it.
        _check_counted(rows, columns, (uncounted > 0) & ((pooled if is_direct else time) == 0))
        if standard is not None and keys.height:
            name = "weight" if is_direct else "rate"
            values = _standard_values(standard, schema, columns, name, pooled > 0) / per
        else:
            values = pooled if is_direct else np.nan_to_num(events.sum(axis=0) / pooled)
        if is_direct:
            found = _direct(events, time, values, conf_level) if keys.height else [np.zeros(0)] * 3
            numbers = {
                name: per * own
                for name, own in zip(("rate", "conf_low", "conf_high"), found, strict=True)
            }
        else:
            observed, expected = events.sum(axis=1), time @ values
            smr, low, high = (
                own / positive(expected) for own in (observed, *exact_limits(observed, conf_level))
            )
            numbers = {
                "observed": observed,
                "expected": expected,
                "smr": smr,
                "conf_low": low,
                "conf_high": high,
            }
        return with_keys(rows, output(**numbers, n_dropped=dropped.sum(axis=1)))

    return events_and_exposure(
        frame,
        count,
        exposure,
        as_names([*groups, *(name for name in layers if is_direct or name not in groups)]),
        freq,
        finish,
        uncounted=True,
    )
