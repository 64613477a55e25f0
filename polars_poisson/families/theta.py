"""The negative binomial's likelihood as a function of theta, and a cheap look at its shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, floats, or_ones, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.families.counts import Pieces
from polars_poisson.families.special import TINY, by_count, log_ratio, positive_mean, stirling_error
from polars_poisson.solver.linalg import dips
from polars_poisson.solver.objective import RowModel, RowTerms

# No peak of the profile is narrower than about one unit of log theta.
GRID_STEP = 1.0
_LEAST_THETA = 1e-5
# A theta counts as a rival if it changes the weight of some row by this factor, and is within
# this loss of the best before the coefficients have even moved.
_OTHER_WEIGHTS, _RIVAL_LOSS = 4.0, 40.0
# Bins of log(1 + y), and of the log of the residual on either side of zero.
_BINS_PER_UNIT, _COUNT_BINS, _RESIDUAL_BINS, _LEAST_LOG_RESIDUAL = 3, 72, 96, -8
# Up to this count, sums over 0, 1, ... are quicker than gamma functions, and as exact.
_SUMMED_COUNTS = 100


def half_deviance(y: Array, mean: Array, theta: Array) -> tuple[Array, Array]:
    """Half the unit deviance, and log((theta + y) / (theta + mean))."""
    residual, least = y - mean, np.minimum(y, mean)
    log_shift = log_ratio(residual, theta + least)
    return y * log_ratio(
        residual, y * mean / theta + least + (y == 0)
    ) - theta * log_shift, log_shift


def saturated_gap(y: Array, theta: Array) -> Array:
    """The log-likelihood of the saturated negative binomial, less that of the Poisson."""
    gap: Array = stirling_error(y + theta) - stirling_error(theta) - 0.5 * np.log1p(y / theta)
    return gap


def _gap_and_slopes(y: Array, theta: Array) -> tuple[Array, Array, Array]:
    """`saturated_gap`, with two derivatives by theta."""
    if theta.ndim > 1 and y.ndim == 1 and len(y) < _SUMMED_COUNTS:
        steps = np.array([np.log1p(y / theta), 1 / (theta + y), (theta + y) ** -2])
        logs, first, second = steps.cumsum(axis=-1) - steps
        return logs + y - (y + theta) * steps[0], first - steps[0], y / theta * steps[1] - second
    slope, bend = (stirling_error(y + theta, k) - stirling_error(theta, k) for k in (1, 2))
    first = y / (2 * theta * (theta + y))
    return saturated_gap(y, theta), first + slope, bend - first * (1 / theta + 1 / (theta + y))


def negbin_pieces(counts: Array, mean: Array, theta: Array) -> Pieces:
    """By the log mean and by log theta."""
    gap, slope, bend = by_count(counts, lambda own: _gap_and_slopes(own, theta))
    y = floats(counts)
    spread, shifted = theta + mean, theta + y
    half, log_shift = half_deviance(y, mean, theta)
    u, share = (y - mean) / spread, theta * mean / spread
    by_theta = theta * (log_shift - u + slope)
    curvatures = (
        share * (shifted / spread),
        -share * u,
        -by_theta - theta**2 * (u * u / shifted + bend),
    )
    return Pieces(2 * (half - gap), (theta * u, by_theta), curvatures)


class FreeTheta(RowModel):
    """The negative binomial with log theta as a second, constant, linear predictor."""

    def longest_step(self, travelled: Array) -> Array:
        return np.full(travelled.shape, 2.0)

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        mean, theta = positive_mean(etas[0], block.exposure), np.exp(etas[1][..., :1])
        losses, scores, curvatures = negbin_pieces(block.y, mean, theta)
        loss = total(losses, block.mass)
        return RowTerms.weighted(loss, np.nan * loss, scores, curvatures, block.mass)


@dataclass(frozen=True)
class HeldTheta(FreeTheta):
    """The same terms, at a theta that is given."""

    theta: float

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        return super().terms(block, [etas[0], np.log([self.theta])])


def grid(largest_count: float, largest_mean: float) -> Array:
    """From a theta that is all but Poisson for every row, downwards."""
    top = np.log(20 * max(largest_count, min(largest_mean, 1e3 * largest_count)))
    thetas: Array = np.exp(np.arange(top, np.log(_LEAST_THETA), -GRID_STEP))
    return thetas


class Sketch(NamedTuple):
    """The rows in a few hundred bins: their total weight, count and mean."""

    mass: Array
    y: Array
    mean: Array

    @classmethod
    def of(cls, block: Block, mean: Array) -> "Sketch":
        y, mass = floats(block.y), or_ones(block.mass, block.y)
        residual = (y - mean).astype(np.float32)  # Single precision halves the cost of the logs.
        size = (np.log(np.abs(residual)) - _LEAST_LOG_RESIDUAL) * _BINS_PER_UNIT
        count = np.log1p(block.y.astype(np.float32)) * _BINS_PER_UNIT
        keys = np.minimum(count, _COUNT_BINS - 1).astype(np.int32) * 2 + (residual > 0)
        keys = keys * _RESIDUAL_BINS + np.clip(size, 0, _RESIDUAL_BINS - 1).astype(np.int32)
        scatter = Scatter(keys, 2 * _COUNT_BINS * _RESIDUAL_BINS)
        return cls(scatter(mass), scatter(scaled(y, block.mass)), scatter(scaled(mean, block.mass)))

    def has_rival(self, theta: float) -> bool:
        """Whether, with the means held as they are, a very different theta does nearly as well."""
        mass, y, mean = (sums[self.mass > 0] for sums in self)
        y, mean = y / mass, np.maximum(mean / mass, TINY)
        thetas = grid(y.max(), mean.max())[:, None]
        losses = 2 * (half_deviance(y, mean, thetas)[0] - saturated_gap(y, thetas)) @ mass
        change = np.log1p(mean.max() / thetas[:, 0]) - np.log1p(mean.max() / theta)
        is_close = (np.abs(change) > np.log(_OTHER_WEIGHTS)) & (losses < losses.min() + _RIVAL_LOSS)
        return bool(dips(losses).sum() > 1 or is_close.any())
