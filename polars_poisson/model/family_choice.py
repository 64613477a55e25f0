"""Which family the counts call for, from quick fits with a model's means as their predictor."""

from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, or_ones
from polars_poisson.core.blocks import Block
from polars_poisson.core.errors import PoissonError
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.sources import InMemory
from polars_poisson.families import FAMILIES
from polars_poisson.families.base import Family
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.estimation import Settings, estimate
from polars_poisson.model.options import ModelOptions
from polars_poisson.solver.solution import Solution

_ROWS = 5_000
# Zeros are amiss if they are off by this many standard deviations, and by this share.
_ZERO_SCORE, _ZERO_SHARE = 2.8, 0.05
# Another family is named only if it gains this much in BIC.
_CLEAR_GAIN = 10.0


def _counts_and_means(solution: Solution, block: Block) -> list[Array]:
    etas, family = solution.evaluate(block).etas, solution.family
    zero = family.probability(np.zeros(1), etas, block.exposure)
    return [
        np.array(
            [block.y, family.mean(etas, block.exposure), zero, or_ones(block.freq, block.y)], float
        )
    ]


def _bic(rows: pl.DataFrame, family: Family) -> float:
    options = ModelOptions(
        "y ~ m", freq="n", family=family.name, zero="~ m" if family.has_components else None
    )
    source = InMemory(rows)
    with suppress(PoissonError):
        return float(
            estimate(source, options.spec(source), Settings(options.errors(), np.inf))[
                0
            ].statistics.bic
        )
    return np.inf


def called_for(estimates: Estimates, dataset: Dataset, *, is_doubted: bool) -> str | None:
    """None unless the errors or the zeros are in doubt, and another family does better."""
    spec, solution = estimates.spec, estimates.solution
    if (
        spec.is_table
        or "weights" in spec.measures
        or not spec.family.has_likelihood
        or spec.penalty
    ):
        return None
    parts = dataset.some_rows(_ROWS).reduce(partial(_counts_and_means, solution))
    y, mean, zero, n = (found := np.hstack(parts))[:, found[1] > 0]
    gap, expected = abs(n @ ((y == 0) - zero)), n @ zero
    is_amiss = (
        gap > _ZERO_SCORE * np.sqrt(n @ (zero * (1 - zero)) + 1) and gap > _ZERO_SHARE * expected
    )
    if not (is_doubted or is_amiss) or y.max(initial=0) < 2:
        return None
    rows, is_plain = (
        pl.DataFrame({"y": y, "m": np.log(mean), "n": n}),
        not (spec.is_shrunk or spec.formula.parts[0].absorbed),
    )
    candidates = [
        own
        for own in FAMILIES.values()
        if own.has_likelihood
        and y.min() >= own.least_count >= spec.family.least_count
        and (is_plain or not own.modifies_zero)
        and (own.least_count == spec.family.least_count or is_amiss)
    ]
    scores = {own.name: _bic(rows, own) for own in candidates}
    best = min(scores, key=scores.__getitem__)
    return best if scores[best] < scores[spec.family.name] - _CLEAR_GAIN else None
