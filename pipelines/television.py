"""Hours of television in the General Social Survey: overdispersion and its remedies.

python pipelines/television.py FILE [DIR]
"""

import sys
from pathlib import Path

import polars as pl

import polars_poisson as pp

if len(sys.argv) < 2:
    sys.exit(__doc__)
everyone = pp.read(sys.argv[1], used=["tvhours", "sex"]).collect()
survey = everyone.drop_nulls(["tvhours", "sex"])

five = pl.DataFrame({"k": [5]}).select(exactly=pp.pmf("k", 3.5), more=pp.sf("k", 3.5))
moments = survey.poisson.describe("tvhours")
shapes = survey.poisson.compare_distributions("tvhours", normal="density")

families = ("poisson", "negbin", "zip")
fits = {family: survey.poisson.fit("tvhours ~ sex", family=family) for family in families}
robust = fits["poisson"].with_vcov("HC3")
ranking = pp.compare(**fits).select("model", "log_lik", "aic", "delta_aic")
print(five, moments, shapes, fits["poisson"], robust, ranking, sep="\n\n")

# The models above describe the sample. For the population, keep every row and give the design.
if {"wtssps", "vstrat", "vpsu"} <= set(everyone.columns):
    design = pp.Survey("wtssps", strata="vstrat", psu="vpsu")
    population = everyone.poisson.fit("tvhours ~ sex", survey=design)
    print(everyone.poisson.describe("tvhours", by="sex", survey=design), population, sep="\n\n")

for folder in map(Path, sys.argv[2:3]):
    folder.mkdir(parents=True, exist_ok=True)
    charts = {f"rootogram_{family}": fit.plot.rootogram() for family, fit in fits.items()}
    charts["means"] = pp.plot.pmf([1.5, 3.3, 7.1])
    charts["hours"] = survey.poisson.plot.distribution("tvhours", support=range(-6, 25))
    for name, chart in charts.items():
        chart.save(folder / f"{name}.png")
