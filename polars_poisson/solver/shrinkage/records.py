"""What is to be shrunk, and what came of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver.shrinkage.links import LevelCovariance


class ShrunkTerm(NamedTuple):
    """Coefficients whose squares, times `weights` and one unknown precision, add to the loss.

    The curves of one `s(x, by=g)` have the same `number`.
    """

    number: int
    places: Array
    weights: Array
    is_random: bool


class Shrinking(NamedTuple):
    """REML integrates out all coefficients, and maximum likelihood only the shrunk ones.

    `within_cells` is the deviance that the rows have beyond that of their cells. A survey's
    weights count as if they averaged 1, and are in fact of `mean_weight`.
    """

    terms: list[ShrunkTerm]
    is_reml: bool
    nobs: float
    n_cells: int
    within_cells: float
    mean_weight: float


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """`ridge` is the penalty's part of the information's diagonal. AIC counts `parameters`.

    Each shrunk term has a standard deviation, which is 0 at the boundary, and an error of its log.
    `integration` is what the Laplace approximation adds to the loss of a maximum-likelihood fit,
    and `criterion` what was minimised. `path` has a row for each strength of a penalty.
    `held` numbers the terms that are curves with too few events to choose a smoothness.
    """

    ridge: Array
    edf: float
    parameters: float
    std_devs: Array = field(default_factory=lambda: np.zeros(0))
    log_errors: Array = field(default_factory=lambda: np.zeros(0))
    integration: float = 0.0
    criterion: float = np.nan
    levels: LevelCovariance | None = None
    path: Array | None = None
    held: tuple[int, ...] = ()
