"""Splitting follow-up at the breaks of several time scales. Arrays only."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array

# The rounding of a few sums, as a share of the largest time.
_ROUNDING = 4e-15


class Scale(NamedTuple):
    """A scale reads the time less each person's `origin`."""

    breaks: Array
    origin: Array


class Pieces(NamedTuple):
    """At most one piece of each person. `cell` numbers the bands, with the first scale slowest."""

    person: Array
    cell: Array
    time: Array


def _slack(entry: Array, leave: Array, scales: Sequence[Scale]) -> float:
    """Times this close are equal: 1950.1 + 40 must meet 1990.1."""
    return _ROUNDING * max(
        float(np.abs(x).max(initial=0)) for x in (entry, leave, *(s.origin for s in scales))
    )


def _cells(bands: Sequence[Array], scales: Sequence[Scale], length: int) -> Array:
    cell = np.zeros(length, np.intp)
    for band, scale in zip(bands, scales, strict=True):
        cell *= len(scale.breaks) + 1
        cell += band
    return cell


def _bands(times: Array, scales: Sequence[Scale], nudge: float) -> list[Array]:
    def band(scale: Scale) -> Array:
        reading, passed = times - scale.origin + nudge, np.zeros(len(times), np.uint8)
        if len(scale.breaks) > 64:
            return np.asarray(scale.breaks.searchsorted(reading, "right" if nudge >= 0 else "left"))
        for edge in scale.breaks:  # Quicker than a search, whose branches are unpredictable.
            passed += reading >= edge if nudge >= 0 else reading > edge
        return passed.astype(np.intp)

    return list(map(band, scales))


def exit_cells(entry: Array, leave: Array, scales: Sequence[Scale], closed: str) -> Array:
    slack = max(_slack(entry, leave, scales), np.finfo(float).tiny)
    return _cells(_bands(leave, scales, -slack if closed == "right" else slack), scales, len(leave))


def split(entry: Array, leave: Array, scales: Sequence[Scale]) -> Iterator[Pieces]:
    """Move everyone to their next break, or their exit, until no one is left."""
    slack, person, now = _slack(entry, leave, scales), np.arange(len(entry)), entry
    bands, origins = _bands(entry, scales, slack), [scale.origin for scale in scales]
    edges = [np.r_[scale.breaks, np.inf] for scale in scales]
    while len(person):
        cuts = [
            origin + own.take(band) for origin, own, band in zip(origins, edges, bands, strict=True)
        ]
        end = reduce(np.minimum, cuts, leave)
        going_on = np.flatnonzero(end < leave - slack)
        time = leave - now
        time[going_on] = (end := end.take(going_on)) - now.take(going_on)
        yield Pieces(person, _cells(bands, scales, len(person)), time)
        bands = [
            band.take(going_on) + (cut.take(going_on) <= end + slack)
            for band, cut in zip(bands, cuts, strict=True)
        ]
        origins = [origin.take(going_on) for origin in origins]
        person, now, leave = person.take(going_on), end, leave.take(going_on)
