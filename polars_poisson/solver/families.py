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

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import Block

_TINY, _HUGE = 1e-300, 1e100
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


def _logistic(x: Array) -> tuple[Array, Array]:
    """1 / (1 + exp(-x)) and log(1 + exp(x)), for any x."""
    small = np.exp(-np.abs(x))
    return np.where(x > 0, 1.0, small) / (1 + small), np.maximum(x, 0) + np.log1p(small)


def _log_ratio(difference: Array, smaller: Array) -> Array:
    """log(a / b) from a - b and the smaller of the two: exact near 1, and far from it."""
    result: Array = np.abs(difference) / smaller
    np.log1p(result, out=result)
    return np.copysign(result, difference, out=result)


def _half_deviance(y: Array, mean: Array, theta: Any) -> tuple[Array, Array]:
    """Half the negative binomial's unit deviance, and log((theta + y) / (theta + mean))."""
    residual, least = y - mean, np.minimum(y, mean)
    log_shift = _log_ratio(residual, theta + least)
    own = y * _log_ratio(residual, y * mean / theta + least + (y == 0))
    return own - theta * log_shift, log_shift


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

    def longest_step(self, travelled: float) -> float:
        """The most that a step may move a linear predictor after the first."""
        return np.inf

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

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        """The variance and fourth cumulant of a row's score by the first predictor."""
        mean = count_mean(etas[0], exposure)
        return mean, mean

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

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        mean = count_mean(etas[0], exposure)
        share = self.theta / (self.theta + mean)
        variance = mean * share
        return variance, variance * (share**2 + 6 * variance / self.theta)

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        deviance: Array = 2 * _half_deviance(y, np.maximum(mean, _TINY), self.theta)[0]
        return deviance

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        deviance = self.unit_deviance(k, count_mean(etas[0], exposure))
        probability: Array = np.exp(_saturated(k) + saturated_gap(k, self.theta) - deviance / 2)
        return probability


@dataclass(frozen=True)
class FreeTheta(Family):
    """The negative binomial with log theta as a second, constant, linear predictor."""

    def longest_step(self, travelled: float) -> float:
        return 2.0

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        theta = float(np.exp(etas[1].flat[0]))
        y, mass, mean = floats(block.y), block.mass, _positive_mean(block, etas[0])
        gap, slope, bend = by_count(block.y, lambda counts: _theta_terms(counts, theta))
        spread, shifted = theta + mean, theta + y
        u = (y - mean) / spread
        half_deviance, log_u = _half_deviance(y, mean, theta)
        loss, share = 2 * total(half_deviance - gap, mass), theta * mean / spread
        by_theta = theta * (log_u - u + slope)
        scores = theta * u, by_theta
        curvatures = (
            share * (shifted / spread),
            -share * u,
            -by_theta - theta**2 * (u * u / shifted + bend),
        )
        return _weighted(loss, np.nan, scores, curvatures, mass)


def saturated_gap(y: Array, theta: Any) -> Array:
    """The log-likelihood of the saturated negative binomial, less that of the Poisson."""
    errors = stirling_error(y + theta) - stirling_error(np.asarray(theta))
    gap: Array = errors - 0.5 * np.log1p(y / theta)
    return gap


def negbin_loss(y: Array, mean: Array, theta: Any) -> Array:
    """Each row's share of the loss. `theta` may be a column of several."""
    loss: Array = 2 * (_half_deviance(y, mean, theta)[0] - saturated_gap(y, theta))
    return loss


def _theta_terms(y: Array, theta: float) -> tuple[Array, Array, Array]:
    """`saturated_gap`, with two derivatives by theta."""
    slope, bend = (
        stirling_error(y + theta, k) - stirling_error(np.array(theta), k) for k in (1, 2)
    )
    first = y / (2 * theta * (theta + y))
    return saturated_gap(y, theta), first + slope, bend - first * (1 / theta + 1 / (theta + y))


@dataclass(frozen=True)
class ZeroInflated(Family):
    """Poisson counts mixed with structural zeros, whose log odds are the second predictor."""

    has_maximum = False

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        y, mass, is_zero = floats(block.y), block.mass, block.y == 0
        # A far row can be written off as a structural zero, whatever its mean.
        mean = np.minimum(_positive_mean(block, etas[0]), _HUGE)
        prior, prior_cost = _logistic(etas[1])
        # Given a zero, the log odds that it is a count and not structural.
        counted, counted_gain = _logistic(-mean - etas[1])
        posterior, at_risk = (1 - counted) * is_zero, np.where(is_zero, counted * mean, mean)
        own = np.where(is_zero, -2 * (etas[1] + counted_gain), self.unit_deviance(y, mean))
        expected = mean * (1 - prior)
        pearson = total((y - expected) ** 2 / (expected * (1 + prior * mean) + _TINY), mass)
        doubt = posterior * counted
        curvatures = at_risk * (1 - posterior * mean), -doubt * mean, prior * (1 - prior) - doubt
        scores = y - at_risk, posterior - prior
        return _weighted(total(own + 2 * prior_cost, mass), pearson, scores, curvatures, mass)

    def longest_step(self, travelled: float) -> float:
        """A steep zero part is far away, so steps may double the way that has been made."""
        return max(4.0, travelled)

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

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        mean, at_risk = count_mean(etas[0], exposure), scipy.special.expit(-etas[1])
        # A zero scores as a Poisson zero would, times the chance that it is one.
        none, share = np.exp(-mean), scipy.special.expit(-etas[1] - mean)
        second = at_risk * (mean - none * mean**2 * (1 - share))
        fourth = at_risk * (mean + 3 * mean**2 - none * mean**4 * (1 - share**3))
        return second, fourth - 3 * second**2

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
