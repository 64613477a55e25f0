"""Everything that a fit knows without its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from polars_poisson.core.blocks import Array
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.encoding import Coefficient, Encoding
from polars_poisson.solver.design import Design, lay_out
from polars_poisson.solver.solution import Predictor, Solution

COMPONENTS = ("count", "zero")
_MANY_ROWS = 10**9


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
    """A covariance over the free solver columns.

    A robust variance that does not exceed the same form of `floor` is rounding error, or rests on
    a row that is fitted exactly, and so is undefined.
    """

    matrix: Array
    floor: Array | None = None
    kind: str = "model"
    cluster: tuple[str, ...] = ()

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
    """Vectors here run over all columns of all parts. `statistics` are `glance`'s numbers."""

    spec: Spec
    encoding: Encoding
    solution: Solution
    covariance: Covariance
    statistics: Mapping[str, Any]
    level_totals: Sequence[LevelTotals]
    dropped: Mapping[str, int] = field(default_factory=dict)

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
        return np.concatenate(parts)

    @cached_property
    def coefficients(self) -> Array:
        return np.concatenate(
            [p.coefficients[: p.design.layout.width] for p in self.solution.predictors]
        )

    @cached_property
    def std_errors(self) -> Array:
        if any(predictor.design.derived for predictor in self.solution.predictors):
            variances = self.covariance.variances(self.to_solver(np.eye(len(self.coefficients))))
        else:
            variances = np.zeros(len(self.coefficients))
            variances[self.free] = self.covariance.variances()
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
                probe = predictor.limit_probe[: own.shape[1]]
                touched &= np.abs(own @ probe) > 1e-7 * (np.abs(own) @ np.abs(probe))
            result &= ~touched
        return result

    @property
    def degrees(self) -> float:
        """The degrees of freedom of the default reference distribution: infinite for z."""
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
