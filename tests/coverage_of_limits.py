"""How often 95% limits hold a slope, a new count or a new total. Too slow for the test suite.

python -m tests.coverage_of_limits
"""

import warnings

import numpy as np
import polars as pl
import scipy

import polars_poisson as pp
from polars_poisson.families import FAMILIES
from tests.helpers import simulate

RUNS, SLOPE = 2_000, 0.25


def with_counts(rng, x, shared, **columns):
    y = rng.poisson(np.exp(1 + SLOPE * x + shared))
    return pl.DataFrame({"y": y, "x": x, "t": np.ones(len(x)), **columns})


def poisson(seed):
    return simulate(seed, 1_000)


def overdispersed(seed):
    return simulate(seed, 1_000).with_columns(y="wide")


def stratified(seed):
    """30 strata of 2 PSUs. Rows with more events than expected are twice as likely to be kept."""
    rng, psu = np.random.default_rng(seed), np.arange(3_000) // 50
    x = rng.normal(size=60)[psu] + rng.normal(size=3_000)
    rows = with_counts(rng, x, rng.normal(0, 0.3, 60)[psu], stratum=psu // 2, psu=psu % 2)
    weights = np.where(rows["y"] > 3, 2, 4)
    return rows.with_columns(w=weights).filter(rng.random(3_000) < 1 / weights)


def series(seed):
    """200 times, in which both the predictor and the noise have an autocorrelation of 0.5."""
    rng = np.random.default_rng(seed)
    x, noise = scipy.signal.lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=(2, 200)))
    return with_counts(rng, x, 0.4 * noise, time=np.arange(200))


def ten_clusters(seed):
    rng, g = np.random.default_rng(seed), np.arange(500) // 50
    x = rng.normal(size=10)[g] + rng.normal(size=500)
    return with_counts(rng, x, rng.normal(0, 0.3, 10)[g], g=g)


WAYS = [
    (poisson, "Wald", {}, {}),
    (poisson, "profile", {}, {"conf_method": "profile"}),
    (overdispersed, "the Poisson model's", {}, {}),
    (overdispersed, "HC3", {"vcov": "HC3"}, {}),
    (overdispersed, "negbin", {"family": "negbin"}, {}),
    (stratified, "weights=", {"weights": "w"}, {}),
    (stratified, "survey=", {"survey": pp.Survey("w", "stratum", "psu")}, {}),
    (series, "HC3", {"vcov": "HC3"}, {}),
    (series, "HAC", {"vcov": pp.HAC("time")}, {}),
    (ten_clusters, "cluster=, with z", {"cluster": "g"}, {"dist": "z"}),
    (ten_clusters, "cluster=", {"cluster": "g"}, {}),
    (ten_clusters, "the jackknife", {"cluster": "g", "vcov": "HC3"}, {}),
]


def covers(rows, fitting, tidying):
    fit = pp.fit(rows, "y ~ a + b + x" if "a" in rows else "y ~ x", exposure="t", **fitting)
    low, high = fit.tidy(**tidying).select("conf_low", "conf_high").row(-1)
    return low < SLOPE < high


def counts_of(family, rng, n):
    x, t = rng.normal(size=n), rng.uniform(0.5, 2, n)
    mean = t * np.exp(1.5 + SLOPE * x)
    if family == "quasipoisson":
        mean = rng.gamma(mean / 2, 2)
    elif "nb" in family or "negbin" in family:
        mean *= rng.gamma(3, 1 / 3, n)
    y = rng.poisson(mean) * (rng.random(n) > 0.3 * family.startswith(("zi", "hurdle")))
    rows = pl.DataFrame({"y": y, "x": x, "t": t})
    return rows.filter(pl.col("y") > 0) if family.startswith("truncated") else rows


def covers_counts(family, seed):
    """A fit to 200 rows, on the new counts of 1,000 more, their totals in tens, and their total."""
    rng = np.random.default_rng(seed)
    fit = pp.fit(counts_of(family, rng, 200), "y ~ x", exposure="t", family=family)
    new = counts_of(family, rng, 1_000).with_columns(ten=pl.row_index() // 10)
    single = fit.predict(new, conf_level=0.95, interval="count")
    is_inside = pl.col("observed").is_between("expected_low", "expected_high").mean()
    return [
        single.select(pl.col("y").is_between("fitted_low", "fitted_high").mean()).item(),
        *(fit.excess(new, by).select(is_inside).item() for by in ("ten", ())),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", pp.PoissonWarning)
    for family in FAMILIES:
        shares = np.mean([covers_counts(family, seed) for seed in range(RUNS)], axis=0)
        print(*(f"{share:.1%}" for share in shares), f"{family}: counts, tens, totals", flush=True)
    for data, name, *options in WAYS:
        share = np.mean([covers(data(seed), *options) for seed in range(RUNS)])
        print(f"{share:.1%} {data.__name__}: {name}", flush=True)
