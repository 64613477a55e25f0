"""Melanoma by age and region: type 3 tests, and rates per 10,000 people."""

from pathlib import Path

import polars_poisson as pp

cases = pp.read(Path(__file__).parent / "data/melanoma.csv").collect()
oldest_south = {"age": ">75", "region": "south"}

saturated = cases.poisson.fit("cases ~ age * region", exposure="total", reference=oldest_south)
additive = cases.poisson.fit("cases ~ age + region", exposure="total", reference=oldest_south)
rates = additive.predict(cases, "rate", per=10_000, conf_level=0.95)

print(saturated.anova(type=3), additive.anova(type=3), additive.tidy(per=10_000), rates, sep="\n\n")
