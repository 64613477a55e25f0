"""Counts that cannot be zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import along_rows
from polars_poisson.families.counts import Counts, Pieces
from polars_poisson.families.modified import RUN_OFF, Modified, WithTheta, central_moments
from polars_poisson.families.poisson import POISSON
from polars_poisson.solver.climbing import Problem, climb_cold
from polars_poisson.solver.newton import ROUGH_LOSS
from polars_poisson.solver.solution import Predictor


def _of_zero(counts: Counts, with_theta: bool) -> tuple[Array, Pieces]:
    """The probability of more than zero, and the pieces of a zero."""
    mean, theta, log_zero = counts.mean, counts.theta, counts.log_zero
    if not with_theta:
        return -np.expm1(log_zero), Pieces(-2 * log_zero, (-mean,), (mean,))
    share = mean / (theta + mean)
    by_theta, kept = theta * share + log_zero, theta * share * (1 - share)
    curvatures = kept, theta * share**2, -by_theta - theta * share**2
    return -np.expm1(log_zero), Pieces(-2 * log_zero, (-theta * share, by_theta), curvatures)


def truncated(counts: Counts, own: Pieces) -> tuple[Pieces, Array]:
    """The pieces given that the count is not zero, and the probability of that."""
    positive, zero = _of_zero(counts, len(own.scores) > 1)
    shares = [score / positive for score in zero.scores]
    none, pairs = 1 - positive, combinations_with_replacement(shares, 2)
    scores = tuple(score + none * share for score, share in zip(own.scores, shares, strict=True))
    curvatures = tuple(
        whole + none * (of_zero / positive - a * b)
        for whole, of_zero, (a, b) in zip(own.curvatures, zero.curvatures, pairs, strict=True)
    )
    return Pieces(own.loss + 2 * np.log(positive), scores, curvatures), positive


@dataclass(frozen=True, eq=False)
class Truncated(Modified):
    name, title = "truncated", "Zero-truncated Poisson regression"
    least_count, has_leverage, is_proportional = 1, True, False
    remedies: ClassVar[tuple[str, ...]] = ("truncated_negbin",)
    drift_message = (
        "The likelihood has no maximum, as where all counts of a level are 1, "
        "so {names} cannot be estimated."
    )

    def modified(
        self, block: Block, etas: Sequence[Array], counts: Counts, own: Pieces
    ) -> tuple[Pieces, Array]:
        pieces, positive = truncated(counts, own)
        return pieces, 1 / positive

    def positive_share(self, etas: Sequence[Array], counts: Counts) -> Array:
        return np.asarray(-1 / np.expm1(counts.log_zero))

    def log_mean_slopes(
        self, etas: Sequence[Array], exposure: Array | None
    ) -> tuple[Array | None, ...]:
        positive, zero = _of_zero(self.counts(etas, exposure), "theta" in self.parts)
        by_mean, *by_theta = (score * (1 - positive) / positive for score in zero.scores)
        return 1 + by_mean, *by_theta

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        counts = self.counts(etas, exposure)
        none, positive = np.exp(counts.log_zero), -np.expm1(counts.log_zero)
        # About the mean of all counts, from which truncation shifts it.
        second, third, fourth = (
            (moment - none * (-counts.mean) ** power) / positive
            for power, moment in enumerate(central_moments(counts), 2)
        )
        shift, size = counts.mean * none / positive, 1 / (1 + counts.mean / counts.theta)
        fourth += -4 * shift * third + 6 * shift**2 * second - 3 * shift**4
        second -= shift**2
        return second * size**2, (fourth - 3 * second**2) * size**4

    def has_run_off(
        self, predictors: Sequence[Predictor], etas: Sequence[Array], exposure: Array | None
    ) -> Array:
        counts = self.counts(etas, exposure)
        is_certain = counts.mean * (1 + 1 / counts.theta) < np.exp(-RUN_OFF)
        return np.asarray(along_rows(predictors[0].separated.any(axis=-1)) & is_certain)

    def first_start(self, problem: Problem, predictors: Sequence[Predictor]) -> list[Predictor]:
        poisson = climb_cold(replace(problem, precision=ROUGH_LOSS), POISSON, predictors[0])
        return [poisson.count, *predictors[1:]]


@dataclass(frozen=True, eq=False)
class TruncatedNegbin(WithTheta, Truncated):
    name, title = "truncated_negbin", "Zero-truncated negative binomial regression"
    parts, has_leverage = ("count", "theta"), False
    twin, at_boundary = Truncated(), Truncated.name
