"""Odds ratios of adjacent levels."""

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import Names, output
from polars_poisson.core.levels import labels
from polars_poisson.data.measures import Measure
from polars_poisson.inference.wald import wald_columns
from polars_poisson.io.inputs import Data
from polars_poisson.tables.crosstabs import Crosstab


def ratio_columns(
    top: Array, bottom: Array, variance: Array, conf_level: float
) -> dict[str, Array]:
    """A ratio with limits and a test on the log scale. A ratio of 0 or infinity has neither."""
    with np.errstate(all="ignore"):
        logs = np.log(top) - np.log(bottom)
        errors = np.where(np.isfinite(logs), np.sqrt(variance), np.nan)
    found = wald_columns(logs, errors, np.inf, conf_level, exponentiate=True)
    return {name: getattr(found, name) for name in ("estimate", "conf_low", "conf_high", "p_value")}


def odds_ratios(
    data: Data,
    row: str,
    column: str,
    strata: Names = None,
    *,
    freq: Measure | None = None,
    conf_level: float = 0.95,
) -> pl.DataFrame:
    """The odds ratio of each 2 x 2 block of adjacent levels; with `strata`, Mantel-Haenszel's.

    The variance is that of Robins, Breslow and Greenland (1986), which for one stratum is
    Woolf's. Nothing is added to empty cells.
    """
    table = Crosstab.of(data, row, column, freq, strata=strata, whole=True).occupied()
    counts = table.counts
    a, b, c, d = counts[:, :-1, :-1], counts[:, :-1, 1:], counts[:, 1:, :-1], counts[:, 1:, 1:]
    n = np.maximum(a + b + c + d, 1)
    top, bottom, concordant, discordant = a * d / n, b * c / n, (a + d) / n, (b + c) / n
    r, s = top.sum(axis=0), bottom.sum(axis=0)
    with np.errstate(all="ignore"):
        variance = ((concordant / r + discordant / s) * (top / r + bottom / s)).sum(axis=0) / 2
    i, j = np.indices(r.shape).reshape(2, -1)
    rows, columns = labels(table.rows), labels(table.columns)
    pairs = pl.DataFrame(
        {
            "row": rows[i + 1],
            "row_versus": rows[i],
            "column": columns[j + 1],
            "column_versus": columns[j],
        }
    )
    numbers = ratio_columns(r.ravel(), s.ravel(), variance.ravel(), conf_level)
    return pairs.hstack(output(**numbers, n_dropped=np.full(r.size, int(table.n_dropped))))
