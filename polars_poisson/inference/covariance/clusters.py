"""Clustered errors, as `sandwich::vcovCL`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, UsageError, listing
from polars_poisson.core.group_axis import PerGroup, refuse
from polars_poisson.data.spec import cluster_columns
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.base import Vcov, as_matrix
from polars_poisson.inference.covariance.cluster_sums import squared_sums
from polars_poisson.inference.covariance.sandwich import Meat, Sandwich
from polars_poisson.solver.solution import Solution

# Each combination of ways costs a pass.
MAX_WAYS = 8
# With fewer, the scores of the clusters say next to nothing of their own spread.
FEWEST_CLUSTERS = 5


def are_too_few(counts: Array) -> Array:
    return np.asarray((counts.shape[-1] == 1) & (counts < FEWEST_CLUSTERS).any(axis=-1))


def require_several(count: PerGroup, ways: Sequence[str]) -> None:
    message = f"Clustered errors need two or more clusters, but {listing(ways)} has one."
    refuse(count < 2, DataError, message)


@dataclass(frozen=True)
class Clustered(Sandwich):
    @classmethod
    def of(cls, plain: Vcov, cluster: tuple[str, ...]) -> "Clustered":
        if len(cluster) > MAX_WAYS:
            raise UsageError(f"cluster= takes at most {MAX_WAYS} ways.")
        if not isinstance(plain, Sandwich):
            return cls(plain.kind, cluster)
        return cls(plain.kind, cluster, counts_parameters=plain.counts_parameters)

    def n_clusters(self, counts: Array) -> PerGroup:
        return counts.min(axis=-1)

    def degrees(self, counts: Array, rank: PerGroup) -> PerGroup:
        return self.n_clusters(counts) - 1.0

    @property
    def label(self) -> str:
        return f"cluster({', '.join(self.cluster)})"

    def describe(self, counts: Array) -> str:
        sizes = [f" ({count:,.0f} clusters)" for count in counts]
        ways = " and ".join(map("".join, zip_longest(self.cluster, sizes, fillvalue="")))
        return f"errors clustered on {ways}"

    def why_undefined(self, counts: Array) -> str:
        if not are_too_few(counts):
            return super().why_undefined(counts)
        return (
            f"{self.cluster[0]!r} has only {counts[0]:.0f} clusters, and errors need "
            f"{FEWEST_CLUSTERS}. Survey PSUs are often numbered within strata: if these are, pass "
            f"survey=pp.Survey(weights, strata, psu={self.cluster[0]!r}), or "
            f"cluster='stratum:{self.cluster[0]}'. The robust variance is undefined"
        )

    def meat(self, solution: Solution, data: FitData) -> Meat:
        """Ways are added, intersections of two taken away, and so on, each times G / (G - 1)."""
        names, columns = self.cluster, cluster_columns(self.cluster, data.schema)
        source, sizes = data.keyed(columns)
        squares, counts = np.zeros(solution.information.shape), []
        for ways in (some for k in range(len(names)) for some in combinations(names, k + 1)):
            own = [columns.index(n) - len(columns) for n in cluster_columns(ways, data.schema)]
            if math.prod(sizes[k] for k in own) >= 2**63:
                raise DataError(f"{listing(ways)} have too many combinations. Use fewer ways.")
            square, count = squared_sums(solution, data, source, own, [sizes[k] for k in own])
            require_several(count, ways)
            squares -= (-1) ** len(ways) * as_matrix(count / (count - 1)) * square
            counts.append(count)
        by_way = np.stack(counts[: len(names)], axis=-1)
        return Meat(np.where(as_matrix(are_too_few(by_way)), np.nan, squares), None, by_way)
