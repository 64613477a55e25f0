"""The one rule for the types of arithmetic: whole numbers in 64 bits, others in Float64.

Polars computes in the type of a column. So an Int8 squared wraps, an unsigned difference is
huge, and a Decimal of days over 365 is rounded to whole years.
"""

from collections.abc import Mapping
from typing import TypeVar

import polars as pl

from polars_poisson.core.columns import column

AnyFrame = TypeVar("AnyFrame", pl.DataFrame, pl.LazyFrame)


def wide_type(dtype: pl.DataType) -> pl.DataType:
    """Float32 stays, so that it compares with a constant as it does everywhere in Polars."""
    if isinstance(dtype, pl.Decimal):
        # Without a fraction it may be an id, which a float would confuse with the next.
        return pl.Float64() if dtype.scale else pl.Int64() if dtype.precision < 19 else pl.Int128()
    if dtype.is_integer():
        return pl.Int128() if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else pl.Int64()
    return dtype


def with_computed(frame: AnyFrame, computed: Mapping[str, pl.Expr]) -> AnyFrame:
    """`with_columns`, where the expressions see their columns in wide types."""
    if not computed:
        return frame
    schema = frame.collect_schema()
    roots = (name for expr in computed.values() for name in expr.meta.root_names())
    wide = {name: wide_type(schema[name]) for name in roots if name in schema}
    return with_substitutes(
        frame,
        computed,
        {name: column(name).cast(dtype) for name, dtype in wide.items() if dtype != schema[name]},
    )


def with_substitutes(
    frame: AnyFrame, computed: Mapping[str, pl.Expr], substitutes: Mapping[str, pl.Expr]
) -> AnyFrame:
    """`with_columns`, where the expressions alone see `substitutes` in place of some columns."""
    results = [expr.alias(name) for name, expr in computed.items()]
    if not substitutes:
        return frame.with_columns(results)
    stored = {name: f"<stored {k}>" for k, name in enumerate(substitutes) if name not in computed}
    return (
        frame.with_columns(
            *(column(name).alias(copy) for name, copy in stored.items()),
            *(expr.alias(name) for name, expr in substitutes.items()),
        )
        .with_columns(*results, *(pl.col(copy).alias(name) for name, copy in stored.items()))
        .drop(stored.values())
    )
