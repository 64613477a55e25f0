"""Seizures in a trial of progabide: overdispersion, and whether straight lines will do."""

from pathlib import Path

import polars_poisson as pp

trial = pp.read(Path(__file__).parent / "data/seizure.csv").collect()
linear, treated = "seizures ~ trt + base + age", {"trt": "progabide"}

poisson = trial.poisson.fit(linear, reference=treated)
spread = trial.poisson.describe("seizures", by="trt")
scaled = trial.poisson.fit(linear, reference=treated, family="quasipoisson")
curved = trial.poisson.fit(
    f"{linear} + I(base^2) + I(age^2)", reference=treated, family="quasipoisson"
)

# With dist="z" these are the tables that SAS's GENMOD prints under PSCALE.
print(
    poisson,
    spread,
    scaled.tidy(dist="z"),
    curved.tidy(dist="z"),
    pp.anova(scaled, curved),
    sep="\n\n",
)
