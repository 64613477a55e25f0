"""The names and types of output columns, and safe ways to refer to the user's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, FormulaError, UsageError, listing, suggestion

Names = str | Sequence[str] | None

_TEXT = "component term variable level versus factor unit status family vcov message test model"
_WHOLE = (
    "nobs n_dropped n_separated n_cells n_clusters rank df df_residual df_null iterations k bin "
    "levels n_nonzero lag n_pairs"
)
# Every output column that is not listed here holds Float64.
DTYPES: dict[str, type[pl.DataType]] = {
    **dict.fromkeys([*_TEXT.split(), "method", "distribution"], pl.String),
    **dict.fromkeys(_WHOLE.split(), pl.Int64),
    **dict.fromkeys(("converged", "chosen"), pl.Boolean),
}

GLANCE = (
    *("nobs", "n_dropped", "n_separated", "n_cells", "rank", "df_residual", "df_null"),
    *("deviance", "null_deviance", "pearson_chi2", "dispersion", "scale", "scaled_deviance"),
    *("log_lik", "log_lik_kernel", "aic", "bic", "theta", "theta_std_error"),
    *("converged", "iterations", "family", "vcov", "n_clusters"),
    *("df_errors", "edf", "message"),
)
AUGMENT = (
    *("fitted", "fitted_rate", "resid_pearson", "resid_deviance"),
    *("resid_std", "hat", "cooks_d", "resid_quantile"),
)


def output_series(name: str, values: Any) -> pl.Series:
    """One output column. NaN stands for "does not apply" in arrays, and leaves as null."""
    dtype = DTYPES.get(name, pl.Float64)
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
        series = pl.Series(name, values, nan_to_null=True)
    elif isinstance(values, pl.Series):
        series = values.alias(name)
    else:
        items = values if isinstance(values, list | tuple | np.ndarray) else [values]
        return pl.Series(name, [None if v != v else v for v in items], dtype, strict=False)
    return series if series.dtype == dtype else series.cast(dtype)


def output(**columns: Any) -> pl.DataFrame:
    """A result frame with the glossary's types. Scalars make a frame of one row."""
    if all(isinstance(value, str | int | float | None) for value in columns.values()):
        row = {name: None if value != value else value for name, value in columns.items()}
        return pl.DataFrame(
            [row], {name: DTYPES.get(name, pl.Float64) for name in row}, strict=False
        )
    return pl.DataFrame([output_series(name, values) for name, values in columns.items()])


MEMBER, POSITION = "<member>", "<position>"


def flattened(
    labels: Sequence[pl.Series], shown: Array, numbers: Mapping[str, Array], *last: pl.Series
) -> pl.DataFrame:
    """The `shown` entries of arrays whose last axis goes with `labels`.

    For a stack of groups, the column `MEMBER` says whose each row is.
    """
    *member, row = np.nonzero(shown)
    if member or not shown.all():
        labels = pl.DataFrame(labels)[row].get_columns()
    values = (output_series(name, own[shown]) for name, own in numbers.items())
    return pl.DataFrame([*labels, *values, *last, *(pl.Series(MEMBER, own) for own in member)])


def with_keys(keys: pl.DataFrame, result: pl.DataFrame) -> pl.DataFrame:
    """Put the user's key columns before a result's own."""
    refuse_overwrite(keys.columns, result.columns, "Rename it first.")
    return keys.hstack(result) if keys.width else result


def refuse_overwrite(existing: Iterable[str], added: Iterable[str], fix: str) -> None:
    if clash := sorted(set(existing) & set(added)):
        raise DataError(f"The result would overwrite the column {listing(clash)}. {fix}")


def column(name: str) -> pl.Expr:
    """The column with exactly this name, which `pl.col` might read as a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def unnamed(series: pl.Series) -> pl.Series:
    """Series methods look their own name up, and so fail on one that reads as a pattern."""
    return series.alias("")


def as_names(names: Names) -> tuple[str, ...]:
    single = isinstance(names, str) or not isinstance(names, Iterable | None)
    found: tuple[Any, ...] = (names,) if single else tuple(() if names is None else names)
    if not all(isinstance(name, str) for name in found):
        raise UsageError(f"Expected column names, not {names!r:.80}.")
    if len(set(found)) < len(found):
        raise UsageError(f"A column is named twice in {listing(found)}.")
    return found


def require_columns(names: Iterable[str], known: Iterable[str]) -> None:
    present = dict.fromkeys(known)
    for name in names:
        if name not in present:
            raise FormulaError(f"There is no column {name!r}. {suggestion(name, present)}")
