"""The autocorrelation of a fit's residuals, as R's `acf` gives it for a series with gaps."""

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.columns import column, output, with_keys
from polars_poisson.data.counting import in_level_order
from polars_poisson.data.measures import Measure, measure_columns, measure_expr, measure_name
from polars_poisson.data.sources import collect
from polars_poisson.data.steps import steps_of
from polars_poisson.inference.covariance.autocorrelated import check_lags
from polars_poisson.inference.wald import cutoff
from polars_poisson.model.holdout import own
from polars_poisson.model.rows import scored
from polars_poisson.model.scoring import Scorer

_TIME, _RESIDUAL = "<time>", "<residual>"


def _of_series(series: pl.DataFrame, name: str, lags: int | None) -> pl.DataFrame:
    steps, count = steps_of(series[_TIME], name), series.height
    values = series[_RESIDUAL].to_numpy() - series[_RESIDUAL].to_numpy().mean()
    most = int(10 * np.log10(count)) if lags is None else lags
    wanted = np.arange(1, min(most, int(steps[-1])) + 1)
    products, pairs = np.zeros((2, len(wanted)))
    for k, lag in enumerate(wanted):
        later = np.minimum(np.searchsorted(steps, steps + lag), count - 1)
        is_there = steps[later] == steps + lag
        products[k], pairs[k] = values[is_there] @ values[later[is_there]], is_there.sum()
    with np.errstate(all="ignore"):
        estimates = np.where(pairs > 0, products / (pairs + wanted) / np.mean(values**2), np.nan)
        box = np.nancumsum(estimates**2 * (pairs + wanted) * (pairs + wanted + 2) / pairs)
        return output(
            lag=wanted,
            autocorrelation=np.clip(estimates, -1, 1),
            bound=cutoff(0.95) / np.sqrt(pairs + wanted),
            n_pairs=pairs,
            p_value=scipy.special.chdtrc(np.isfinite(estimates).cumsum(), box),
        )


def autocorrelation(scorer: Scorer, time: Measure, lags: int | None) -> pl.DataFrame:
    check_lags(lags)
    keys, mass = list(scorer.keys), own("mass")
    rows = scored(
        scorer, None, ("fitted", "variance", "mass", "freq"), measure_columns(time), "raise"
    )
    rows = with_computed(rows, {_TIME: measure_expr(time)}).drop_nulls([_TIME, "<y>"])
    spread = (mass**2 / own("freq") * own("variance")).sum().sqrt()
    residual = ((mass * (own("y") - own("fitted"))).sum() / spread).fill_nan(0).alias(_RESIDUAL)
    totals = in_level_order(
        collect(rows.group_by(*map(column, keys), _TIME).agg(residual)), [*keys, _TIME]
    )
    frames = []
    for series in totals.partition_by(keys, maintain_order=True) if keys else [totals]:
        found = _of_series(series, measure_name(time), lags)
        frames.append(with_keys(series[[0] * found.height, keys], found) if keys else found)
    return pl.concat(frames)
