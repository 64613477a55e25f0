"""The one fitting loop. Positions may have a leading axis of groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.group_axis import PerGroup, along_rows

MAX_ITERATIONS = 100
MAX_HALVINGS = 40

# Shares of the loss: what a converged step may still promise, and what rounding can add to it.
_SETTLED_LOSS, _LOSS_NOISE = 1e-9, 1e-12
# A change of a linear predictor that is lost in rounding, and one below which a step that has
# stopped shrinking is rounding error too.
_NO_CHANGE, _STALLED_CHANGE = 1e-12, 1e-5
# The square of rounding error in a score, per unit of curvature.
_NO_DECREMENT = 1e-27
# Below this change the loss is quadratic, so the step's promise leaves an error of about the
# promise times the change. That must be this share of the loss.
_QUADRATIC_CHANGE, _LOSS_ERROR = 1e-2, 1e-13
# At a boundary, steps stay long or the information is singular, and yet nothing is gained.
_DRIFTING_CHANGE, _SINGULAR_PIVOT, _NO_GAIN = 0.1, 1e-12, 1e-10
# A pivot below this shows a saddle.
_SADDLE_PIVOT = -1e-9
# So short a step cannot overshoot, and its gain may be lost in rounding.
_SHORT_CHANGE = 1e-3
# A wild step is cut to about this change, though by no more than a factor of 8 at a time.
_SAFE_CHANGE = 5


@dataclass(frozen=True)
class Point:
    """The likelihood at one position, and the Newton step from there."""

    loss: PerGroup
    step: Array
    decrement: PerGroup = np.inf  # The fall in loss that the step promises.
    change: PerGroup = np.inf  # About the most that the step moves any row's linear predictor.
    weight: PerGroup = 0.0  # The total curvature, which sets the size of rounding error.
    pivot: PerGroup = 1.0
    pearson: PerGroup = np.nan
    information: Any = None  # In the form that the system gives it.
    is_exact: bool = True  # Whether the information is from this very position.
    slack: float = 1.0  # How many times nearer to the maximum the information is than this point.
    halt: bool = False  # The caller must restate the problem before going on.


Evaluate = Callable[[Array, PerGroup], Point]
"""Gives the `Point` at a position. It may skip the step where the loss is above a ceiling."""


@dataclass(frozen=True)
class Precision:
    """When to stop. Never on the loss alone: it also stalls where there is no maximum."""

    change: float
    loss_only: bool = False
    accept_boundary: bool = False
    rough: bool = False  # The loss is wanted to a few digits, and the last step gives them.

    def reached(self, point: Point, previous: PerGroup) -> PerGroup:
        change, loss = point.change / point.slack, abs(point.loss)
        decrement = point.decrement / point.slack**2
        is_settled = self.rough | (decrement <= _SETTLED_LOSS * loss) | (change < _NO_CHANGE)
        done = (change < self.change) & is_settled
        done |= (point.change < _STALLED_CHANGE) & (point.change > previous / 2)
        done |= decrement <= _NO_DECREMENT * point.weight
        done &= point.is_exact or self.rough
        if self.loss_only:
            is_quadratic = point.change < _QUADRATIC_CHANGE
            done |= is_quadratic & (point.decrement * point.change <= _LOSS_ERROR * loss)
        if self.accept_boundary:
            drifts = (point.change > _DRIFTING_CHANGE) | (point.pivot < _SINGULAR_PIVOT)
            done |= (
                (point.decrement <= _NO_GAIN + _LOSS_NOISE * loss)
                & drifts
                & (point.pivot > _SADDLE_PIVOT)
            )
        return done


# For a sample, whose own error is larger; and for a start, or one point of a profile.
PILOT, ROUGH_LOSS = Precision(3e-2, rough=True), Precision(0.1, rough=True)


class Ascent(NamedTuple):
    position: Array
    point: Point
    converged: PerGroup
    iterations: PerGroup


@np.errstate(all="ignore")
def maximise(
    evaluate: Evaluate, position: Array, precision: Precision, limit: int = MAX_ITERATIONS
) -> Ascent:
    """Newton's method with step halving. A converged position includes its last, tiny, step."""
    point = evaluate(position, np.inf)
    iterations = np.ones(position.shape[:-1], int)
    converged = np.asarray(precision.reached(point, np.inf))
    active = ~converged & np.isfinite(point.change)
    while active.any() and not point.halt and iterations.max() < limit:
        fraction, step = np.where(active, 1.0, 0.0), np.where(along_rows(active), point.step, 0.0)
        for halvings in range(MAX_HALVINGS + 1):
            is_short = fraction * point.change < _SHORT_CHANGE
            ceiling = np.where(
                is_short, np.finfo(float).max, point.loss + _LOSS_NOISE * abs(point.loss)
            )
            trial = evaluate(position + along_rows(fraction) * step, ceiling)
            if not (worse := active & ~(trial.loss <= ceiling)).any():
                break
            cut = np.clip(_SAFE_CHANGE / point.change, fraction / 8, fraction / 2)
            if halvings == MAX_HALVINGS - 1:  # These groups are stuck, and stay where they are.
                active, cut = active & ~worse, 0.0
            fraction = np.where(worse, cut, fraction)
        position, iterations = position + along_rows(fraction) * step, iterations + active
        converged = converged | (active & precision.reached(trial, point.change))
        point, active = trial, active & ~converged & np.isfinite(trial.change)
    last_step = np.where(along_rows(converged & (point.change < _DRIFTING_CHANGE)), point.step, 0.0)
    return Ascent(position + last_step, point, converged[()], iterations[()])
