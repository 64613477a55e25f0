"""Pricing simulated policies: curves, random intercepts and the lasso, on a hold-out."""

from pathlib import Path

import polars as pl

import polars_poisson as pp

policies = pp.read(Path(__file__).parent / "data/policies.parquet")
past, latest = policies.filter(pl.col("year") < 2025), policies.filter(year=2025)

curves = "claims ~ s(age) + s(power)"
fits = {
    "curves": past.poisson.fit(curves, exposure="years"),
    "random": past.poisson.fit(f"{curves} + (1 | postcode) + (1 | make/model)", exposure="years"),
    "lasso": past.poisson.fit(
        "claims ~ ns(age, 4) + ns(power, 3) + make / model",
        exposure="years",
        penalty=pp.Penalty(exempt=["ns(age, 4)", "ns(power, 3)"]),
    ),
}
holdout = pl.concat(
    fit.evaluate(latest).select(pl.lit(name).alias("model"), "ratio", "mean_deviance", "gini")
    for name, fit in fits.items()
)

print(fits["random"], holdout, sep="\n\n")
