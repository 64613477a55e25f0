"""Logarithms of probabilities, in forms that keep their digits."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, floats

# Means are kept between these, where their logs and squares are finite.
TINY, HUGE = 1e-300, 1e100
_ABOVE_MINUS_ONE = -1 + 2.0**-53
# Stirling's series, which from this argument on is exact to double precision.
_STIRLING = ((1, 1 / 12), (3, -1 / 360), (5, 1 / 1260), (7, -1 / 1680), (9, 1 / 1188))
_STIRLING_FROM = 15.0


def count_mean(eta: Array, exposure: Array | None) -> Array:
    mean: Array = np.exp(eta)
    if exposure is not None:
        mean *= exposure
    return mean


def positive_mean(eta: Array, exposure: Array | None) -> Array:
    mean = count_mean(eta, exposure)
    if not mean.min(initial=TINY) >= TINY:  # Looking costs a fifth of clipping.
        np.maximum(mean, TINY, out=mean)
    return mean


def finite_log1p(ratio: Array) -> Array:
    """Finite at -1, where a zero count multiplies it."""
    result: Array = np.maximum(ratio, _ABOVE_MINUS_ONE)
    np.log1p(result, out=result)
    return result


def logistic(x: Array) -> tuple[Array, Array]:
    """1 / (1 + exp(-x)) and log(1 + exp(x)), for any x."""
    small = np.exp(-np.abs(x))
    return np.where(x > 0, 1.0, small) / (1 + small), np.maximum(x, 0) + np.log1p(small)


def log_ratio(difference: Array, smaller: Array) -> Array:
    """log(a / b) from a - b and the smaller of the two: exact near 1, and far from it."""
    result: Array = np.abs(difference) / smaller
    np.log1p(result, out=result)
    return np.copysign(result, difference, out=result)


def stirling_error(x: Array, derivative: int = 0) -> Array:
    """log Gamma(x) less Stirling's formula, or a derivative of that, without cancellation."""
    large, small = np.maximum(x, _STIRLING_FROM), np.minimum(x, _STIRLING_FROM)
    series = sum(
        c * (1, -k, k * (k + 1))[derivative] / large ** (k + derivative) for k, c in _STIRLING
    )
    if derivative == 0:
        exact = scipy.special.gammaln(small) - (small - 0.5) * np.log(small) + small
        exact -= 0.5 * np.log(2 * np.pi)
    elif derivative == 1:
        exact = scipy.special.digamma(small) - np.log(small) + 0.5 / small
    else:
        exact = scipy.special.zeta(2, small) - 1 / small - 0.5 / small**2
    return np.where(x < _STIRLING_FROM, exact, series)


def saturated(y: Array) -> Array:
    positive = np.where(y > 0, y, 1.0)
    return np.where(y > 0, -0.5 * np.log(2 * np.pi * positive) - stirling_error(positive), 0.0)


def by_count(y: Array, function: Callable[[Array], Sequence[Array]]) -> Sequence[Array]:
    """Costly functions of whole counts, through a table for each group if the counts repeat."""
    top = int(y.max(initial=0))
    if top >= y.shape[-1]:
        return function(floats(y))
    tables, index = function(np.arange(top + 1.0)), y.astype(np.intp)
    if tables[0].ndim > 1:
        index += (top + 1) * np.arange(len(y))[:, None]
    return [table.take(index) for table in tables]


def saturated_terms(y: Array) -> tuple[Array, Array]:
    """y log y, and the Poisson log-probability of y at mean y."""
    return scipy.special.xlogy(y, y), saturated(y)


def poisson_deviance(y: Array, mean: Array) -> Array:
    deviance: Array = 2 * (y * finite_log1p((y - mean) / np.maximum(mean, TINY)) - (y - mean))
    return deviance


def log_probability(k: Array, mean: Array) -> Array:
    """Loader's (2000) form, which keeps its digits at large means where k log(mean) does not."""
    possible = (k >= 0) & (k == np.floor(k)) & np.isfinite(k) & ((mean > 0) | (k == 0))
    with np.errstate(all="ignore"):
        return np.where(possible, saturated(k) - poisson_deviance(k, mean) / 2, -np.inf)
