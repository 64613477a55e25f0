"""Normal equations with absorbed factors.

The factor with most levels has a diagonal block, and is eliminated in closed form. Conjugate
gradients solve for the rest. Where levels are weakly connected they are slow, so the reduced
matrix is then formed, which is very sparse in just that case, and if need be factorised.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter
from polars_poisson.core.blocks import Block
from polars_poisson.core.parallel import fold
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import independent
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.systems.level_graph import indicators

# A column that keeps less than this share of its squared length within levels is absorbed.
WITHIN_FLOOR = 1e-11
# Factors share a constant, so the equations are singular without this.
_RIDGE = 1e-12
_QUICK_STEPS, _SPARSE_STEPS, _MAX_STEPS = 25, 600, 20_000
# The ridge that keeps a preconditioner positive, and the least residual that rounding allows.
_PRECONDITIONER_RIDGE, _TIGHTEST = 1e-6, 1e-12

_FEW_MOVERS, _MOST_PAIRED = 0.1, 5


class Weighed(NamedTuple):
    """A block's row weights, its vector for the right-hand side, and a fit's own sums."""

    weights: Array
    vector: Array
    loss: float = 0.0
    pearson: float = 0.0


Weigh = Callable[[Products], Weighed]


class _LevelSums(NamedTuple):
    """A pair of factors has no table in `crossed` if that would be mostly empty."""

    loss: float
    pearson: float
    weights: list[Array]
    right: tuple[Array, ...]
    tables: tuple[Array, ...]
    by_level: tuple[Array, ...]
    crossed: tuple[Array | None, ...]


@dataclass
class Effort:
    """What earlier solves on the same rows turned out to need."""

    explicit: bool = False
    factorise: bool | None = None
    dummies: tuple[Any, ...] = ()
    movers: dict[tuple[int, int], tuple[Any, ...]] = field(default_factory=dict)


class LevelSystem:
    """The equations for the `free` columns and all effects. `right` is in solver coordinates."""

    def __init__(
        self, block: Block, design: Design, free: Array, weigh: Weigh, effort: Effort
    ) -> None:
        self.block, self.design, self.free, self.effort = block, design, free, effort
        layout = design.layout
        self.sizes = [layout.sizes[factor] for factor in layout.absorbed]
        self.lead, *self.others = np.argsort([-size for size in self.sizes], kind="stable").tolist()
        # With many factors, a pass over the rows is quicker than the tables of all pairs.
        self.by_rows = len(self.sizes) > _MOST_PAIRED
        self.pairs = [] if self.by_rows else list(combinations([self.lead, *self.others], 2))
        parts = block.split(max(design.block_rows, 2 * max(self.sizes)))
        sums = fold(lambda part: self._sums(weigh, part), parts)
        self.loss, self.pearson, self.right = sums.loss, sums.pearson, np.concatenate(sums.right)
        self.gram = assemble(sums.tables, design)
        self.totals = tuple(
            table[0] for table in sums.by_level
        )  # The first column is the constant.
        self.by_level = [design.cells_to_solver(table)[free].T for table in sums.by_level]
        self.crossed: dict[tuple[int, int], Any] = dict(zip(self.pairs, sums.crossed, strict=True))
        needs_weights = self.by_rows or any(table is None for table in sums.crossed)
        self.weights = np.concatenate(sums.weights if needs_weights else [np.zeros(0)])
        for (i, j), table in self.crossed.items():
            if table is None:
                self.crossed[i, j] = self._sparse_table(i, j, self.weights)
        lead = self.totals[self.lead]
        self.reciprocal = np.divide(1, lead, out=np.zeros_like(lead), where=lead > 0)

    def table(self, i: int, j: int) -> Any:
        """The total weight of each pair of levels of two factors."""
        return self._sparse_table(i, j, self.weights) if self.by_rows else self.crossed[i, j]

    def _sparse_table(self, i: int, j: int, weights: Array) -> Any:
        """Repeated pairs may stay apart, as products add them up. In a panel most rows repeat
        their level's usual partner, and those are merged."""
        a, b = (self.block.codes[self.design.layout.absorbed[k]] for k in (i, j))
        if self.effort.movers.get((i, j), (None,))[0] is not a:
            partner = np.zeros(self.sizes[i], b.dtype)
            partner[a] = b
            few = np.mean(partner[a[::16]] != b[::16]) < 0.5
            self.effort.movers[i, j] = a, partner, np.flatnonzero(partner[a] != b) if few else None
        _, partner, at = self.effort.movers[i, j]
        if at is not None:
            usual = np.maximum(self.totals[i] - Scatter(a[at], len(partner))(weights[at]), 0)
            a, b = np.r_[np.arange(len(partner), dtype=a.dtype), a[at]], np.r_[partner, b[at]]
            weights = np.r_[usual, weights[at]]
        table = scipy.sparse.coo_array((weights, (a, b)), (self.sizes[i], self.sizes[j]))
        return table.toarray() if self.sizes[i] * self.sizes[j] < len(weights) else table

    def _sums(self, weigh: Weigh, part: Block) -> _LevelSums:
        products = Products(self.design, part)
        weights, vector, loss, pearson = weigh(products)
        codes = [part.codes[factor] for factor in self.design.layout.absorbed]
        scatters = [Scatter(*pair) for pair in zip(codes, self.sizes, strict=True)]
        by_level = tuple(products.by_key(scatter, weights) for scatter in scatters)
        crossed = tuple(
            Scatter(products.levels[i] * self.sizes[j] + products.levels[j], cells)(
                weights
            ).reshape(self.sizes[i], -1)
            if (cells := self.sizes[i] * self.sizes[j]) <= max(len(self.block) // 8, 10_000)
            else None
            for i, j in self.pairs
        )
        right = products.transposed(vector), *(scatter(vector) for scatter in scatters)
        return _LevelSums(
            loss, pearson, [weights], right, products.cross(products, weights), by_level, crossed
        )

    @property
    def dummies(self) -> tuple[Any, Any]:
        """The indicators of the lead factor, and of all others side by side."""
        if not (known := self.effort.dummies) or known[0] is not self.block:
            codes = [self.block.codes[factor] for factor in self.design.layout.absorbed]
            sides = ([self.lead], self.others)
            made = (
                indicators([codes[k] for k in own], [self.sizes[k] for k in own]) for own in sides
            )
            known = self.effort.dummies = (self.block, *made)
        return known[1], known[2]

    @property
    def has_few_movers(self) -> bool:
        """Then the levels are weakly connected, and plain conjugate gradients not worth a try."""
        at = self.effort.movers.get(self.pairs[0], (None,))[-1] if len(self.pairs) == 1 else None
        return at is not None and len(at) < _FEW_MOVERS * len(self.block)

    @cached_property
    def with_columns(self) -> "Reduced":
        return Reduced(self, np.arange(len(self.free)))

    @cached_property
    def effects_only(self) -> "Reduced":
        return Reduced(self, np.arange(0))

    def level_sums(self, position: int) -> Array:
        """The right-hand side that regresses one free column on the absorbed factors."""
        sums = (table[:, position] for table in self.by_level)
        return np.concatenate([np.zeros(self.design.layout.width), *sums])


class Reduced:
    """The system after the lead factor is eliminated. Its unknowns are columns, then effects."""

    def __init__(self, system: LevelSystem, positions: Array) -> None:
        self.system = system
        own = system.gram[np.ix_(system.free[positions], system.free[positions])]
        link = system.by_level[system.lead][:, positions]
        within = own - link.T @ (link * system.reciprocal[:, None])
        active = independent(within, WITHIN_FLOOR * own.diagonal())
        self.columns, positions = system.free[positions[active]], positions[active]
        self.own = own[np.ix_(active, active)]
        self.whitener = np.linalg.inv(np.linalg.cholesky(within[np.ix_(active, active)])).T
        others = system.others
        self.link = link[:, active]
        self.between = {(0, j): system.by_level[k][:, positions].T for j, k in enumerate(others, 1)}
        ends = accumulate([len(self.own), *(system.sizes[k] for k in others)], initial=0)
        self.parts = [slice(*pair) for pair in pairwise(ends)]
        self.totals = np.concatenate([np.zeros(len(self.own)), *(system.totals[k] for k in others)])
        self.ridge = _RIDGE * np.r_[within.diagonal()[active], self.totals[len(self.own) :]]

    @cached_property
    def links(self) -> list[Any]:
        """The tables of the lead factor with the columns, and with each other factor."""
        return [self.link, *(self.system.table(self.system.lead, k) for k in self.system.others)]

    @cached_property
    def among(self) -> dict[tuple[int, int], Any]:
        """Those of all other pairs, by their places in `parts`."""
        pairs = combinations(enumerate(self.system.others, 1), 2)
        return self.between | {(i, j): self.system.table(a, b) for (i, a), (j, b) in pairs}

    @cached_property
    def _backwards(self) -> list[Any]:
        return [link.T for link in self.links]

    @cached_property
    def _both_ways(self) -> list[tuple[slice, Any, slice]]:
        tables = self.between if self.system.by_rows else self.among
        pairs = [(self.parts[i], table, self.parts[j]) for (i, j), table in tables.items()]
        return pairs + [(columns, table.T, rows) for rows, table, columns in pairs]

    def _to_lead(self, vector: Array) -> Array:
        if self.system.by_rows:
            (lead, others), (own, effects) = self.system.dummies, np.split(vector, [len(self.own)])
            return np.asarray(self.link @ own + lead.T @ (self.system.weights * (others @ effects)))
        summed = sum(_times(m, vector[p]) for m, p in zip(self.links, self.parts, strict=True))
        return np.asarray(summed)

    def _from_lead(self, lead: Array) -> Array:
        lead = lead * self.system.reciprocal
        if self.system.by_rows:
            first, others = self.system.dummies
            return np.concatenate(
                [lead @ self.link, others.T @ (self.system.weights * (first @ lead))]
            )
        return np.concatenate([_times(matrix, lead) for matrix in self._backwards])

    def _apply(self, vector: Array) -> Array:
        result: Array = self.ridge * vector - self._from_lead(self._to_lead(vector))
        result[self.parts[0]] += self.own @ vector[self.parts[0]]
        if self.system.by_rows:
            others, effects = self.system.dummies[1], np.s_[len(self.own) :]
            result[effects] += others.T @ (self.system.weights * (others @ vector[effects]))
        else:
            result += self.totals * vector
        for rows, table, columns in self._both_ways:
            result[rows] += _times(table, vector[columns])
        return result

    @cached_property
    def lead_links(self) -> Any:
        return scipy.sparse.hstack([scipy.sparse.csr_array(m) for m in self.links], format="csr")

    @cached_property
    def matrix(self) -> Any:
        """The reduced matrix itself, or None if forming it would cost too much."""
        if self.system.by_rows:
            return None
        links = self.lead_links
        if (np.diff(links.indptr) ** 2.0).sum() > 1e7 + 100 * len(self.system.block):
            return None
        grid: list[list[Any]] = [[None] * len(self.parts) for _ in self.parts]
        for k, part in enumerate(self.parts):
            grid[k][k] = scipy.sparse.diags_array(self.totals[part]) if k else self.own
        for (i, j), table in self.among.items():
            grid[i][j] = scipy.sparse.csr_array(table)
            grid[j][i] = grid[i][j].T
        whole = scipy.sparse.block_array([[scipy.sparse.csr_array(m) for m in row] for row in grid])
        scaled = links.copy()
        scaled.data *= self.system.reciprocal.repeat(np.diff(links.indptr))
        shared = links.T.tocsr() @ scaled
        return (whole - shared + scipy.sparse.diags_array(self.ridge)).tocsr()

    @cached_property
    def factor(self) -> Any:
        matrix = self.matrix + scipy.sparse.diags_array((self.ridge == 0).astype(float))
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}
        return scipy.sparse.linalg.splu(matrix.tocsc(), **options, options={"SymmetricMode": True})

    def _is_narrow(self) -> bool:
        """Whether the matrix is sure to factorise quickly: its envelope bounds the work."""
        graph = self.matrix[self.parts[1], self.parts[1]] + scipy.sparse.eye_array(
            self.links[1].shape[1]
        )
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
        earliest = np.minimum.reduceat(np.argsort(order)[graph.indices], graph.indptr[:-1])
        widths = np.argsort(order) - earliest + (self.matrix.shape[0] - len(order))
        return bool((widths**2.0).sum() < 2_000 * max(len(self.system.block), 200_000))

    def _gradients(
        self,
        apply: Callable[[Array], Array],
        diagonal: Array,
        right: Array,
        tolerance: float,
        steps: int,
    ) -> tuple[Array, bool]:
        scale = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0)

        def whiten(vector: Array, matrix: Array) -> Array:
            result: Array = vector * scale
            result[self.parts[0]] = matrix @ vector[self.parts[0]]
            return result

        operator = scipy.sparse.linalg.LinearOperator(
            (len(right), len(right)),
            lambda vector: whiten(apply(whiten(vector, self.whitener)), self.whitener.T),
            dtype=float,
        )
        whitened = whiten(right, self.whitener.T)
        found, failed = scipy.sparse.linalg.cg(operator, whitened, rtol=tolerance, maxiter=steps)
        return whiten(found, self.whitener), not failed

    def _solve(self, right: Array, tolerance: float) -> tuple[Array, bool]:
        effort = self.system.effort
        if len(self.parts) == 1:
            return self.whitener @ (self.whitener.T @ right), True
        if not effort.explicit and not self.system.has_few_movers:
            found, solved = self._gradients(
                self._apply, self.totals, right, tolerance, _QUICK_STEPS
            )
            if solved:
                return found, True
        effort.explicit = True
        if self.matrix is None:
            return self._gradients(self._apply, self.totals, right, tolerance, _MAX_STEPS)
        if effort.factorise is None:
            effort.factorise = self._is_narrow()
        if not effort.factorise:
            diagonal = self.matrix.diagonal() + _PRECONDITIONER_RIDGE * self.totals
            # A weak link hides a large error behind a small residual.
            tight = max(tolerance / 100, _TIGHTEST)
            found, solved = self._gradients(self.matrix.dot, diagonal, right, tight, _SPARSE_STEPS)
            if solved:
                return found, True
            effort.factorise = True
        found = self.factor.solve(right)
        return found + self.factor.solve(self.ridge * found), True

    def solve(self, right: Array, tolerance: float) -> tuple[Array, bool]:
        """The solution as a full vector in solver coordinates, and whether it is accurate."""
        system = self.system
        effects = system.design.layout.effects
        lead = right[effects[system.lead]]
        rest = np.concatenate([right[self.columns], *(right[effects[k]] for k in system.others)])
        rest -= self._from_lead(lead)
        for part in self.parts[1:]:  # Each sums to zero but for rounding, which has no solution.
            rest[part] -= self.totals[part] * (rest[part].sum() / self.totals[part].sum())
        found, solved = self._solve(rest, tolerance)
        result = system.design.spread(found[self.parts[0]], self.columns)
        for k, part in zip(system.others, self.parts[1:], strict=True):
            result[effects[k]] = found[part]
        result[effects[system.lead]] = (lead - self._to_lead(found)) * system.reciprocal
        return result, solved


def _times(matrix: Any, vector: Array) -> Array:
    return np.atleast_1d(matrix @ vector)
