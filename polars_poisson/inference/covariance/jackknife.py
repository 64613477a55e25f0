"""The one-step jackknife over clusters.

Leaving a cluster out moves the estimate by d, where (H - H_g) d is its score. In coordinates in
which H is the identity, that needs only the cluster's weighted rows U and its residuals r:
d = (I - U'U)^-1 U'r = U'(I - UU')^-1 r, whichever is the smaller system.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter, joint_codes
from polars_poisson.core.blocks import Block, Resident, Source, Term
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.core.parallel import fold
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.families.base import Family
from polars_poisson.inference.covariance.clusters import Clustered, are_too_few, require_several
from polars_poisson.inference.covariance.keyed_scores import one_at_a_time
from polars_poisson.inference.covariance.leverage import MAX_SIDE_LEVELS
from polars_poisson.inference.covariance.sandwich import Meat
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.linalg import independent
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.shrinkage.links import Links, Places
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.systems.absorbed import gather

# A direction of which the other clusters hold less than this share is one that they cannot fix.
_OWN_DIRECTION = 1e-6
_DEPENDENT = 1e-9
# The entries of a table that is made at one time, and the rows past which a cluster is condensed.
_ENTRIES, _MANY_ROWS = 1_000_000, 128


def _scores_and_weights(solution: Solution, block: Block) -> tuple[Products, Array, Array]:
    (products,), etas = solution.evaluate(block)
    return products, solution.family.scores(block, etas)[0], solution.family.curvature(block, etas)


@dataclass(frozen=True)
class _Dummies:
    """Absorbed factors as whitened columns, less the `means` of a factor nested in the clusters."""

    design: Design
    whitener: Array
    nested: int | None
    means: Links | None

    @classmethod
    def of(cls, solution: Solution, rows: Block) -> "_Dummies":
        layout = solution.count.design.layout
        factors = sorted(layout.absorbed, key=layout.sizes.__getitem__, reverse=True)
        nested = next((f for f in factors if _is_nested(rows, f, layout.sizes[f])), None)
        terms, width = [], 0
        for factor in (own for own in factors if own != nested):
            terms.append(Term((factor,), ("full",), (), np.arange(layout.sizes[factor]) + width))
            width += layout.sizes[factor]
        if width > MAX_SIDE_LEVELS:
            raise FitError(
                "The jackknife needs a dummy for each level of the absorbed factors, except one "
                f"that is nested in the clusters, and takes at most {MAX_SIDE_LEVELS:,}. Leave out "
                "vcov='HC3'."
            )
        design = Design(Layout(terms, layout.sizes, sheet_cells=0))
        products, weights = Products(design, rows), _scores_and_weights(solution, rows)[2]
        gram, means = assemble(products.cross(products, weights), design), None
        floor = _DEPENDENT * gram.diagonal() + _DEPENDENT**2 * weights.mean()
        if nested is not None:
            levels = Scatter(rows.codes[nested], layout.sizes[nested])
            links = Places.of(design, np.arange(width)).links(products, levels, weights)
            shares = 1 / np.maximum(levels(weights), np.finfo(float).tiny)
            gram, means = gram - links.gram(shares), links.scaled(shares)
        keep = independent(gram, floor)
        whitener = np.zeros((width, keep.sum()))
        whitener[keep] = _whitener(np.linalg.cholesky(gram[np.ix_(keep, keep)]))
        return cls(design, whitener, nested, means)

    def __call__(self, block: Block) -> Array:
        rows = np.zeros((len(block), self.whitener.shape[1]))
        for term in self.design.layout.terms:
            rows += self.whitener[term.columns[block.codes[term.factors[0]]]]
        if self.means is not None and self.nested is not None:
            levels, places = np.unique(block.codes[self.nested], return_inverse=True)
            rows -= self.means.of(levels).times(self.whitener)[places]
        return rows


def _is_nested(rows: Block, factor: int, size: int) -> bool:
    homes = np.zeros(size, rows.codes[-1].dtype)
    homes[rows.codes[factor]] = rows.codes[-1]
    return bool((homes[rows.codes[factor]] == rows.codes[-1]).all())


def _whitener(lower: Array) -> Array:
    return np.asarray(scipy.linalg.solve_triangular(lower, np.eye(len(lower)), lower=True).T)


@dataclass(frozen=True)
class _Rows:
    """Each row's cluster, and its [U, r]. Rows with the same cross products serve as well."""

    parts: tuple[tuple[Array, Array], ...]

    def condensed(self) -> tuple[Array, Array]:
        """So that no cluster keeps many more rows than there are columns."""
        keys, rows = map(np.concatenate, zip(*self.parts, strict=True))
        order = np.argsort(keys, kind="stable")
        own, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
        is_large = sizes > max(2 * rows.shape[1], _MANY_ROWS)
        kept = order[np.repeat(~is_large, sizes)]
        parts = [(keys[kept], rows[kept])]
        for key, start, size in zip(own[is_large], starts[is_large], sizes[is_large], strict=True):
            parts.append((np.full(rows.shape[1], key), _root(rows[order[start : start + size]])))
        keys, rows = map(np.concatenate, zip(*parts, strict=True))
        return keys, rows

    def __add__(self, other: "_Rows") -> "_Rows":
        both = _Rows(self.parts + other.parts)
        sizes = [rows.size for _, rows in both.parts]
        return _Rows((both.condensed(),)) if sum(sizes) > 2 * sizes[0] + _ENTRIES else both


def _root(rows: Array) -> Array:
    gram = np.dot(rows.T, rows)
    lengths = np.sqrt(gram.diagonal()) + np.finfo(float).eps * np.sqrt(gram.max()) + 1e-150
    sizes, directions = np.linalg.eigh(gram / np.outer(lengths, lengths))
    return np.asarray((directions * np.sqrt(np.maximum(sizes, 0))).T * lengths)


def _whitened(
    solution: Solution,
    whitener: Array,
    dummies: _Dummies | None,
    shard: tuple[int, int],
    block: Block,
) -> tuple[_Rows | None]:
    if shard[1] > 1:
        block = block.take(np.flatnonzero(block.codes[-1] % shard[1] == shard[0]))
    if not len(block):
        return (None,)
    products, scores, weights = _scores_and_weights(solution, block)
    columns = [products.solver_rows()[:, solution.count.free] @ whitener]
    columns += [dummies(block)] if dummies else []
    ratios = np.divide(scores, weights, out=np.zeros(len(block)), where=weights > 0)
    return (
        _Rows(
            ((block.codes[-1], np.column_stack([*columns, ratios]) * np.sqrt(weights)[:, None]),)
        ),
    )


def _of_stack(width: int, stack: Array) -> tuple[Array, Array]:
    """The sum of dd', and of the same for directions that only one cluster determines."""
    rows, residuals = stack[..., :-1], stack[..., -1:]
    transposed, is_short = rows.swapaxes(1, 2), rows.shape[1] < rows.shape[2]
    shares, directions = np.linalg.eigh(rows @ transposed if is_short else transposed @ rows)
    is_own = shares > 1 - _OWN_DIRECTION
    along = directions.swapaxes(1, 2) @ (residuals if is_short else transposed @ residuals)
    directions = (transposed[:, :width] @ directions) if is_short else directions[:, :width]
    moves = (directions @ (along / np.where(is_own, np.inf, 1 - shares)[..., None]))[..., 0]
    own = directions.swapaxes(1, 2)[is_own]
    return moves.T @ moves, own.T @ own


def _of_clusters(width: int, keys: Array, rows: Array) -> tuple[Array, Array, int]:
    order = np.argsort(keys, kind="stable")
    _, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    classes, stacks = np.ceil(2 * np.log2(sizes)), []
    for own in (np.flatnonzero(classes == label) for label in np.unique(classes)):
        stacks += np.array_split(own, -(-len(own) * sizes[own].max() * rows.shape[1] // _ENTRIES))

    def kernel(clusters: Array) -> tuple[Array, Array]:
        places, counts = np.arange(sizes[clusters].max()), sizes[clusters, None]
        at = order[starts[clusters, None] + np.minimum(places, counts - 1)]
        return _of_stack(width, rows[at] * (places < counts)[..., None])

    return *fold(kernel, [own for own in stacks if len(own)]), len(sizes)


def _on_one_key(
    sizes: list[int], kernel: partial[tuple[_Rows | None]], block: Block
) -> tuple[_Rows | None]:
    return kernel(_with_one_key(sizes, block))


def _with_one_key(sizes: list[int], block: Block) -> Block:
    return replace(
        block, codes=(*block.codes, joint_codes(block.codes[-len(sizes) :], sizes).astype(np.int64))
    )


def _moves(
    solution: Solution, lower: Array, data: Dataset, source: Source, sizes: list[int]
) -> tuple[Array, Array, int]:
    dummies, width = None, len(lower)
    if solution.count.design.layout.absorbed:
        source = Resident([rows := gather(source)])
        dummies = _Dummies.of(solution, _with_one_key(sizes, rows))
        width += dummies.whitener.shape[1]
    held = min(data.first_pass.kept, math.prod(sizes) * max(2 * width, _MANY_ROWS))
    shards = math.ceil(32 * held * (width + 1) / max(data.budget, 2**26))
    squares, own, count = np.zeros(lower.shape), np.zeros(lower.shape), 0
    for shard in range(shards):
        kernel = partial(_whitened, solution, _whitener(lower), dummies, (shard, shards))
        if found := source.reduce(
            partial(_on_one_key, sizes, kernel), shards * _ENTRIES // (width + 1)
        )[0]:
            more = _of_clusters(len(lower), *found.condensed())
            squares, own, count = squares + more[0], own + more[1], count + more[2]
    return squares, own, count


@dataclass(frozen=True)
class Jackknife(Clustered):
    kind: str = "HC3"

    @property
    def label(self) -> str:
        return f"jackknife({self.cluster[0]})"

    def describe(self, counts: Array) -> str:
        return f"jackknife {super().describe(counts)}"

    def why_undefined(self, counts: Array) -> str:
        if are_too_few(counts):
            return super().why_undefined(counts)
        return "Without one of the clusters there is no estimate, so the jackknife is undefined"

    def check(self, family: Family) -> None:
        if len(self.cluster) > 1:
            raise UsageError(
                "The jackknife, vcov='HC3', takes one way of clusters. Use 'HC0' or 'HC1'."
            )
        if not family.has_leverage:
            raise self.refusal(f"family={family.name!r}, which has no leverage")

    def meat(self, solution: Solution, data: FitData) -> Meat:
        dataset, lower = one_at_a_time(data), np.linalg.cholesky(solution.information)
        squares, own, count = _moves(
            solution, lower, dataset, *dataset.keyed(self.columns(data.schema))
        )
        require_several(count, self.cluster)
        counts = np.array([count], float)
        squares *= np.nan if are_too_few(counts) else (count - 1) / count
        return Meat(lower @ squares @ lower.T, lower @ own @ lower.T if own.any() else None, counts)
