"""The Poisson distribution as Polars expressions."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.blocks import Array
from polars_poisson.core.errors import DataError
from polars_poisson.data.spec import Measure, measure_expr
from polars_poisson.solver.families import log_probability


def _numbers(value: Measure | float) -> pl.Expr:
    return (measure_expr(value) if isinstance(value, str | pl.Expr) else pl.lit(value)).cast(
        pl.Float64
    )


def _means(series: pl.Series) -> Array:
    if len(bad := series.filter((series < 0) | ~series.is_finite())):
        raise DataError(f"A Poisson mean must be finite and not negative, but one is {bad[0]}.")
    return series.to_numpy()


def _elementwise(
    function: Callable[[Array, Array], Array], x: Measure, mean: Measure | float
) -> pl.Expr:
    def evaluate(series: Sequence[pl.Series]) -> pl.Series:
        first, means = np.broadcast_arrays(series[0].to_numpy(), _means(series[1]))
        with np.errstate(all="ignore"):
            return pl.Series(
                np.where(np.isnan(first + means), np.nan, function(first, means)), nan_to_null=True
            )

    return pl.map_batches(
        [_numbers(x), _numbers(mean)], evaluate, return_dtype=pl.Float64, is_elementwise=True
    )


def pmf(k: Measure, mean: Measure | float) -> pl.Expr:
    """P(Y = k).

    Examples
    --------
    >>> pl.DataFrame({"k": [5]}).select(pl.col("k").poisson.pmf(3.5).round(7)).item()
    0.1321686
    """
    return _elementwise(lambda k, mean: np.exp(log_probability(k, mean)), k, mean)


def cdf(k: Measure, mean: Measure | float) -> pl.Expr:
    """P(Y <= k)."""
    return _elementwise(scipy.stats.poisson.cdf, k, mean)


def sf(k: Measure, mean: Measure | float) -> pl.Expr:
    """P(Y > k)."""
    return _elementwise(scipy.stats.poisson.sf, k, mean)


def _quantile(p: Array, mean: Array) -> Array:
    if ((p < 0) | (p > 1)).any():
        raise DataError("A probability must lie between 0 and 1.")
    return np.where(mean == 0, 0.0, np.maximum(scipy.stats.poisson.ppf(p, mean), 0))


def ppf(p: Measure, mean: Measure | float) -> pl.Expr:
    """The least k with P(Y <= k) >= p. It is a float, because at p = 1 it is infinite."""
    return _elementwise(_quantile, p, mean)


def sample(mean: Measure, *, seed: int | None = None) -> pl.Expr:
    """A Poisson draw for each mean.

    With a seed the column is drawn in one piece, so the result does not depend on its chunks.
    Inside `over` or `group_by`, each group would restart from that seed: draw first, then group.
    """

    def draw(series: pl.Series) -> pl.Series:
        means = _means(series)
        counts = pl.Series(np.random.default_rng(seed).poisson(np.nan_to_num(means)))
        return counts.scatter(np.flatnonzero(np.isnan(means)), None)

    return _numbers(mean).map_batches(draw, return_dtype=pl.Int64, is_elementwise=seed is None)
