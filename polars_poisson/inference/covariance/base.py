"""A covariance, and what every kind of covariance is asked."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.data.spec import cluster_columns
from polars_poisson.data.stacks import FitData
from polars_poisson.families.base import Family
from polars_poisson.inference.statistics import Statistics
from polars_poisson.solver.solution import Solution


def as_matrix(values: PerGroup) -> Array:
    """One value for each group, shaped to meet that group's matrix."""
    return np.asarray(values)[..., None, None]


@dataclass(frozen=True)
class Vcov(ABC):
    """One way to estimate the covariance. `kind` is the user's `vcov=`.

    `counts`, in the methods, is what `estimate` counted, such as the clusters in each way.
    """

    kind: str
    cluster: tuple[str, ...] = ()
    about: str = ""

    is_robust: ClassVar[bool] = True
    has_errors: ClassVar[bool] = True
    # A design leaves the fit without a likelihood, and its tests are given as F.
    is_design: ClassVar[bool] = False

    @property
    def label(self) -> str:
        return self.kind

    def columns(self, schema: Collection[str]) -> tuple[str, ...]:
        """Those that it reads beside the model's own."""
        return cluster_columns(self.cluster, schema)

    def n_clusters(self, counts: Array) -> PerGroup:
        return np.nan

    def degrees(self, counts: Array, rank: PerGroup) -> PerGroup:
        """Those of tests and limits, unless they are the family's own."""
        return None

    def check(self, family: Family) -> None:  # noqa: B027
        """Refuse a family that this cannot serve."""

    @abstractmethod
    def estimate(self, solution: Solution, data: FitData, found: Statistics) -> "Covariance": ...

    def describe(self, counts: Array) -> str:
        return f"{self.kind} errors"

    def why_undefined(self, counts: Array) -> str:
        return (
            "The robust variance is undefined, negative or zero (a saturated model, a row that is "
            "fitted exactly, too few clusters, or a factor clustered on itself)"
        )


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance over the free solver columns. `bread` is the inverse of the information.

    A robust variance is undefined if it does not exceed the same form of `floor`. It is then
    rounding error, which is `noise` times the bread, or it rests on rows that are fitted `exact`ly.
    """

    vcov: Vcov
    bread: Array
    matrix: Array
    noise: PerGroup = None
    exact: Array | None = None
    counts: Array | None = None

    per_group = ("bread", "matrix", "noise", "exact", "counts")

    @cached_property
    def floor(self) -> Array | None:
        if self.noise is None:
            return None
        floor: Array = as_matrix(self.noise) * self.bread
        return floor if self.exact is None else floor + self.exact

    @property
    def n_clusters(self) -> PerGroup:
        return np.nan if self.counts is None else self.vcov.n_clusters(self.counts)

    def degrees(self, rank: PerGroup) -> PerGroup:
        return None if self.counts is None else self.vcov.degrees(self.counts, rank)

    def _counts(self, at: tuple[int, ...]) -> Array:
        counts = self.counts
        return np.zeros(0) if counts is None else np.atleast_2d(counts[at])[0]

    @property
    def description(self) -> str:
        return self.vcov.describe(self._counts(()))

    def why_undefined(self, at: tuple[int, ...] = ()) -> str:
        return self.vcov.why_undefined(self._counts(at))

    def among(self, columns: Array) -> "Covariance":
        at = np.ix_(columns, columns)
        exact = None if self.exact is None else self.exact[at]
        return replace(self, bread=self.bread[at], matrix=self.matrix[at], exact=exact)

    def variances(self, rows: Array | None = None) -> Array:
        """Of linear functions of the solver columns, by default of the columns themselves."""

        def form(matrix: Array) -> Array:
            return matrix.diagonal(0, -2, -1) if rows is None else np.vecdot(rows @ matrix, rows)

        return defined(form(self.matrix), None if self.floor is None else form(self.floor))


def defined(variance: Array, floor: Array | None) -> Array:
    if floor is None:
        return np.maximum(variance, 0)
    return np.where((variance > floor) | ((floor == 0) & (variance == 0)), variance, np.nan)


@dataclass(frozen=True)
class ModelBased(Vcov):
    kind: str = "model"

    is_robust = False

    def estimate(self, solution: Solution, data: FitData | None, found: Statistics) -> Covariance:
        bread, scale = solution.bread, as_matrix(found.scale)
        return Covariance(self, bread, bread if (scale == 1).all() else bread * scale**2)


@dataclass(frozen=True)
class NoErrors(ModelBased):
    """For a penalised fit, whose estimates are biased on purpose."""

    kind: str = "none"
    has_errors = False

    def estimate(self, solution: Solution, data: FitData | None, found: Statistics) -> Covariance:
        return Covariance(self, solution.bread, solution.bread * np.nan)
