"""What the families share that give zero another probability than their counts would.

Each count above zero keeps its probability but for one factor, the `positive_share`. Moments and
probabilities follow from that.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array, floats, total
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup, along_rows, chosen
from polars_poisson.families.base import Family
from polars_poisson.families.counts import POISSON_THETA, Counts, Pieces, poisson_pieces
from polars_poisson.families.negbin import NegativeBinomial
from polars_poisson.families.special import HUGE, TINY, positive_mean
from polars_poisson.families.theta import negbin_pieces
from polars_poisson.solver.climbing import Problem, climb
from polars_poisson.solver.objective import RowTerms
from polars_poisson.solver.solution import Predictor, Solution, free_slices

# A gain in loss below this is within the precision of a fit at its boundary.
_TIE = 1e-6
# A coefficient is adrift if its last step, or its error, could move a row by more than these.
_DRIFTING_STEP, _DRIFTING_ERROR = 0.1, 1e5
# Beyond these log odds, or this log mean, a part that is at its boundary has run off.
RUN_OFF = 12.0
_FIRST_THETA, _OTHER_THETAS = 2.0, (0.3, 20.0)
# Large data with a theta below the first is plainly not Poisson. Below the second, theta is 0.
_PLAIN_THETA, _NO_THETA = 1e3, 1e-5
_HELD = 1e30


@dataclass(frozen=True, eq=False)
class Modified(Family):
    has_maximum = has_deviance = False
    modifies_zero = True
    has_leverage = False

    @abstractmethod
    def modified(
        self, block: Block, etas: Sequence[Array], counts: Counts, own: Pieces
    ) -> tuple[Pieces, Array]:
        """From the pieces of the counts, those by all predictors, and the `positive_share`."""

    @abstractmethod
    def first_start(self, problem: Problem, predictors: Sequence[Predictor]) -> list[Predictor]:
        """Here and below, a last predictor of theta is passed on as it is."""

    def other_starts(
        self, problem: Problem, predictors: Sequence[Predictor], best: Solution
    ) -> Iterator[list[Predictor]]:
        """For a likelihood that may have several maxima."""
        yield from ()

    def terms(self, block: Block, etas: Sequence[Array]) -> RowTerms:
        # A far row can be written off as a zero of another kind, whatever its mean.
        y, mean = floats(block.y), np.minimum(positive_mean(etas[0], block.exposure), HUGE)
        if "theta" in self.parts:
            counts = Counts(mean, np.minimum(np.exp(etas[-1][..., :1]), POISSON_THETA))
            own = negbin_pieces(block.y, *counts)
        else:
            counts, own = Counts(mean, POISSON_THETA), poisson_pieces(y, mean)
        pieces, share = self.modified(block, etas, counts, own)
        pearson = total((y - share * mean) ** 2 / (_variance(counts, share) + TINY), block.mass)
        return RowTerms.weighted(total(pieces.loss, block.mass), pearson, *pieces[1:], block.mass)

    def longest_step(self, travelled: Array) -> Array:
        """A steep zero part is far away, so steps may double the way that has been made."""
        return np.asarray(np.maximum(4.0, travelled))

    def counts(self, etas: Sequence[Array], exposure: Array | None) -> Counts:
        counts = super().counts(etas, exposure)
        return (
            counts
            if self.is_proportional
            else counts._replace(mean=np.maximum(counts.mean, 1e-150))
        )

    def mean(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        counts = self.counts(etas, exposure)
        return np.asarray(counts.mean * self.positive_share(etas, counts))

    def variance(self, etas: Sequence[Array], exposure: Array | None) -> Array:
        counts = self.counts(etas, exposure)
        return _variance(counts, self.positive_share(etas, counts))

    def probability(self, k: Array, etas: Sequence[Array], exposure: Array | None) -> Array:
        counts = self.counts(etas, exposure)
        share, plain = self.positive_share(etas, counts), NegativeBinomial(counts.theta[..., 0])
        zero = np.maximum(1 + share * np.expm1(counts.log_zero), 0)
        return np.where(k == 0, zero, share * plain.probability(k, etas, exposure))

    def climbed(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        """The highest maximum from this start and any others."""
        best = climb(problem, self, predictors, limit=200)
        for start in self.other_starts(problem, predictors, best):
            best = _better(best, climb(problem, self, start, limit=200))
        return best

    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        return self.from_start(problem, self.first_start(problem, predictors))

    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        return _with_drift(self.climbed(problem, predictors))


@dataclass(frozen=True, eq=False)
class TwoPart(Modified):
    """The second predictor is the log odds of the zero part."""

    def has_run_off(
        self, predictors: Sequence[Predictor], etas: Sequence[Array], exposure: Array | None
    ) -> Array:
        return along_rows(predictors[1].separated.any(axis=-1)) & (etas[1] > RUN_OFF)


@dataclass(frozen=True, eq=False)
class WithTheta(Modified):
    """Negative binomial counts, with log theta as the last predictor. `twin` has Poisson ones."""

    size: PerGroup = np.nan
    twin: ClassVar[Modified]
    remedies: ClassVar[tuple[str, ...]] = ()
    per_group = ("size",)

    @property
    def theta(self) -> PerGroup:
        return self.size

    def with_theta(self, theta: PerGroup) -> "WithTheta":
        return replace(self, size=theta)

    def from_scratch(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        return super().from_scratch(problem, _at_theta(predictors, _FIRST_THETA))

    def from_start(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        theta = _theta_of(predictors)
        is_usable = (theta > _NO_THETA) & (theta < _PLAIN_THETA)
        best = self.climbed(
            problem, _at_theta(predictors, np.where(is_usable, theta, _FIRST_THETA))
        )
        if problem.is_small or not (best.converged and _theta_of(best.predictors) < _PLAIN_THETA):
            poisson = self.twin.climbed(problem, predictors[:-1])
            for other in _OTHER_THETAS if problem.is_small else ():
                start = _at_theta([*poisson.predictors, predictors[-1]], other)
                best = _better(best, climb(problem, self, start, limit=200))
            if np.any(is_past := _theta_of(best.predictors) > _PLAIN_THETA):
                again = climb(problem, self.twin, best.predictors[:-1], limit=200)
                poisson = chosen(is_past, _better(poisson, again), poisson)
            best = _better(self._at_boundary(poisson, predictors[-1]), best)
        best, theta = _with_drift(best), _theta_of(best.predictors)
        is_inside = (theta > _NO_THETA) & (theta < POISSON_THETA / 2)
        error: PerGroup = np.nan
        if best.information is not None:
            error = np.where(is_inside, theta * np.sqrt(np.abs(best.bread[..., -1, -1])), np.nan)[
                ()
            ]
        theta = np.where(theta < POISSON_THETA / 2, theta, np.inf)[()]
        return replace(best, family=self.with_theta(theta), theta_std_error=error)

    def near(self, problem: Problem, predictors: Sequence[Predictor]) -> Solution:
        """From the boundary no step leads away, so that start is moved inside."""
        theta = np.clip(_theta_of(predictors), _NO_THETA, _PLAIN_THETA)
        return super().near(problem, _at_theta(predictors, theta))

    def _at_boundary(self, poisson: Solution, theta: Predictor) -> Solution:
        """The twin's fit, with an infinite theta that has no error."""
        if poisson.information is None:
            return poisson
        groups = [(0, 0)] * (poisson.information.ndim - 2)
        information = np.pad(poisson.information, [*groups, (0, 1), (0, 1)])
        information[..., -1, -1] = _HELD
        return replace(
            poisson,
            family=self,
            predictors=tuple(_at_theta([*poisson.predictors, theta], POISSON_THETA)),
            information=information,
            last_step=np.pad(poisson.last_step, [*groups, (0, 1)]),
            extents=np.pad(poisson.extents, [*groups, (0, 1)]),
        )

    def notes(self) -> Iterator[tuple[PerGroup, str]]:
        text = "The counts show no overdispersion: theta is infinite, and this is the {} fit."
        yield np.isinf(self.size), text.format(self.twin.name)
        yield (
            self.size < _NO_THETA,
            "Theta runs to 0, where the counts follow a logarithmic series.",
        )


def _variance(counts: Counts, share: Array) -> Array:
    return np.asarray(np.maximum(share * (counts.variance + counts.mean**2 * (1 - share)), 0))


def _theta_of(predictors: Sequence[Predictor]) -> PerGroup:
    with np.errstate(over="ignore"):
        return np.exp(predictors[-1].coefficients[..., 0])


def _at_theta(predictors: Sequence[Predictor], theta: PerGroup) -> list[Predictor]:
    *others, own = predictors
    logs = np.broadcast_to(along_rows(np.log(theta)), own.coefficients.shape)
    return [*others, replace(own, coefficients=logs.copy())]


def _better(best: Solution, other: Solution) -> Solution:
    """Of two that are level, one that has converged is the better, and then the first."""
    margin = np.where(best.converged | ~other.converged, _TIE, -_TIE)
    return chosen((other.loss < best.loss - margin) | ~np.isfinite(best.loss), other, best)


def _with_drift(solution: Solution) -> Solution:
    """Coefficients that are still moving when the likelihood has settled are at a boundary."""
    solution = replace(solution, deviance=solution.loss * np.nan)
    if not np.any(solution.converged):
        return solution
    errors = np.sqrt(np.abs(solution.bread.diagonal(0, -2, -1)))
    reach = np.maximum(np.abs(solution.last_step) / _DRIFTING_STEP, errors / _DRIFTING_ERROR)
    is_loose = (reach * solution.extents > 1) & along_rows(solution.converged)
    predictors = []
    for predictor, part in zip(solution.predictors, free_slices(solution.predictors), strict=True):
        design = predictor.design
        made_of = design.to_model(design.spread(np.eye(len(predictor.free)), predictor.free)) != 0
        predictors.append(
            replace(predictor, separated=predictor.separated | (is_loose[..., part] @ made_of))
        )
    return replace(solution, predictors=tuple(predictors))


def central_moments(counts: Counts) -> tuple[Array, Array, Array]:
    """The second, third and fourth."""
    variance = counts.variance
    fourth = variance * (1 + 6 * variance / counts.theta) + 3 * variance**2
    return variance, variance * (1 + 2 * counts.mean / counts.theta), fourth


def with_zero_part(
    own: Pieces, loss: Array, score: Array, shared: Sequence[Array], curvature: Array
) -> Pieces:
    """The pieces of the counts, with a second predictor. `shared` is its curvature with theirs."""
    first, *others = own.curvatures
    scores = own.scores[0], score, *own.scores[1:]
    return Pieces(
        loss, scores, (first, shared[0], *others[:1], curvature, *shared[1:], *others[1:])
    )
