"""The covariance of functions of a fit, which may rest on its random or absorbed effects."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Term
from polars_poisson.core.errors import FitError
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.base import Covariance, defined
from polars_poisson.inference.estimates import Estimates
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.systems.absorbed import gather, row_weights
from polars_poisson.solver.systems.level_system import Effort, LevelSystem

# A direction among gradients below this share of the largest is rounding, and a solve's error.
_NO_DIRECTION, _SOLVED = 1e-9, 1e-10


class Joint(NamedTuple):
    matrix: Array
    floor: Array | None

    def variances(
        self, top: Array, bottom: Array, weights: tuple[Array | float, Array | float]
    ) -> Array:
        """Of the functions at `top` less those at `bottom`, each times its weight."""

        def form(matrix: Array) -> Array:
            (a, b), own = weights, matrix.diagonal(0, -2, -1)
            return np.asarray(
                a * a * own[..., top]
                + b * b * own[..., bottom]
                - 2 * a * b * matrix[..., top, bottom]
            )

        return defined(form(self.matrix), None if self.floor is None else form(self.floor))


def _of_rows(covariance: Covariance, rows: Array) -> Joint:
    def form(matrix: Array) -> Array:
        return np.asarray(rows @ matrix @ rows.swapaxes(-1, -2))

    return Joint(
        form(covariance.matrix), None if covariance.floor is None else form(covariance.floor)
    )


def _widened(solution: Solution, replies: Array, information: Array) -> Solution:
    """With a further column for each of these combinations of the effects."""
    count, layout = solution.count, solution.count.design.layout
    added = np.arange(len(replies)) + layout.width

    def longer(vector: Array) -> Array:
        return np.insert(vector, layout.width, np.zeros(len(added)))

    terms = [*layout.terms, *(Term((), (), (), added[k : k + 1]) for k in range(len(added)))]
    design = Design(
        Layout(terms, layout.sizes, layout.absorbed, sheet_cells=0),
        (*count.design.derived_at, *added.tolist()),
        tuple(map(longer, (*count.design.derived, *replies))),
    )
    rays = tuple(ray._replace(vector=longer(ray.vector)) for ray in count.directions)
    count = replace(
        count,
        design=design,
        free=np.r_[count.free, added],
        coefficients=longer(count.coefficients),
        directions=rays,
    )
    return replace(
        solution,
        predictors=(count,),
        information=scipy.linalg.block_diag(solution.information, information),
    )


def _with_absorbed(
    estimates: Estimates, data: Dataset, by_column: Array, by_effect: Array
) -> Joint:
    """The columns are free of the effects, so the information has a block for each."""
    solution, vcov, count = estimates.solution, estimates.covariance.vcov, estimates.solution.count
    if vcov.kind in ("HC2", "HC3"):
        raise FitError(f"Averages over absorbed effects do not take vcov={vcov.kind!r}. Use 'HC1'.")
    loadings, sizes, directions = np.linalg.svd(np.nan_to_num(by_effect), full_matrices=False)
    rank = np.count_nonzero(sizes > _NO_DIRECTION * sizes[0])
    rights = np.pad(directions[:rank], ((0, 0), (count.design.layout.width, 0)))
    weigh = partial(row_weights, solution.family, count, None)
    system = LevelSystem(
        gather(data.source()), Design(count.design.layout), count.free[:0], weigh, Effort()
    )
    replies = np.reshape(
        [system.effects_only.solve(right, _SOLVED)[0] for right in rights], rights.shape
    )
    information = rights @ replies.T
    own = np.broadcast_to((loadings * sizes)[:, :rank] @ information, (len(by_column), int(rank)))
    covariance = vcov.estimate(_widened(solution, replies, information), data, estimates.statistics)
    return _of_rows(covariance, np.hstack([by_column, own]))


def joint_covariance(
    estimates: Estimates, data: FitData | None, by_column: Array, by_effect: Array
) -> Joint:
    if not by_effect.size:
        return _of_rows(estimates.covariance, by_column)
    if (levels := estimates.solution.levels) is None:
        assert isinstance(data, Dataset)
        return _with_absorbed(estimates, data, by_column, by_effect)
    rows = np.pad(by_column, ((0, 0), (0, len(levels.extra)))) - levels.regression.transposed(
        by_effect
    )
    matrix = rows @ levels.joint(estimates.covariance.bread)[:, :-1] @ rows.T
    return Joint(
        (matrix + (by_effect * levels.noise) @ by_effect.T) * estimates.statistics.scale**2, None
    )
