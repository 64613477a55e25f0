"""Log-linear models: a Poisson fit to the complete table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.columns import require_columns
from polars_poisson.core.errors import DataError, FormulaError
from polars_poisson.core.levels import sorted_levels
from polars_poisson.data.counting import completed
from polars_poisson.data.first_pass import MEMORY_BUDGET
from polars_poisson.data.learning import check_square
from polars_poisson.data.measures import Measure, measure_columns, measure_expr
from polars_poisson.data.sources import InMemory, collect, open_input, schema_of
from polars_poisson.data.spec import Reference, make_spec
from polars_poisson.formula.syntax import parse_expression, quote
from polars_poisson.inference.covariance.base import ModelBased
from polars_poisson.io.inputs import Data
from polars_poisson.model.estimation import Settings
from polars_poisson.model.fitting import fit_model
from polars_poisson.model.model import Model
from polars_poisson.tables.crosstabs import counted


def loglinear(
    data: Data,
    terms: str,
    structural_zeros: pl.Expr | None = None,
    *,
    freq: Measure | None = None,
    reference: Reference = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
) -> Fit[pl.DataFrame]:
    """Fit a log-linear model to the complete table of the columns in `terms`.

    Every column is a factor, and the observations are the cells. `glance` adds `n_total`,
    `bic_deviance` and `dissimilarity`; its `n_dropped` counts the people with a null key or in a
    structural zero.

    Parameters
    ----------
    terms
        The right side of a formula, such as `"(a + b + c)^2"`.
    structural_zeros
        Picks the cells to leave out, such as `pl.col("origin") == pl.col("destination")`.

    Examples
    --------
    >>> fit = valve.xtab.loglinear("Age + ValveType", freq="Deaths")
    >>> fit.glance().select("df_residual", "n_total").row(0)
    (1, 21.0)
    """
    named = [node.value for node in parse_expression(terms).names()]
    source = open_input(data, [*named, *measure_columns(freq)])
    frame = source.frame
    others = [name for name in schema_of(frame) if name not in measure_columns(freq)]
    keys = tuple(
        dict.fromkeys(key for name in named for key in (others if name == "." else [name]))
    )
    if not keys:
        raise FormulaError("The terms must name the columns of the table.")
    cells, counts = counted(frame, keys, freq, whole=True)
    response = next(name for k in range(len(keys) + 1) if (name := "n" + "_" * k) not in keys)
    cells = cells.with_columns(counts.alias(response)).drop_nulls()
    known = int(cells[response].sum())
    if cells.is_empty():
        raise DataError("The table has no rows.")
    cells = completed(cells, [sorted_levels(cells[key]) for key in keys])
    if structural_zeros is not None:
        require_columns(measure_columns(structural_zeros), cells.columns)
        cells = collect(cells.lazy().filter(~measure_expr(structural_zeros).fill_null(False)))
    formula = f"{response} ~ {terms.strip().removeprefix('~').strip()}"
    spec = make_spec(
        formula,
        cells.schema,
        measures={},
        reference=reference,
        levels=levels,
        is_table=True,
        left_out=source.left_out,
    )
    check_square(spec.formula, {quote(key): sorted_levels(cells[key]) for key in keys})
    fit = Fit[pl.DataFrame](
        fit_model(InMemory(cells), spec, Settings(ModelBased(), MEMORY_BUDGET), is_lazy=False)
    )
    estimates, observed = fit.model.estimates, cells[response].to_numpy()
    found, people = estimates.statistics, float(observed.sum())
    dropped = {"a null key": int(counts.sum()) - known, "a structural zero": known - int(people)}
    more = {
        "n_total": people,
        "bic_deviance": found.deviance - found.df_residual * np.log(people),
        "dissimilarity": np.abs(observed - fit.augment(prefix="<")["<fitted"].to_numpy()).sum()
        / (2 * people),
    }
    estimates = replace(
        estimates,
        statistics=found._replace(n_dropped=np.float64(sum(dropped.values()))),
        extra=more,
        dropped={why: n for why, n in dropped.items() if n},
    )
    return Fit(Model.of(estimates, fit.model.dataset, fit.model.origin))
