"""The frames behind the diagnostic charts. Their size does not grow with the rows."""

import numpy as np
import polars as pl

from polars_poisson.core.blocks import Array, Scatter
from polars_poisson.core.columns import output
from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.data.sources import collect
from polars_poisson.model.validation import check_bins, own
from polars_poisson.solver.families import Family

NEEDED = ("fitted", "freq", "variance", "count_mean", "zero_logit")
MAX_COUNT = 100_000
_DEFAULT_BARS = 200


def by_mean(rows: pl.LazyFrame) -> pl.DataFrame:
    """Totals in narrow bands of the fitted mean: a twentieth of a percent wide."""
    freq, logit = own("freq"), own("zero_logit").clip(-40, 40)
    sums = {
        "n": freq,
        "fitted": freq * own("fitted"),
        "observed": freq * own("y"),
        "squares": freq * (own("y") - own("fitted")) ** 2,
        "variance": freq * own("variance"),
        "count_mean": freq * own("count_mean"),
        "zero_logit": freq * logit,
    }
    bands = rows.group_by(band=(own("count_mean").log() * 2_000).round(), zero=(logit * 20).round())
    table = collect(bands.agg(**{name: value.sum() for name, value in sums.items()}))
    if table.is_empty():
        raise DataError("The data has no rows that the model can score.")
    return table.sort(pl.col("fitted") / pl.col("n"), "band", "zero")


def count_table(rows: pl.LazyFrame) -> pl.DataFrame:
    return collect(
        rows.group_by(k=own("y").round().clip(0, MAX_COUNT + 1)).agg(n=own("freq").sum())
    ).sort("k")


def rootogram(
    bands: pl.DataFrame, counts: pl.DataFrame, family: Family, max_count: int | None
) -> pl.DataFrame:
    if max_count is None:
        max_count = min(int(counts["k"][-1]), _DEFAULT_BARS)
    if not 0 <= max_count <= MAX_COUNT:
        raise UsageError(f"max_count={max_count!r} must lie between 0 and {MAX_COUNT:,}.")
    k, n = np.arange(max_count + 1), bands["n"].to_numpy()
    with np.errstate(divide="ignore"):
        etas = [np.log(bands["count_mean"].to_numpy() / n), bands["zero_logit"].to_numpy() / n]
    expected = np.array([n @ family.probability(np.asarray(count), etas, None) for count in k])
    shown = counts.filter(pl.col("k") <= max_count)
    observed = Scatter(shown["k"].cast(pl.Int64).to_numpy(), len(k))(shown["n"].to_numpy())
    return output(k=k, observed=observed, expected=expected)


def equal_bins(sizes: Array, bins: int) -> Array:
    """Ordered groups, merged into at most `bins` of about equal total size."""
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    labels: Array = np.unique((middles * bins).astype(int), return_inverse=True)[1]
    return labels


def mean_variance(bands: pl.DataFrame, bins: int) -> pl.DataFrame:
    check_bins(bins)
    sizes = bands["n"].to_numpy()
    labels = equal_bins(sizes, max(1, min(bins, int(sizes.sum() // 8))))
    scatter = Scatter(labels, labels[-1] + 1)
    n = scatter(sizes)
    mean, observed, squares, variance = (
        scatter(bands[name].to_numpy()) / n
        for name in ("fitted", "observed", "squares", "variance")
    )
    return output(
        bin=np.arange(1, len(n) + 1),
        nobs=n,
        mean=mean,
        observed_mean=observed,
        variance=squares,
        model_variance=variance,
    )
