"""The frames behind the diagnostic charts. Their size does not grow with the rows."""

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Scatter
from polars_poisson.core.columns import column, output
from polars_poisson.core.errors import DataError, FitError, UsageError
from polars_poisson.data.counting import in_level_order
from polars_poisson.data.sources import collect
from polars_poisson.families.base import Family
from polars_poisson.model.holdout import check_bins, own

RESIDUALS = ("resid_quantile", "resid_pearson", "resid_deviance")
NEEDED = ("fitted", "freq", "exposure", "variance", "count_mean", "zero_logit", *RESIDUALS)
MAX_COUNT = 100_000
DEFAULT_COUNT = 200


def _banded(rows: pl.LazyFrame, **keys: pl.Expr) -> pl.DataFrame:
    """Totals of the rows by `keys`."""
    averaged = {name: own(name) for name in ("y", "fitted", "exposure", "variance", "count_mean")}
    averaged |= {
        "squares": (own("y") - own("fitted")) ** 2,
        "zero_logit": own("zero_logit").clip(-40, 40),
    }
    for name in RESIDUALS:
        averaged |= {name: own(name), f"{name}_squared": own(name) ** 2}
    sums = {name: (own("freq") * value).sum() for name, value in averaged.items()}
    table = collect(
        rows.group_by(key.alias(name) for name, key in keys.items()).agg(
            n=own("freq").sum(), **sums
        )
    )
    if table.is_empty():
        raise DataError("The data has no rows that the model can score.")
    return table.sort(*keys)


def by_mean(rows: pl.LazyFrame, max_count: int = DEFAULT_COUNT) -> pl.DataFrame:
    """Totals in bands of the fitted mean, a fifth of a percent wide, and by count `k`."""
    if not 0 <= max_count <= MAX_COUNT:
        raise UsageError(f"max_count={max_count!r} must lie between 0 and {MAX_COUNT:,}.")
    band, zero = (own("fitted").log() * 500).round(), (own("zero_logit").clip(-40, 40) * 10).round()
    return _banded(rows, band=band, zero=zero, k=own("y").round().clip(0, max_count + 1))


def by_column(rows: pl.LazyFrame, name: str) -> pl.DataFrame:
    """Totals by a column's levels or, for numbers, in narrow bands whose mean is `x`."""
    values = column(name)
    if not rows.collect_schema()[name].is_numeric():
        return in_level_order(_banded(rows, x=values), ["x"])
    values = values.cast(pl.Float64)
    rows = rows.filter(values.is_finite())
    low = collect(rows.select(values.min())).item() or 0.0
    return _banded(rows, band=(values - low).round_sig_figs(3) + low).with_columns(
        x=pl.col("band") * pl.col("n")
    )


def normal_quantiles(rows: pl.LazyFrame) -> pl.DataFrame:
    """The quantile residuals, in narrow bands, beside what normal ones of their rank would be."""
    residual = own("resid_quantile")
    bands = rows.drop_nulls(residual.meta.output_name()).group_by(
        (residual * 50).round().alias("band")
    )
    table = collect(bands.agg(n=own("freq").sum(), total=(own("freq") * residual).sum())).sort(
        "band"
    )
    if table.is_empty():
        raise FitError("Quantile residuals need whole counts, and this response has none.")
    n = table["n"].to_numpy()
    return output(
        normal=scipy.special.ndtri((n.cumsum() - n / 2) / n.sum()), residual=table["total"] / n
    )


def rootogram(bands: pl.DataFrame, family: Family, max_count: int | None) -> pl.DataFrame:
    counts = bands["k"].cast(pl.Int64).to_numpy()
    k = np.arange((min(counts.max(), DEFAULT_COUNT) if max_count is None else max_count) + 1)
    observed = Scatter(counts, len(k) + 1)(bands["n"].to_numpy())[:-1]
    sums = bands.group_by("band", "zero", maintain_order=True).agg(
        pl.col("n", "count_mean", "zero_logit").sum()
    )
    n, mean, logit = (sums[name].to_numpy() for name in ("n", "count_mean", "zero_logit"))
    with np.errstate(all="ignore"):
        etas = [np.log(mean / n), logit / n]
        expected = np.array(
            [n @ family.probability(np.full(1, float(count)), etas, None) for count in k]
        )
    return output(k=k, observed=observed, expected=expected)


def binned(bands: pl.DataFrame, bins: int) -> pl.DataFrame:
    """Ordered bands merged into at most `bins` of about equal size: `n`, and means of the rest."""
    check_bins(bins)
    rows, n = bands["n"].sum(), pl.col("n")
    merged = bands.group_by("band", maintain_order=True).sum()
    place = ((n.cum_sum() - n / 2) / rows * max(1, min(bins, int(rows) // 6))).floor()
    sums = merged.group_by(place.alias("bin"), maintain_order=True).sum()
    return sums.select("n", pl.exclude("bin", "band", "n") / n)


def mean_variance(bands: pl.DataFrame, bins: int) -> pl.DataFrame:
    means = binned(bands, bins)
    return output(
        bin=np.arange(1, means.height + 1),
        nobs=means["n"],
        mean=means["fitted"],
        observed_mean=means["y"],
        variance=means["squares"],
        model_variance=means["variance"],
    )
