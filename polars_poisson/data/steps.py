"""Times as whole steps of a series: days, weeks, calendar months or any even step of numbers."""

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.levels import labels

# Decimal years of months, or rounded fractions, miss their step by up to this share of it.
_UNEVEN = 0.15
# If fewer of the gaps than this are a single step, that step is a coincidence.
_SINGLE_STEPS = 0.1
# A Float32 holds 1969.12 to within this many hundredths.
_DIGIT_ROUNDING = 0.02


def _ticks(times: pl.Series) -> Array:
    """Whole months where the dates keep their day of the month, and local days where they can."""
    if times.dtype == pl.Datetime and times.dt.time().n_unique() == 1:
        times = times.dt.date()
    if times.dtype == pl.Date:
        days, last_days = times.dt.day().to_numpy(), times.dt.month_end().dt.day().to_numpy()
        if (days == np.minimum(last_days, days.max())).all():
            return (12 * times.dt.year() + times.dt.month()).to_numpy().astype(np.int64)
    physical = times.cast(pl.Float64) if times.dtype.is_decimal() else times.to_physical()
    return physical.cast(pl.Float64 if physical.dtype.is_float() else pl.Int64).to_numpy()


def _ends_in_period(ticks: Array, base: int, periods: int) -> bool:
    """As in 19694 or 1969.4 for a quarter, and 6912 or 1969.12 for a month."""
    codes = ticks * base if (ticks % 1).any() else ticks
    whole = np.rint(codes)
    places = whole % base
    is_new_year = (places[:-1] == periods) & (np.diff(whole) == base - periods + 1)
    is_code = (abs(codes - whole) < _DIGIT_ROUNDING) & (places >= 1) & (places <= periods)
    return bool(is_code.all() and is_new_year.any())


def _is_written_as_digits(ticks: Array) -> bool:
    """As in 202401 or 20240131, where the end of a year or a month would be a long gap."""
    if _ends_in_period(ticks, 10, 4) or _ends_in_period(ticks, 100, 12):
        return True
    if (ticks % 1).any() or not (np.diff(ticks) > 40).any():
        return False
    is_short = ticks.min() > 1500_00 and ticks.max() < 2300_00 and (ticks % 100 <= 53).all()
    is_long = (
        ticks.min() > 1500_00_00 and ticks.max() < 2300_00_00 and (ticks % 10_000 <= 1231).all()
    )
    return bool((is_short or is_long) and (ticks % 100 > 0).all())


def steps_of(times: pl.Series, name: str) -> Array:
    """For distinct times in order, the number of steps from the first."""
    times = times.alias("")
    if not (times.dtype.is_numeric() or times.dtype.is_temporal()):
        raise DataError(
            f"The time {name!r} must hold numbers or dates, but it holds {times.dtype}."
        )
    if len(times) < 2:
        raise DataError(f"A series needs two or more times, but {name!r} has one.")
    ticks = _ticks(times)
    if times.dtype.is_numeric() and _is_written_as_digits(ticks):
        raise DataError(
            f"The times of {name!r}, such as {labels(times)[0]}, look like dates written as "
            "digits, which follow no step. Make them Dates, or number the periods."
        )
    gaps = np.diff(ticks)
    step = (
        np.median(gaps[gaps < gaps.min() * (1 + 2 * _UNEVEN)])
        if gaps.dtype.kind == "f"
        else gaps.min()
    )
    counts = np.rint(gaps / step)
    misses = abs(gaps / step - counts) > (_UNEVEN if gaps.dtype.kind == "f" else 0)
    if misses.any() or np.mean(counts == 1) < _SINGLE_STEPS:
        near, odd = int(gaps.argmin()), int((misses if misses.any() else gaps).argmax())
        raise DataError(
            f"The times of {name!r} follow no step: the gap between "
            f"{listing(labels(times[odd : odd + 2]))} "
            f"does not suit that between {listing(labels(times[near : near + 2]))}. Round them to "
            "the period, as with dt.truncate('1mo'), or number the periods."
        )
    return np.append(0, counts.cumsum())
