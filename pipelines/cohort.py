"""A simulated cohort: from dates to person-time to rate ratios, in one chain."""

from datetime import date
from pathlib import Path

import polars_poisson as pp

bands = {"age": [50, 60, 70], "period": [date(2005, 1, 1), date(2010, 1, 1)]}

fit = (
    pp.read(Path(__file__).parent / "data/cohort.parquet")
    .xtab.person_time("entry", "exit", "died", breaks=bands, origin={"age": "birth"}, by="smoker")
    .poisson.fit("events ~ smoker + age + period", exposure="time")
)
ratios = fit.rate_ratios("smoker")

print(fit, ratios, fit.adjusted_rates("smoker", per=1000), sep="\n\n")
