"""What the solver answers. Nothing here holds rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import inverse
from polars_poisson.solver.products import Products, Ray
from polars_poisson.solver.shrinkage.links import LevelCovariance
from polars_poisson.solver.shrinkage.records import Shrinkage

if TYPE_CHECKING:
    from polars_poisson.families.base import Family


@dataclass(frozen=True, eq=False)
class Predictor:
    """One linear predictor. The `free` columns are estimated; the others stay as they are.

    The groups of a stack share `free`, and each estimates those that are `active` in it.
    `aliased` and `separated` mark columns. Along `directions`, in order, the likelihood rises for
    ever: they send the mean of the separated rows to zero. `alias_probe` is a generic vector that
    no row of the data feels, and `limit_probe` one that only separated rows feel; what depends on
    either is not estimable.
    """

    design: Design
    free: Array
    coefficients: Array
    rank: PerGroup
    aliased: Array
    separated: Array
    active: Array | None = None
    directions: tuple[Ray, ...] = ()
    alias_probe: Ray | None = None
    limit_probe: Ray | None = None

    per_group = (
        "coefficients",
        "rank",
        "aliased",
        "separated",
        "active",
        "directions",
        "alias_probe",
        "limit_probe",
    )

    @classmethod
    def of(cls, design: Design, free: Array, groups: tuple[int, ...] = ()) -> "Predictor":
        none = np.zeros((*groups, design.layout.width), bool)
        coefficients = np.zeros((*groups, design.layout.length))
        return cls(design, free, coefficients, np.full(groups, len(free))[()], none, none)

    @property
    def is_regular(self) -> bool:
        """Whether every subset of the columns can be fitted without a new look at its rank."""
        return not (self.design.derived or self.directions or self.aliased.any())

    @property
    def rays(self) -> list[Ray]:
        """A row that feels any of these has no estimate."""
        return list(filter(None, [*self.directions, self.alias_probe, self.limit_probe]))

    def free_part(self, vector: Array) -> Array:
        part = vector[..., self.free]
        return part if self.active is None else part * self.active

    def at_zero(self) -> "Predictor":
        coefficients = self.coefficients.copy()
        coefficients[..., self.free] = 0
        return replace(self, coefficients=coefficients)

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
        ray = self.alias_probe
        if self.design.layout.absorbed and not self.directions:
            ray = ray or self.limit_probe
        return np.zeros(products.block.y.shape, bool) if ray is None else products.signs(ray) != 0


def free_slices(predictors: Sequence[Predictor]) -> list[slice]:
    ends = accumulate((len(predictor.free) for predictor in predictors), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def free_part(predictors: Sequence[Predictor], vectors: Sequence[Array]) -> Array:
    pairs = zip(predictors, vectors, strict=True)
    return np.concatenate([predictor.free_part(vector) for predictor, vector in pairs], axis=-1)


def within_active(predictors: Sequence[Predictor], matrix: Array) -> Array:
    """A matrix over the free columns, with zeros for those that a group does not estimate."""
    if all(predictor.active is None or predictor.active.all() for predictor in predictors):
        return matrix
    mask = free_part(predictors, [np.ones(p.aliased.shape, bool) for p in predictors])
    return np.where(mask[..., None] & mask[..., None, :], matrix, 0.0)


class Evaluated(NamedTuple):
    products: list[Products]
    etas: list[Array]


@dataclass(frozen=True, eq=False)
class Solution:
    """Vectors and matrices are over the free solver columns of all predictors, in order.

    `extents` bounds the size of each column. `pivot` is the least share of one that is its own.
    """

    family: "Family"
    predictors: tuple[Predictor, ...]
    information: Array
    loss: PerGroup
    deviance: PerGroup
    pearson: PerGroup
    converged: PerGroup
    iterations: PerGroup
    theta_std_error: PerGroup = np.nan
    pivot: PerGroup = 1.0
    last_step: PerGroup = None
    extents: PerGroup = None
    rank_is_bound: bool = False
    effects_rank: int = 0  # Of the absorbed factors, on the rows that are not separated.
    shrinkage: Shrinkage | None = None

    per_group = (
        *("family", "predictors", "information", "loss", "deviance", "pearson", "converged"),
        *("iterations", "theta_std_error", "pivot", "last_step", "extents"),
    )

    @property
    def count(self) -> Predictor:
        return self.predictors[0]

    @property
    def rank(self) -> PerGroup:
        return sum(predictor.rank for predictor in self.predictors)

    @property
    def edf(self) -> PerGroup:
        return self.shrinkage.edf if self.shrinkage else self.rank

    @property
    def marginal_loss(self) -> PerGroup:
        """With any random effects of a maximum-likelihood fit integrated out."""
        return self.loss + (self.shrinkage.integration if self.shrinkage else 0)

    @property
    def levels(self) -> LevelCovariance | None:
        return self.shrinkage.levels if self.shrinkage else None

    @cached_property
    def bread(self) -> Array:
        """The inverse of the information."""
        return within_active(self.predictors, inverse(self.information))

    @property
    def block_rows(self) -> int:
        return self.count.design.block_rows

    def evaluate(self, block: Block) -> Evaluated:
        products = [Products(predictor.design, block) for predictor in self.predictors]
        return Evaluated(
            products, [p.fitted(x) for p, x in zip(self.predictors, products, strict=True)]
        )
