"""What every family is asked, with the answers that most give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.families.counts import POISSON_THETA, Counts
from polars_poisson.families.special import count_mean
from polars_poisson.solver.climbing import Problem, Refit, climb
from polars_poisson.solver.objective import CurvatureSlopes, RowModel
from polars_poisson.solver.solution import Predictor, Solution


@dataclass(frozen=True, eq=False)
class Family(RowModel, ABC):
    """A model of each row's count, given a linear predictor for each of its `parts`.

    The registry holds each family unfitted. A `Solution` holds it with any `theta` filled in.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    # A part named "theta" is a constant, which tables leave out.
    parts: ClassVar[tuple[str, ...]] = ("count",)
    # The formula of a zero part that is not given. None stands for the count part's terms.
    default_zero: ClassVar[str | None] = None
    whole_counts: ClassVar[bool] = True
    least_count: ClassVar[int] = 0
    has_leverage: ClassVar[bool] = True
    # Whether a row's own distribution is not one that a mean and a variance can stand for.
    modifies_zero: ClassVar[bool] = False
    # Whether the totals of a cell say all that its rows say about the coefficients.
    sums_suffice: ClassVar[bool] = False
    takes_absorbed: ClassVar[bool] = False
    takes_shrinkage: ClassVar[bool] = False
    # Without a likelihood, the errors are scaled by Pearson's dispersion, and tests use t and F.
    has_likelihood: ClassVar[bool] = True
    has_deviance: ClassVar[bool] = True
    # Whether the variance is known, so that it can be tested.
    fixes_variance: ClassVar[bool] = False
    extra_parameters: ClassVar[int] = 0
    # The family that this one is when its extra parameter is at its boundary.
    at_boundary: ClassVar[str | None] = None
    # The families to try when the counts vary more than this one allows.
    remedies: ClassVar[tuple[str, ...]] = ()
    # Whether a rate is the same at any exposure.
    is_proportional: ClassVar[bool] = True
    # Why the named coefficients have no estimate, if they drift without separation.
    drift_message: ClassVar[str] = "{names} cannot be estimated."

    per_group: ClassVar[tuple[str, ...]] = ()

    @property
    def has_components(self) -> bool:
        return "zero" in self.parts

    @property
    def theta(self) -> PerGroup:
        return np.nan

    def with_theta(self, theta: PerGroup) -> "Family":
        return self

    @abstractmethod
    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        """The highest maximum over the free columns of these predictors."""

    @abstractmethod
    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        """The same, from predictors that are near it."""

    def variance(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        return self.counts(etas, exposure).variance

    @abstractmethod
    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array: ...

    @abstractmethod
    def score_cumulants(self, etas: Sequence[Array], exposure: Array | None) -> tuple[Array, Array]:
        """The variance and fourth cumulant of a row's score by the first predictor."""

    def unit_deviance(self, y: Array, mean: Array) -> Array:
        return np.full(mean.shape, np.nan)

    def null_deviance(self, problem: Problem, constant: Predictor, poisson: PerGroup) -> PerGroup:
        """The deviance of the `constant` predictor, given what it is under the Poisson."""
        return poisson if self.has_deviance else np.nan * poisson

    def for_profile(self) -> "Family":
        """With any parameter held that is none of the `parts`."""
        return self

    def near(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        """The nearest maximum."""
        return climb(problem, self, predictors)

    def to_start_from(self) -> "Family":
        """The family to fit first, while a parameter of this one is unknown."""
        return self

    def with_effects(self, problem: Problem, refit: Refit) -> Solution | None:
        """Beside absorbed factors, the fit of a parameter that is none of the `parts`, if any."""
        return None

    def counts(self, etas: Sequence[Array], exposure: Array | None) -> Counts:
        """The distribution before any change to its zeros."""
        theta = along_rows(np.nan_to_num(self.theta, nan=POISSON_THETA, posinf=POISSON_THETA))
        return Counts(count_mean(etas[0], exposure), theta)

    def positive_share(self, etas: Sequence[Array], counts: Counts) -> Array:
        """The probability of each count above zero, as a multiple of that in `counts`."""
        return np.ones(counts.mean.shape)

    def observed(self) -> RowModel:
        """The full loss and the observed curvature, with log theta as a second predictor if any."""
        return self

    def curvature_slopes(self, block: Block, eta: Array) -> CurvatureSlopes:
        """Needed by a family that `takes_shrinkage`."""
        raise NotImplementedError

    def moved_terms(self, block: Block, eta: Array, moves: Array) -> tuple[Array, Array]:
        """For each column of moves of a lone predictor, the rise in loss and the rows' scores."""
        moved = self.terms(block, [eta + moves.T])
        return moved.loss - self.terms(block, [eta]).loss, moved.scores[0].T

    def scores(self, block: Block, etas: Sequence[Array]) -> tuple[Array, ...]:
        return self.terms(block, etas).scores

    def curvature(self, block: Block, etas: Sequence[Array]) -> Array:
        """The working weight of the first predictor."""
        return self.terms(block, etas).curvatures[0]

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        return count_mean(etas[0], exposure)

    def log_mean_slopes(
        self, etas: Sequence[Array], exposure: Array | None
    ) -> tuple[Array | None, ...]:
        """The derivative of the log mean by each predictor. None stands for one."""
        return (None,)

    def has_run_off(
        self, predictors: Sequence[Predictor], etas: Sequence[Array], exposure: Array | None
    ) -> Array | bool:
        """Which rows have a mean that only a drifting coefficient keeps from its least value."""
        return False

    def objection(self, response: str, zeros: PerGroup) -> tuple[PerGroup, str]:
        """Which groups, with so many zeros, cannot be fitted, and why."""
        return False, ""

    def notes(self) -> Iterator[tuple[PerGroup, str]]:
        """Sentences for a fit's message, each with the groups of which it is true."""
        yield from ()
