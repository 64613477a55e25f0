"""`fit`: from data and a formula to a `Fit`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from os import PathLike
from typing import Any, Literal

import polars as pl

from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import UsageError, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.first_pass import MEMORY_BUDGET, FirstPass
from polars_poisson.data.sources import InMemory, Input, open_input
from polars_poisson.data.spec import (
    Measure,
    Reference,
    Spec,
    cluster_columns,
    formula_columns,
    make_spec,
    measure_columns,
)
from polars_poisson.inference.covariance.sandwich import check_vcov
from polars_poisson.io.inputs import Data
from polars_poisson.io.storage import StorageOptions
from polars_poisson.io.table import Table
from polars_poisson.model.estimation import Settings, cautions, estimate
from polars_poisson.model.fit import Fit, Origin, Vcov
from polars_poisson.model.grouped_fit import fit_groups

FamilyName = Literal["poisson", "quasipoisson", "negbin", "zip"]


def columns_used(formula: str, zero: str | None, *others: Measure | None) -> list[str]:
    """The columns that a call names. A `.` among them stands for all."""
    return [*formula_columns(formula, zero), *measure_columns(*others)]


def fit(
    data: Data,
    formula: str,
    *,
    exposure: Measure | None = None,
    weights: Measure | None = None,
    freq: Measure | None = None,
    family: FamilyName = "poisson",
    zero: str | None = None,
    vcov: Vcov = "model",
    cluster: Names = None,
    reference: Reference = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    by: Names = None,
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
        As in R, such as `"claims ~ age * region"`. Factors after `|` are absorbed.
    exposure
        Time at risk or population. Its log is the offset.
    weights
        Prior weights. The number of rows stays as it is.
    freq
        How many identical rows each row stands for.
    family
        `"quasipoisson"` scales the errors, and takes any non-negative response.
    zero
        For `family="zip"`, the formula of the structural zeros. The default is `"~ 1"`.
    vcov, cluster
        Robust errors, or the columns to cluster them on. `"a:b"` is the combination of two.
    reference
        `{"trt": "placebo"}` moves that level to the front. `"largest"` takes each factor's level
        with most exposure.
    levels
        The order of a factor's levels. Naming a numeric column here or in `reference` makes it a
        factor.
    by
        Fit a model for each group of these columns.
    executor
        Its workers read the files or frames in `data`, and return only sums.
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
    keys, clusters = as_names(by), as_names(cluster)
    check_vcov(vcov, clusters, family)
    if keys and executor is not None:
        raise UsageError(
            "by= is not supported with executor=. Groups of a scan are fitted within the "
            "memory "
            "budget without one."
        )
    measures = {"exposure": exposure, "weights": weights, "freq": freq}
    is_file = not isinstance(data, pl.DataFrame | pl.LazyFrame)
    used = (
        columns_used(
            formula, zero, *measures.values(), *keys, *clusters, *cluster_columns(clusters)
        )
        if is_file
        else None
    )
    source = open_input(data, used, executor, {"storage_options": storage_options})
    spec = make_spec(
        formula,
        source.schema,
        family=family,
        measures=measures,
        zero=zero,
        required=clusters,
        by=keys,
        reference=reference,
        levels=levels,
        left_out=source.left_out,
    )
    settings = Settings(vcov, clusters, memory_budget)
    is_eager = isinstance(source, InMemory) and not isinstance(
        data, pl.LazyFrame | str | PathLike | list | tuple | Table
    )
    if keys:
        return fit_groups(source, spec, keys, settings, is_lazy=not is_eager)
    return fit_spec(source, spec, settings, is_lazy=not is_eager)


def fit_spec(
    source: Input, spec: Spec, settings: Settings, *, is_lazy: bool, first: FirstPass | None = None
) -> Fit:
    is_small = isinstance(source, InMemory) and source.frame.height < 2_000
    with single_threaded_blas(when=not is_small):
        estimates, dataset = estimate(source, spec, settings, first)
    for message in cautions(estimates):
        warn(message)
    return Fit(estimates, dataset, Origin(source, dataset.passes, is_lazy))
