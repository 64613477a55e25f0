"""Scoring as part of a Polars query, so that it streams and stays lazy."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.arrays import Array
from polars_poisson.core.callbacks import per_row
from polars_poisson.core.columns import POSITION, column, refuse_overwrite
from polars_poisson.core.errors import DataError, listing, suggestion, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.first_pass import dropped_text
from polars_poisson.data.measures import measure_columns
from polars_poisson.data.reader import Reader, needed_columns, selection
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.rules import Failures, RuleError
from polars_poisson.data.sources import Scan, Selection, collect, schema_of
from polars_poisson.io.table import Frame
from polars_poisson.model.requests import Request
from polars_poisson.model.scoring import NO_ESTIMATE, Scorer


@dataclass
class NullCount:
    """How many rows have been scored so far, and why some of them are null."""

    rows: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def add(self, rows: int, causes: Counter[str]) -> bool:
        """Also says whether these are the first rows without an estimate."""
        with self._lock:
            is_first = NO_ESTIMATE in causes and NO_ESTIMATE not in self.causes
            self.rows, self.causes = self.rows + rows, self.causes + causes
        return is_first

    def __reduce__(self) -> tuple[type["NullCount"], tuple[()]]:
        return NullCount, ()

    def __str__(self) -> str:
        nulls = self.causes.total()
        return f"{nulls:,} of {self.rows:,} predictions are null: {dropped_text(self.causes)}."


@dataclass(frozen=True)
class Scoring:
    """A request of a model, whose `recipe` makes its columns from those of the data."""

    scorer: Scorer
    request: Request
    recipe: Recipe = field(default_factory=Recipe)
    nulls: NullCount = field(default_factory=NullCount)

    @property
    def _roles(self) -> Sequence[str]:
        return self.request.roles(self.scorer.spec)

    @property
    def _model_columns(self) -> list[str]:
        return list(
            dict.fromkeys([*self.scorer.keys, *needed_columns(self.scorer.spec, self._roles)])
        )

    def inputs(self, present: Collection[str] = ()) -> list[str]:
        return self.recipe.inputs(self._model_columns, present)

    def _prepared(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """With the columns that the scorer reads."""
        spec, schema = self.scorer.spec, schema_of(frame)
        if missing := [name for name in self.inputs(schema) if name not in schema]:
            exposure = self.recipe.inputs(measure_columns(spec.measures.get("exposure")), schema)
            fix = (
                "Counts need the exposure; type='rate' does not."
                if missing[0] in exposure
                else suggestion(missing[0], schema)
            )
            raise DataError(
                f"The data lacks the column {listing(missing)}, which the model needs. {fix}"
            )
        frame = self.recipe.leading_to(self._model_columns, schema).applied(frame)
        Reader(spec, schema_of(frame), self._roles)  # Refuses columns of a wrong type.
        return with_computed(frame, selection(spec, self._roles).computed)

    @single_threaded_blas()
    def values(self, batch: pl.DataFrame, *, is_whole: bool = False) -> Array:
        values, causes, unseen = self.scorer.score(batch, self.request)
        if self.request.unseen == "raise":
            unseen.raise_if_any()
        if self.nulls.add(batch.height, causes):
            rows = f"{causes[NO_ESTIMATE]:,} of {batch.height:,} rows" if is_whole else "Some rows"
            warn(
                f"{rows} are null, because no estimate exists for them: they depend on a level or "
                "combination that had no events in the fitted data. Merge such levels with others."
            )
        return values

    def _all_failures(self, rows: pl.LazyFrame) -> Failures:
        """Read all rows again, since a batch knows only its own share of the bad ones."""
        found: list[Failures] = []

        def note(batch: pl.DataFrame) -> pl.DataFrame:
            try:
                unseen = self.scorer.score(batch, self.request).unseen
                found.append(unseen if self.request.unseen == "raise" else Failures())
            except RuleError as error:
                found.append(error.found)
            return batch.clear()

        collect(rows.map_batches(note, streamable=True))
        return sum(found, Failures())

    def added_to(
        self,
        frame: Frame,
        *,
        keep: Sequence[str] | None = None,
        names: Sequence[str] | None = None,
        overwrite_fix: str = "",
    ) -> Frame:
        """The frame, or only its `keep` columns, with the request's columns added."""
        schema, names = schema_of(frame), names or self.request.names
        kept = list(schema) if keep is None else keep
        # The recipe may replace a column, which must still leave as it came.
        copies = {name: f"<kept {k}>" for k, name in enumerate(kept) if name in self.recipe.columns}
        rows = frame.lazy()
        if keep is not None:
            wanted = dict.fromkeys([*keep, *self.inputs(schema)])
            rows = rows.select(column(name) for name in wanted if name in schema)
        if any(name.endswith("resid_quantile") for name in self.request.names):
            rows = rows.with_row_index(POSITION)
        rows = self._prepared(rows.with_columns(column(n).alias(c) for n, c in copies.items()))
        refuse_overwrite(kept, names, overwrite_fix)

        def extended(batch: pl.DataFrame, values: Array) -> pl.DataFrame:
            added = [
                pl.Series(n, row, nan_to_null=True) for n, row in zip(names, values, strict=True)
            ]
            return pl.DataFrame([*(batch[copies.get(n, n)].alias(n) for n in kept), *added])

        def extend(batch: pl.DataFrame) -> pl.DataFrame:
            try:
                return extended(batch, self.values(batch))
            except RuleError as error:
                raise (self._all_failures(rows) or error.found).error() from None

        if isinstance(frame, pl.DataFrame):
            return extended(whole := collect(rows), self.values(whole, is_whole=True))
        result = {name: schema[name] for name in kept} | dict.fromkeys(names, pl.Float64())
        return rows.map_batches(extend, schema=result, streamable=True, slice_pushdown=True)

    def batches(self, frame: pl.LazyFrame, keep: Sequence[str]) -> Iterable[pl.DataFrame]:
        """The columns that `values` reads, and those to `keep`."""
        own = selection(self.scorer.spec, self._roles)
        names = tuple(dict.fromkeys([*keep, *own.names, *own.computed]))
        return Scan(self._prepared(frame)).batches(Selection(names))

    def expression(self) -> pl.Expr:
        names = self.inputs()
        is_plain = not (self.recipe.columns or selection(self.scorer.spec, self._roles).computed)
        # A constant still needs one value for each row.
        inputs = list(map(column, names)) or [pl.repeat(0, pl.len())]
        if self.recipe.columns:  # Any of its columns may come ready made.
            either = dict.fromkeys([*names, *self.recipe.columns])
            inputs = [pl.struct(pl.selectors.by_name(*either, require_all=False))]

        def evaluate(series: Sequence[pl.Series]) -> pl.Series:
            if self.recipe.columns:
                frame = series[0].struct.unnest()
            else:
                frame = pl.DataFrame(
                    [s.alias(n) for s, n in zip(series, names or ["row"], strict=True)]
                )
            try:
                values = self.values(frame if is_plain else collect(self._prepared(frame.lazy())))
            except RuleError as error:
                raise error.found.error(is_whole=False) from None
            return pl.Series(values[0], nan_to_null=True)

        return per_row(inputs, evaluate).alias(self.request.names[0])


def after(check: Callable[[], object], query: pl.LazyFrame) -> pl.LazyFrame:
    """The query, with a check that runs when it is collected."""

    def checked(empty: pl.DataFrame) -> pl.DataFrame:
        check()
        return empty

    return pl.concat([query.clear().map_batches(checked), query])
