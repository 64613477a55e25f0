"""Sex by highest degree in the 2024 General Social Survey: a table is a model."""

from pathlib import Path

import polars as pl

import polars_poisson as pp

order = {"sex": pl.Enum(["M", "F"]), "degree": pl.Enum(["none", "HS", "AA", "BA", "grad"])}
cells = pp.read(Path(__file__).parent / "data/degrees.csv").cast(order).collect()

chi_square = cells.xtab.test("sex", "degree", freq="n")
terms = {"null": "1", "by_sex": "sex", "both": "sex + degree", "saturated": "sex * degree"}
fits = {name: cells.poisson.fit(f"n ~ {right}") for name, right in terms.items()}
side_by_side = cells.with_columns(**{name: fit.expr() for name, fit in fits.items()})

# Rao's test of independence against the saturated model is Pearson's chi-square.
rao = pp.anova(fits["both"], fits["saturated"], test="rao")

print(cells.xtab.table("sex", "degree", freq="n", totals=True))
print(chi_square, side_by_side, fits["both"], rao, sep="\n\n")
