"""Claim frequency from simulated policies: fit on past years, test on the latest, score it."""

from pathlib import Path

import polars as pl

import polars_poisson as pp

policies = pp.read(Path(__file__).parent / "data/claims").with_columns(
    years=pl.col("days") / 365.25
)
past, latest = policies.filter(pl.col("year") < 2025), policies.filter(year=2025)

fit = past.poisson.fit(
    "claims ~ ns(age, 3) + region + vehicle", exposure="years", reference="largest"
)
holdout = fit.evaluate(latest)
by_age = fit.evaluate(latest, by=pl.col("age") // 10 * 10)

# Three ways to deploy it: a rating table, scores from here, or an expression for the warehouse.
tariff, renewals, sql = fit.relativities(), fit.predict(latest, "rate"), fit.sql("postgres", "rate")

print(holdout, by_age, tariff, renewals.head().collect(), sql, sep="\n\n")
