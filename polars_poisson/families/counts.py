"""The Poisson and the negative binomial row by row: derivatives, tails and quantiles.

A theta of infinity, or of `POISSON_THETA` and above, is the Poisson.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.families.special import TINY, poisson_deviance

POISSON_THETA = 1e20
# Up to these, adding probabilities one count at a time is quicker than a special function.
_SUMMED_COUNT, _SUMMED_QUANTILE = 24, 80
# A tail that is smaller than this is not taken as what the rest leaves of 1.
_SMALL_TAIL = 1e-6
# A cumulative probability within this share of its target has reached it, as in R.
_REACHED = 1 - 1e-14


class Pieces(NamedTuple):
    """`RowTerms` before they are weighted or summed."""

    loss: Array
    scores: tuple[Array, ...]
    curvatures: tuple[Array, ...]


def poisson_pieces(y: Array, mean: Array) -> Pieces:
    return Pieces(poisson_deviance(y, mean), (y - mean,), (mean,))


class Counts(NamedTuple):
    mean: Array
    theta: PerGroup

    @classmethod
    def with_variance(cls, mean: Array, variance: Array) -> "Counts":
        """The Poisson where the variance is not above the mean."""
        return cls(mean, np.minimum(mean * mean / np.maximum(variance - mean, TINY), POISSON_THETA))

    @property
    def variance(self) -> Array:
        return np.asarray(self.mean + self.mean**2 / self.theta)

    @property
    def _is_poisson(self) -> bool:
        return bool(np.all(self.theta >= POISSON_THETA))

    @property
    def log_zero(self) -> Array:
        if self._is_poisson:
            return -self.mean
        theta = np.clip(self.theta, TINY, POISSON_THETA)
        return np.asarray(-theta * np.log1p(self.mean / theta))

    def _flat(self, *others: Array | float) -> tuple["Counts", list[Array], tuple[int, ...]]:
        theta = np.clip(self.theta, TINY, POISSON_THETA)
        mean, theta, *rest = np.broadcast_arrays(self.mean, theta, *others)
        return Counts(mean.ravel(), theta.ravel()), [own.ravel() for own in rest], mean.shape

    def _at(self, rows: Array) -> "Counts":
        return Counts(self.mean[rows], self.theta[rows])

    def _ratios(self) -> tuple[Array, Array]:
        """The probability of k + 1 over that of k is (first + second x k) / (k + 1)."""
        second = self.mean / (self.theta + self.mean)
        return second * self.theta, second

    def _exact_tail(self, k: Array, *, upper: bool) -> Array:
        """Above k, or up to it. Of flat arrays."""
        special, tail = scipy.special, np.empty(len(k))
        is_poisson = self.theta > 1e15 * np.maximum(self.mean, 1)
        tail[is_poisson] = (special.pdtrc if upper else special.pdtr)(
            k[is_poisson], self.mean[is_poisson]
        )
        own = self._at(~is_poisson)
        beta = special.betainc if upper else special.betaincc
        tail[~is_poisson] = beta(k[~is_poisson] + 1, own.theta, own._ratios()[1])
        return np.where(k < 0, upper, tail)

    def tails(self, y: Array) -> tuple[Array, Array, Array]:
        """For whole counts, the probabilities of less than y, of y itself, and of more."""
        flat, (k,), shape = self._flat(y)
        below, own, (first, second) = np.zeros(len(k)), np.exp(flat.log_zero), flat._ratios()
        rows = np.flatnonzero((k > 0) & (k <= _SUMMED_COUNT))
        for count in range(_SUMMED_COUNT):
            below[rows] += own[rows]
            own[rows] *= (first[rows] + second[rows] * count) / (count + 1)
            rows = rows[k[rows] > count + 1]
        above = 1 - below - own
        rows = np.flatnonzero((k > _SUMMED_COUNT) | (above < _SMALL_TAIL))
        rest = flat._at(rows)
        below[rows], above[rows] = (
            rest._exact_tail(k[rows] - 1, upper=False),
            rest._exact_tail(k[rows], upper=True),
        )
        is_low = below[rows] < 0.5
        other = np.empty(len(rows))
        other[is_low] = rest._at(is_low)._exact_tail(k[rows][is_low], upper=False)
        other[~is_low] = rest._at(~is_low)._exact_tail(k[rows][~is_low] - 1, upper=True)
        own[rows] = other - np.where(is_low, below[rows], above[rows])
        return below.reshape(shape), own.reshape(shape), above.reshape(shape)

    def quantiles(self, shares: Sequence[Array | float]) -> list[Array]:
        """For each share, the least count whose cumulative probability reaches it. Ascending."""
        flat, targets, shape = self._flat(*(own * _REACHED for own in shares))
        found = np.zeros((len(targets), len(flat.mean)))
        is_known = np.isfinite(flat.mean + flat.theta + targets[-1])
        is_small = is_known & (flat.mean + 3 * np.sqrt(flat.variance) < _SUMMED_QUANTILE)
        left = flat._summed_quantiles(targets, found, np.flatnonzero(is_small))
        rows = np.r_[left, np.flatnonzero(is_known & ~is_small)]
        for own, target in zip(found, targets, strict=True):
            own[rows] = flat._at(rows)._searched_quantile(target[rows])
            own[~is_known] = np.nan
        return [own.reshape(shape) for own in found]

    def _summed_quantiles(self, targets: Sequence[Array], found: Array, rows: Array) -> Array:
        """Fills `found` for these rows, and gives those whose tails are too long for that."""
        own, count = self._at(rows), 0
        probability = np.exp(own.log_zero)
        state = np.array([probability, probability, *own._ratios(), *(t[rows] for t in targets)])
        while len(rows) and count < 2 * _SUMMED_QUANTILE:
            probability, cumulative, first, second = state[:4]
            passed = np.zeros((len(targets), len(rows)), np.uint8)
            for _ in range(3 + count // 2):
                passed += cumulative < state[4:]
                probability *= (first + second * count) / (count := count + 1)
                cumulative += probability
            for counts, more in zip(found, passed, strict=True):
                counts[rows] += more
            unfinished = np.flatnonzero(cumulative < state[-1])
            rows, state = rows[unfinished], state.take(unfinished, axis=1)
        return rows

    def _searched_quantile(self, target: Array) -> Array:
        """From the gamma of the same skewness, by strides that double and then by halving."""
        spread, z = np.sqrt(self.variance), scipy.special.ndtri(np.clip(target, 1e-300, 1 - 1e-16))
        skew = np.minimum((1 + 2 * self.mean / self.theta) / spread, 6)
        guess = self.mean + spread * 2 / skew * ((1 + skew * z / 6 - skew**2 / 36) ** 3 - 1)
        trial, stride = np.clip(np.floor(guess), 0, 2.0**52), 1.0
        low, high, rows = np.full(len(z), -1.0), np.full(len(z), np.inf), np.arange(len(z))
        while len(rows):
            reaches = self._at(rows)._exact_tail(trial, upper=False) >= target[rows]
            high[rows[reaches]], low[rows[~reaches]] = trial[reaches], trial[~reaches]
            rows = rows[
                (high[rows] - low[rows] > np.maximum(1, low[rows] * 1e-15)) & (low[rows] < 1e300)
            ]
            below, above = low[rows], high[rows]
            middle = np.floor((below + above) / 2)
            trial = np.where(
                np.isinf(above),
                below + stride,
                np.where(below < 0, np.maximum(above - stride, middle), middle),
            )
            stride *= 2
        return high
