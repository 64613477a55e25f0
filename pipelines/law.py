"""An interrupted time series: did a law of January 2019 cut the simulated monthly crashes?"""

from datetime import date
from pathlib import Path

import polars as pl

import polars_poisson as pp

months = pp.read(Path(__file__).parent / "data/crashes.csv").with_columns(
    law=pl.col("month") >= date(2019, 1, 1)
)

# A date counts years, so `month` is the trend and these two terms are the season.
season = "sin(2 * pi * month) + cos(2 * pi * month)"
independent = months.poisson.fit(f"crashes ~ law + month + {season}", exposure="days")
lingering = independent.autocorrelation("month", lags=4)
fit = independent.with_vcov(pp.HAC("month"))
effect = fit.rate_ratios("law")

# The same question as excess events: the years since the law, against the trend before it.
before, since = months.filter(~pl.col("law")), months.filter("law")
baseline = before.poisson.fit(f"crashes ~ month + {season}", exposure="days", family="quasipoisson")
avoided = baseline.excess(since, by=pl.col("month").dt.year().alias("year"))

print(lingering, independent.rate_ratios("law"), fit, effect, avoided, sep="\n\n")
