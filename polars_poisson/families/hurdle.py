"""Hurdle models: a logistic regression of the zeros, and truncated counts for the other rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup, leave_alone
from polars_poisson.families.counts import Counts, Pieces
from polars_poisson.families.modified import RUN_OFF, TwoPart, WithTheta, with_zero_part
from polars_poisson.families.special import logistic
from polars_poisson.families.truncated import Truncated, truncated
from polars_poisson.families.zero_inflated import EventRows
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.objective import NO_CURVATURE
from polars_poisson.solver.rank import Rows, span
from polars_poisson.solver.solution import Predictor


@dataclass(frozen=True, eq=False)
class Hurdle(TwoPart, Truncated):
    """The second predictor is the log odds of a zero."""

    name, title = "hurdle", "Hurdle Poisson regression"
    parts: ClassVar[tuple[str, ...]] = ("count", "zero")
    least_count, has_leverage = 0, False
    remedies: ClassVar[tuple[str, ...]] = ("hurdle_negbin",)
    drift_message = (
        "The likelihood has no maximum, as where a level has only zeros, no zeros or no count "
        "above 1, so {names} cannot be estimated."
    )

    def modified(
        self, block: Block, etas: Sequence[Array], counts: Counts, own: Pieces
    ) -> tuple[Pieces, Array]:
        (own, positive), is_zero = truncated(counts, own), block.y == 0
        zero, cost = logistic(etas[1])

        def passed(values: Sequence[Array]) -> tuple[Array, ...]:
            return tuple(np.where(is_zero, 0.0, value) for value in values)

        own = Pieces(own.loss, passed(own.scores), passed(own.curvatures))
        loss, apart = (
            2 * cost + np.where(is_zero, -2 * etas[1], own.loss),
            [NO_CURVATURE] * len(own.scores),
        )
        return with_zero_part(own, loss, is_zero - zero, apart, zero * (1 - zero)), (
            1 - zero
        ) / positive

    def positive_share(self, etas: Sequence[Array], counts: Counts) -> Array:
        return np.asarray(super().positive_share(etas, counts) * scipy.special.expit(-etas[1]))

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        """Where zeros are certain, it does not matter that the counts are unknown."""
        return np.where(np.isnan(etas[0]) & (etas[1] > RUN_OFF), 0.0, super().mean(etas, exposure))

    def log_mean_slopes(
        self, etas: Sequence[Array], exposure: Array | None
    ) -> tuple[Array | None, ...]:
        by_mean, *by_theta = super().log_mean_slopes(etas, exposure)
        return by_mean, -scipy.special.expit(etas[1]), *by_theta

    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        (second, fourth), passing = (
            super().score_cumulants(etas, exposure),
            scipy.special.expit(-etas[1]),
        )
        return passing * second, passing * (fourth + 3 * second**2 * (1 - passing))

    def objection(self, response: str, zeros: PerGroup) -> tuple[PerGroup, str]:
        return (
            zeros == 0,
            f"{response} has no zeros, so there is no hurdle. Use family='truncated' or "
            "'truncated_negbin'.",
        )

    def first_start(self, problem: Problem, predictors: Sequence[Predictor]) -> list[Predictor]:
        events = replace(
            problem, source=EventRows(problem.source), mean=np.maximum(problem.mean, 2)
        )
        return super().first_start(events, [_on_events(problem, predictors[0]), *predictors[1:]])


def _on_events(problem: Problem, count: Predictor) -> Predictor:
    """Zeros say nothing of the count part, so what only they would determine has no estimate."""
    if problem.is_stacked:
        leave_alone(count.separated.any(axis=-1))
        return replace(count, directions=(), limit_probe=None)
    columns = np.union1d(count.free, np.flatnonzero(count.separated))
    found = span(problem.source, count.design, columns, Rows(events=True))
    separated = found.design.marks(found.touched)
    return replace(
        count,
        design=found.design,
        free=found.free,
        separated=separated,
        directions=(),
        limit_probe=found.probe,
    )


@dataclass(frozen=True, eq=False)
class HurdleNegbin(WithTheta, Hurdle):
    name, title = "hurdle_negbin", "Hurdle negative binomial regression"
    parts = ("count", "zero", "theta")
    twin, at_boundary = Hurdle(), Hurdle.name
