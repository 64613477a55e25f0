"""The one fitting loop. Positions may have a leading axis of independent problems."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array

MAX_ITERATIONS = 100
MAX_HALVINGS = 40


@dataclass(frozen=True)
class Point:
    """The likelihood at one position, and the Newton step from there."""

    loss: Any
    step: Array
    decrement: Any = np.inf  # The fall in loss that the step promises.
    change: Any = np.inf  # About the most that the step moves any row's linear predictor.
    weight: Any = 0.0  # The total curvature, which sets the size of rounding error.
    pivot: Any = 1.0
    pearson: Any = np.nan
    information: Any = None
    is_exact: bool = True  # Whether the information is from this very position.
    halt: bool = False  # The caller must restate the problem before going on.


Evaluate = Callable[[Array, Any], Point]
"""Gives the `Point` at a position. It may skip the step where the loss is above a ceiling."""


@dataclass(frozen=True)
class Precision:
    """When to stop. Never on the loss alone: it also stalls where there is no maximum."""

    change: float
    loss_only: bool = False
    accept_boundary: bool = False
    rough: bool = False  # The loss is wanted to a few digits, and the last step gives them.

    def reached(self, point: Point, previous: Any) -> Any:
        change, decrement = point.change, point.decrement
        done = (change < self.change) & ((decrement <= 1e-9 * point.loss) | (change < 1e-12))
        # Steps that have stopped shrinking, or promise nothing, are rounding error.
        done |= (change < 1e-5) & (change > previous / 2)
        done |= decrement <= 1e-27 * point.weight
        done &= point.is_exact
        if self.rough:
            done |= change < self.change
        if self.loss_only:
            done |= (change < 1e-2) & (decrement * change <= 1e-13 * point.loss)
        if self.accept_boundary:
            drifting = (change > 0.1) | (point.pivot < 1e-12)
            done |= (decrement <= 1e-10 + 1e-12 * point.loss) & drifting & (point.pivot > -1e-9)
        return done


class Ascent(NamedTuple):
    position: Array
    point: Point
    converged: Any
    iterations: Any


def maximise(
    evaluate: Evaluate, position: Array, precision: Precision, limit: int = MAX_ITERATIONS
) -> Ascent:
    """Newton's method with step halving. A converged position includes its last, tiny, step."""
    point = evaluate(position, np.inf)
    iterations = np.ones(position.shape[:-1], int)
    converged = precision.reached(point, np.inf)
    active = ~np.asarray(converged) & np.isfinite(point.change)
    while active.any() and not point.halt and iterations.max() < limit:
        fraction = np.where(active, 1.0, 0.0)
        step = np.where(active[..., None], point.step, 0.0)
        for _ in range(MAX_HALVINGS):
            # So short a step cannot overshoot, and its gain may be lost in rounding.
            short = fraction * point.change < 1e-3
            ceiling = np.where(short, np.finfo(float).max, point.loss + 1e-12 * abs(point.loss))
            trial = evaluate(position + fraction[..., None] * step, ceiling)
            worse = active & ~(trial.loss <= ceiling)
            if not worse.any():
                break
            # A wild step is cut harder, though not at once to a size that may be far too timid.
            cut = np.clip(5 / point.change, fraction / 8, fraction / 2)
            fraction = np.where(worse, cut, fraction)
        else:
            break
        position, iterations = position + fraction[..., None] * step, iterations + active
        converged = converged | (active & precision.reached(trial, point.change))
        point, active = trial, active & ~converged & np.isfinite(trial.change)
    last_step = np.where(np.asarray(converged & (point.change < 0.1))[..., None], point.step, 0.0)
    return Ascent(position + last_step, point, converged, iterations)
