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

print(fit.relativities(), holdout, fit.predict(latest, "rate").head().collect(), sep="\n\n")
