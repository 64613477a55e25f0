"""Tests between fits: whether they are on the same rows and nested, and by how much they differ."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Source, Term
from polars_poisson.core.columns import output
from polars_poisson.core.errors import DataError, FitError, FormulaError, listing
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.learning import MAX_COLUMNS
from polars_poisson.formula.encoding import Encoding
from polars_poisson.formula.terms import Part
from polars_poisson.inference.estimates import Estimates, Status, design_of
from polars_poisson.inference.refit import score_statistic
from polars_poisson.inference.same_rows import SAME_TOTAL, check_same_rows
from polars_poisson.inference.term_tests import choose_test, tested
from polars_poisson.inference.wald import wald_statistic
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.linalg import null_space
from polars_poisson.solver.systems.absorbed import dependent_columns

# A score statistic below this is rounding error.
_NO_SCORE = 1e-6

# A larger model can end this far above the deviance of one that it holds, and no further.
_WORSE_BY_ROUNDING = 0.01


class Candidate(NamedTuple):
    name: str
    estimates: Estimates
    dataset: Dataset


def _fixed_part(encoding: Encoding) -> Encoding:
    """Without the random factors."""
    if not encoding.random:
        return encoding
    part = encoding.parts[0]
    kept = [k for k in range(len(encoding.learnt)) if k not in encoding.random]
    terms = (term for k, term in enumerate(part.terms) if k not in part.shrunk)
    fixed = Part(tuple(tuple(map(kept.index, term)) for term in terms), part.intercept)
    return Encoding(tuple(encoding.learnt[k] for k in kept), (fixed,))


def _joint_encoding(small: Encoding, large: Encoding) -> Encoding:
    """Blocks that serve both. The smaller model comes first, so its own designs still apply."""
    small, large = _fixed_part(small), _fixed_part(large)
    shift = len(small.learnt)
    moved = (
        Part(
            tuple(tuple(i + shift for i in term) for term in part.terms),
            part.intercept,
            tuple(i + shift for i in part.absorbed),
        )
        for part in large.parts
    )
    return Encoding(small.learnt + large.learnt, (*small.parts, *moved))


def _embedding(
    source: Source, joint: Encoding, part: int, outer: int, names: tuple[str, str]
) -> Array:
    """The smaller model's columns as combinations of the larger one's, a row for each."""
    layout = design_of(joint, outer).layout
    terms = [
        replace(term, columns=term.columns + layout.width) for term in joint.design_terms(part)
    ]
    labels = [name.name for name in joint.coefficients(part)]
    shared = {joint.variables[i].source for i in joint.parts[outer].absorbed}
    for i in joint.parts[part].absorbed:
        if (item := joint.learnt[i]).variable.source not in shared:
            if item.size > MAX_COLUMNS:
                raise FitError(
                    f"The fits are not nested: {names[1]!r} does not absorb {item.variable.name!r}."
                )
            columns = np.arange(item.size) + layout.width + len(labels)
            terms.append(Term((joint.slots[i],), ("full",), (), columns))
            labels += [item.variable.name] * item.size
    both = Design(Layout([*layout.terms, *terms], joint.sizes, layout.absorbed))
    dependent, null = dependent_columns(source, both)
    if outside := [label for k, label in enumerate(labels, layout.width) if k not in dependent]:
        raise FitError(
            "The fits are not nested: "
            f"{names[1]!r} cannot express {listing(dict.fromkeys(outside))} of {names[0]!r}. "
            "Give the smaller model first, or rank them with compare()."
        )
    embedding: Array = -null[dependent >= layout.width, : layout.width]
    return embedding


def _difference(small: Candidate, large: Candidate, test: str) -> tuple[float, float]:
    """The change in loss, and the raw statistic of the test."""
    inner, outer = small.estimates, large.estimates
    own, other = small.dataset.first_pass.totals, large.dataset.first_pass.totals
    if not np.allclose(
        (own.exposure, own.y_log_exposure), (other.exposure, other.y_log_exposure), rtol=SAME_TOTAL
    ):
        raise FitError("The fits are not nested: their exposures or offsets differ.")
    joint = _joint_encoding(inner.encoding, outer.encoding)
    try:
        source = large.dataset.source(joint)
        parts = range(len(inner.encoding.parts))
        embeddings = [
            _embedding(source, joint, part, part + len(parts), (small.name, large.name))
            for part in parts
        ]
    except (FormulaError, DataError) as error:
        raise FitError(f"The fits are not on the same data. {error}") from None
    noise = _NO_SCORE * max(1.0, np.nan_to_num(inner.statistics.dispersion))
    is_plain = not inner.spec.is_shrunk
    if is_plain and score_statistic(source, inner.solution, inner.solution.predictors) > noise:
        raise FitError(
            "The fits are not on the same rows: "
            f"{small.name!r} does not fit the data of {large.name!r}."
        )
    change = inner.reported.deviance - outer.reported.deviance
    if inner.spec.family.has_likelihood and outer.spec.family.has_likelihood:
        change = 2 * (outer.reported.log_lik - inner.reported.log_lik)
    if test == "rao":
        wider = [
            replace(
                p,
                design=replace(
                    p.design, layout=design_of(joint, len(inner.encoding.parts) + k).layout
                ),
            )
            for k, p in enumerate(outer.solution.predictors)
        ]
        return change, score_statistic(source, inner.solution, wider)
    if test != "wald":
        return change, change
    testable = np.isin(outer.status, (Status.OK, Status.SEPARATED))
    free_rows = null_space(scipy.linalg.block_diag(*embeddings)[:, testable])
    if len(free_rows) != outer.solution.rank - inner.solution.rank:
        raise FitError("A Wald test cannot test absorbed factors. Use test='lr'.")
    rows = np.zeros((len(free_rows), len(testable)))
    rows[:, testable] = free_rows
    return change, wald_statistic(outer, rows)


def _adds_theta(small: Candidate, large: Candidate, test: str) -> bool:
    inner, outer = small.estimates.spec.family, large.estimates.spec.family
    if outer.at_boundary == inner.name and test == "lr":
        return True
    if inner.name != outer.name and not (inner.sums_suffice and outer.sums_suffice):
        raise FitError(
            f"There is no {test} test of family {inner.name!r} against {outer.name!r}. Across "
            "families, only one against its negative binomial twin has a likelihood-ratio test; "
            "rank others with compare()."
        )
    return False


def _added_variances(small: Candidate, large: Candidate) -> int:
    inner, outer = (
        {
            frozenset(v.columns) if v.source.kind == "chain" else v.source.text: v.name
            for v in own.estimates.encoding.variables
            if v.effect == "random"
        }
        for own in (small, large)
    )
    if missing := [name for key, name in inner.items() if key not in outer]:
        raise FitError(
            f"The fits are not nested: {large.name!r} lacks (1 | {missing[0]}). "
            "Give the smaller model first, or rank them with compare()."
        )
    return len(outer) - len(inner)


def _choose_test(fits: Sequence[Candidate], test: str | None) -> str:
    specs = [fit.estimates.spec for fit in fits]
    if any(spec.formula.has_smooths or spec.penalty for spec in specs):
        raise FitError(
            "There is no valid test between fits with s() or penalty=, whose shrinkage is chosen "
            "from the data. Test terms with fit.anova(), or rank the fits with compare()."
        )
    if not any(spec.is_shrunk for spec in specs):
        return choose_test(test, fits[-1].estimates)
    if test not in (None, "lr") or not all(spec.family.has_likelihood for spec in specs):
        raise FitError("Fits with random intercepts are compared by their likelihood: test='lr'.")
    return "lr"


def nested_tests(fits: Sequence[Candidate], test: str | None) -> pl.DataFrame:
    largest = fits[-1].estimates
    test = _choose_test(fits, test)
    rows = [(np.nan, np.nan, np.nan, 0)]
    for small, large in pairwise(fits):
        check_same_rows((small.name, small.dataset.passes), (large.name, large.dataset.passes))
        at_boundary = _adds_theta(small, large, test) + _added_variances(small, large)
        df = large.estimates.statistics.rank - small.estimates.statistics.rank + at_boundary
        rows.append((df, *_difference(small, large, test), at_boundary))
        if small.estimates.spec.formula.has_random and rows[-1][1] < -_WORSE_BY_ROUNDING:
            raise FitError(
                f"The fits are not nested: {large.name!r} is less likely than {small.name!r}. "
                "Their random factors must hold the same values."
            )
    df, change, raw, boundary = np.array(rows, float).T
    statistic, p_value = tested(test, raw, df, largest)
    # Half the time, an added theta or variance is at its boundary and changes nothing. With several
    # of them the p-value is an upper bound.
    without_theta = np.where(df > 1, scipy.special.chdtrc(df - 1, statistic), 0)
    return output(
        model=[fit.name for fit in fits],
        df_residual=np.array([fit.estimates.statistics.df_residual for fit in fits]),
        deviance=np.array([fit.estimates.reported.deviance for fit in fits]),
        df=df,
        deviance_change=change,
        statistic=statistic,
        p_value=np.where(boundary > 0, (p_value + without_theta) / 2, p_value),
        test=[test] * len(fits),
    )
