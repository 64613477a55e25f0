"""Several fits side by side."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise

import polars as pl

from polars_poisson.api.fit import Fit, Test
from polars_poisson.core.columns import with_keys
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.core.progress import tracked
from polars_poisson.inference.nested import Candidate, nested_tests
from polars_poisson.inference.same_rows import check_same_rows
from polars_poisson.model.groups import Outcome
from polars_poisson.model.model import Model


def _models(fits: Collection[Fit], least: int) -> list[Model]:
    if len(fits) < least or not all(isinstance(fit, Fit) for fit in fits):
        raise UsageError(f"Expected {least} or more fits, as separate arguments.")
    if len({fit.by for fit in fits}) > 1:
        raise FitError("The fits are not on the same rows: they differ in by=.")
    for fit in fits:
        fit.model.rows_for("Comparing fits")
    return [fit.model for fit in fits]


def _tested(models: Sequence[Model], test: Test | None) -> pl.DataFrame:
    is_mixed, candidates = len({model.spec.family.name for model in models}) > 1, []
    for model in models:
        assert model.dataset
        name = model.spec.formula.text + f" ({model.spec.family.name})" * is_mixed
        candidates.append(Candidate(name, model.estimates, model.dataset))
    return nested_tests(candidates, test)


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
    first, *others = models = _models(fits, 2)
    if not first.by:
        return _tested(models, test)
    if not all(first.keys.equals(other.keys) for other in others):
        raise FitError("The fits are not on the same rows: their groups differ.")
    outcome = Outcome[pl.DataFrame]()
    members = zip(*(model.groups() for model in models), strict=True)
    for group, own in tracked(enumerate(members), "Groups", first.keys.height):
        if all(own):
            outcome.single(group, partial(_tested, own, test))
    return first.keyed(outcome)


def compare(**fits: Fit) -> pl.DataFrame:
    """The `glance` rows of fits on the same rows, with `model` and `delta_aic`."""
    models = _models(fits.values(), 1)
    sources = zip(fits, (model.rows_for("Comparing fits").passes for model in models), strict=True)
    for first, second in pairwise(sources):
        check_same_rows(first, second)
    specs = [model.spec.formula for model in models]
    if len({own.has_smooths for own in specs if own.has_random}) > 1:
        raise FitError(
            "These AICs cannot be compared: beside s(), the likelihood is given the random "
            "effects, and without s() it averages over them. Write the curves with ns(), or use "
            "evaluate()."
        )
    keys, frames = next(iter(fits.values())).by, []
    for name, fit in fits.items():
        glance = fit.glance()
        own = glance[:, len(keys) :].select(pl.lit(name).alias("model"), pl.all())
        frames.append(own.with_row_index("group"))
    rows = pl.concat(frames, how="diagonal_relaxed").sort("group", maintain_order=True)
    rows = rows.with_columns(delta_aic=pl.col("aic") - pl.col("aic").min().over("group"))
    return (
        with_keys(glance[rows["group"], : len(keys)], rows.drop("group"))
        if keys
        else rows.drop("group")
    )
