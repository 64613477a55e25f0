"""How a column of counts is distributed, beside what the usual models expect."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np
import polars as pl
import scipy

from polars_poisson.api.fitting import fit
from polars_poisson.core.arrays import Array, Scatter, floats
from polars_poisson.core.columns import Names, as_names, output, require_columns, with_keys
from polars_poisson.core.errors import DataError, UsageError, check_choice
from polars_poisson.data.counting import Amount, Tally
from polars_poisson.data.keys import group_ids
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.sources import as_frame, collect, schema_of
from polars_poisson.data.survey import Survey, check_survey
from polars_poisson.families.special import log_probability
from polars_poisson.io.inputs import Data, keeps_laziness
from polars_poisson.io.table import Frame
from polars_poisson.tables.crosstabs import frequency
from polars_poisson.tables.rates import COUNTS, positive
from polars_poisson.tables.survey_means import survey_means

MAX_SUPPORT = 1_000_000


@keeps_laziness
def frequency_table(
    data: Data,
    count: Measure,
    keys: tuple[str, ...],
    freq: Measure | None,
    finish: Callable[[pl.DataFrame], pl.DataFrame] = lambda cells: cells,
) -> Frame:
    """Per key and count `<k>`, in order, its number of rows `<n>`."""
    frame = as_frame(data, [*keys, *measure_columns(count, freq)])
    require_columns(keys, schema := schema_of(frame))
    counts, (rows, required) = Amount.of(count, schema), frequency(freq, schema, whole=True)
    return Tally(
        keys, {"<n>": rows}, required + counts.must_be(COUNTS), derived={"<k>": counts.values}
    ).query(frame, finish)


@keeps_laziness
def describe(
    data: Data,
    count: Measure,
    by: Names = (),
    *,
    freq: Measure | None = None,
    survey: Survey | None = None,
) -> Frame:
    """Mean, variance and share of zeros, beside a Poisson's. A LazyFrame stays lazy.

    With `survey` they are weighted, and the mean has a `std_error`.

    Examples
    --------
    >>> pl.DataFrame({"y": [0, 1, 5]}).poisson.describe("y").select("mean", "dispersion").row(0)
    (2.0, 3.5)
    """
    keys = as_names(by)
    check_survey(survey, freq=freq)
    if survey:
        return survey_means(data, count, keys, survey)

    def finish(cells: pl.DataFrame) -> pl.DataFrame:
        ids, groups = (
            group_ids(cells, keys)
            if keys and cells.height
            else (np.zeros(cells.height, np.intp), int(not keys))
        )
        total, rows = Scatter(ids, groups), floats(cells["<n>"].to_numpy())
        k = floats(cells["<k>"].fill_null(0).to_numpy())
        n = rows * cells["<k>"].is_not_null().to_numpy()
        nobs = total(n)
        mean = total(n * k) / positive(nobs)
        variance = total(n * (k - mean[ids]) ** 2) / positive(nobs - 1)
        result = output(
            nobs=nobs,
            mean=mean,
            variance=variance,
            std=np.sqrt(variance),
            dispersion=variance / positive(mean),
            share_zero=total(n * (k == 0)) / positive(nobs),
            share_zero_expected=np.exp(-mean),
            n_dropped=total(rows) - nobs,
        )
        return with_keys(
            cells[np.unique(ids, return_index=True)[1], list(keys)] if keys else pl.DataFrame(),
            result,
        )

    return frequency_table(data, count, keys, freq, finish)


@dataclass(frozen=True)
class _Counts:
    k: Array
    n: Array

    @classmethod
    def of(cls, data: Data, count: Measure, freq: Measure | None) -> "_Counts":
        cells = (
            collect(frequency_table(data, count, (), freq)).drop_nulls().filter(pl.col("<n>") > 0)
        )
        if cells.is_empty():
            raise DataError("There are no counts that are not null.")
        return cls(floats(cells["<k>"].to_numpy()), floats(cells["<n>"].to_numpy()))

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.n @ self.k / self.n.sum())

    @cached_property
    def squares(self) -> float:
        return float(self.n @ (self.k - self.mean) ** 2) or np.nan

    @cached_property
    def negbin(self) -> tuple[float, float]:
        """Theta and the log-likelihood, by maximum likelihood."""
        if not self.mean:
            return np.inf, 0.0
        found = fit(
            pl.DataFrame({"k": self.k, "n": self.n}), "k ~ 1", freq="n", family="negbin"
        ).glance()
        return found["theta"][0], found["log_lik"][0]

    def log_rounded_normal(self, k: Array) -> Array:
        """The log-probability of k +- 1/2, taken in the nearer tail so that it does not cancel."""
        with np.errstate(all="ignore"):
            spread, distance = np.sqrt(self.squares / (self.n.sum() - 1)), -np.abs(k - self.mean)
            near, far = (scipy.special.log_ndtr((distance + half) / spread) for half in (0.5, -0.5))
            logs: Array = near + np.log(-np.expm1(far - near))
        return logs


def distribution(
    data: Data, count: Measure, support: Iterable[int] | None = None, *, freq: Measure | None = None
) -> pl.DataFrame:
    """For each count k, its share of the rows and its probability under three fitted models.

    `support`, such as `range(-6, 25)`, defaults to every k from 0 to the largest count.
    """
    if not isinstance(support, Iterable | None):
        raise UsageError("support= is the counts to show, such as range(25).")
    counts = _Counts.of(data, count, freq)
    k = np.fromiter(
        islice(range(int(counts.k[-1]) + 1) if support is None else support, MAX_SUPPORT + 1), float
    )
    if len(k) > MAX_SUPPORT or (k != np.floor(k)).any():
        raise UsageError(f"Give a support= of at most {MAX_SUPPORT:,} whole numbers.")
    at = np.minimum(np.searchsorted(counts.k, k), len(counts.k) - 1)
    n, theta = np.where(counts.k[at] == k, counts.n[at], 0), counts.negbin[0]
    poisson = np.exp(log_probability(k, counts.mean))
    negbin = (
        poisson
        if np.isinf(theta)
        else scipy.stats.nbinom.pmf(k, theta, theta / (theta + counts.mean))
    )
    shares = output(
        p_observed=n / counts.n.sum(),
        p_poisson=poisson,
        p_negbin=negbin,
        p_normal=np.exp(counts.log_rounded_normal(k)),
    )
    return pl.DataFrame({"k": k, "n": n}).cast(pl.Int64).hstack(shares)


def compare_distributions(
    data: Data,
    count: Measure,
    normal: Literal["rounded", "density"] = "rounded",
    *,
    freq: Measure | None = None,
) -> pl.DataFrame:
    """The log-likelihood and AIC of a Poisson, a negative binomial and a normal.

    `normal="rounded"` gives each count the probability of k +- 1/2 under the sample's mean and
    standard deviation. `"density"` is R's `logLik(lm)`, which is no probability and beats even a
    true Poisson at small means.
    """
    check_choice("normal", normal, ("rounded", "density"))
    counts = _Counts.of(data, count, freq)
    nobs, df = counts.n.sum(), np.array([1, 2, 2])
    if normal == "density":
        gaussian = -nobs / 2 * (np.log(2 * np.pi * counts.squares / nobs) + 1)
    else:
        gaussian = counts.n @ counts.log_rounded_normal(counts.k)
    log_lik = np.array(
        [counts.n @ log_probability(counts.k, counts.mean), counts.negbin[1], gaussian]
    )
    return output(
        distribution=["poisson", "negbin", "normal"],
        log_lik=log_lik,
        df=df,
        aic=2 * df - 2 * log_lik,
    )
