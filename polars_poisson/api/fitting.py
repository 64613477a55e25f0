"""`fit` and `load`: the two ways to a `Fit`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from os import PathLike
from typing import TypedDict, Unpack, overload

import polars as pl

from polars_poisson.api.fit import Fit, GroupedFit, as_fit
from polars_poisson.core.columns import Names
from polars_poisson.data.contract import Contract, UserSchema
from polars_poisson.data.first_pass import MEMORY_BUDGET
from polars_poisson.data.measures import Measure
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.sources import InMemory, open_input
from polars_poisson.data.spec import Reference
from polars_poisson.data.survey import Survey
from polars_poisson.inference.covariance.autocorrelated import HAC
from polars_poisson.io.inputs import Data
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.table import Table
from polars_poisson.model.estimation import Settings
from polars_poisson.model.fitting import fit_model
from polars_poisson.model.options import ModelOptions


class _Options(TypedDict, total=False):
    exposure: Measure | None
    weights: Measure | None
    freq: Measure | None
    family: str
    zero: str | None
    penalty: Penalty | None
    survey: Survey | None
    vcov: str | HAC
    cluster: Names
    reference: Reference
    levels: Mapping[str, Sequence[object]] | None
    contract: "UserSchema | None"
    executor: Executor | None
    memory_budget: int
    storage_options: StorageOptions


@overload
def fit(
    data: pl.DataFrame, formula: str, *, by: str | Sequence[str], **options: Unpack[_Options]
) -> GroupedFit[pl.DataFrame]: ...
@overload
def fit(
    data: pl.LazyFrame | FilePath,
    formula: str,
    *,
    by: str | Sequence[str],
    **options: Unpack[_Options],
) -> GroupedFit[pl.LazyFrame]: ...
@overload
def fit(
    data: pl.DataFrame, formula: str, *, by: Names = ..., **options: Unpack[_Options]
) -> Fit[pl.DataFrame]: ...
@overload
def fit(
    data: pl.LazyFrame | FilePath, formula: str, *, by: Names = ..., **options: Unpack[_Options]
) -> Fit[pl.LazyFrame]: ...
@overload
def fit(data: Data, formula: str, *, by: Names = ..., **options: Unpack[_Options]) -> Fit: ...
def fit(
    data: Data,
    formula: str,
    *,
    exposure: Measure | None = None,
    weights: Measure | None = None,
    freq: Measure | None = None,
    family: str = "poisson",
    zero: str | None = None,
    penalty: Penalty | None = None,
    survey: Survey | None = None,
    vcov: str | HAC = "model",
    cluster: Names = None,
    reference: Reference = None,
    levels: Mapping[str, Sequence[object]] | None = None,
    by: Names = None,
    contract: "UserSchema | None" = None,
    executor: Executor | None = None,
    memory_budget: int = MEMORY_BUDGET,
    storage_options: StorageOptions = None,
) -> Fit:
    """Fit a model of counts or rates.

    Parameters
    ----------
    data
        A DataFrame or LazyFrame, or anything that `read` takes.
    formula
        As in R, such as `"claims ~ age * region"`. Factors after `|` are absorbed. `s(x)` is a
        smooth curve, and `(1 | g)` a random intercept.
    exposure
        Time at risk or population. Its log is the offset.
    weights
        Prior weights. The number of rows stays as it is.
    freq
        How many identical rows each row stands for.
    family
        `"quasipoisson"` scales the errors, and takes any non-negative response.
    zero
        The formula of the zero part: by default `"~ 1"`, and for a hurdle that of the counts.
    penalty
        A `Penalty`, for the lasso, the ridge or between.
    survey
        A `Survey`, whose design gives the weights and the errors.
    vcov, cluster
        `"HC0"` to `"HC3"` or a `HAC`, and the columns to cluster on. `"a:b"` is the combination of
        two. `"HC3"` with clusters is the jackknife.
    reference
        `{"trt": "placebo"}` moves that level to the front. `"largest"` takes each factor's level
        with most exposure.
    levels
        The order of a factor's levels. Naming a numeric column here or in `reference` makes it a
        factor.
    by
        Fit a model for each group of these columns.
    contract
        A pandera schema or model of your own, which the rows must meet too.
    executor
        Its workers read the files or frames in `data`, and return only sums. With `by`, each
        fits whole groups.
    memory_budget
        The bytes of a scan to keep in memory. A larger one is read again on every pass.
    storage_options
        For data in object storage, as for Polars. They add to the environment's.

    Examples
    --------
    >>> fit = valve.poisson.fit("Deaths ~ Age + ValveType", exposure="TimeAtRisk")
    >>> fit.glance().select(pl.col("deviance").round(4), "df_residual").row(0)
    (3.2225, 1)
    """
    options = ModelOptions(
        formula,
        exposure,
        weights,
        freq,
        family,
        zero,
        penalty,
        survey,
        vcov,
        cluster,
        reference,
        levels,
        by,
    )
    is_file = not isinstance(data, pl.DataFrame | pl.LazyFrame)
    used = options.columns() if is_file and contract is None else None
    source = open_input(data, used, executor, {"storage_options": storage_options})
    spec, settings = options.spec(source), Settings(options.errors(), memory_budget)
    is_eager = isinstance(source, InMemory) and not isinstance(
        data, pl.LazyFrame | str | PathLike | list | tuple | Table
    )
    checks = None if contract is None else Contract.of(contract, source.schema)
    return as_fit(fit_model(source, spec, settings, is_lazy=not is_eager, contract=checks))


def load(path: FilePath, *, storage_options: StorageOptions = None) -> Fit:
    """Read a model that `Fit.save` wrote.

    It predicts bit for bit what the fit did. Verbs that need the fit's rows say so.
    """
    from polars_poisson.model.store.loading import read_model

    return as_fit(read_model(path, storage_options))
