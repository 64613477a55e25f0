"""Errors that allow for autocorrelation: Newey and West's, or Driscoll and Kraay's for a panel."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import UsageError
from polars_poisson.data.measures import Measure, measure_columns, measure_name
from polars_poisson.data.stacks import FitData
from polars_poisson.data.steps import steps_of
from polars_poisson.inference.covariance.clusters import FEWEST_CLUSTERS
from polars_poisson.inference.covariance.keyed_scores import keyed_scores, one_at_a_time
from polars_poisson.inference.covariance.sandwich import Meat, Sandwich
from polars_poisson.solver.solution import Solution

MAX_LAGS = 10_000


def check_lags(lags: object) -> None:
    if lags is not None and not (isinstance(lags, Integral) and 0 <= int(lags) <= MAX_LAGS):
        raise UsageError(f"lags={lags!r} must be a whole number from 0 to {MAX_LAGS:,}.")


def _bartlett(steps: Array, scores: Array, lags: int) -> Array:
    """The sum of ss' over all pairs of times, each weighted by 1 - lag / (lags + 1).

    That weight is the share of the windows of lags + 1 steps around one time that hold the other.
    So it is a sum over windows, whose totals change only where a time enters or leaves.
    """
    edges = np.r_[steps, steps + lags + 1]
    order = np.argsort(edges, kind="stable")
    totals = np.vstack([scores, -scores])[order].cumsum(axis=0)[:-1]
    totals *= np.sqrt(np.diff(edges[order]) / (lags + 1))[:, None]
    return np.asarray(totals.T @ totals)


@dataclass(frozen=True, eq=False)
class HAC:
    """For `vcov=`: errors that allow for autocorrelation, in one series or in a panel.

    Parameters
    ----------
    time
        Numbers or dates, in any order. A lag is one step of them, and a missing time is a gap.
    lags
        By default floor(4 (T / 100)^(2/9)), for T times.
    """

    time: Measure
    lags: int | None = None

    def __post_init__(self) -> None:
        check_lags(self.lags)
        if not measure_columns(self.time):
            raise UsageError("HAC needs the column that holds the time.")


@dataclass(frozen=True)
class Autocorrelated(Sandwich):
    """It counts the times and the lags. A loaded one knows only what it is `about`."""

    kind: str = "HAC"
    options: HAC | None = field(default=None, compare=False)

    @classmethod
    def of(cls, options: HAC) -> "Autocorrelated":
        return cls(about=measure_name(options.time), options=options)

    @property
    def label(self) -> str:
        return f"HAC({self.about})"

    def columns(self, schema: Collection[str]) -> tuple[str, ...]:
        return tuple(measure_columns(self.options.time) if self.options else ())

    def describe(self, counts: Array) -> str:
        return f"HAC errors over {counts[0]:,.0f} times of {self.about}, with {counts[1]:,.0f} lags"

    def why_undefined(self, counts: Array) -> str:
        if counts[0] >= FEWEST_CLUSTERS:
            return super().why_undefined(counts)
        return (
            f"{self.about!r} has only {counts[0]:.0f} times, and errors need {FEWEST_CLUSTERS}. "
            "The robust variance is undefined"
        )

    def meat(self, solution: Solution, data: FitData) -> Meat:
        assert self.options
        times, scores = keyed_scores(solution, one_at_a_time(data), [self.options.time])
        steps, lags = steps_of(times.to_series(), self.about), self.options.lags
        if lags and lags > (span := np.ptp(steps)):
            raise UsageError(f"lags={lags} is more than the {span:,.0f} steps of {self.about!r}.")
        lags = int(4 * (len(steps) / 100) ** (2 / 9)) if lags is None else lags
        meat = _bartlett(steps, scores, lags) * (1 if len(steps) >= FEWEST_CLUSTERS else np.nan)
        return Meat(meat, None, np.array([len(steps), lags], float))
