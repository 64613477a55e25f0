"""Columns as integer codes and their distinct values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, even_slices, thinned
from polars_poisson.core.blocks import BLOCK_ROWS
from polars_poisson.core.columns import unnamed
from polars_poisson.core.levels import FEW_VALUES, is_text

_HASH_SAMPLE = 4_096
_HASH_SLOTS = 2**16


class Factor(NamedTuple):
    """`values` are distinct, in no particular order, and need not all occur."""

    codes: Array
    values: pl.Series


def code_type(size: int) -> type[np.integer]:
    return np.uint8 if size <= 2**8 else np.uint16 if size <= 2**16 else np.int32


def factorize(series: pl.Series) -> Factor:
    """Code a column that has no nulls."""
    dtype, series = series.dtype, unnamed(series)
    if len(series) <= FEW_VALUES and is_text(dtype):
        return _of_few(series)
    if isinstance(dtype, pl.Enum):
        return Factor(series.to_physical().to_numpy(), dtype.categories.cast(dtype))
    if dtype == pl.Boolean:
        return Factor(series.to_numpy().view(np.uint8), pl.Series([False, True]))
    if isinstance(dtype, pl.Categorical):
        values = series.unique()
        ids = values.to_physical().to_numpy()
        table = np.zeros(ids.max(initial=0) + 1, code_type(len(values)))
        table[ids] = np.arange(len(values))
        return Factor(table.take(series.to_physical().to_numpy()), values.cast(pl.String))
    if len(series) and dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128):
        numbers = series.to_numpy()
        low, size = numbers.min(), int(numbers.max()) - int(numbers.min()) + 1
        if size <= max(32, len(series) // 2) and size <= np.iinfo(numbers.dtype).max:
            codes = np.subtract(
                numbers, low, out=np.empty(len(series), code_type(size)), casting="unsafe"
            )
            return Factor(codes, pl.Series(low + np.arange(size, dtype=numbers.dtype)))
    return _by_hash(series) if len(series) > 8 * _HASH_SAMPLE else _by_dictionary(series)


def _of_few(series: pl.Series) -> Factor:
    texts, dtype = series.to_list(), series.dtype
    if isinstance(dtype, pl.Enum) and len(dtype.categories) <= FEW_VALUES:
        levels, values = dtype.categories.to_list(), dtype.categories.cast(dtype)
    else:
        levels = sorted(set(texts))
        values = pl.Series(levels, dtype=dtype if isinstance(dtype, pl.Enum) else pl.String)
    places = {text: k for k, text in enumerate(levels)}
    return Factor(np.array([places[text] for text in texts], code_type(len(levels))), values)


def _by_dictionary(series: pl.Series) -> Factor:
    values = series.unique(maintain_order=True)
    if series.dtype == pl.String:
        codes = series.cast(pl.Enum(values)).to_physical()
    else:
        codes = series.replace_strict(values, pl.int_range(len(values), dtype=pl.Int32, eager=True))
    return Factor(codes.to_numpy().astype(code_type(len(values)), copy=False), values)


def _by_hash(series: pl.Series) -> Factor:
    """Look rows up among a sample's values by their 64-bit hash: much quicker for few values."""
    known = series.gather(thinned(len(series), len(series) // _HASH_SAMPLE)).unique(
        maintain_order=True
    )
    if len(known) > _HASH_SAMPLE // 2:
        return _by_dictionary(series)
    hashes = known.hash().to_numpy().view(np.int64)
    slots, alone = np.unique(hashes & (_HASH_SLOTS - 1), return_index=True)
    known, hashes = known.gather(alone), hashes[alone]
    table = np.zeros(_HASH_SLOTS, np.intp)
    table[slots] = np.arange(len(known))
    codes, missed = np.empty(len(series), code_type(len(known))), []
    for part in even_slices(len(series), 2 * BLOCK_ROWS):
        own = series[part].hash().to_numpy().view(np.int64)
        codes[part] = found = table.take(own & (_HASH_SLOTS - 1))
        missed.append(np.flatnonzero(hashes.take(found) != own) + part.start)
    if not len(rows := np.concatenate(missed)):
        return Factor(codes, known)
    rest = _by_dictionary(series.gather(rows))
    codes = codes.astype(code_type(len(known) + len(rest.values)), copy=False)
    codes[rows] = rest.codes.astype(codes.dtype) + len(known)
    return Factor(codes, pl.concat([known, rest.values]))


def unify(values: Sequence[pl.Series]) -> tuple[pl.Series, list[Array]]:
    """One set of distinct values, and where each of the given sets lies in it."""
    joint = factorize(pl.concat([series.alias("") for series in values]))
    return joint.values, np.split(joint.codes, np.cumsum([len(series) for series in values])[:-1])


def join_factors(factors: Sequence[Factor]) -> Factor:
    if len(factors) == 1:
        return factors[0]
    values, places = unify([factor.values for factor in factors])
    codes = [place.take(factor.codes) for place, factor in zip(places, factors, strict=True)]
    return Factor(np.concatenate(codes), values)
