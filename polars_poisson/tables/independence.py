"""Tests of association and symmetry in a table."""

from typing import Literal

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import Names, output
from polars_poisson.core.errors import DataError, UsageError, check_choice
from polars_poisson.core.levels import check_paired, labels
from polars_poisson.data.measures import Measure
from polars_poisson.data.survey import Survey, check_survey
from polars_poisson.io.inputs import Data
from polars_poisson.solver.linalg import independent, solve_symmetric
from polars_poisson.tables.crosstabs import Crosstab, expected_counts
from polars_poisson.tables.fisher import fisher_test
from polars_poisson.tables.rao_scott import rao_scott

Method = Literal["pearson", "yates", "lr", "fisher", "mcnemar", "cmh"]
_MAX_CMH_DF = 4_000
# A contrast with less than this share of its variance to itself repeats the others.
_DEPENDENT = 1e-10


def _bowker(table: Crosstab) -> tuple[float, int]:
    check_paired("McNemar's test", (table.rows.name, table.columns.name), table.rows, table.columns)
    rows, columns = labels(table.rows).to_list(), labels(table.columns).to_list()
    places = {level: k for k, level in enumerate(dict.fromkeys(rows + columns))}
    square = np.zeros((len(places), len(places)))
    square[np.ix_([places[level] for level in rows], [places[level] for level in columns])] = (
        table.counts[0]
    )
    pairs = np.triu(square + square.T, 1) > 0
    return float(((square - square.T)[pairs] ** 2 / (square + square.T)[pairs]).sum()), int(
        pairs.sum()
    )


def _mantel_haenszel(counts: Array) -> tuple[float, int]:
    """General association (Landis, Heyman and Koch, 1978). A stratum of one row says nothing."""
    counts = counts[counts.sum(axis=(1, 2)) > 1]
    if (size := (counts.shape[1] - 1) * (counts.shape[2] - 1)) > _MAX_CMH_DF:
        raise DataError(f"The test would have more than {_MAX_CMH_DF:,} degrees of freedom.")
    n = counts.sum(axis=(1, 2))

    def multinomial(margin: Array) -> Array:
        shares = (margin / n[:, None])[:, 1:, None]
        covariance: Array = shares * (np.eye(shares.shape[1]) - shares.swapaxes(1, 2))
        return covariance

    rows, columns = multinomial(counts.sum(axis=2)), multinomial(counts.sum(axis=1))
    variance = np.einsum("k,kia,kjb->ijab", n * n / (n - 1), rows, columns, optimize=True).reshape(
        size, size
    )
    excess = (counts - expected_counts(counts)).sum(axis=0)[1:, 1:].ravel()
    keep = independent(variance, _DEPENDENT * variance.diagonal())
    solved = solve_symmetric(variance[np.ix_(keep, keep)], excess[keep, None]).values[:, 0]
    return float(excess[keep] @ solved), int(keep.sum())


def test(
    data: Data,
    row: str,
    column: str,
    method: Method = "pearson",
    strata: Names = None,
    *,
    freq: Measure | None = None,
    survey: Survey | None = None,
) -> pl.DataFrame:
    """Test a two-way table. Rows with a null key are dropped and counted.

    Parameters
    ----------
    method
        `"pearson"` has no continuity correction, and `"yates"` has one in a 2 x 2 table. `"lr"` is
        the likelihood ratio. `"fisher"` is exact while that is feasible, and is otherwise
        labelled `fisher_monte_carlo`. `"mcnemar"` tests symmetry, as Bowker's test above 2 x 2.
        `"cmh"` is the Cochran-Mantel-Haenszel test within `strata`.
    survey
        Gives Rao and Scott's F test, which is Pearson's corrected for the design.

    Examples
    --------
    >>> valve.xtab.test("Age", "ValveType", "fisher", freq="Deaths")["p_value"].round(4).item()
    0.3108
    """
    check_choice("method", method, ("pearson", "yates", "lr", "fisher", "mcnemar", "cmh"))
    if (method == "cmh") != bool(strata):
        raise UsageError("method='cmh' and strata= go together.")
    check_survey(survey, freq=freq, method=None if method == "pearson" else method)
    if survey:
        return rao_scott(data, row, column, survey)
    table = Crosstab.of(data, row, column, freq, strata=strata, whole=True)
    counts = (table.counts.astype(float) if method == "mcnemar" else table.occupied().counts).sum(
        axis=0
    )
    counts = counts[np.ix_(counts.any(axis=1), counts.any(axis=0))]
    if not counts.size:
        raise DataError("The table has no rows.")
    statistic, _, df, fitted = scipy.stats.chi2_contingency(counts, correction=False)
    cramers_v = np.sqrt(statistic / counts.sum() / (min(counts.shape) - 1)) if df else np.nan
    name: str = "pearson" if method == "yates" and df > 1 else method
    if name in ("yates", "lr"):
        kind = "log-likelihood" if name == "lr" else None
        statistic = scipy.stats.chi2_contingency(
            counts, correction=name == "yates", lambda_=kind
        ).statistic
    elif name == "mcnemar":
        statistic, df = _bowker(table)
    elif name == "cmh":
        statistic, df = _mantel_haenszel(table.occupied().counts)
    p_value = scipy.special.chdtrc(df, max(statistic, 0)) if df else np.nan
    if name == "fisher":
        p_value, is_exact = fisher_test(counts.astype(np.int64))
        statistic, df, name = np.nan, None, "fisher" if is_exact else "fisher_monte_carlo"
    return output(
        statistic=statistic,
        df=df,
        p_value=p_value,
        cramers_v=cramers_v,
        nobs=int(counts.sum()),
        n_dropped=int(table.n_dropped),
        min_expected=fitted.min(),
        method=name,
    )
