"""Several fits side by side."""

from itertools import pairwise

import polars as pl

from polars_poisson.core.columns import with_keys
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.inference.nested import Candidate, nested_tests
from polars_poisson.inference.same_rows import check_same_rows
from polars_poisson.model.fit import Fit, Test, without_data
from polars_poisson.model.grouped_fit import GroupedFit, across_groups


def _grouped(fits: list[Fit], least: int) -> list[GroupedFit]:
    if len(fits) < least or not all(isinstance(fit, Fit) for fit in fits):
        raise UsageError(f"Expected {least} or more fits, as separate arguments.")
    if len({fit.by for fit in fits}) > 1:
        raise FitError("The fits are not on the same rows: they differ in by=.")
    return [fit for fit in fits if isinstance(fit, GroupedFit)]


def _candidate(name: str, fit: Fit) -> Candidate:
    return Candidate(name, fit._estimates, fit._data("Comparing fits"))


@single_threaded_blas()
def anova(*fits: Fit, test: Test | None = None) -> pl.DataFrame:
    """Test nested fits against each other, from the smallest to the largest.

    `test` is by default `"lr"`, but `"f"` for quasipoisson and `"wald"` under robust errors. Fits
    that are not on the same rows, or not nested by column space, are refused.

    Examples
    --------
    >>> age = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")
    >>> both = valve.poisson.fit("Deaths ~ Age + ValveType", exposure="TimeAtRisk")
    >>> pp.anova(age, both)["p_value"].round(4).to_list()
    [None, 0.4514]
    """
    if grouped := _grouped(list(fits), 2):
        return across_groups(grouped, lambda *members: anova(*members, test=test))
    families = [fit._estimates.spec.family for fit in fits]
    endings = [f" ({family})" * (len(set(families)) > 1) for family in families]
    return nested_tests(
        [_candidate(fit.formula + end, fit) for fit, end in zip(fits, endings, strict=True)], test
    )


def compare(**fits: Fit) -> pl.DataFrame:
    """The `glance` rows of fits on the same rows, with `model` and `delta_aic`."""
    _grouped(list(fits.values()), 1)
    sources = []
    for name, fit in fits.items():
        if fit._origin is None:
            raise without_data("Comparing fits")
        sources.append((name, fit._origin.passes))
    for first, second in pairwise(sources):
        check_same_rows(first, second)
    keys, frames = next(iter(fits.values())).by, []
    for name, fit in fits.items():
        glance = fit.glance()
        own = glance[:, len(keys) :].select(pl.lit(name).alias("model"), pl.all())
        frames.append(own.with_row_index("group"))
    rows = pl.concat(frames, how="diagonal").sort("group", maintain_order=True)
    rows = rows.with_columns(delta_aic=pl.col("aic") - pl.col("aic").min().over("group"))
    return (
        with_keys(glance[rows["group"], : len(keys)], rows.drop("group"))
        if keys
        else rows.drop("group")
    )
