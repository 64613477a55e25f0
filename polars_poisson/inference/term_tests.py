"""Analysis of deviance within one fit: a test for each term."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError, UsageError, check_choice, listing
from polars_poisson.core.parallel import each
from polars_poisson.data.dataset import Dataset
from polars_poisson.inference.covariance.sandwich import covariance
from polars_poisson.inference.estimates import COMPONENTS, Estimates
from polars_poisson.inference.refit import (
    block_count,
    for_loss,
    problem_of,
    require_converged,
    score_statistic,
    submodel,
)
from polars_poisson.inference.wald import wald_statistic
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.solve import solve

TESTS = ("lr", "rao", "wald", "f")
TermKey = tuple[int, int]


def choose_test(test: str | None, estimates: Estimates) -> str:
    family = estimates.spec.family
    if test is None:
        return (
            "wald" if estimates.covariance.is_robust else "f" if family == "quasipoisson" else "lr"
        )
    check_choice("test", test, TESTS)
    if test == "f" and family in ("negbin", "zip"):
        raise UsageError(f"test='f' is not supported with family={family!r}. Use 'lr'.")
    return test


def tested(test: str, raw: Array, df: Array, largest: Estimates) -> tuple[Array, Array]:
    """Statistics and p-values from changes in loss, or from score or Wald chi-squares."""
    statistics, raw = largest.statistics, np.where(df > 0, np.maximum(raw, 0), np.nan)
    with np.errstate(all="ignore"):
        if test == "f":
            ratio = raw / df / (statistics["dispersion"] if statistics["scale"] > 0 else np.nan)
            return ratio, scipy.special.fdtrc(df, statistics["df_residual"], ratio)
        statistic = raw if test == "wald" else raw / statistics["scale"] ** 2
        if test == "wald" and largest.covariance.cluster_counts:
            return statistic, scipy.special.fdtrc(df, largest.degrees, statistic / df)
        return statistic, scipy.special.chdtrc(df, statistic)


def _left_out(estimates: Estimates, kind: int, key: TermKey) -> frozenset[TermKey]:
    """The terms that are absent on both sides of a term's test."""
    part, term = key
    terms = estimates.encoding.parts[part].terms
    if kind == 1:
        return frozenset((part, later) for later in range(term + 1, len(terms)))
    wider = (k for k, other in enumerate(terms) if set(terms[term]) < set(other))
    return frozenset((part, k) for k in wider if kind == 2)


def term_tests(
    estimates: Estimates, dataset: Dataset | None, kind: int, test: str | None
) -> pl.DataFrame:
    check_choice("type", kind, (1, 2, 3))
    test, encoding = choose_test(test, estimates), estimates.encoding
    owners = [(part, name.term) for part, name in estimates.names]
    keys = [key for key in dict.fromkeys(owners) if key[1] >= 0]
    if kind == 3 and (aliased := np.flatnonzero(estimates.status == "aliased")).size:
        which = listing(estimates.names[k][1].name for k in aliased)
        raise FitError(f"Type 3 tests are not defined with aliased terms ({which}). Use type=2.")
    # Coding matters only to the margins of interactions.
    recode = (
        kind == 3 and any(_left_out(estimates, 2, key) for key in keys) and bool(encoding.factors)
    )
    if dataset is None and (recode or test != "wald"):
        raise FitError("This test refits the model, and a loaded fit has no data. Try test='wald'.")

    def marked(terms: frozenset[TermKey]) -> Array:
        return np.array([key in terms for key in owners])

    at_zero = estimates.uncentring is not None and any(
        estimates.centring_reaches(marked(_left_out(estimates, kind, key) | {key})) for key in keys
    )
    if dataset and (recode or test != "wald"):
        dataset = dataset.uncentred() if at_zero else dataset
        problem = problem_of(dataset, dataset.source(), sum_coded=recode)
        if recode or at_zero:
            solution, old = require_converged(solve(problem)), estimates.covariance
            kind_now = (old.kind, old.cluster) if test == "wald" else ("model", ())
            errors = covariance(solution, dataset, estimates.statistics, *kind_now)
            estimates = replace(
                estimates, encoding=dataset.encoding, solution=solution, covariance=errors
            )

    @cache
    def without(terms: frozenset[TermKey]) -> Solution:
        if not terms:
            return estimates.solution
        parts = [[key for key in owners if key[0] == part] for part in range(len(encoding.parts))]
        columns = [np.flatnonzero([key not in terms for key in own]) for own in parts]
        return submodel(
            for_loss(problem) if test != "rao" else problem, estimates.solution, columns
        )

    @cache
    def wald(terms: frozenset[TermKey]) -> tuple[float, int]:
        at = np.flatnonzero(marked(terms) & (estimates.status != "aliased"))
        rows = np.zeros((len(at), len(owners)))
        rows[np.arange(len(at)), at] = 1
        return wald_statistic(estimates, estimates.as_fitted(rows) if at_zero else rows), len(at)

    def change(key: TermKey) -> Any:
        absent = _left_out(estimates, kind, key)
        if test == "wald":
            return np.subtract(wald(absent | {key}), wald(absent))
        smaller, larger = without(absent | {key}), without(absent)
        if test == "rao":
            return score_statistic(
                problem.source, smaller, larger.predictors
            ), larger.rank - smaller.rank
        return smaller.loss - larger.loss, larger.rank - smaller.rank

    if dataset and dataset.held and test != "wald" and 5_000 < block_count(dataset) < 130_000:
        # Too few blocks to share between cores, so share the refits.
        each(without, list({_left_out(estimates, kind, key) | {key} for key in keys}))
    raw, df = np.array([change(key) for key in keys], float).reshape(-1, 2).T
    statistic, p_value = tested(test, raw, df, estimates)
    component = (
        {"component": [COMPONENTS[part] for part, _ in keys]} if len(encoding.parts) > 1 else {}
    )
    names = [encoding.term_name(*key) for key in keys]
    return output(
        **component,
        term=names,
        df=df,
        statistic=statistic,
        p_value=p_value,
        test=[test] * len(keys),
    )
