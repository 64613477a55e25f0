"""The scores of a fit, summed by any keys in one pass. Memory grows with the keys alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import BLOCK_ROWS, Block
from polars_poisson.core.group_axis import FitAloneError
from polars_poisson.data.dataset import Dataset, Keyed
from polars_poisson.data.keyed_sums import KeyedSums
from polars_poisson.data.measures import Measure
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.cluster_sums import TABLE, in_free_columns, score_table
from polars_poisson.solver.solution import Solution


def one_at_a_time(data: FitData) -> Dataset:
    if not isinstance(data, Dataset):
        raise FitAloneError(np.ones(len(data.groups), bool))
    return data


def _of_block(solution: Solution, block: Block) -> list[tuple[int, Array]]:
    keys = block.codes[-1]
    low = int(keys.min())
    table = score_table(solution, keys - low, int(keys.max()) + 1 - low, block)
    return [(low, np.vstack([in_free_columns(solution, table[:-1]), table[-1]]).T)]


def of_batch(solution: Solution, batch: Keyed) -> KeyedSums:
    """A row for each key: its scores, and then its number of entries."""
    narrow = tuple(replace(p, design=p.design.narrow) for p in solution.predictors)
    rows, size, width = batch.rows, solution.block_rows, sum(p.design.cell_count for p in narrow)
    if batch.keys.height * width > TABLE:  # In order, a block holds only a run of the keys.
        rows, size = rows.sorted_by(-1), min(BLOCK_ROWS, max(256, 16 * TABLE // width))
    sums = np.zeros((batch.keys.height, len(solution.information) + 1))
    for low, table in rows.reduce(partial(_of_block, replace(solution, predictors=narrow)), size):
        sums[low : low + len(table)] += table
    return KeyedSums(((batch.keys, sums),))


def keyed_scores(
    solution: Solution, data: Dataset, keys: Sequence[Measure]
) -> tuple[pl.DataFrame, Array]:
    """The distinct keys in level order, and a row of scores for each."""
    found, sums = data.over_keys(keys, partial(of_batch, solution)).summed()
    return found, sums[:, :-1]
