"""Leverage: a row's weight times x'(X'WX)^-1 x."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, even_slices
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.solver.linalg import independent, inverse
from polars_poisson.solver.products import Form, Products
from polars_poisson.solver.shrinkage.links import LevelCovariance, Places
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.systems.absorbed import gather, row_weights
from polars_poisson.solver.systems.level_system import Effort, LevelSystem

# A row with a leverage this near to 1 is fitted exactly. A stack's information is less precise.
_EXACT, _EXACT_IN_STACK = 1e-8, 1e-6
MAX_SIDE_LEVELS = 3_000
_MAX_TABLE = 50_000_000
# A level with less than this share of its weight to itself is fixed by the others.
_DEPENDENT, _NO_WEIGHT = 1e-10, 1e-200


def is_exact_fit(hat: Array) -> Array:
    return np.asarray(hat > 1 - (_EXACT if hat.ndim == 1 else _EXACT_IN_STACK))


@dataclass(frozen=True)
class _Effects:
    """The absorbed factors' share, by blockwise inversion around the lead factor."""

    lead: int
    others: list[int]
    starts: list[int]
    own: Array
    by_lead: Array
    covariance: Array
    noise: Array
    means: Array

    def of_totals(self, by_effect: Sequence["scipy.sparse.csr_array"]) -> Array:
        """The same for sums of rows, given each one's total in every level of each factor."""
        lead = by_effect[self.lead]
        sides = -(lead @ self.means)
        for k, start in zip(self.others, self.starts, strict=True):
            sides[:, start : start + by_effect[k].shape[1]] += by_effect[k].toarray()
        return np.asarray((lead * lead) @ self.noise + np.vecdot(sides @ self.covariance, sides))

    def __call__(self, products: Products) -> Array:
        lead = products.levels[self.lead]
        sides = [
            products.levels[k] + start for k, start in zip(self.others, self.starts, strict=True)
        ]
        result: Array = self.own.take(lead)
        for side in sides:
            result += (
                sum(self.covariance[side, other] for other in sides) - 2 * self.by_lead[lead, side]
            )
        return result


def _effects(solution: Solution, dataset: Dataset) -> _Effects | None:
    count = solution.count
    *sides, lead = sorted(
        count.design.layout.sizes[factor] for factor in count.design.layout.absorbed
    )
    if sum(sides) > MAX_SIDE_LEVELS or sum(sides) * lead > _MAX_TABLE:
        return None
    weigh = partial(row_weights, solution.family, count, None)
    system = LevelSystem(gather(dataset.source()), count.design, count.free[:0], weigh, Effort())
    reduced = system.effects_only
    means = reduced.lead_links.toarray() * system.reciprocal[:, None]
    within = np.diag(reduced.totals) - reduced.lead_links.T @ means
    for (i, j), table in reduced.among.items():
        block = table if isinstance(table, np.ndarray) else table.toarray()
        within[reduced.parts[i], reduced.parts[j]] += block
        within[reduced.parts[j], reduced.parts[i]] += block.T
    keep = independent(within, _DEPENDENT * reduced.totals + _NO_WEIGHT)
    covariance = np.zeros_like(within)
    covariance[np.ix_(keep, keep)] = inverse(within[np.ix_(keep, keep)])
    by_lead = means @ covariance
    own = system.reciprocal + np.vecdot(by_lead, means)
    starts = [part.start for part in reduced.parts[1:]]
    return _Effects(
        system.lead, system.others, starts, own, by_lead, covariance, system.reciprocal, means
    )


@dataclass(frozen=True)
class RandomShare:
    """What the largest random factor adds to x'Vx, where V is the bread."""

    levels: LevelCovariance
    joint: Array
    places: Places

    @classmethod
    def of(cls, solution: Solution, predictor: Predictor) -> "RandomShare | None":
        if (levels := solution.levels) is None:
            return None
        return cls(
            levels, levels.joint(solution.bread), Places.of(predictor.design, predictor.free)
        )

    def of_totals(self, gradients: Array, by_level: "scipy.sparse.csr_array") -> Array:
        """The whole variance of sums of rows, from their gradients by columns and by levels."""
        rows = np.pad(gradients, ((0, 0), (0, len(self.levels.extra))))
        rows -= self.levels.regression.summed(by_level)
        return np.asarray(
            np.vecdot(rows @ self.joint[:, :-1], rows) + (by_level * by_level) @ self.levels.noise
        )

    def __call__(self, products: Products) -> Array:
        block, rows = products.block, self.levels.block_rows
        if len(block) <= rows:
            return self.levels.of_rows(self.joint, self.places, products)
        # In the order of the levels, few of them are worked out twice.
        order, shares = np.argsort(products.levels[0]), np.empty(len(block))
        for part in even_slices(len(block), rows):
            shares[order[part]] = self(Products(products.design, block.take(order[part])))
        return shares


@dataclass(frozen=True)
class Leverage:
    form: Form
    effects: _Effects | RandomShare | None = None

    per_group = ("form",)

    @classmethod
    def of(
        cls, solution: Solution, predictor: Predictor, data: FitData | None
    ) -> "Leverage | None":
        """For products of `predictor`'s design. None where leverage is undefined or too costly."""
        if len(solution.predictors) > 1:
            return None
        form = Form.of(predictor.design, predictor.free, solution.bread)
        if solution.shrinkage or not predictor.design.layout.absorbed:
            return cls(form, RandomShare.of(solution, predictor))
        effects = _effects(solution, data) if isinstance(data, Dataset) else None
        return cls(form, effects) if effects else None

    def __call__(self, products: Products) -> Array:
        """x'(X'WX)^-1 x for every row."""
        spread = products.quadratic(self.form)
        return spread if self.effects is None else spread + self.effects(products)
