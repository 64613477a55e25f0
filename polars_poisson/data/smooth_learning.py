"""The knots of smooths, at the quantiles of the distinct values, and their centring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.errors import DataError
from polars_poisson.core.parallel import each, fold
from polars_poisson.data.basis_learning import Fold
from polars_poisson.data.reader import Batch
from polars_poisson.formula.bases import Smooth
from polars_poisson.formula.terms import Variable, fewest_knots

_DEFAULT_KNOTS = 10
# A distinct value with its copies while it is sorted, and the fewest that a pass may keep.
_BYTES_PER_VALUE, _FEWEST_KEPT = 40, 500_000


@dataclass(frozen=True)
class _Lowest:
    """Sorted runs of distinct values, of which only the lowest `most` are wanted."""

    runs: tuple[Array, ...]
    most: int

    def values(self) -> Array:
        if len(self.runs) == 1:
            return self.runs[0][: self.most]
        merged = np.sort(np.concatenate(self.runs), kind="stable")  # Which merges runs.
        return np.asarray(merged[np.diff(merged, prepend=-np.inf) > 0][: self.most])

    def __add__(self, other: "_Lowest") -> "_Lowest":
        both = _Lowest(self.runs + other.runs, self.most)
        is_large = sum(map(len, both.runs)) > 2 * self.most
        return _Lowest((both.values(),), self.most) if is_large else both


def _lowest(key: str, above: float, most: int, batch: Batch) -> _Lowest:
    values = np.unique(floats(batch.number(key)))
    return _Lowest((values[values.searchsorted(above, "right") :][:most],), most)


def _distinct(key: str, over_batches: Fold, most: int) -> Iterator[Array]:
    """All distinct values in order, a pass for each `most` of them."""
    above = -np.inf
    while len(values := over_batches(partial(_lowest, key, above, most)).values()):
        yield values
        if len(values) < most:
            return
        above = values[-1]


def _knots(variable: Variable, over_batches: Fold, most: int) -> Array:
    key, count, floors = variable.source.text, 0, [-np.inf]
    for last in _distinct(key, over_batches, most):
        count, floors = count + len(last), [*floors, last[-1]]
    k = variable.degree or min(_DEFAULT_KNOTS, count)
    if count < 2:
        raise DataError(f"{variable.name} needs different values of {key}, but all are the same.")
    if variable.period is not None:
        return np.linspace(0, variable.period, max(k, fewest_knots(variable.period)))
    if k > count:
        raise DataError(
            f"{variable.name} needs at least {k} distinct values of {key}, but there are {count}. "
            "Lower k, or leave it out."
        )
    places = np.linspace(0, count - 1, k)
    runs, within = np.divmod([np.floor(places).astype(int), np.ceil(places).astype(int)], most)
    ends = np.zeros(runs.shape)
    for run in np.unique(runs):
        is_last = run == len(floors) - 2
        values = (
            last if is_last else over_batches(partial(_lowest, key, floors[run], most)).values()
        )
        ends[runs == run] = values[within[runs == run]]
    return np.asarray(ends[0] + (places - np.floor(places)) * (ends[1] - ends[0]))


def _totals(bases: dict[Variable, Smooth], batch: Batch) -> tuple[Array, ...]:
    def kernel(part: Batch) -> tuple[Array, ...]:
        counts = part.block.multiplicity
        own = (basis.totals(part.number(v.source.text), counts) for v, basis in bases.items())
        return counts.sum(), *own

    return fold(kernel, [replace(batch, block=block) for block in batch.block.split()])


def learn_smooths(
    variables: Sequence[Variable], over_batches: Fold, budget: float, *, is_held: bool
) -> dict[Variable, Smooth]:
    most = int(np.clip(budget / _BYTES_PER_VALUE, _FEWEST_KEPT, 2**40))
    smooths = [own for own in variables if own.kind == "s"]
    knots = each(lambda own: _knots(own, over_batches, most), smooths, parallel=is_held)
    bases = {
        v: Smooth.on(k, is_cyclic=v.period is not None) for v, k in zip(smooths, knots, strict=True)
    }
    if not bases:
        return {}
    rows, *totals = over_batches(partial(_totals, bases))
    return {
        variable: replace(basis, heights=basis.heights - own / rows)
        for (variable, basis), own in zip(bases.items(), totals, strict=True)
    }
