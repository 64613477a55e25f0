"""Analysis of deviance within one fit: a test for each term."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import flattened, output, output_series
from polars_poisson.core.errors import FitError, UsageError, check_choice, listing
from polars_poisson.core.group_axis import PerGroup, along_rows, leave_alone
from polars_poisson.core.parallel import each
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.base import ModelBased
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.refit import problem_of, recoded, score_statistic, submodel
from polars_poisson.inference.shrunk import smooths
from polars_poisson.inference.wald import wald_statistic
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.solution import Solution

TESTS = ("lr", "rao", "wald", "f")
# With this many cells there are too few blocks to share between cores, so they share the refits.
_FEW_BLOCKS = range(5_000, 130_000)
TermKey = tuple[int, int]
Terms = frozenset[TermKey]


class _Change(NamedTuple):
    raw: PerGroup
    df: PerGroup


def choose_test(test: str | None, estimates: Estimates) -> str:
    family = estimates.spec.family
    if estimates.spec.penalty:
        raise FitError(
            "A penalised fit has no valid tests: its estimates are biased, and the data chose "
            "them. Judge it by path(), or by evaluate() on other rows."
        )
    if estimates.covariance.vcov.is_design and test not in (None, "wald"):
        raise FitError(f"A survey has no likelihood, so test={test!r} is not valid. Use 'wald'.")
    if estimates.spec.is_shrunk:
        check_choice("test", test or "wald", TESTS)
        if test not in (None, "wald") and (estimates.encoding.has_smooths or test != "lr"):
            raise FitError(
                f"test={test!r} is not valid here. Smooths take only test='wald', since each refit "
                "would have another smoothness. Random intercepts alone also take 'lr'."
            )
        return test or "wald"
    if test is None:
        return (
            "wald"
            if estimates.covariance.vcov.is_robust
            else "lr"
            if family.has_likelihood
            else "f"
        )
    check_choice("test", test, TESTS)
    if test == "f" and not family.sums_suffice:
        raise UsageError(f"test='f' is not supported with family={family.name!r}. Use 'lr'.")
    return test


def tested(test: str, raw: Array, df: Array, largest: Estimates) -> tuple[Array, Array]:
    """Statistics and p-values from changes in loss, or from score or Wald chi-squares."""
    found, raw = largest.statistics, np.where(df > 0, np.maximum(raw, 0), np.nan)
    with np.errstate(all="ignore"):
        if test == "f":
            ratio = raw / df / along_rows(np.where(found.scale > 0, found.dispersion, np.nan))
            return ratio, scipy.special.fdtrc(df, along_rows(found.df_residual), ratio)
        statistic = raw if test == "wald" else raw / along_rows(found.scale) ** 2
        if test == "wald" and largest.has_own_degrees:
            p_value = scipy.special.fdtrc(df, along_rows(largest.degrees), statistic / df)
            return statistic / df if largest.covariance.vcov.is_design else statistic, p_value
        return statistic, scipy.special.chdtrc(df, statistic)


@dataclass(frozen=True)
class _Hypothesis:
    """A term, and those that are `absent` on both sides of its test."""

    key: TermKey
    absent: Terms

    @classmethod
    def of(cls, estimates: Estimates, kind: int, key: TermKey) -> "_Hypothesis":
        part, term = key
        terms = estimates.encoding.parts[part].terms
        wider = [k for k, other in enumerate(terms) if set(terms[term]) < set(other)]
        absent = {1: range(term + 1, len(terms)), 2: wider, 3: ()}[kind]
        shrunk = estimates.encoding.parts[part].shrunk
        return cls(key, frozenset((part, k) for k in absent if k not in shrunk))

    @property
    def null(self) -> Terms:
        return self.absent | {self.key}


def _columns(estimates: Estimates, terms: Terms) -> Array:
    return np.array([(part, name.term) in terms for part, name in estimates.names])


def _by_wald(
    estimates: Estimates, hypotheses: list[_Hypothesis], *, at_zero: bool
) -> list[_Change]:
    exists = (estimates.status != Status.ALIASED) & (estimates.status != Status.ABSENT)

    @cache
    def wald(terms: Terms) -> Array:
        marks = _columns(estimates, terms) & exists
        at = np.flatnonzero(np.atleast_2d(marks).any(axis=0))
        rows = (at[:, None] == np.arange(marks.shape[-1])) * marks[..., None, :] * 1.0
        rows = estimates.as_fitted(rows) if at_zero else rows
        return np.array([wald_statistic(estimates, rows), marks.sum(axis=-1)])

    return [_Change(*(wald(own.null) - wald(own.absent))) for own in hypotheses]


def _by_refitting(
    estimates: Estimates, problem: Problem, hypotheses: list[_Hypothesis], *, rao: bool, share: bool
) -> list[_Change]:
    parts = np.array([part for part, _ in estimates.names])

    @cache
    def without(terms: Terms) -> Solution:
        if not terms:
            return estimates.solution
        kept = ~_columns(estimates, terms)
        columns = [np.flatnonzero(kept[parts == k]) for k in range(len(problem.designs))]
        return submodel(problem if rao else problem.for_loss(), estimates.solution, columns)

    def change(smaller: Solution, larger: Solution) -> _Change:
        if rao:
            return _Change(
                score_statistic(problem.source, smaller, larger.predictors),
                larger.rank - smaller.rank,
            )
        return _Change(smaller.marginal_loss - larger.marginal_loss, larger.rank - smaller.rank)

    each(without, list({own.null for own in hypotheses}), parallel=share)
    return [change(without(own.null), without(own.absent)) for own in hypotheses]


def term_tests(
    estimates: Estimates, data: FitData | None, kind: int, test: str | None
) -> pl.DataFrame:
    check_choice("type", kind, (1, 2, 3))
    test, encoding = choose_test(test, estimates), estimates.encoding
    keys = list(
        dict.fromkeys((part, name.term) for part, name in estimates.names if name.term >= 0)
    )
    keys = [key for key in keys if key[1] not in encoding.parts[key[0]].shrunk]
    hypotheses = [_Hypothesis.of(estimates, kind, key) for key in keys]
    if kind == 3 and (aliased := estimates.status == Status.ALIASED).any():
        leave_alone(aliased.any(axis=-1))
        which = listing(estimates.names[k][1].name for k in np.flatnonzero(aliased))
        raise FitError(f"Type 3 tests are not defined with aliased terms ({which}). Use type=2.")
    # Coding matters only to the margins of interactions.
    has_margins = any(_Hypothesis.of(estimates, 2, key).absent for key in keys)
    sum_coded = kind == 3 and has_margins and bool(encoding.factors)
    if sum_coded and encoding.random:
        raise FitError("Type 3 tests of interactions are not supported with (1 | g). Use type=2.")
    at_zero = any(estimates.centring_reaches(_columns(estimates, own.null)) for own in hypotheses)
    leave_alone(np.full(estimates.groups, sum_coded or test == "rao"))
    if test == "wald" and not sum_coded:
        changes = _by_wald(estimates, hypotheses, at_zero=at_zero)
    elif data is None:
        raise FitError("This test refits the model, and a loaded fit has no data. Try test='wald'.")
    else:
        data = data.uncentred() if at_zero and isinstance(data, Dataset) else data
        problem, share = problem_of(data, data.source(), sum_coded=sum_coded), False
        if isinstance(data, Dataset):
            share = bool(data.held) and data.n_cells in _FEW_BLOCKS
            if sum_coded or at_zero:
                vcov = estimates.covariance.vcov if test == "wald" else ModelBased()
                estimates = recoded(estimates, data, problem, vcov)
        changes = (
            _by_wald(estimates, hypotheses, at_zero=False)
            if test == "wald"
            else _by_refitting(estimates, problem, hypotheses, rao=test == "rao", share=share)
        )
    raw, df = np.moveaxis(np.array(changes, float).reshape(len(keys), 2, *estimates.groups), 0, -1)
    statistic, p_value = tested(test, raw, df, estimates)
    parts = estimates.spec.family.parts
    labels = output(
        **(
            {"component": [parts[part] for part, _ in keys]}
            if estimates.spec.family.has_components
            else {}
        ),
        term=[encoding.term_name(*key) for key in keys],
    )
    numbers = {"df": df, "statistic": statistic, "p_value": p_value}
    names = pl.Series("test", [test] * df.size, pl.String)
    tests = flattened(labels.get_columns(), np.ones(df.shape, bool), numbers, names)
    if estimates.covariance.vcov.is_design:
        tests = tests.with_columns(
            output_series("df_denominator", np.full(len(keys), estimates.degrees))
        )
    if not encoding.has_smooths:
        return tests
    curves = smooths(estimates).select(
        "term", "statistic", "p_value", df="test_df", test=pl.lit("wald")
    )
    if np.isfinite(estimates.degrees) and not estimates.covariance.vcov.is_design:  # Not as F.
        curves = curves.with_columns(pl.col("statistic") * pl.col("df"))
    return pl.concat([tests, curves], how="diagonal_relaxed")
