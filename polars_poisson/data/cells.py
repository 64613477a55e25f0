"""Rows that share their predictors, as cells.

Such rows share a rate, so a Poisson fit needs only their totals. Other families need the rows
themselves, and for them only identical rows are merged, into one with a frequency.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, floats, joint_codes, scaled
from polars_poisson.core.blocks import BLOCK_ROWS, Block
from polars_poisson.core.parallel import each, fold
from polars_poisson.data.factors import code_type, factorize
from polars_poisson.data.reader import Batch

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _amounts(block: Block) -> dict[str, Array]:
    """What an entry adds to its cell even without events."""
    mass, count = block.mass, block.multiplicity
    exposure = (
        scaled(block.exposure, mass)
        if block.exposure is not None
        else count
        if mass is None
        else mass
    )
    sums = {"exposure": exposure, "count": count}
    return sums if block.risk is None else sums | {"risk": scaled(block.risk, mass)}


def cell_sums(block: Block) -> dict[str, Array]:
    """What each entry adds to its cell, under the names of `Block`'s fields."""
    y, square = floats(block.y), block.square
    events = scaled(y, block.mass)
    if square is None:
        square = events * y if block.exposure is None else events * (y / block.exposure)
    return {"y": events, "square": square, **_amounts(block)}


def _identity(block: Block, exact: bool) -> dict[Any, Array]:
    """The numeric arrays that must be equal within a cell, by position or field name."""
    fields = ("y", "exposure", "weight", "risk") if exact else ()
    own = {name: getattr(block, name) for name in fields if getattr(block, name) is not None}
    return {**dict(enumerate(block.values)), **own}


def would_shrink(block: Block, exact: bool, rows: int) -> bool:
    """Whether data of `rows` rows like these repeats itself enough, from a sample's collisions."""
    size = min(len(block), max(2_000, 12 * math.isqrt(rows)))
    at: slice | Array = slice(None)
    if size < len(block):  # `np.unique` would hash, at several times the cost.
        drawn = np.sort(np.random.default_rng(0).integers(len(block), size=size))
        at = drawn[np.diff(drawn, prepend=-1) > 0]
    mixed: Any = np.uint64(0)
    for key in (*_identity(block, exact).values(), *block.codes):
        bits = floats(key[at]).view(np.uint64)
        mixed = (mixed ^ bits ^ (bits >> np.uint64(32))) * _MIXER
        if key.dtype.kind == "f" and not _repeats(bits, rows):
            return False
    return len(block) > 1 if np.ndim(mixed) == 0 else _repeats(mixed, rows)


def _repeats(sample: Array, rows: int) -> bool:
    """A few very common cells must not hide many single rows, so count those too."""
    ordered = np.sort(sample)
    same = ordered[1:] == ordered[:-1]
    if len(sample) >= rows:
        return bool(np.count_nonzero(same) >= max(1, rows // 10))
    first_repeats = np.count_nonzero(same[:1]) + np.count_nonzero(same[1:] & ~same[:-1])
    share = len(sample) / rows
    return bool(first_repeats >= 0.7 * len(sample) * share / (1 + share) or same.mean() > 0.5)


def _sums_by_key(sizes: Sequence[int], exact: bool, block: Block) -> tuple[Array, ...]:
    keys = joint_codes(block.codes, sizes) if sizes else np.zeros(len(block), np.int32)
    scatter = Scatter(keys, size := math.prod(sizes))
    if exact:
        return (scatter(block.multiplicity),)
    keyed = replace(block, codes=(keys,))
    if (rows := keyed.with_events) is keyed:
        return tuple(map(scatter, cell_sums(block).values()))
    of_events, some = cell_sums(rows), Scatter(rows.codes[0], size)
    sums = {name: some(of_events[name]) for name in ("y", "square")}
    sums |= {name: scatter(own) for name, own in _amounts(block).items()}
    return tuple(sums[name] for name in of_events)


def dense_ids(codes: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, int]:
    """Number the combinations that occur, where there are too many possible ones for a table."""
    ids, size = codes[0], sizes[0]
    for code, levels in zip(codes[1:], sizes[1:], strict=True):
        if size * levels >= 2**62:
            ids, values = factorize(pl.Series(ids))
            size = len(values)
        ids, size = joint_codes([ids, code], [size, levels]), size * levels
    ids, values = factorize(pl.Series(ids))
    return ids, len(values)


def to_cells(batch: Batch, exact: bool) -> Batch:
    """Merge rows, or cells again. With `exact`, only identical rows merge."""
    block = batch.block
    numeric = _identity(block, exact)
    coded = each(lambda values: factorize(pl.Series(values)), list(numeric.values()))
    codes = [*block.codes, *(factor.codes for factor in coded)]
    sizes = [*map(len, batch.levels.values()), *(len(factor.values) for factor in coded)]
    tabled = math.prod(sizes) <= max(len(block) // 2, 4_096)
    ids, size = (None, math.prod(sizes)) if tabled else dense_ids(codes, sizes)
    keyed = replace(block, codes=tuple(codes) if ids is None else (ids,), values=())
    kernel = partial(_sums_by_key, sizes if tabled else [size], exact)
    sums = fold(kernel, keyed.split(max(2 * BLOCK_ROWS, 2 * size)))
    names = ["count"] if exact else list(cell_sums(block.take(slice(0, 1))))
    filled = np.flatnonzero(sums[names.index("count")])
    found: dict[Any, Any] = {name: array[filled] for name, array in zip(names, sums, strict=True)}
    if ids is None:
        keys = np.unravel_index(filled, sizes, order="F") if sizes else ()
    else:
        member = np.empty(size, np.intp)
        member[ids] = np.arange(len(block))
        keys = tuple(code.take(member[filled]) for code in codes)
    for name, factor, key in zip(numeric, coded, keys[len(block.codes) :], strict=True):
        found[name] = factor.values.to_numpy().take(key)
    if exact:
        found["freq"] = found.pop("count")
    kept = zip(keys[: len(block.codes)], sizes, strict=False)
    values = tuple(found.pop(position) for position in range(len(block.values)))
    cells = Block(tuple(key.astype(code_type(size)) for key, size in kept), values, **found)
    return replace(batch, block=cells)


def as_cells(batch: Batch, exact: bool) -> Batch:
    """Every row as a cell of its own, so that it can be joined with real ones."""
    block = batch.block
    if exact:
        return replace(batch, block=replace(block, freq=block.multiplicity))
    return replace(batch, block=Block(block.codes, block.values, columns=None, **cell_sums(block)))
