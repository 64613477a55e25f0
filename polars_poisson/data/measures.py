"""Columns of numbers, given by name, as an expression or as a piece of formula."""

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.columns import column
from polars_poisson.core.errors import UsageError
from polars_poisson.data.sources import schema_of
from polars_poisson.formula.syntax import Node

Measure = str | pl.Expr


def measure_columns(*measures: Measure | Node | None) -> list[str]:
    for measure in measures:
        if not isinstance(measure, str | pl.Expr | Node | None):
            raise UsageError(
                f"Expected a column name or a Polars expression, not {type(measure).__name__}. "
                "For a constant, use pl.lit(...)."
            )
        if isinstance(measure, pl.Expr) and measure.meta.has_multiple_outputs():
            raise UsageError(f"An expression must give one column, and {measure} may give several.")
    return [name for measure in measures if measure is not None for name in _roots(measure)]


def _roots(measure: Measure | Node) -> list[str]:
    if isinstance(measure, Node):
        return [name.value for name in measure.names()]
    return [measure] if isinstance(measure, str) else measure.meta.root_names()


def measure_name(measure: Measure | Node) -> str:
    constant = measure.text if isinstance(measure, Node) else measure
    return ", ".join(dict.fromkeys(_roots(measure))) or str(constant)


def measure_expr(measure: Measure) -> pl.Expr:
    return column(measure) if isinstance(measure, str) else measure


def computed_type(values: pl.Expr, schema: pl.Schema) -> pl.DataType:
    return schema_of(with_computed(pl.LazyFrame(schema=schema), {"<own>": values}))["<own>"]
