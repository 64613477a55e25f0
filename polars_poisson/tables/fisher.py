"""Fisher's test: the probability, given the margins, of a table no likelier than the observed one.

Columns are filled one at a time. What remains of the row totals, sorted, is a node of a network,
and a table is a path through it. Paths are enumerated from both ends and paired in the middle.
"""

from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError

MAX_PARTIAL_TABLES = 4_000_000
SIMULATIONS = 100_000
_MAX_SIMULATED_TOTAL = 10**8
# Tables this close in log-probability are tied, as in R.
_TIE = 1e-7


class _TooManyError(Exception):
    pass


class _Edges(NamedTuple):
    start: Array
    end: Array
    value: Array


class _Paths(NamedTuple):
    """Sorted by node, then value. `ways` counts the paths that share both."""

    node: Array
    value: Array
    ways: Array


def _log_weight(cells: Array) -> Array:
    weight: Array = -scipy.special.gammaln(cells + 1.0).sum(axis=-1)
    return weight


def _fan_out(counts: Array) -> tuple[Array, Array]:
    """For each of sum(counts) results, which entry it comes from and its number there."""
    if counts.sum() > MAX_PARTIAL_TABLES:
        raise _TooManyError
    source = np.repeat(np.arange(len(counts)), counts)
    return source, np.arange(len(source)) - (counts.cumsum() - counts)[source]


def _fill_column(nodes: Array, total: int, last: bool) -> tuple[_Edges, Array]:
    """Every way to take `total` from each node. After the last choice the rest is determined."""
    start = np.arange(len(nodes))
    left = np.full(len(nodes), total)
    cells = np.zeros((len(nodes), 0), np.int32)
    for row in range(nodes.shape[1]):
        low = np.maximum(left - nodes[:, row + 1 :].sum(axis=1)[start], 0)
        source, offset = _fan_out(np.minimum(left, nodes[start, row]) - low + 1)
        taken = (low[source] + offset).astype(np.int32)
        start, left, cells = start[source], left[source] - taken, np.c_[cells[source], taken]
    rest = np.sort(nodes[start] - cells, axis=1)
    if last:
        return _Edges(start, np.zeros_like(start), _log_weight(cells) + _log_weight(rest)), nodes[
            :1
        ]
    if np.log2(rest.max(axis=0) + 1.0).sum() > 62:
        raise _TooManyError
    keys = np.ravel_multi_index(tuple(rest.T), tuple(rest.max(axis=0) + 1))
    _, first, end = np.unique(keys, return_index=True, return_inverse=True)
    return _Edges(start, end, _log_weight(cells)), rest[first]


def _extended(paths: _Paths, edges: _Edges) -> _Paths:
    first, stop = (np.searchsorted(paths.node, edges.start, side) for side in ("left", "right"))
    edge, offset = _fan_out(stop - first)
    at = first[edge] + offset
    node, value = edges.end[edge], paths.value[at] + edges.value[edge]
    order = np.lexsort((value, node))
    node, value = node[order], value[order]
    new = np.flatnonzero(np.r_[True, (np.diff(node) != 0) | (np.diff(value) > _TIE / 1_000)])
    return _Paths(node[new], value[new], np.add.reduceat(paths.ways[at][order], new))


def _exact(table: Array) -> float:
    rows, columns = table.sum(axis=1), np.sort(table.sum(axis=0))
    nodes, stages = np.sort(rows)[None].astype(np.int32), []
    for k, total in enumerate(columns[:-1]):
        edges, nodes = _fill_column(nodes, total, last=k == len(columns) - 2)
        stages.append(edges)
    ahead = behind = _Paths(np.zeros(1, np.intp), np.zeros(1), np.ones(1))
    while stages:  # Grow whichever end is the smaller.
        if len(ahead.node) <= len(behind.node):
            ahead = _extended(ahead, stages.pop(0))
        else:
            start, end, value = stages.pop()
            behind = _extended(behind, _Edges(end, start, value))
    constant = _log_weight(np.array([rows.sum()])) - _log_weight(np.r_[rows, columns])
    limit, p_value = _log_weight(table.ravel()) + _TIE, 0.0
    pieces = (
        np.split(np.c_[p.value, p.ways], np.flatnonzero(np.diff(p.node)) + 1)
        for p in (ahead, behind)
    )
    for front, back in zip(*pieces, strict=True):
        tail = np.r_[-np.inf, np.logaddexp.accumulate(back[:, 0] + np.log(back[:, 1]))]
        reach = np.searchsorted(back[:, 0], limit - front[:, 0], side="right")
        p_value += front[:, 1] @ np.exp(constant + front[:, 0] + tail[reach])
    return p_value


def _two_by_two(table: Array) -> float:
    """By ratios of neighbouring probabilities, which stay exact for totals past 2^32."""
    (a, b), (c, d) = table.astype(float)
    rows, columns, n = a + b, a + c, a + b + c + d
    mean = rows * columns / n
    reach = (
        45 * np.sqrt(mean * (1 - rows / n) * (1 - columns / n)) + 300
    )  # Beyond it, all underflow.
    k = np.arange(max(0, a - d, np.floor(mean - reach)), min(rows, columns, mean + reach) + 1)
    if not k[0] <= a <= k[-1]:
        return 0.0
    logs = np.r_[
        0, np.log((rows - k[:-1]) * (columns - k[:-1]) / (k[1:] * (d - a + k[1:]))).cumsum()
    ]
    chances = np.exp(logs - logs.max())
    return float(chances[logs <= logs[int(a - k[0])] + _TIE].sum() / chances.sum())


def _simulated(table: Array) -> float:
    tables = scipy.stats.random_table(
        table.sum(axis=1), table.sum(axis=0), seed=np.random.default_rng(0)
    )
    size = max(1, min(SIMULATIONS // 10, 2_000_000 // table.size))
    limit = _log_weight(table.ravel()) + _TIE
    draws = np.concatenate([_log_weight(tables.rvs(size).reshape(size, -1)) for _ in range(10)])
    return float((1 + (draws <= limit).sum()) / (1 + len(draws)))


def fisher_test(table: Array) -> tuple[float, bool]:
    """The p-value, and whether it is exact. Otherwise it is from a seeded simulation."""
    if table.shape == (2, 2):
        return min(_two_by_two(table), 1.0), True
    if table.sum() > _MAX_SIMULATED_TOTAL:
        raise DataError(
            f"Above 2 x 2, Fisher's test takes at most {_MAX_SIMULATED_TOTAL:,} rows. "
            "Use method='pearson'."
        )
    try:
        return min(_exact(table if len(table) <= table.shape[1] else table.T), 1.0), True
    except _TooManyError:
        return _simulated(table), False
