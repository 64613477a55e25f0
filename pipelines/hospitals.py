"""Simulated hospitals compared: random intercepts give even the smallest a fair estimate."""

from pathlib import Path

import polars as pl

import polars_poisson as pp

admissions = pp.read(Path(__file__).parent / "data/admissions.parquet")

case_mix = "died ~ ns(age, 3) + emergency"
alike = admissions.poisson.fit(case_mix, exposure="days")
unlike = admissions.poisson.fit(f"{case_mix} + (1 | hospital)", exposure="days")
do_they_differ = pp.anova(alike, unlike)

crude = alike.evaluate(admissions, by="hospital").select("hospital", "observed", crude="ratio")
shrunken = unlike.random_effects().select(
    pl.col("level").alias("hospital"), pl.col("estimate", "conf_low", "conf_high").exp()
)
league = crude.join(shrunken, on="hospital").sort("estimate", descending=True)
outliers = alike.excess(admissions, by="hospital").filter(pl.col("p_value") < 0.05)

print(unlike.variances(), do_they_differ, league, outliers, sep="\n\n")
