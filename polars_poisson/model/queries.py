"""Scoring as part of a Polars query, so that it streams and stays lazy."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_poisson.core.columns import column, refuse_overwrite
from polars_poisson.core.errors import DataError, listing, suggestion
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.batches import Reader, needed_columns, selection
from polars_poisson.data.sources import Frame, collect, schema_of
from polars_poisson.data.spec import measure_columns
from polars_poisson.model.scoring import Request, Scorer


def columns_for(scorer: Scorer, request: Request) -> list[str]:
    return [*scorer.keys, *needed_columns(scorer.spec, request.roles(scorer.spec))]


def _check_columns(scorer: Scorer, request: Request, schema: pl.Schema) -> None:
    if missing := [name for name in columns_for(scorer, request) if name not in schema]:
        is_exposure = missing[0] in measure_columns(scorer.spec.measures.get("exposure"))
        fix = (
            "Counts need the exposure; type='rate' does not."
            if is_exposure
            else suggestion(missing[0], schema)
        )
        raise DataError(
            f"The data lacks the column {listing(dict.fromkeys(missing))}, which the model "
            "needs. "
            f"{fix}"
        )
    Reader(scorer.spec, schema, request.roles(scorer.spec))


def scored(
    scorer: Scorer,
    frame: Frame,
    request: Request,
    *,
    keep: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    overwrite_fix: str = "",
) -> Frame:
    """The frame, or only its `keep` columns, with the request's columns added."""
    schema, names = schema_of(frame), names or request.names
    _check_columns(scorer, request, schema)
    if keep is not None:
        frame = frame.select(map(column, dict.fromkeys([*keep, *columns_for(scorer, request)])))
    kept = list(schema) if keep is None else keep
    refuse_overwrite(kept, names, overwrite_fix)
    computed = selection(scorer.spec, request.roles(scorer.spec)).computed

    @single_threaded_blas()
    def extend(batch: pl.DataFrame) -> pl.DataFrame:
        values = zip(names, scorer.score(batch, request), strict=True)
        added = [pl.Series(name, row, nan_to_null=True) for name, row in values]
        return pl.DataFrame([*map(batch.get_column, kept), *added])

    if isinstance(frame, pl.DataFrame):
        return extend(collect(frame.lazy().with_columns(computed)) if computed else frame)
    result = {name: schema[name] for name in kept} | dict.fromkeys(names, pl.Float64())
    return frame.with_columns(computed).map_batches(
        extend, schema=result, streamable=True, slice_pushdown=True
    )


def after(check: Callable[[], object], query: pl.LazyFrame) -> pl.LazyFrame:
    """The query, with a check that runs when it is collected."""

    def checked(empty: pl.DataFrame) -> pl.DataFrame:
        check()
        return empty

    return pl.concat([query.clear().map_batches(checked), query])


def expression(scorer: Scorer, request: Request) -> pl.Expr:
    read = selection(scorer.spec, request.roles(scorer.spec))
    inputs = [*map(column, dict.fromkeys([*scorer.keys, *read.names])), *read.computed]
    names = [
        *dict.fromkeys([*scorer.keys, *read.names]),
        *(expr.meta.output_name() for expr in read.computed),
    ]
    if not inputs:  # A constant still needs one value for each row.
        inputs, names = [pl.repeat(0, pl.len())], ["row"]

    @single_threaded_blas()
    def evaluate(series: Sequence[pl.Series]) -> pl.Series:
        frame = pl.DataFrame([s.alias(name) for s, name in zip(series, names, strict=True)])
        return pl.Series(scorer.score(frame, request)[0], nan_to_null=True)

    return pl.map_batches(inputs, evaluate, return_dtype=pl.Float64, is_elementwise=True).alias(
        request.names[0]
    )
