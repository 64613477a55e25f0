"""The one lazy aggregation behind tables, rates and descriptions.

Rules are counted inside the same `group_by`, because a cell's total can hide a bad row.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from polars_poisson.core.arithmetic import wide_type, with_computed
from polars_poisson.core.columns import column, require_columns, unnamed
from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.levels import sorted_levels
from polars_poisson.data import rules
from polars_poisson.data.contract import Contract
from polars_poisson.data.keys import find_groups, group_ids
from polars_poisson.data.measures import (
    Measure,
    computed_type,
    measure_columns,
    measure_expr,
    measure_name,
)
from polars_poisson.data.sources import Partitions, collect, schema_of
from polars_poisson.formula.compiler import require_numbers
from polars_poisson.io.table import Frame

MAX_CELLS = 20_000_000
_BAD, _BROKEN, _ONLY = "<bad>", "<broken>", "<only>"


@dataclass(frozen=True)
class Amount:
    """A column of numbers, widened so that its sums cannot wrap or lose digits."""

    name: str
    values: pl.Expr
    dtype: pl.DataType

    @classmethod
    def of(cls, measure: Measure, schema: pl.Schema) -> "Amount":
        require_columns(measure_columns(measure), schema)
        name, values = measure_name(measure), measure_expr(measure)
        dtype = schema[name] if isinstance(measure, str) else computed_type(values, schema)
        require_numbers(name, dtype)
        wide = (
            pl.Int64()
            if dtype == pl.Boolean
            else wide_type(dtype)
            if dtype.is_integer()
            else pl.Float64()
        )
        return cls(name, values if dtype == wide else values.cast(wide), wide)

    @property
    def summand(self) -> pl.Expr:
        """For exact totals of whole numbers, which `Tally` then checks against 64 bits."""
        return self.values.cast(pl.Int128) if self.dtype.is_integer() else self.values

    def must_be(
        self, limits: Sequence[rules.Rule], counts: pl.Expr | None = None
    ) -> list[rules.Requirement]:
        return rules.requirements(self.name, self.values, self.dtype, limits, counts)


@dataclass(frozen=True)
class Tally:
    """Totals of `sums` by `keys`, over the rows where `only` holds. `None` counts rows."""

    keys: tuple[str, ...]
    sums: Mapping[str, pl.Expr | None]
    required: Sequence[rules.Requirement] = ()
    only: pl.Expr | None = None
    derived: Mapping[str, pl.Expr] = field(default_factory=dict)
    contract: Contract | None = None

    @property
    def _broken(self) -> list[pl.Expr]:
        return [own.broken for own in self.required] + (
            [self.contract.marks()] if self.contract else []
        )

    @property
    def _keys(self) -> list[str]:
        return [*self.keys, *self.derived]

    def _rows(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        if self.only is None:
            return rows
        return with_computed(rows, {_ONLY: self.only}).filter(_ONLY).drop(_ONLY)

    def _grouped(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        values = {
            f"<{k}>": value for k, value in enumerate(self.sums.values()) if value is not None
        }
        if broken := self._broken:
            values[_BAD] = pl.any_horizontal(broken)
        rows = with_computed(self._rows(rows), {**values, **self.derived})
        totals = [
            (pl.len().cast(pl.Int64) if value is None else pl.col(f"<{k}>").sum()).alias(name)
            for k, (name, value) in enumerate(self.sums.items())
        ]
        totals += [pl.col(_BAD).any()] if broken else []
        return (
            rows.group_by(map(column, self._keys)).agg(totals)
            if self._keys
            else rows.select(totals)
        )

    def _checked(self, rows: pl.LazyFrame, cells: pl.DataFrame) -> pl.DataFrame:
        if _BAD not in cells.columns:
            return cells
        if cells[_BAD].any():
            found = self.contract.recounted(rows) if self.contract else rules.Failures()
            report_failures(self._rows(rows), self.required, found)
        return cells.drop(_BAD)

    def _of_partition(self, rows: pl.LazyFrame) -> pl.DataFrame:
        return self._checked(rows, collect(self._grouped(rows)))

    def _merged(self, source: Partitions) -> pl.DataFrame:
        merged, totals = None, [column(name).sum() for name in self.sums]
        for cells in source.map(self._of_partition):
            both = cells if merged is None else pl.concat([merged, cells])
            merged = (
                both.group_by(map(column, self._keys)).agg(totals)
                if self._keys
                else both.select(totals)
            )
        assert merged is not None
        return merged

    def _narrowed(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Whole numbers are summed in 128 bits, and leave in 64, as do the margins of a table."""
        wide = [name for name in [*self.sums, *self.derived] if cells.schema[name] == pl.Int128]
        for name in wide:
            sizes = unnamed(cells[name]).abs()
            if (sizes.sum() or 0) >= 2**63:
                raise DataError(
                    f"The totals of {name.strip('<>')!r} pass {2**63 - 1:,}, the limit of Int64. "
                    "Cast the column to Float64."
                )
        return cells.with_columns(column(name).cast(pl.Int64) for name in wide) if wide else cells

    def query(
        self,
        source: Frame | Partitions,
        finish: Callable[[pl.DataFrame], pl.DataFrame] = lambda cells: cells,
    ) -> Frame:
        """The cells in level order, passed through `finish`. Only a DataFrame is read at once."""
        rows = (source.frame if isinstance(source, Partitions) else source).lazy()

        def finished(cells: pl.DataFrame) -> pl.DataFrame:
            return finish(in_level_order(self._narrowed(cells), self._keys))

        def result(cells: pl.DataFrame) -> pl.DataFrame:
            if self.contract:
                self.contract.whole_failures(rows).raise_if_any()
            return finished(cells)

        if isinstance(source, pl.DataFrame):
            return result(self._of_partition(rows))
        grouped = self._grouped(rows)
        empty = pl.DataFrame(schema=schema_of(grouped)).drop(_BAD, strict=False)
        if isinstance(source, Partitions):
            return empty.lazy().map_batches(
                lambda _: result(self._merged(source)), schema=finished(empty).schema
            )
        return grouped.map_batches(
            lambda cells: result(self._checked(rows, cells)), schema=finished(empty).schema
        )


def report_failures(
    rows: pl.LazyFrame, required: Sequence[rules.Requirement], found: rules.Failures
) -> None:
    """Read the rows again, to say how many are bad and what they hold.

    This runs inside other queries, where `collect` is safe but `collect_batches` can deadlock.
    """
    for requirement in required:
        marks = {_BAD: requirement.values, _BROKEN: requirement.broken}
        marked = with_computed(rows, marks).filter(_BROKEN)
        if count := collect(marked.select(pl.len())).item():
            examples = collect(marked.select(_BAD).head(100)).to_series()
            found += rules.Failures.of(requirement, count, examples)
    found.raise_if_any()
    raise DataError("The source changed while it was read.")


def in_level_order(frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Sorted with the first key slowest and nulls last. Ties keep their order."""
    if not keys or frame.height < 2:
        return frame
    return frame[np.argsort(group_ids(frame, keys)[0], kind="stable")]


def levels_of(series: pl.Series) -> pl.Series:
    """An Enum's levels, used or not, or else the values that occur. Null is a level, last."""
    values, dtype = unnamed(series), series.dtype
    if dtype.is_nested() or isinstance(dtype, pl.Object | pl.Binary):
        raise DataError(f"Column {series.name!r} has type {dtype}, which has no levels.")
    if isinstance(dtype, pl.Enum):
        values = dtype.categories.cast(dtype).extend_constant(None, int(values.has_nulls()))
    return sorted_levels(values).alias(series.name)


def check_cell_count(sizes: Mapping[str, int]) -> None:
    if (count := math.prod(sizes.values())) > MAX_CELLS:
        raise DataError(
            f"The complete table of {listing(sizes)} has {count:,} cells, "
            f"past the limit of {MAX_CELLS:,}. Use fewer keys, or to_cells(complete=False)."
        )


def completed(cells: pl.DataFrame, levels: Sequence[pl.Series]) -> pl.DataFrame:
    """Every combination of the levels, first key slowest, with zero totals in the gaps."""
    sizes = {own.name: len(own) for own in levels}
    check_cell_count(sizes)
    count = math.prod(sizes.values())
    if count == cells.height or not levels:
        return cells
    places = (
        np.unravel_index(np.arange(count), tuple(sizes.values()))
        if count
        else [np.zeros(0, int)] * len(levels)
    )
    at = np.ravel_multi_index(
        [find_groups(cells, own.to_frame()) for own in levels], tuple(sizes.values())
    )
    totals = (
        pl.zeros(count, own.dtype, eager=True).scatter(at, own).alias(own.name)
        for own in cells
        if own.name not in sizes
    )
    return pl.DataFrame([*(own[place] for own, place in zip(levels, places, strict=True)), *totals])
