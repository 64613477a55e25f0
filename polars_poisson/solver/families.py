"""Likelihoods, row by row.

Every family's `loss` is twice its distance in log-likelihood from the saturated Poisson model
(for Poisson, the deviance), so losses can be compared across families. The one exception is
`NegativeBinomial`, whose theta is given and whose loss is its own deviance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from polars_poisson.core.blocks import Array, Block, floats, scaled, total

_TINY = 1e-300
_ABOVE_MINUS_ONE = -1 + 2.0**-53
_STIRLING = ((1, 1 / 12), (3, -1 / 360), (5, 1 / 1260), (7, -1 / 1680), (9, 1 / 1188))


class RowTerms(NamedTuple):
    """Sums over a block, and per row the derivatives by each linear predictor."""

    loss: Any
    pearson: Any
    scores: tuple[Array, ...]
    curvatures: tuple[Array, ...]  # The upper triangle, row by row.


def count_mean(eta: Array, exposure: Array | None) -> Array:
    mean: Array = np.exp(eta)
    if exposure is not None:
        mean *= exposure
    return mean


def _positive_mean(block: Block, eta: Array) -> Array:
    mean = count_mean(eta, block.exposure)
    np.maximum(mean, _TINY, out=mean)
    return mean


def _log1p(ratio: Array) -> Array:
    """Finite at -1, where a zero count multiplies it."""
    result: Array = np.maximum(ratio, _ABOVE_MINUS_ONE)
    np.log1p(result, out=result)
    return result


def stirling_error(x: Array, derivative: int = 0) -> Array:
    """log Gamma(x) less Stirling's formula, or a derivative of that, without cancellation."""
    large, small = np.maximum(x, 15.0), np.minimum(x, 15.0)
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
    return np.where(x < 15, exact, series)


def _saturated(y: Array) -> Array:
    positive = np.where(y > 0, y, 1.0)
    return np.where(y > 0, -0.5 * np.log(2 * np.pi * positive) - stirling_error(positive), 0.0)


def by_count(y: Array, function: Callable[[Array], Sequence[Array]]) -> Sequence[Array]:
    """Costly functions of whole counts, through tables where the counts repeat."""
    top = int(y.max(initial=0))
    if top >= y.size:
        return function(floats(y))
    index = y.astype(np.intp, copy=False)
    return [table.take(index) for table in function(np.arange(top + 1.0))]


def saturated_terms(y: Array) -> tuple[Array, Array]:
    """y log y, and the Poisson log-probability of y at mean y."""
    return scipy.special.xlogy(y, y), _saturated(y)


@dataclass(frozen=True)
class Family:
    """The Poisson family, and the interface of the others."""

    # Whether, once separated rows are gone, the likelihood must have a finite maximum.
    has_maximum = True
    # The most that a step may move a linear predictor after the first.
    reach = np.inf

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, mean = floats(block.y), block.mass, _positive_mean(block, etas[0])
        residual = y - mean
        ratio, score = residual / mean, scaled(residual, mass)
        loss = 2 * (total(_log1p(ratio), scaled(y, mass)) - total(score))
        pearson = total(ratio, score)
        if block.square is not None:  # The rows also scatter within their cells.
            within = np.maximum(scaled(block.square, block.exposure) - y * y, 0)
            pearson += total(within / mean)
        return RowTerms(loss, pearson, (score,), (scaled(mean, mass),))

    def scores(self, block: Block, etas: Sequence[Array]) -> tuple[Array, ...]:
        """The scores of `terms` alone. Poisson's cost far less than its loss does."""
        if type(self) is not Family:
            return self.terms(block, etas).scores
        return (scaled(block.y - count_mean(etas[0], block.exposure), block.mass),)

    def curvature(self, block: Block, etas: Sequence[Array]) -> Array:
        """The working weight of a family with one predictor: mean^2 / variance."""
        return scaled(count_mean(etas[0], block.exposure), block.mass)

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        return count_mean(etas[0], exposure)

    def log_mean_slopes(self, etas: Sequence[Array]) -> tuple[Array | None, ...]:
        """The derivative of the log mean by each predictor. None stands for one."""
        return (None,)

    def variance(self, etas: Sequence[Array], mean: Array) -> Array:
        return mean

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        deviance: Array = 2 * (y * _log1p((y - mean) / np.maximum(mean, _TINY)) - (y - mean))
        return deviance

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        probability: Array = np.exp(log_probability(k, count_mean(etas[0], exposure)))
        return probability


POISSON = Family()


def log_probability(k: Array, mean: Array) -> Array:
    """Loader's (2000) form, which keeps its digits at large means where k log(mean) does not."""
    possible = (k >= 0) & (k == np.floor(k)) & np.isfinite(k) & ((mean > 0) | (k == 0))
    with np.errstate(all="ignore"):
        return np.where(possible, _saturated(k) - POISSON.unit_deviance(k, mean) / 2, -np.inf)


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Variance mu + mu^2 / theta. `MASS::glm.nb` takes errors from the `expected` curvature."""

    theta: float
    expected: bool = True

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, mean = floats(block.y), block.mass, _positive_mean(block, etas[0])
        share = self.theta / (self.theta + mean)
        score, curvature = scaled((y - mean) * share, mass), scaled(mean * share, mass)
        if not self.expected:
            curvature = curvature * (self.theta + y) / (self.theta + mean)
        loss = total(self.unit_deviance(y, mean), mass)
        return RowTerms(loss, total((y - mean) / mean, score), (score,), (curvature,))

    def curvature(self, block: Block, etas: Sequence[Array]) -> Array:
        return self.terms(block, etas).curvatures[0]

    def variance(self, etas: Sequence[Array], mean: Array) -> Array:
        variance: Array = mean + mean**2 / self.theta
        return variance

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        theta, mean = self.theta, np.maximum(mean, _TINY)
        own = y * _log1p(theta * (y - mean) / (mean * (y + theta)))
        deviance: Array = 2 * (own - theta * _log1p((y - mean) / (theta + mean)))
        return deviance

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        deviance = self.unit_deviance(k, count_mean(etas[0], exposure))
        probability: Array = np.exp(_saturated(k) + _theta_terms(k, self.theta)[0] - deviance / 2)
        return probability


@dataclass(frozen=True)
class FreeTheta(Family):
    """The negative binomial with log theta as a second, constant, linear predictor."""

    reach = 2.0

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        theta = float(np.exp(etas[1].flat[0]))
        y, mass, mean = floats(block.y), block.mass, _positive_mean(block, etas[0])
        gap, slope, bend = by_count(block.y, lambda counts: _theta_terms(counts, theta))
        spread, shifted = theta + mean, theta + y
        u = (y - mean) / spread
        log_u, share = _log1p(u), theta * mean / spread
        own = y * _log1p(u * (theta / mean) * (spread / shifted))
        loss = 2 * total(own - theta * log_u - gap, mass)
        by_theta = theta * (log_u - u + slope)
        scores = theta * u, by_theta
        curvatures = share * (1 + u), -share * u, -by_theta - theta**2 * (u * u / shifted + bend)
        return _weighted(loss, np.nan, scores, curvatures, mass)


def _theta_terms(y: Array, theta: float) -> tuple[Array, Array, Array]:
    """How far the saturated model lies below Poisson's, with two derivatives by theta."""
    errors = (stirling_error(y + theta, k) - stirling_error(np.array(theta), k) for k in range(3))
    first = y / (2 * theta * (theta + y))
    leading = -0.5 * np.log1p(y / theta), first, -first * (1 / theta + 1 / (theta + y))
    gap, slope, bend = (a + b for a, b in zip(leading, errors, strict=True))
    return gap, slope, bend


@dataclass(frozen=True)
class ZeroInflated(Family):
    """Poisson counts mixed with structural zeros, whose log odds are the second predictor."""

    has_maximum = False
    reach = 4.0

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, mean = floats(block.y), block.mass, _positive_mean(block, etas[0])
        is_zero, odds = floats(y == 0), np.exp(np.clip(etas[1], -300, 300))
        either = odds + np.exp(-np.minimum(mean, 700))
        prior, posterior = odds / (1 + odds), is_zero * odds / either
        counted = self.unit_deviance(y, mean) * (1 - is_zero)
        loss = total(counted + 2 * (np.log1p(odds) - is_zero * np.log(either)), mass)
        expected, at_risk = mean / (1 + odds), (1 - posterior) * mean
        pearson = total((y - expected) ** 2 / (expected * (1 + prior * mean) + _TINY), mass)
        doubt = posterior * (1 - posterior)
        curvatures = at_risk * (1 - posterior * mean), -doubt * mean, prior / (1 + odds) - doubt
        return _weighted(loss, pearson, (y - at_risk, posterior - prior), curvatures, mass)

    def structural(self, etas: Sequence[Array]) -> Array:
        probability: Array = scipy.special.expit(etas[1])
        return probability

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        mean: Array = count_mean(etas[0], exposure) * scipy.special.expit(-etas[1])
        return mean

    def log_mean_slopes(self, etas: Sequence[Array]) -> tuple[Array | None, ...]:
        return None, -self.structural(etas)

    def variance(self, etas: Sequence[Array], mean: Array) -> Array:
        variance: Array = mean * (1 + np.exp(etas[1]) * mean)
        return variance

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        share = self.structural(etas)
        mixed: Array = (1 - share) * super().probability(k, etas, exposure) + share * (k == 0)
        return mixed


def _weighted(
    loss: Any,
    pearson: Any,
    scores: Sequence[Array],
    curvatures: Sequence[Array],
    mass: Array | None,
) -> RowTerms:
    return RowTerms(
        loss,
        pearson,
        tuple(scaled(score, mass) for score in scores),
        tuple(scaled(curvature, mass) for curvature in curvatures),
    )
