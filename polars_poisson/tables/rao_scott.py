"""Rao and Scott's (1984) second-order test of independence, as `survey::svychisq`."""

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Scatter
from polars_poisson.core.columns import as_names, output
from polars_poisson.core.errors import DataError, warn
from polars_poisson.data.survey import Survey
from polars_poisson.io.inputs import Data
from polars_poisson.tables.crosstabs import expected_counts
from polars_poisson.tables.surveyed import Units, weighted_cells

_MAX_CELLS = 2_500
# Design effects are near 1. Below this they are the rounding of a variance of zero.
_NO_VARIANCE = 1e-10


@np.errstate(all="ignore")
def rao_scott(data: Data, row: str, column: str, survey: Survey) -> pl.DataFrame:
    units = weighted_cells(data, survey, as_names([row, column]), (row, column))
    dropped = units.dropped.sum()
    # As in R, the PSUs of rows with a null still count.
    rows_in_domain = units.used + units.dropped
    degrees = units.degrees(np.zeros(units.cells.height, int), 1, rows_in_domain)[0]
    units = Units(units.survey, units.sampling, units.cells.filter(units.used > 0))
    (rows, down), (columns, across) = units.numbered([row]), units.numbered([column])
    if min(shape := (down.height, across.height)) < 2:
        raise DataError(
            f"{row if shape[0] < 2 else column!r} has fewer than two levels with any rows."
        )
    if (size := shape[0] * shape[1]) > _MAX_CELLS:
        raise DataError(
            f"With a design, a table may have {_MAX_CELLS:,} cells, and this has {size:,}."
        )
    cells, weights, nobs = rows.astype(int) * shape[1] + columns, units["<w>"], units.used.sum()
    shares = Scatter(cells, size)(weights) / weights.sum()
    expected = expected_counts(shares.reshape(shape)).ravel()
    pearson = nobs * ((shares - expected) ** 2 / expected).sum()
    # The contrasts of the interaction, and what one row of each cell adds to them.
    contrasts = np.kron(*((np.eye(levels) - 1 / levels)[:, 1:] for levels in shape))
    weighted = contrasts * np.divide(1, shares, out=np.zeros(size), where=shares > 0)[:, None]
    parts = (weighted - shares @ weighted) / weights.sum()
    strata, sampling = units.sampling.places(units.cells), units.sampling
    if units.survey.psu:
        ids, keys = units.numbered(units.survey.keys)
        strata = sampling.places(keys)
        totals = scipy.sparse.csr_array((weights, (ids, cells)), (keys.height, size)) @ parts
        squares = totals.T @ (totals * sampling.factors[strata, None])
    else:
        totals = parts[cells] * weights[:, None]
        squares = parts.T @ (
            parts * Scatter(cells, size)(units["<ww>"] * sampling.factors[strata])[:, None]
        )
    variance = squares - sampling.between(strata, totals)
    effects = np.linalg.pinv(contrasts.T @ weighted / nobs, rtol=1e-12, hermitian=True) @ variance
    total = effects.trace() if effects.trace() > _NO_VARIANCE and degrees > 0 else np.nan
    df, statistic = total**2 / np.vdot(effects, effects.T), pearson / total
    if not np.isfinite(p_value := scipy.special.fdtrc(df, df * degrees, statistic)):
        warn("The design has no degrees of freedom, or no variance, so the test is null.")
    return output(
        statistic=statistic,
        df_denominator=df * degrees,
        p_value=p_value,
        cramers_v=np.sqrt(pearson / nobs / (min(shape) - 1)),
        nobs=int(nobs),
        n_dropped=int(dropped),
        min_expected=nobs * expected.min(),
        method="rao_scott",
    ).insert_column(1, pl.Series("df", np.array([df]), nan_to_null=True))
