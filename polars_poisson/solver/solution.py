"""What the solver is asked, and what it answers. Nothing here holds rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import Family
from polars_poisson.solver.products import Products, Ray


def _no_columns() -> Array:
    return np.zeros(0, np.intp)


@dataclass(frozen=True, eq=False)
class Predictor:
    """One linear predictor. The `free` columns are estimated; the others stay as they are.

    Along `directions`, in order, the likelihood rises for ever: they send the mean of the
    separated rows to zero. `alias_probe` is a generic vector that no row of the data feels, and
    `limit_probe` one that only separated rows feel; what depends on either is not estimable.
    """

    design: Design
    free: Array
    coefficients: Array
    rank: int
    aliased: Array = field(default_factory=_no_columns)
    separated: Array = field(default_factory=_no_columns)
    directions: tuple[Ray, ...] = ()
    alias_probe: Ray | None = None
    limit_probe: Ray | None = None

    @classmethod
    def of(cls, design: Design, free: Array) -> "Predictor":
        return cls(design, free, np.zeros(design.layout.length), len(free))

    @property
    def is_regular(self) -> bool:
        """Whether every subset of the columns can be fitted without a new look at its rank."""
        return not (self.design.derived or self.directions or len(self.aliased))

    def moved(self, solver_move: Array) -> "Predictor":
        move = self.design.to_model(self.design.spread(solver_move, self.free))
        return replace(self, coefficients=self.coefficients + move)

    def fitted(self, products: Products, move: Array | None = None) -> Array:
        """The predictor on the data's own rows, which is minus infinity on separated ones."""
        if move is None:
            eta = products.predict(self.coefficients)
        else:
            eta = products.predict_from(self.coefficients, move)
        if self.directions:
            eta[products.limit_signs(self.directions) < 0] = -np.inf
        return eta

    def extrapolated(self, products: Products) -> Array:
        """The predictor on any rows: minus infinity where it runs there, and NaN if it is open."""
        eta = products.predict(self.coefficients, ordered=True)
        if self.limit_probe is not None:
            eta[products.signs(self.limit_probe) != 0] = np.nan
        if self.directions:
            signs = products.limit_signs(self.directions)
            eta[signs != 0] = np.where(signs[signs != 0] < 0, -np.inf, np.nan)
        if self.alias_probe is not None:
            eta[products.signs(self.alias_probe) != 0] = np.nan
        return eta

    def is_unlike_data(self, products: Products) -> Array:
        """Which rows are open whatever the counts, as no fitted rows combine to give them."""
        # Absorbed factors have one probe for both causes.
        ray = self.alias_probe if self.directions else self.alias_probe or self.limit_probe
        return np.zeros(len(products.block), bool) if ray is None else products.signs(ray) != 0


@dataclass(frozen=True, eq=False)
class Solution:
    """`information` is over the free solver columns of all predictors, in order."""

    family: Family
    predictors: tuple[Predictor, ...]
    information: Array
    loss: float
    deviance: float
    pearson: float
    converged: bool
    iterations: int
    theta: float = np.nan
    theta_std_error: float = np.nan
    rank_is_bound: bool = False
    effects_rank: int = 0  # Of the absorbed factors, on the rows that are not separated.

    @property
    def count(self) -> Predictor:
        return self.predictors[0]

    @property
    def rank(self) -> int:
        return sum(predictor.rank for predictor in self.predictors)

    @property
    def is_aliased(self) -> Array:
        """For each column of each predictor."""
        return np.concatenate(
            [np.isin(range(p.design.layout.width), p.aliased) for p in self.predictors]
        )

    @property
    def block_rows(self) -> int:
        return self.count.design.block_rows

    def evaluate(self, block: Block) -> tuple[list[Products], list[Array]]:
        return evaluate_predictors(self.predictors, block)


def evaluate_predictors(
    predictors: Sequence[Predictor], block: Block
) -> tuple[list[Products], list[Array]]:
    products = [Products(predictor.design, block) for predictor in predictors]
    return products, [p.fitted(x) for p, x in zip(predictors, products, strict=True)]
