"""The Poisson distribution as Polars expressions."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.callbacks import per_row
from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.data.measures import Measure, measure_expr
from polars_poisson.families.special import log_probability, poisson_deviance

_LARGE_MEAN = 1e5


def _numbers(value: Measure | float) -> pl.Expr:
    return (measure_expr(value) if isinstance(value, str | pl.Expr) else pl.lit(value)).cast(
        pl.Float64
    )


def _means(series: pl.Series) -> Array:
    series = series.alias("")
    if len(bad := series.filter(~series.is_between(0, 1e18))):
        raise DataError(f"A Poisson mean must lie between 0 and 1e18, but one is {bad[0]}.")
    return series.to_numpy()


def _elementwise(
    function: Callable[[Array, Array], Array], x: Measure | float, mean: Measure | float
) -> pl.Expr:
    def evaluate(series: Sequence[pl.Series]) -> pl.Series:
        first, means = np.broadcast_arrays(series[0].to_numpy(), _means(series[1]))
        with np.errstate(all="ignore"):
            return pl.Series(
                np.where(np.isnan(first + means), np.nan, function(first, means)), nan_to_null=True
            )

    return per_row([_numbers(x), _numbers(mean)], evaluate)


def pmf(k: Measure | float, mean: Measure | float) -> pl.Expr:
    """P(Y = k).

    Examples
    --------
    >>> pl.DataFrame({"k": [5]}).select(pl.col("k").poisson.pmf(3.5).round(7)).item()
    0.1321686
    """
    return _elementwise(lambda k, mean: np.exp(log_probability(k, mean)), k, mean)


def _tail(k: Array, mean: Array, side: int) -> Array:
    """P(Y <= k) for `side` 1, and P(Y > k) for -1.

    SciPy's incomplete gamma function fails in the far tails of large means. There the first terms
    of Temme's (1979) uniform expansion are good to about 1e-9.
    """
    result: Array = (scipy.stats.poisson.cdf if side > 0 else scipy.stats.poisson.sf)(k, mean)
    far = (mean > _LARGE_MEAN) & (np.abs(k - mean) > 3 * np.sqrt(mean)) & (k >= 0) & np.isfinite(k)
    shape, mean = np.floor(k[far]) + 1, mean[far]
    z = np.sign(shape - mean) * np.sqrt(poisson_deviance(shape, mean))
    correction = np.sqrt(shape) / (mean - shape) + 1 / z - 1 / (540 * shape**1.5)
    result[far] = scipy.special.ndtr(side * z) + side * scipy.stats.norm.pdf(z) * correction
    return result


def cdf(k: Measure | float, mean: Measure | float) -> pl.Expr:
    """P(Y <= k)."""
    return _elementwise(partial(_tail, side=1), k, mean)


def sf(k: Measure | float, mean: Measure | float) -> pl.Expr:
    """P(Y > k)."""
    return _elementwise(partial(_tail, side=-1), k, mean)


def _quantile(p: Array, mean: Array) -> Array:
    if ((p < 0) | (p > 1)).any():
        raise DataError("A probability must lie between 0 and 1.")
    result = np.maximum(scipy.stats.poisson.ppf(p, np.minimum(mean, _LARGE_MEAN)), 0)
    large = (mean > _LARGE_MEAN) & (p > 0) & (p < 1)
    z, big = scipy.special.ndtri(p[large]), mean[large]
    # Cornish and Fisher's expansion is within one of the answer.
    guess = np.floor(big + z * np.sqrt(big) + (z * z - 1) / 6 - z**3 / (72 * np.sqrt(big))) - 1
    result[large] = guess + sum(_tail(guess + step, big, 1) < p[large] for step in range(3))
    return np.where(mean == 0, 0.0, result)


def ppf(p: Measure | float, mean: Measure | float) -> pl.Expr:
    """The least k with P(Y <= k) >= p. It is a float, because at p = 1 it is infinite."""
    return _elementwise(_quantile, p, mean)


class _SeededDraws(pl.Expr):
    """Takes a window into its means, so that one stream of draws serves all groups."""

    means: pl.Expr
    seed: int

    def over(self, *args: Any, **kwargs: Any) -> pl.Expr:
        return sample(self.means.over(*args, **kwargs), seed=self.seed)


def sample(mean: Measure, *, seed: int | None = None) -> pl.Expr:
    """A Poisson draw for each row.

    With a seed the column is drawn in one piece, so the result does not depend on its chunks.
    Polars takes groups in no fixed order, so a seed is refused inside `group_by`: draw first.
    """
    if seed is not None and seed < 0:
        raise UsageError("A seed cannot be negative.")
    runs, served = itertools.count(), dict[int, object]()

    def draw(series: Sequence[pl.Series]) -> pl.Series:
        call = object()
        if seed is not None and served.setdefault(series[1][0], call) is not call:
            raise UsageError(
                "Each group would get the same draws from this seed. Draw first, with "
                "with_columns, and then group."
            )
        means = _means(series[0])
        counts = pl.Series(np.random.default_rng(seed).poisson(np.nan_to_num(means)))
        return counts.scatter(np.flatnonzero(np.isnan(means)), None)

    # The row number keeps Polars from drawing once for a mean that it knows to be constant.
    means = _numbers(mean) + 0 * pl.int_range(pl.len())
    if seed is None:
        return pl.map_batches([means], draw, return_dtype=pl.Int64, is_elementwise=True)
    # A constant is computed once for all the groups of a query, so it tells that they share one.
    run = pl.lit(0).map_batches(lambda _: pl.Series([next(runs)]), pl.Int64, is_elementwise=True)
    draws = _SeededDraws()
    vars(draws).update(vars(pl.map_batches([means, run], draw, pl.Int64)), means=means, seed=seed)
    return draws
