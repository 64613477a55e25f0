"""Deaths after heart valve replacement: rates, and models from saturated to simple."""

from pathlib import Path

import polars_poisson as pp

valve = pp.read(Path(__file__).parent / "data/valve.csv").collect()

saturated = valve.poisson.fit("Deaths ~ Age * ValveType", exposure="TimeAtRisk")
additive = valve.poisson.fit("Deaths ~ Age + ValveType", exposure="TimeAtRisk")
age_only = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")

lack_of_fit = additive.goodness_of_fit()
expected = additive.augment().select("ValveType", "Age", "Deaths", "fitted", "fitted_rate")
drop_in_deviance = pp.anova(age_only, additive, saturated)

print(saturated, additive, lack_of_fit, expected, drop_in_deviance, sep="\n\n")
