"""The meat of clustered errors: scores are summed within each cluster, then squared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter, joint_codes
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Resident, Source
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.core.parallel import fold
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.solver.solution import Solution

# Entries of a clusters-by-columns table that is still quick to fill and to merge.
TABLE = 262_144


def score_table(solution: Solution, keys: Array, size: int, block: Block) -> Array:
    """A column of scores per cluster. The last row counts the cluster's rows."""
    products, etas = solution.evaluate(block)
    scatter, scores = Scatter(keys, size), solution.family.scores(block, etas)
    tables = [x.by_key(scatter, score) for x, score in zip(products, scores, strict=True)]
    return np.concatenate([*tables, scatter(np.ones(len(block)))[None]])


def _square(table: Array) -> tuple[Array, int]:
    return np.dot(table[:-1], table[:-1].T), int(np.count_nonzero(table[-1]))


def _keys(ways: Sequence[int], sizes: Sequence[int], block: Block) -> Array:
    return joint_codes([block.codes[way] for way in ways], sizes)


def _whole_table(
    solution: Solution, ways: Sequence[int], sizes: Sequence[int], block: Block
) -> Array:
    return score_table(solution, _keys(ways, sizes, block), math.prod(sizes), block)


def _bucketed(
    solution: Solution, block: Block, keys: Array, size: int, width: int
) -> tuple[Array, int]:
    """For rows in memory: sort them into buckets of whole clusters, and square each on its own."""
    if size > len(block):
        distinct, keys = np.unique(keys, return_inverse=True)
        size = len(distinct)
    bits = max(int(math.log2(TABLE / width)), (size >> 16).bit_length(), 4)
    buckets = (keys >> bits).astype(np.uint8 if size >> bits < 256 else np.uint16)
    places = np.empty(len(block), np.intp)
    places[np.argsort(buckets, kind="stable")] = np.arange(len(block))
    ordered = replace(block, codes=(*block.codes, keys & (2**bits - 1))).placed(places)

    def kernel(bucket: Block) -> tuple[Array, int]:
        tables = (score_table(solution, part.codes[-1], 2**bits, part) for part in bucket.split())
        return _square(sum(tables, next(tables)))

    ends = np.unique(np.r_[0, np.bincount(buckets).cumsum()])
    return fold(kernel, [ordered.take(slice(*pair)) for pair in pairwise(ends)])


@dataclass(frozen=True)
class _Keyed:
    """Sparse score rows by cluster, for a stream. They are summed whenever they have doubled."""

    parts: tuple[tuple[Array, "scipy.sparse.csr_array"], ...]

    def summed(self) -> tuple[Array, "scipy.sparse.csr_array"]:
        keys, places = np.unique(
            np.concatenate([keys for keys, _ in self.parts]), return_inverse=True
        )
        adder = scipy.sparse.csr_array((np.ones(len(places)), (places, np.arange(len(places)))))
        return keys, adder @ scipy.sparse.vstack([rows for _, rows in self.parts], format="csr")

    def __add__(self, other: "_Keyed") -> "_Keyed":
        both = _Keyed(self.parts + other.parts)
        sizes = [rows.nnz for _, rows in both.parts]
        return _Keyed((both.summed(),)) if sum(sizes) > 2 * sizes[0] + 8 * TABLE else both


def _keyed_shard(
    solution: Solution,
    ways: Sequence[int],
    sizes: Sequence[int],
    shard: tuple[int, int],
    block: Block,
) -> tuple[_Keyed | None]:
    keys = _keys(ways, sizes, block)
    if not len(rows := np.flatnonzero(keys % shard[1] == shard[0])):
        return (None,)
    distinct, places = np.unique(keys[rows], return_inverse=True)
    table = score_table(solution, places, len(distinct), block.take(rows))
    return (_Keyed(((distinct, scipy.sparse.csr_array(table.T)),)),)


def _by_cells(
    solution: Solution, dataset: Dataset, source: Source, ways: Sequence[int], sizes: Sequence[int]
) -> tuple[Array, int]:
    designs, size = [p.design for p in solution.predictors], math.prod(sizes)
    width = 1 + sum(design.cell_count for design in designs)
    if size * width <= TABLE:
        rows = max(solution.block_rows, min(4 * size, 4 * BLOCK_ROWS))
        return _square(source.reduce(partial(_whole_table, solution, ways, sizes), rows))
    if isinstance(source, Resident):
        (block,) = source.blocks
        return _bucketed(solution, source.finish(block), _keys(ways, sizes, block), size, width)
    # Clusters whose scores would pass the budget together take turns, a pass each.
    per_row = sum(len(design.dense_slots) + len(design.layout.sheets) for design in designs) + 1
    shards = math.ceil(
        48 * min(size * width, dataset.first_pass.kept * per_row) / max(dataset.budget, 2**24)
    )
    meat, count = np.zeros((width - 1, width - 1)), 0
    for shard in range(shards):
        kernel = partial(_keyed_shard, solution, ways, sizes, (shard, shards))
        if keyed := source.reduce(kernel, max(1_024, 8 * TABLE // width))[0]:
            scores, step = keyed.summed()[1], max(256, TABLE // width)
            for start in range(0, scores.shape[0], step):
                square, clusters = _square(scores[start : start + step].toarray().T)
                meat, count = meat + square, count + clusters
    return meat, count


def _in_stack(
    solution: Solution, ways: Sequence[int], sizes: Sequence[int], block: Block
) -> tuple[Array, Array]:
    keys = _keys(ways, sizes, block)
    if math.prod(sizes) > keys.shape[-1]:  # Number each group's own clusters from zero.
        order = np.argsort(keys, axis=-1)
        ordered, keys = np.take_along_axis(keys, order, -1), np.empty(keys.shape, np.intp)
        np.put_along_axis(
            keys, order, (np.diff(ordered, prepend=ordered[:, :1]) != 0).cumsum(-1), -1
        )
    size = int(keys.max()) + 1
    scatter = Scatter((keys + size * np.arange(len(keys))[:, None]).ravel(), size * len(keys))
    products, etas = solution.evaluate(block)
    sums = [
        scatter((x.dense[:, row] * score).ravel()).reshape(-1, size)
        for x, score in zip(products, solution.family.scores(block, etas), strict=True)
        for row in np.argsort(x.design.dense_slots)
    ]
    table, rows = np.stack(sums, axis=1), scatter(block.multiplicity.ravel()).reshape(-1, size)
    return table @ table.swapaxes(-1, -2), np.count_nonzero(rows, axis=-1)


def squared_sums(
    solution: Solution, data: FitData, source: Source, ways: Sequence[int], sizes: Sequence[int]
) -> tuple[Array, PerGroup]:
    """Over the free columns, and the number of clusters. `ways` are places among the codes."""
    if not isinstance(data, Dataset):
        return source.reduce(partial(_in_stack, solution, ways, sizes))
    narrow = tuple(replace(p, design=p.design.narrow) for p in solution.predictors)
    square, count = _by_cells(replace(solution, predictors=narrow), data, source, ways, sizes)

    return in_free_columns(solution, in_free_columns(solution, square).T), count


def in_free_columns(solution: Solution, table: Array) -> Array:
    """From the rows of a `score_table` in the narrow designs."""
    pairs = [(p.design.narrow, p.free) for p in solution.predictors]
    parts = np.split(table, np.cumsum([design.cell_count for design, _ in pairs])[:-1])
    return np.concatenate(
        [
            design.cells_to_solver(part)[free]
            for (design, free), part in zip(pairs, parts, strict=True)
        ]
    )
