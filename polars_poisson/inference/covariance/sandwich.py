"""Robust errors, as `sandwich::vcovHC`, except that rows of zero weight do not count."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.data.stacks import FitData
from polars_poisson.families.base import Family
from polars_poisson.inference.covariance.base import Covariance, Vcov, as_matrix
from polars_poisson.inference.covariance.leverage import MAX_SIDE_LEVELS, Leverage, is_exact_fit
from polars_poisson.inference.statistics import Statistics
from polars_poisson.solver.linalg import symmetric
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.systems.dense import Tables, cross_tables, joint_matrix

# A variance is rounding error below these shares of the model's, per unit of Pearson's statistic
# and of the mean count. Rows that are fitted exactly may add no more than one part in the last.
_PEARSON_NOISE, _MEAN_NOISE, _EXACT_SHARE = 1e-11, 1e-20, 1e9


class Meat(NamedTuple):
    """Squared scores, and the information of the rows that are fitted exactly."""

    squares: Array
    exact: Array | None = None
    counts: Array | None = None


@dataclass(frozen=True)
class Sandwich(Vcov):
    counts_parameters: bool = False
    leverage_power: int = 0

    def check(self, family: Family) -> None:
        if self.leverage_power and not family.has_leverage:
            raise self.refusal(f"family={family.name!r}, which has no leverage")

    def refusal(self, other: str) -> UsageError:
        return UsageError(f"vcov={self.kind!r} is not supported with {other}. Use 'HC0' or 'HC1'.")

    def estimate(self, solution: Solution, data: FitData, found: Statistics) -> Covariance:
        meat, bread, residual = self.meat(solution, data), solution.bread, found.df_residual
        rows = found.nobs - bool(self.cluster)
        correction = rows / np.maximum(residual, 1) if self.counts_parameters else 1.0
        correction = as_matrix(np.where(residual > 0, correction, np.nan))
        usual, exact = found.pearson_chi2 / found.nobs, None
        if meat.exact is not None:
            exact = _EXACT_SHARE * as_matrix(usual) * symmetric(bread @ meat.exact @ bread)
        noise = _PEARSON_NOISE * usual + _MEAN_NOISE * data.totals.events / data.totals.nobs
        matrix = correction * symmetric(bread @ meat.squares @ bread)
        if solution.shrinkage:  # As in mgcv, the bias of smoothing is the model's own.
            matrix += symmetric(bread * solution.shrinkage.ridge @ bread) * found.scale**2
        return Covariance(self, bread, matrix, noise, exact, meat.counts)

    def meat(self, solution: Solution, data: FitData) -> Meat:
        leverage = Leverage.of(solution, solution.count, data) if self.leverage_power else None
        if self.leverage_power and leverage is None:
            raise FitError(
                f"vcov={self.kind!r} needs leverage, which is computed only while the absorbed "
                f"factors other than the largest have at most {MAX_SIDE_LEVELS:,} levels. "
                "Use 'HC1' or cluster=."
            )
        kernel = partial(self._tables, solution, leverage)
        squares, exact = data.rows().reduce(kernel, solution.block_rows)
        joined = partial(joint_matrix, solution.predictors)
        return Meat(joined(squares), joined(exact) if exact else None)

    def _tables(
        self, solution: Solution, leverage: Leverage | None, block: Block
    ) -> tuple[Tables, Tables | None]:
        products, etas = solution.evaluate(block)
        single, times, exact = replace(block, freq=None), block.freq, None
        if leverage:
            curvature = solution.family.curvature(single, etas)
            hat = leverage(products[0]) * curvature
            if (is_exact := is_exact_fit(hat)).any():
                exact, hat = cross_tables(products, [curvature * is_exact]), hat * ~is_exact
            times = scaled((1 / (1 - hat)) ** self.leverage_power, times)
        pairs = combinations_with_replacement(solution.family.scores(single, etas), 2)
        return cross_tables(products, [scaled(a * b, times) for a, b in pairs]), exact
