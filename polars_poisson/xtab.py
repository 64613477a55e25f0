"""The verbs of `df.xtab`, as typed functions that take the data first."""

from polars_poisson.tables.crosstabs import expected, table, to_cells
from polars_poisson.tables.independence import test
from polars_poisson.tables.loglinear import loglinear
from polars_poisson.tables.odds import odds_ratios
from polars_poisson.tables.person_time import person_time
from polars_poisson.tables.shares import shares

__all__ = [
    "expected",
    "loglinear",
    "odds_ratios",
    "person_time",
    "shares",
    "table",
    "test",
    "to_cells",
]
