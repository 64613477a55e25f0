"""How the levels of absorbed factors are connected, and what that means for the rank."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.solver.linalg import independent

_EXACT_RANK_LEVELS = 500
# A level with less than this share of its links to itself is fixed by the others.
_DEPENDENT = 1e-9


class Connections(NamedTuple):
    """`sets` labels, for each later factor, its own levels and the first's by connected set."""

    rank: int
    is_bound: bool
    is_connected: bool
    sets: list[tuple[Array, Array]]


def _sets(a: Array, b: Array, size_a: int, size_b: int) -> tuple[int, Array, Array]:
    """The number of connected sets that hold rows, and each level's set."""
    if size_a < size_b:
        count, sets_b, sets_a = _sets(b, a, size_b, size_a)
        return count, sets_a, sets_b
    # Each level of the larger factor stands in for one of its partners, which shrinks the graph.
    partner = np.full(size_a, b[0])
    partner[a] = b
    few = 16 * size_b
    count, labels = _components(partner[a[:few]], b[:few], size_b)
    if count > 1:  # Of the other rows, only those that join two sets matter.
        ends = labels[partner].take(a), labels.take(b)
        joining = np.flatnonzero(ends[0] != ends[1])
        labels = _components(ends[0][joining], ends[1][joining], count)[1][labels]
        count = len(np.unique(labels[partner]))
    return count, labels[partner], labels


def _components(a: Array, b: Array, size: int) -> tuple[int, Array]:
    graph = scipy.sparse.coo_array((np.ones(len(a)), (a, b)), (size, size))
    count, labels = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return count, labels


def connections(codes: Sequence[Array], sizes: Sequence[int], used: int) -> Connections:
    """The rank of `used` dummies. Pairs give it for two factors, and a bound for more."""
    if all(np.count_nonzero(np.diff(code[:1_000])) < 500 for code in codes):
        # In a panel most rows repeat the one before, and connect nothing new.
        is_new = np.r_[True, reduce(np.logical_or, (code[1:] != code[:-1] for code in codes))]
        codes = [code[is_new] for code in codes]
    found = {
        (i, j): _sets(codes[i], codes[j], sizes[i], sizes[j])
        for i, j in combinations(range(len(codes)), 2)
    }
    later = range(1, len(codes))
    rank = used - sum(max(found[i, j][0] for i in range(j)) for j in later)
    is_bound = len(codes) > 2
    if is_bound and sum(sizes) - max(sizes) <= _EXACT_RANK_LEVELS:
        rank, is_bound = _exact_rank(codes, sizes), False
    is_connected = rank == used - len(later)
    return Connections(rank, is_bound, is_connected, [found[0, j][1:] for j in later])


def indicators(codes: Sequence[Array], sizes: Sequence[int]) -> Any:
    """The sparse dummies of some factors, side by side."""
    columns = np.stack(codes, axis=1).astype(np.int32) + np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    starts = np.arange(0, columns.size + 1, len(codes))
    return scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), starts), (len(columns), sum(sizes))
    )


def _exact_rank(codes: Sequence[Array], sizes: Sequence[int]) -> int:
    first, *others = np.argsort([-size for size in sizes], kind="stable").tolist()
    lead = indicators([codes[first]], [sizes[first]])
    rest = indicators([codes[k] for k in others], [sizes[k] for k in others])
    links, own = lead.T @ rest, (rest.T @ rest).toarray()
    means = scipy.sparse.diags_array(1 / np.maximum(lead.sum(axis=0), 1)) @ links
    within = own - (links.T @ means).toarray()
    rest_rank = independent(within, _DEPENDENT * own.diagonal()).sum()
    return int(np.count_nonzero(lead.sum(axis=0)) + rest_rank)
