"""From a row per person to events and time at risk by band."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cache, partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.arrays import Array, Scatter, floats, scaled
from polars_poisson.core.columns import Names, as_names, column, refuse_overwrite, require_columns
from polars_poisson.core.errors import DataError, UsageError, check_choice, listing, warn
from polars_poisson.data import rules
from polars_poisson.data.counting import Amount, Tally, check_cell_count, report_failures
from polars_poisson.data.keys import group_ids
from polars_poisson.data.measures import (
    Measure,
    computed_type,
    measure_columns,
    measure_expr,
    measure_name,
)
from polars_poisson.data.sources import as_frame, collect, like, schema_of
from polars_poisson.formula.compiler import band_labels, require_numbers
from polars_poisson.formula.syntax import number_text
from polars_poisson.io.inputs import Data, keeps_laziness
from polars_poisson.io.table import Frame
from polars_poisson.tables import lexis
from polars_poisson.tables.crosstabs import frequency

DAYS = {"years": 365.25, "months": 365.25 / 12, "weeks": 7.0, "days": 1.0, "hours": 1 / 24}
_IN_ORDER = rules.Rule("at or after entry", lambda leave, entry: leave < entry)
_TIME_KNOWN = {
    "entry": replace(rules.NOT_NULL, advice="Fill in when follow-up began, or drop those rows."),
    "exit": replace(
        rules.NOT_NULL, advice="If follow-up goes on, fill in the end of the study with fill_null."
    ),
}
_ORIGIN_KNOWN = replace(
    rules.NOT_NULL,
    advice="If the scale never starts for them, as for people never exposed, keep them: fill in "
    "any time after their exit with fill_null, and make 0 the first break. "
    "Their time is then in the band '<0'.",
)
_EVENTS = (rules.NOT_NULL, *rules.AMOUNT, rules.whole("An event is 0 or 1, or a count."))


def _time(measure: Measure, schema: pl.Schema) -> tuple[Amount, bool]:
    """A time as a number, in days for a date, and whether it was one."""
    require_columns(measure_columns(measure), schema)
    name, values = measure_name(measure), measure_expr(measure)
    dtype = computed_type(values, schema)
    if dtype == pl.Date:
        return Amount(name, values.to_physical(), pl.Int32()), True
    if isinstance(dtype, pl.Datetime):
        return Amount(name, values.dt.epoch("us") / 86_400e6, pl.Float64()), True
    if dtype == pl.Float32:  # By its shortest digits, so that 0.1 meets the break 0.1.
        return Amount(name, values.cast(pl.String).cast(pl.Float64), pl.Float64()), False
    require_numbers(name, dtype)
    return Amount(name, values.cast(pl.Float64), pl.Float64()), False


@dataclass(frozen=True, eq=False)
class _Bands:
    """One time scale. `edges` are in the units of the times, and `lows` in the user's."""

    name: str
    edges: Array
    labels: pl.Series
    lows: pl.Series

    @classmethod
    def of(
        cls, name: str, breaks: Sequence[Any], unit: float, *, calendar: bool, zone: str | None
    ) -> "_Bands":
        points = list(breaks) if isinstance(breaks, Iterable) else []
        if not points or not all(isinstance(point, date if calendar else Real) for point in points):
            wanted = (
                "a list of dates, unless it has an origin=" if calendar else "a list of numbers"
            )
            raise UsageError(f"The breaks of {name!r} must be {wanted}.")
        if calendar:
            moments = pl.Series(
                [p if isinstance(p, datetime) else datetime(p.year, p.month, p.day) for p in points]
            )
            placed = (
                moments
                if getattr(points[0], "tzinfo", None)
                else moments.dt.replace_time_zone(zone)
            )
            edges = (placed.dt.epoch("us") / 86_400e6).to_numpy()
            lows = (
                moments.dt.year()
                + (moments.dt.ordinal_day() - 1) / (365 + moments.dt.is_leap_year().cast(int))
            ).to_numpy()
            yearly = (moments == moments.dt.truncate("1y")).all()
            names = band_labels(
                [str(p.year if yearly else p) for p in points], "-" if yearly else " to "
            )
        else:
            lows = np.array(points, float)
            edges, names = lows * unit, band_labels([number_text(float(point)) for point in points])
        if not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
            raise UsageError(
                f"The breaks of {name!r} must be finite and increasing. "
                "Open bands at both ends are added."
            )
        return cls(
            name,
            edges,
            pl.Series(name, names, pl.Enum(names)),
            pl.Series(f"{name}_low", np.r_[-np.inf, lows]),
        )

    @property
    def middles(self) -> pl.Series:
        """An open band has none."""
        middles = (self.lows + self.lows.shift(-1)) / 2
        return middles.replace(-np.inf, None).alias(f"{self.name}_mid")


@dataclass(frozen=True)
class _Splitter:
    by: tuple[str, ...]
    bands: list[_Bands]
    closed: str
    unit: float
    aggregate: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(bands.labels) for bands in self.bands)

    def __call__(self, people: pl.DataFrame) -> pl.DataFrame:
        entry, leave, events = (
            floats(people[f"<{name}>"].to_numpy()) for name in ("entry", "exit", "event")
        )
        freq = floats(people["<freq>"].to_numpy()) if "<freq>" in people else None
        origins = (floats(people[f"<origin{k}>"].to_numpy()) for k in range(len(self.bands)))
        scales = [
            lexis.Scale(bands.edges, origin)
            for bands, origin in zip(self.bands, origins, strict=True)
        ]
        ends, size = lexis.exit_cells(entry, leave, scales, self.closed), math.prod(self.shape)
        ids, groups = np.arange(people.height), people.height
        if self.aggregate and people.height:
            ids, groups = (
                group_ids(people, self.by) if self.by else (np.zeros(people.height, np.intp), 1)
            )
        first = ids.astype(np.intp) * size
        places, times = [first + ends], [np.zeros(people.height)]
        tabled, time = groups * size <= 4 * people.height, np.zeros(0)
        if tabled:
            time = np.zeros(groups * size)
        for person, cell, length in lexis.split(entry, leave, scales):
            at = first.take(person) + cell
            length = scaled(length, None if freq is None else freq.take(person))
            if tabled:
                time += Scatter(at, len(time))(length)
            else:
                places.append(at)
                times.append(length)
        keys, ended = np.arange(len(time)), places[0]
        if not tabled:
            keys, numbers = np.unique(np.concatenate(places), return_inverse=True)
            time = Scatter(numbers, len(keys))(np.concatenate(times))
            ended = numbers[: people.height]
        events = Scatter(ended, len(keys))(scaled(events, freq))
        filled, member = np.flatnonzero((time > 0) | (events > 0)), np.zeros(groups, np.intp)
        member[ids] = np.arange(people.height)
        group, cell = np.divmod(keys[filled], size)
        totals = {
            "<cell>": cell,
            "events": events[filled].astype(np.int64),
            "time": time[filled] / self.unit,
        }
        return pl.DataFrame(
            [*(people[name][member[group]] for name in self.by), *pl.DataFrame(totals)]
        )

    def labelled(self, cells: pl.DataFrame) -> pl.DataFrame:
        places = np.unravel_index(cells["<cell>"].to_numpy(), self.shape) if self.bands else ()
        bands = (
            own.gather(at)
            for b, at in zip(self.bands, places, strict=True)
            for own in (b.labels, b.lows, b.middles)
        )
        return pl.DataFrame(
            [*(cells[name] for name in self.by), *bands, cells["events"], cells["time"]]
        )


def _misses(scale: _Bands, people: pl.DataFrame) -> bool:
    first, last = people.select(pl.min("<entry>"), pl.max("<exit>")).row(0)
    return first is not None and bool(first > scale.edges[-1] or last < scale.edges[0])


def _check_reached(people: pl.LazyFrame, scale: _Bands) -> None:
    """Times that come near no break are on another scale, such as years beside ages."""
    ends = collect(people.select(pl.min("<entry>"), pl.max("<exit>")))
    if _misses(scale, ends):
        first, last = ends.row(0)
        raise DataError(
            f"All time falls in one open band of {scale.name!r}: the times run from {first:g} to "
            f"{last:g}, and its breaks from {scale.edges[0]:g} to {scale.edges[-1]:g}. Name the "
            f"column where it reads zero, as in origin={{{scale.name!r}: 'birth'}}. If the times "
            f"are on that scale already, pass origin={{{scale.name!r}: pl.lit(0)}}."
        )


@keeps_laziness
def person_time(
    data: Data,
    entry: Measure,
    exit: Measure,
    event: Measure,
    *,
    breaks: Mapping[str, Sequence[float] | Sequence[date]],
    origin: Mapping[str, Measure] | None = None,
    by: Names = (),
    unit: Literal["years", "months", "weeks", "days", "hours"] = "years",
    closed: Literal["right", "left"] = "right",
    aggregate: bool = True,
    freq: Measure | None = None,
) -> Frame:
    """Split follow-up on one or more time scales, and sum events and time by band.

    Gives `by`, each scale's band with its lower end and its midpoint, `events` and `time`. Time
    outside the breaks goes to open bands at either end, so totals are kept; their midpoint is null.
    A LazyFrame stays lazy.

    Parameters
    ----------
    entry, exit
        Columns or expressions, such as `pl.lit(0)`: both of numbers, or both of dates.
    event
        True or 1 if follow-up ends in the event, or a count. R's 1/2 status is
        `pl.col("status") == 2`.
    breaks, origin
        Per scale, its breaks and the column where it reads zero: `origin={"age": "birth"}`.
        A scale without an origin is the time itself, such as the calendar.
    unit
        With dates, the unit of `time` and of numeric breaks. A year is 365.25 days.
    closed
        With `"right"`, an event on a break belongs to the band that it ends.
    aggregate
        With False, a row per person and band, in input order.

    Examples
    --------
    >>> people = pl.DataFrame({"start": [38.0], "stop": [52.0], "died": [1]})
    >>> split = people.xtab.person_time("start", "stop", "died", breaks={"age": [40, 50]})
    >>> split.select("age", "events", "time").rows()
    [('<40', 0, 2.0), ('40-50', 0, 10.0), ('50+', 1, 2.0)]
    """
    check_choice("unit", unit, DAYS)
    check_choice("closed", closed, ("right", "left"))
    keys, origin = as_names(by), origin or {}
    if not isinstance(breaks, Mapping) or not set(origin) <= set(breaks):
        raise UsageError(
            "breaks= maps each time scale to its breaks, "
            "and origin= some of those scales to a column."
        )
    frame = as_frame(data, [*keys, *measure_columns(entry, exit, event, freq, *origin.values())])
    require_columns(keys, schema := schema_of(frame))
    ends = "", "_low", "_mid"
    added = as_names([*(name + end for name in breaks for end in ends), "events", "time"])
    refuse_overwrite(keys, added, "Rename it, or the time scale.")
    measures = {"entry": entry, "exit": exit} | {
        f"origin{k}": origin[name] for k, name in enumerate(breaks) if name in origin
    }
    found = {slot: _time(measure, schema) for slot, measure in measures.items()}
    times, dated = {slot: amount for slot, (amount, _) in found.items()}, found["entry"][1]
    if any(is_date != dated for _, is_date in found.values()):
        raise DataError(
            f"{listing(amount.name for amount in times.values())} must be all dates or all numbers."
        )
    length = DAYS[unit] if dated else 1.0
    zone = getattr(schema.get(measure_name(entry)), "time_zone", None)
    bands = [
        _Bands.of(name, own, length, calendar=dated and name not in origin, zone=zone)
        for name, own in breaks.items()
    ]
    check_cell_count({own.name: len(own.labels) for own in bands})
    splitter, events = _Splitter(keys, bands, closed, length, aggregate), Amount.of(event, schema)
    count, required = frequency(freq, schema, whole=True)
    required += events.must_be(_EVENTS) + times["exit"].must_be([_IN_ORDER], times["entry"].values)
    for slot, amount in times.items():
        required += amount.must_be([_TIME_KNOWN.get(slot, _ORIGIN_KNOWN), rules.FINITE])
    inputs = {f"origin{k}": pl.lit(0.0) for k in range(len(bands))} | {
        slot: amount.values for slot, amount in times.items()
    }
    inputs |= {
        "event": events.values.cast(pl.Float64),
        "bad": pl.any_horizontal(r.broken for r in required),
    } | ({} if count is None else {"freq": count.cast(pl.Float64)})
    computed = {f"<{slot}>": value for slot, value in inputs.items()}
    people = with_computed(frame.lazy(), computed).select(map(column, [*keys, *computed]))
    own_clock = [] if dated else [own for own in bands if own.name not in origin]
    check_reached = cache(partial(_check_reached, people))

    def split(batch: pl.DataFrame) -> pl.DataFrame:
        if batch["<bad>"].any():
            report_failures(frame.lazy(), required, rules.Failures())
        for scale in own_clock:
            if _misses(scale, batch):
                check_reached(scale)
        if batch.height > 20 and (batch["<event>"].min(), batch["<event>"].max()) == (1, 2):
            warn(
                f"{events.name!r} is only 1 or 2, and is summed as a count. "
                "For a status, pass pl.col(...) == 2."
            )
        return splitter(batch) if aggregate else splitter.labelled(splitter(batch))

    pieces = people.map_batches(
        split, schema=split(pl.DataFrame(schema=schema_of(people))).schema, streamable=True
    )
    sums = {"events": pl.col("events"), "time": pl.col("time")}
    return like(
        frame,
        Tally((*keys, "<cell>"), sums).query(pieces, splitter.labelled).lazy()
        if aggregate
        else pieces,
    )
