"""Python functions as steps of a Polars expression."""

from collections.abc import Callable, Sequence

import polars as pl


def per_row(
    inputs: Sequence[pl.Expr], function: Callable[[Sequence[pl.Series]], pl.Series]
) -> pl.Expr:
    """A Float64 for each row, in batches, from a function that may refuse a row.

    Polars moves an elementwise step before an earlier filter, unless it knows that the step can
    fail. It knows that of an index into an array, which costs nothing.
    """
    values = pl.map_batches(
        inputs,
        lambda series: function(series).reshape((-1, 1)),
        return_dtype=pl.Array(pl.Float64, 1),
        is_elementwise=True,
    )
    return values.arr.get(0, null_on_oob=False)
