"""Everything that a fit knows without its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.centring import uncentring
from polars_poisson.formula.encoding import Coefficient, Encoding
from polars_poisson.solver.design import Design, lay_out
from polars_poisson.solver.solution import Predictor, Solution

COMPONENTS = ("count", "zero")
_MANY_ROWS = 10**9
# With fewer, the scores of the clusters say next to nothing of their own spread.
FEWEST_CLUSTERS = 5


def design_of(
    encoding: Encoding, part: int, rows: int = _MANY_ROWS, *, sum_coded: bool = False
) -> Design:
    absorbed = [encoding.slots[i] for i in encoding.parts[part].absorbed]
    terms = encoding.design_terms(part, sum_coded=sum_coded)
    return Design(lay_out(terms, encoding.sizes, absorbed, rows))


def coefficient_names(encoding: Encoding) -> list[tuple[int, Coefficient]]:
    """Every column of every part, with the part's number."""
    return [(k, name) for k in range(len(encoding.parts)) for name in encoding.coefficients(k)]


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance over the free solver columns. `bread` is the inverse of the information.

    A robust variance is undefined if it does not exceed the same form of `floor`. It is then
    rounding error, which is `noise` times the bread, or it rests on rows that are fitted `exact`ly.
    """

    bread: Array
    matrix: Array
    noise: Array | None = None
    exact: Array | None = None
    kind: str = "model"
    cluster: tuple[str, ...] = ()
    cluster_counts: tuple[int, ...] = ()

    @cached_property
    def floor(self) -> Array | None:
        if self.noise is None:
            return None
        floor: Array = self.noise[..., None, None] * self.bread
        return floor if self.exact is None else floor + self.exact

    @property
    def n_clusters(self) -> float:
        """In the smallest way."""
        return min(self.cluster_counts, default=np.nan)

    @property
    def has_too_few_clusters(self) -> bool:
        return len(self.cluster_counts) == 1 and self.n_clusters < FEWEST_CLUSTERS

    @property
    def description(self) -> str:
        if not self.cluster:
            return f"{self.kind} errors"
        counts = [f" ({count:,} clusters)" for count in self.cluster_counts]
        ways = " and ".join(map("".join, zip_longest(self.cluster, counts, fillvalue="")))
        return f"errors clustered on {ways}"

    @property
    def is_robust(self) -> bool:
        return self.kind != "model" or bool(self.cluster)

    @property
    def label(self) -> str:
        return f"cluster({', '.join(self.cluster)})" if self.cluster else self.kind

    def variances(self, rows: Array | None = None) -> Array:
        """Of linear functions of the solver columns, by default of the columns themselves."""

        def form(matrix: Array) -> Array:
            return matrix.diagonal(0, -2, -1) if rows is None else np.vecdot(rows @ matrix, rows)

        return defined(form(self.matrix), None if self.floor is None else form(self.floor))


def defined(variance: Array, floor: Array | None) -> Array:
    if floor is None:
        return np.maximum(variance, 0)
    return np.where((variance > floor) | ((floor == 0) & (variance == 0)), variance, np.nan)


@dataclass(frozen=True, eq=False)
class Estimates:
    """Vectors here run over all columns of all parts. `statistics` are `glance`'s numbers.

    Linear functions are of the `coefficients` as they were fitted, with far numbers centred.
    `values`, `std_errors` and `status` are of the coefficients that the formula names.
    """

    spec: Spec
    encoding: Encoding
    solution: Solution
    covariance: Covariance
    statistics: Mapping[str, Any]
    level_totals: Sequence[LevelTotals]
    dropped: Mapping[str, int] = field(default_factory=dict)
    error_ratio: float = np.nan  # Kept only by a loaded fit. See `adequacy.error_ratio`.

    @cached_property
    def names(self) -> list[tuple[int, Coefficient]]:
        return coefficient_names(self.encoding)

    @cached_property
    def status(self) -> Array:
        parts = []
        for predictor in self.solution.predictors:
            status = np.full(predictor.design.layout.width, "ok", object)
            status[predictor.separated], status[predictor.aliased] = "separated", "aliased"
            status[:1] = "absorbed" if predictor.design.layout.absorbed else status[:1]
            parts.append(status)
        status = np.concatenate(parts)
        if self.uncentring is not None:
            status[(abs(self.uncentring) @ (status == "separated") > 0) & (status == "ok")] = (
                "separated"
            )
        return status

    @cached_property
    def uncentring(self) -> Any:
        if (matrix := uncentring(self.encoding)) is None:
            return None
        # An aliased column is left out, so it adds nothing to its margins.
        is_aliased = self.solution.is_aliased
        diagonal = scipy.sparse.diags_array
        return (matrix @ diagonal(~is_aliased * 1.0) + diagonal(is_aliased * 1.0)).tocsr()

    def as_fitted(self, rows: Array) -> Array:
        """Linear functions of the formula's coefficients as functions of the fitted ones."""
        return rows if self.uncentring is None else np.asarray(rows @ self.uncentring)

    @cached_property
    def values(self) -> Array:
        fitted = self.coefficients
        return fitted if self.uncentring is None else np.asarray(self.uncentring @ fitted)

    def centring_reaches(self, columns: Array) -> bool:
        """Whether leaving out the marked columns would make the centres part of the model."""
        return self.uncentring is not None and bool(
            self.uncentring[columns][:, ~columns].count_nonzero()
        )

    @cached_property
    def coefficients(self) -> Array:
        return np.concatenate(
            [p.coefficients[: p.design.layout.width] for p in self.solution.predictors]
        )

    @cached_property
    def std_errors(self) -> Array:
        variances = np.zeros(len(self.coefficients))
        variances[self.free] = self.covariance.variances()
        if self.uncentring is not None or any(p.design.derived for p in self.solution.predictors):
            rows = self.to_solver(self.as_fitted(np.eye(len(variances))))
            variances = self.covariance.variances(rows)
        errors: Array = np.sqrt(np.where(self.status == "ok", variances, np.nan))
        return errors

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(p.design.layout.width for p in self.solution.predictors)])

    @property
    def free(self) -> Array:
        pairs = zip(self.solution.predictors, self._starts, strict=False)
        return np.concatenate([predictor.free + start for predictor, start in pairs])

    def _by_part(self, rows: Array) -> list[tuple[Predictor, Array]]:
        return list(
            zip(self.solution.predictors, np.split(rows, self._starts[1:-1], axis=1), strict=True)
        )

    def to_solver(self, rows: Array) -> Array:
        """Linear functions of the coefficients as functions of the free solver columns."""
        return np.hstack(
            [p.design.to_solver_rows(own)[:, p.free] for p, own in self._by_part(rows)]
        )

    def estimable(self, rows: Array) -> Array:
        """Whether the data determine each linear function. Aliased columns count as left out."""
        result = np.asarray(~rows[:, np.isin(self.status, ("aliased", "absorbed"))].any(axis=1))
        for predictor, own in self._by_part(rows):
            touched = own[:, predictor.separated].any(axis=1)
            if predictor.limit_probe is not None:
                probe = predictor.limit_probe.vector[: own.shape[1]]
                touched &= np.abs(own @ probe) > 1e-7 * (np.abs(own) @ np.abs(probe))
            result &= ~touched
        return result

    @property
    def degrees(self) -> float:
        """The degrees of freedom of the default reference distribution: infinite for z."""
        if self.covariance.cluster_counts:
            return self.covariance.n_clusters - 1.0
        return (
            float(self.statistics["df_residual"]) if self.spec.family == "quasipoisson" else np.inf
        )

    @cached_property
    def scoring(self) -> tuple[Predictor, ...]:
        """The predictors in the layout for many rows, which is also that of a loaded fit."""
        return tuple(
            replace(p, design=replace(p.design, layout=design_of(self.encoding, k).layout))
            for k, p in enumerate(self.solution.predictors)
        )
