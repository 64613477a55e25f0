"""The constants of bases, learnt from rows in any number of passes, or from a stack."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, floats, total
from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.group_axis import PerGroup, along_rows, leave_alone
from polars_poisson.data.reader import Batch
from polars_poisson.formula.bases import Basis, NaturalSpline, Polynomial
from polars_poisson.formula.terms import Variable

_DIGIT_BITS, _SORTABLE_ROWS = 16, 30_000

Fold = Callable[[Callable[[Batch], Any]], Any]


@dataclass(frozen=True)
class _Range:
    """The ends of a column, and enough of its distinct values to tell whether it has enough."""

    low: float
    high: float
    some: frozenset[float]

    def __add__(self, other: "_Range") -> "_Range":
        some = frozenset(sorted(self.some | other.some)[:1_000])
        return _Range(min(self.low, other.low), max(self.high, other.high), some)


def _range(key: str, enough: int, batch: Batch) -> tuple[_Range, float]:
    x = batch.number(key)
    some = np.unique(x[:2_000])
    some = some if len(some) >= enough else np.unique(x)
    ends = _Range(float(x.min()), float(x.max()), frozenset(some[:enough].tolist()))
    return ends, _rows(batch)


def column_range(key: str, enough: int, fold: Fold) -> tuple[float, float, list[float]]:
    """The ends, and all distinct values unless there are `enough`."""
    ends, _ = fold(partial(_range, key, enough))
    return ends.low, ends.high, sorted(ends.some)


def learn_basis(variable: Variable, fold: Fold) -> Basis:
    key, needed = variable.source.text, variable.degree + 1
    ends, nobs = fold(partial(_range, key, needed))
    if len(ends.some) < needed:
        raise DataError(
            f"{variable.name} needs at least {needed} distinct values of {key}, "
            f"but there are {len(ends.some)}."
        )
    if variable.kind != "ns":
        return _polynomial(variable, nobs, fold)
    low, high = variable.boundary or (ends.low, ends.high)
    if ends.low < low or ends.high > high:  # As in R, the rows beyond it place no knots.
        fold = partial(_within, fold, key, low, high)
        if not (nobs := fold(_rows)):
            raise DataError(f"{variable.name} has no value of {key} within its boundary.")
    quantiles = partial(quantiles_of, key, nobs=nobs, fold=fold)
    return _spline(variable, np.array(low), np.array(high), quantiles)


def _rows(batch: Batch) -> float:
    return float(batch.block.multiplicity.sum())


def _on_rows_within(
    key: str, low: float, high: float, kernel: Callable[[Batch], Any], batch: Batch
) -> Any:
    return kernel(
        batch.take(np.flatnonzero((batch.number(key) >= low) & (batch.number(key) <= high)))
    )


def _within(fold: Fold, key: str, low: float, high: float, kernel: Callable[[Batch], Any]) -> Any:
    return fold(partial(_on_rows_within, key, low, high, kernel))


def learn_stacked_basis(variable: Variable, batch: Batch) -> Basis:
    """A basis for each group of a padded batch."""
    x, counts = floats(batch.number(variable.source.text)), batch.block.multiplicity
    order = x.argsort(axis=-1)
    x = np.take_along_axis(x, order, -1)
    ends = np.take_along_axis(counts, order, -1).cumsum(axis=-1)
    leave_alone(np.count_nonzero(np.diff(x), axis=-1) < variable.degree)
    if variable.kind != "ns":
        return _polynomial(variable, ends[:, -1], lambda kernel: kernel(batch))

    def quantiles(shares: Array) -> Array:
        places = (ends[:, -1:] - 1) * shares
        ranks = (np.floor(places), np.ceil(places))
        low, high = (
            np.take_along_axis(x, (ends[:, None] <= r[..., None]).sum(-1), -1) for r in ranks
        )
        between: Array = low + (places - ranks[0]) * (high - low)
        return between

    return _spline(variable, x[:, 0], x[:, -1], quantiles)


def _moments(key: str, basis: Polynomial, batch: Batch) -> Array:
    x = floats(batch.number(key))
    group = np.arange(len(x))[:, None] if x.ndim > 1 else None
    squares = basis.monic(x, group)[-1] ** 2 * batch.block.multiplicity
    return np.array([total(squares), total(squares, x)])


@np.errstate(all="ignore")
def _polynomial(variable: Variable, nobs: PerGroup, fold: Fold) -> Polynomial:
    centres = norms = np.zeros((*np.shape(nobs), 0))
    for _ in range(variable.degree + 1):
        norm, moment = fold(partial(_moments, variable.source.text, Polynomial(centres, norms)))
        centres = np.concatenate([centres, along_rows(moment / norm)], axis=-1)
        norms = np.concatenate([norms, along_rows(norm)], axis=-1)
    leave_alone(overflows := ~((norms > 0) & np.isfinite(norms)).all(axis=-1))
    if overflows.any():
        raise DataError(
            f"{variable.name} overflows. Rescale {variable.source.text}, or lower the degree."
        )
    if variable.kind == "scale":
        norms[..., 1] /= nobs - 1
    return Polynomial(centres[..., :-1], norms)


def _spline(
    variable: Variable, low: Array, high: Array, quantiles: Callable[[Array], Array]
) -> NaturalSpline:
    key, low, high = variable.source.text, along_rows(low), along_rows(high)
    if variable.knots is None:
        knots = quantiles(np.arange(1, variable.degree) / variable.degree)
        inside = np.where((knots > low) & (knots < high), knots, np.nan)
        first, last = (
            along_rows(f.reduce(inside, axis=-1, initial=np.nan)) for f in (np.fmin, np.fmax)
        )
        # As R does, move knots that fall on an end an eighth of the way to the next one.
        knots = np.where((knots == low) & (first > low), low + (first - low) / 8, knots)
        knots = np.where((knots == high) & (last < high), high - (high - last) / 8, knots)
    else:
        knots = np.array(variable.knots) + 0 * low
    leave_alone(is_outside := ((knots <= low) | (knots >= high)).any(axis=-1))
    if is_outside.any():
        raise DataError(
            f"The knots of {variable.name}, {listing(knots.tolist())}, "
            f"must lie inside the range of {key}, {low[0]:g} to {high[0]:g}. "
            f"With few distinct values, give knots=[...] or use C({key})."
        )
    return NaturalSpline(np.concatenate([low, knots, high], axis=-1))


def _sortable_bits(x: Array) -> Array:
    """Floats as unsigned integers in the same order."""
    bits = (floats(x) + 0.0).view(np.int64)
    sortable: Array = (bits ^ ((bits >> 63) | np.int64(-(2**63)))).view(np.uint64)
    return sortable


def _in_buckets(
    key: str, prefixes: Array, shift: int, batch: Batch
) -> Iterator[tuple[Array, Array, Array]]:
    """For each prefix of the bits above `shift`, its rows' values, bits and counts."""
    x, counts = batch.number(key), batch.block.multiplicity
    bits = _sortable_bits(x)
    known = bits >> np.uint64(shift) if shift < 64 else None
    for prefix in prefixes:
        at = slice(None) if known is None else np.flatnonzero(known == prefix)
        yield x[at], bits[at], counts[at]


def _next_digits(key: str, prefixes: Array, shift: int, batch: Batch) -> Array:
    buckets, lower = _in_buckets(key, prefixes, shift, batch), np.uint64(shift - _DIGIT_BITS)
    return np.array(
        [Scatter((bits >> lower).astype(np.uint16), 2**_DIGIT_BITS)(n) for _, bits, n in buckets]
    )


def _distinct(key: str, prefixes: Array, shift: int, batch: Batch) -> tuple[list[Array], ...]:
    def tallied(x: Array, counts: Array) -> list[Array]:
        values, places = np.unique(x, return_inverse=True)
        return [np.array([values, Scatter(places, len(values))(counts)])]

    return tuple(tallied(x, counts) for x, _, counts in _in_buckets(key, prefixes, shift, batch))


def quantiles_of(key: str, shares: Array, nobs: float, fold: Fold) -> Array:
    """R's default quantiles, exactly. Each pass settles 16 more bits of the answers, until the
    rows that share those bits are few enough to sort."""
    if not len(shares):
        return shares
    places = (nobs - 1) * shares
    ranks = np.r_[np.floor(places), np.ceil(places)]
    prefixes, which, shift, left = np.zeros(1, np.uint64), np.zeros(len(ranks), int), 64, nobs
    while shift and left > _SORTABLE_ROWS:
        counts = fold(partial(_next_digits, key, prefixes, shift))
        ends = counts.cumsum(axis=1)
        digits = np.array(
            [ends[row].searchsorted(rank, "right") for row, rank in zip(which, ranks, strict=True)]
        )
        left = counts[which, digits].max()
        ranks = ranks - ends[which, digits] + counts[which, digits]
        longer = (prefixes[which] << np.uint64(_DIGIT_BITS)) | digits.astype(np.uint64)
        (prefixes, which), shift = np.unique(longer, return_inverse=True), shift - _DIGIT_BITS
    buckets = [np.hstack(parts) for parts in fold(partial(_distinct, key, prefixes, shift))]
    ordered = [bucket[:, bucket[0].argsort()] for bucket in buckets]
    found = [
        ordered[row][0, ordered[row][1].cumsum().searchsorted(rank, "right")]
        for row, rank in zip(which, ranks, strict=True)
    ]
    low, high = np.reshape(found, (2, -1))
    quantiles: Array = low + (places - np.floor(places)) * (high - low)
    return quantiles
