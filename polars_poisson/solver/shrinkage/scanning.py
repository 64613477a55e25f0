"""The criterion along one precision at a time, as if the weights were constant.

That costs no pass and sees every dip, so it gives the search its starts.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver.linalg import dips
from polars_poisson.solver.shrinkage.laplace import Laplace
from polars_poisson.solver.shrinkage.system import Curvature, Information

# A variance that is this share of the least that the data could show counts as zero.
_NO_VARIANCE = 1e-7
_GRID = np.arange(0, 45, 0.5)
# Past the first many coefficients their correlations are ignored, and past the second some rows.
_CORRELATED, _SCANNED = 200, 2_000
# Far from the mode the weights are not constant, and would ask for any variance.
_WIDEST_START = 4.0
_NO_SHARE, _TIE = 1e-12, 1e-8
# A dip that is within this loss of the lowest may be lower still in the true criterion.
_RIVAL_LOSS = 6.0
# Further starts: for a factor with fewer rows to a level, at a log theta that is higher by so much;
_FEW_ROWS, _LESS_DISPERSED = 8, 3.0
# and for no more terms than this, with fewer events for each, at these heights of a straight curve.
_FEW_TERMS, _FEW_EVENTS, _BENT_HEIGHTS = 12, 15, (5.0, 9.0)


class Scales(NamedTuple):
    """The log of each term's largest information, and of the mean count for theta.

    Searches run over *heights*, log(1 + variance x information). Those are logs for a large
    variance but linear near zero, where a variance thus arrives in one step.
    """

    logs: Array

    @classmethod
    def of(cls, laplace: Laplace, found: Information, mean: float) -> "Scales":
        own = found.diagonal / np.maximum(laplace.ridge(np.zeros(len(laplace.places))), _NO_SHARE)
        largest = [own[places].max(initial=_NO_SHARE) for places in laplace.places]
        return cls(np.log(largest + [max(mean, 1.0)] * laplace.family.extra_parameters))

    def to_logs(self, heights: Array) -> Array:
        return np.asarray(self.logs - np.log(np.expm1(heights) + _NO_VARIANCE))

    def to_heights(self, logs: Array) -> Array:
        return np.asarray(np.log1p(np.maximum(np.exp(self.logs - logs) - _NO_VARIANCE, 0)))

    @staticmethod
    def slopes(heights: Array) -> Array:
        """Of the logs, by the heights."""
        return np.asarray(-np.exp(heights) / (np.expm1(heights) + _NO_VARIANCE))


class _Line(NamedTuple):
    """One term's estimates and their variances, in directions in which they are uncorrelated."""

    squares: Array
    variances: Array
    precision: float
    scales: Scales

    @classmethod
    def of(
        cls, laplace: Laplace, curvature: Curvature, logs: Array, scales: Scales, k: int
    ) -> "_Line":
        found, ridge = curvature.information, curvature.ridge
        score = found.score - ridge * found.position
        step, places = curvature.solve(score), laplace.places[k]
        roots = np.sqrt(laplace.shrinking.terms[k].weights)
        values = (found.position + step)[places] * roots
        if places.max(initial=-1) >= curvature.width:
            variances = curvature.noise
        elif len(places) > _CORRELATED:
            variances = curvature.covariance[places, places] * roots**2
        else:
            block = curvature.covariance[np.ix_(places, places)] * np.outer(roots, roots)
            variances, directions = np.linalg.eigh(np.nan_to_num(block))
            values = values @ directions
        scale = laplace.scale(found.loss + ridge @ found.position**2 - score @ step)
        return cls(values**2 / scale, np.abs(variances), np.exp(logs[k]), Scales(scales.logs[k]))

    def losses(self, heights: Array, stride: int = 1) -> Array:
        squares, variances = self.squares[::stride], self.variances[::stride]
        new = np.exp(self.scales.to_logs(heights))[:, None]
        spans = np.maximum(1 - self.precision * variances, _NO_SHARE) + new * variances
        losses = (new - self.precision) * squares / spans + np.log(spans / new)
        return np.asarray(losses.sum(axis=1) * stride + _TIE * heights)

    def on_grid(self) -> Array:
        return self.losses(_GRID, 1 + len(self.squares) // _SCANNED)

    def lowest(self) -> float:
        height = _GRID[np.nan_to_num(self.on_grid(), nan=np.inf).argmin()]
        for width in (0.25, 0.02):  # The vertex of a parabola.
            height = max(height, width)
            below, here, above = self.losses(height + width * np.arange(-1, 2))
            bend = max(below - 2 * here + above, _NO_SHARE)
            height += np.clip(np.nan_to_num(width * (below - above) / (2 * bend)), -1, 1)
        return float(max(height, 0))


def scanned(laplace: Laplace, found: Information, logs: Array, scales: Scales) -> Array:
    """Each precision in turn at its best. The curves of one `by=` share no rows, so go together."""
    logs, last = logs.copy(), None
    for k, term in enumerate(laplace.shrinking.terms):
        if term.number != last:
            curvature, last = Curvature(found, laplace.ridge(logs), laplace.columns), term.number
        line = _Line.of(laplace, curvature, logs, scales, k)
        logs[k] = line.scales.to_logs(np.array(line.lowest()))
        if term.is_random and laplace.family.has_likelihood:
            logs[k] = max(logs[k], -np.log(_WIDEST_START))
    return logs


def rivals(
    laplace: Laplace, found: Information, logs: Array, scales: Scales, held: Array
) -> Iterator[Array]:
    """Starts in the other dips along each precision."""
    curvature = Curvature(found, laplace.ridge(logs), laplace.columns)
    for k, height in enumerate(scales.to_heights(logs)[: len(laplace.places)]):
        if held[k] or len(laplace.places[k]) > _CORRELATED:
            continue
        line = _Line.of(laplace, curvature, logs, scales, k)
        losses = line.on_grid()
        lows = _GRID[dips(losses) & (losses < losses.min() + _RIVAL_LOSS)]
        for other in sorted(lows, key=lambda low: abs(low - height))[1:]:
            yield np.where(np.arange(len(logs)) == k, line.scales.to_logs(other), logs)
    yield from _less_dispersed(laplace, logs)
    events = np.nanmax(found.diagonal / np.square(np.asarray(laplace.system.extents)))
    if events < _FEW_EVENTS * len(logs) and len(logs) <= _FEW_TERMS:
        yield from _bent(laplace, logs, scales, held)


def _less_dispersed(laplace: Laplace, logs: Array) -> Iterator[Array]:
    """Theta, and a factor with few rows to a level, can each explain the same spread."""
    for k, term in enumerate(laplace.shrinking.terms if laplace.family.extra_parameters else ()):
        if term.is_random and laplace.shrinking.nobs < _FEW_ROWS * len(term.places):
            start = logs.copy()
            start[k] = -np.logaddexp(-logs[k], -logs[-1])
            start[-1] += _LESS_DISPERSED
            yield start


def _bent(laplace: Laplace, logs: Array, scales: Scales, held: Array) -> Iterator[Array]:
    """With few events the weights are far from constant, and a scan can miss a dip."""
    heights = scales.to_heights(logs)
    for (k, term), bent in product(enumerate(laplace.shrinking.terms), _BENT_HEIGHTS):
        if not (term.is_random or held[k]) and heights[k] < _BENT_HEIGHTS[0] / 2:
            yield scales.to_logs(np.where(np.arange(len(logs)) == k, bent, heights))
