"""A quadratic plus weighted absolute values, minimised over a changing set of coefficients."""

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver.linalg import solve_symmetric

# A coefficient at zero stays there unless its pull passes its cost by this share.
_SLACK = 1e-7
_FEWEST_JOINING = 16


def minimise(matrix: Array, ridge: Array, pull: Array, costs: Array, start: Array) -> Array:
    """The b that minimises b'(matrix + ridge)b / 2 - pull'b + costs'|b|.

    With the signs held it is a quadratic. A step ends where a sign would change, and at the minimum
    the coefficients that pull hardest join. Every step descends, so no set comes back.
    """
    values, signs, is_free = start.copy(), np.sign(start), costs == 0

    def slopes(at: Array) -> Array:
        return np.asarray(pull - matrix @ at - ridge * at)

    slope = slopes(values)
    for _ in range(100 + 20 * len(pull)):
        active = np.flatnonzero((signs != 0) | is_free)
        own = matrix.take(active, 0).take(active, 1)
        own.flat[:: len(active) + 1] += ridge[active]
        step = np.zeros(len(values))
        step[active] = solve_symmetric(own, (slope - costs * signs)[active, None]).values[:, 0]
        crosses = ((values + step) * signs < 0) & ~is_free
        if (turned_away := crosses & (values == 0)).any():
            signs[turned_away] = 0
            if (signs != np.sign(values))[~is_free].any():
                continue
            return values  # None could join, so their pull was rounding error.
        if crosses.any():
            shares = np.where(crosses, -values / np.where(crosses, step, 1.0), np.inf)
            cut = np.where(crosses, 0.0, values + step)
            gain = (slope + slopes(cut)) @ (cut - values) / 2 - costs @ (abs(cut) - abs(values))
            values = cut if gain > 0 else (values + shares.min() * step) * (shares > shares.min())
            signs, slope = np.sign(values), slopes(values)
            continue
        values = values + step
        signs, slope = np.sign(values), slopes(values)
        excess = np.where((values == 0) & ~is_free, abs(slope) / np.where(is_free, 1, costs), 0)
        if not (count := np.count_nonzero(excess > 1 + _SLACK)):
            break
        joining = np.argsort(-excess)[: min(count, max(_FEWEST_JOINING, len(active) // 2))]
        signs[joining] = np.sign(slope[joining])
    return values
