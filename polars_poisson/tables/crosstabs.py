"""Counting rows into cells, and laying cells out as tables."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import (
    Names,
    as_names,
    output,
    refuse_overwrite,
    require_columns,
    with_keys,
)
from polars_poisson.core.errors import DataError, UsageError, check_choice
from polars_poisson.core.levels import labels
from polars_poisson.data import rules
from polars_poisson.data.contract import Contract, UserSchema
from polars_poisson.data.counting import Amount, Tally, check_cell_count, completed, levels_of
from polars_poisson.data.keys import find_groups, group_ids
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.schema import check_columns
from polars_poisson.data.sources import Partitions, as_frame, collect, schema_of
from polars_poisson.data.survey import SUBSET, WEIGHT, Survey, check_survey
from polars_poisson.io.inputs import Data, keeps_laziness, open_table
from polars_poisson.io.table import Frame

WHOLE_COUNTS = rules.whole(
    "Tests, limits and models need counts of people. Pass weights as survey=pp.Survey(...)."
)
_MAX_WIDTH = 20_000


def frequency(
    freq: Measure | None, schema: pl.Schema, *, whole: bool
) -> tuple[pl.Expr | None, list[rules.Requirement]]:
    """How many rows each row stands for, if not one, and the rules for that."""
    if freq is None:
        return None, []
    amount = Amount.of(freq, schema)
    return amount.summand, amount.must_be([rules.NOT_NULL, *rules.AMOUNT, *[WHOLE_COUNTS] * whole])


def _counting(
    freq: Measure | None, survey: Survey | None, schema: pl.Schema, *, whole: bool
) -> tuple[pl.Expr | None, list[rules.Requirement], pl.Expr | None]:
    """As `frequency`, or a survey's weight, and then which rows count."""
    check_survey(survey, freq=freq)
    if survey is None:
        return *frequency(freq, schema, whole=whole), None
    computed = survey.computed(schema)
    return computed[WEIGHT], survey.requirements(computed, schema), computed.get(SUBSET)


def _named_by(freq: Measure | None, survey: Survey | None) -> list[str]:
    check_survey(survey)
    return measure_columns(freq) + (survey.columns() if survey else [])


def times(values: pl.Expr, freq: pl.Expr | None) -> pl.Expr:
    return values if freq is None else values * freq


@keeps_laziness
def to_cells(
    data: Data,
    *keys: str,
    sum: Measure | Sequence[Measure] = (),
    complete: bool = True,
    name: str = "n",
    freq: Measure | None = None,
    survey: Survey | None = None,
    contract: "UserSchema | None" = None,
    executor: Executor | None = None,
) -> Frame:
    """A row per combination of levels, with its number of rows and the totals of `sum`.

    The first key varies slowest, and a null key is a level of its own, last. A LazyFrame stays
    lazy.

    Parameters
    ----------
    complete
        Include the combinations, and the levels of an Enum, that have no rows.
    freq
        How many rows each row stands for.
    survey
        A `Survey`, for weighted totals.
    contract
        A pandera schema or model of your own, which the rows must meet too.
    executor
        Its workers count the files or frames in `data`.

    Examples
    --------
    >>> people = pl.DataFrame({"sex": ["M", "F", "M"], "smokes": [True, False, True]})
    >>> people.xtab.to_cells("sex", "smokes").rows()
    [('F', False, 1), ('F', True, 0), ('M', False, 0), ('M', True, 2)]
    """
    keys, summed = as_names(keys), [sum] if isinstance(sum, str | pl.Expr) else list(sum)
    used = [*keys, *measure_columns(*summed), *_named_by(freq, survey)]
    table = open_table(data, used if contract is None else None)
    source = Partitions(table, executor) if executor else table.frame
    schema = source.schema if isinstance(source, Partitions) else schema_of(source)
    check_columns(schema, used, [own for own in (freq, *summed) if isinstance(own, str)])
    count, required, only = _counting(freq, survey, schema, whole=False)
    refuse_overwrite(keys, [name], "Choose another with name=.")
    sums = {name: count}
    for measure in summed:
        amount = Amount.of(measure, schema)
        label = measure if isinstance(measure, str) else measure.meta.output_name()
        refuse_overwrite([*keys, *sums], [label], "Choose another with name=, or alias the total.")
        sums[label] = times(amount.summand, count)
        required += amount.must_be([rules.NOT_NULL, rules.FINITE])
    tally = Tally(
        keys,
        sums,
        required,
        only,
        contract=None if contract is None else Contract.of(contract, schema),
    )
    if not complete:
        return tally.query(source)
    check_cell_count(
        {key: len(dtype.categories) for key in keys if isinstance(dtype := schema[key], pl.Enum)}
    )
    return tally.query(
        source, lambda cells: completed(cells, [levels_of(cells[key]) for key in keys])
    )


@dataclass(frozen=True)
class Crosstab:
    """Counts by stratum, row and column."""

    counts: Array
    rows: pl.Series
    columns: pl.Series
    n_dropped: float

    @classmethod
    def of(
        cls,
        data: Data,
        row: str,
        column: str,
        freq: Measure | None,
        *,
        strata: Names = None,
        whole: bool = False,
        nulls: bool = False,
        survey: Survey | None = None,
    ) -> "Crosstab":
        keys = as_names([row, column, *as_names(strata)])
        cells, counts = counted(data, keys, freq, survey, whole=whole)
        known = cells.select(pl.all_horizontal(pl.all().is_not_null()) | nulls).to_series()
        dropped = counts.filter(~known).sum()
        cells = cells.filter(known)
        counts = counts.filter(known)
        levels = [levels_of(cells[key]) for key in (row, column)]
        layer, layers = (
            group_ids(cells, keys[2:])
            if keys[2:] and cells.height
            else (np.zeros(cells.height, int), 1)
        )
        shape = layers, *map(len, levels)
        check_cell_count({" and ".join(keys): int(np.prod(shape, dtype=object))})
        places = (
            np.ravel_multi_index(
                [layer, *(find_groups(cells, own.to_frame()) for own in levels)], shape
            )
            if cells.height
            else layer
        )
        table = np.zeros(shape, counts.to_numpy().dtype)
        table.flat[places] = counts.to_numpy()
        return cls(table, levels[0], levels[1], float(dropped))

    def occupied(self) -> "Crosstab":
        """Without empty rows and columns, and in floats, whose products cannot wrap."""
        rows, columns = (np.flatnonzero(self.counts.sum(axis=(0, other))) for other in (2, 1))
        if min(len(rows), len(columns)) < 2:
            few = self.rows if len(rows) < 2 else self.columns
            raise DataError(f"{few.name!r} has fewer than two levels with any rows.")
        counts = self.counts[:, rows[:, None], columns].astype(float)
        return Crosstab(counts, self.rows[rows], self.columns[columns], self.n_dropped)


def counted(
    data: Data,
    keys: tuple[str, ...],
    freq: Measure | None,
    survey: Survey | None = None,
    *,
    whole: bool,
) -> tuple[pl.DataFrame, pl.Series]:
    """The combinations of keys that occur, and their counts."""
    frame = as_frame(data, [*keys, *_named_by(freq, survey)])
    require_columns(keys, schema := schema_of(frame))
    count, required, only = _counting(freq, survey, schema, whole=whole)
    cells = collect(Tally(keys, {"<n>": count}, required, only).query(frame))
    return cells.drop("<n>"), cells["<n>"]


def _unique(name: str, taken: Sequence[str | None]) -> str:
    while name in taken:
        name += "_"
    return name


def table(
    data: Data,
    row: str,
    column: str | None = None,
    totals: bool = False,
    normalize: Literal["row", "column", "all"] | None = None,
    *,
    freq: Measure | None = None,
    survey: Survey | None = None,
) -> pl.DataFrame:
    """A wide table of counts or shares. Without `column` it has `n` and `percent`, a share of 1.

    Nulls get a row, or a column called `null`. Where names would clash, the level is written
    `column=level`, and `Total` and `null` gain an underscore.

    Examples
    --------
    >>> valve.xtab.table("Age", "ValveType", freq="Deaths", totals=True).rows()
    [('<55', 4, 1, 5), ('55+', 7, 9, 16), ('Total', 11, 10, 21)]
    """
    check_choice("normalize", normalize, (None, "row", "column", "all"))
    if column is None:
        cells, n = counted(data, (row,), freq, survey, whole=False)
        cells = completed(cells.with_columns(n), [levels_of(cells[row])])
        keys, counts, names = cells[row], cells[n.name].to_numpy()[:, None], [_unique("n", [row])]
    else:
        found = Crosstab.of(data, row, column, freq, nulls=True, survey=survey)
        keys, counts, levels = found.rows, found.counts[0], labels(found.columns).to_list()
        if len(levels) > _MAX_WIDTH:
            raise UsageError(
                f"{column!r} has more than {_MAX_WIDTH:,} levels, too many for a wide table. "
                "Use to_cells."
            )
        names = [
            _unique("null", [row, *levels])
            if v is None
            else _unique(f"{column}={v}", levels)
            if v in (row, "")
            else v
            for v in levels
        ]
    whole = counts.sum()
    if totals:
        keys = labels(keys).extend_constant(_unique("Total", labels(keys).to_list()), 1).alias(row)
        counts = np.vstack([counts, counts.sum(axis=0)])
    by_row, by_column = counts.sum(axis=1, keepdims=True), counts.sum(axis=0) / (1 + totals)
    if totals and column is not None:
        counts, by_column = np.hstack([counts, by_row]), np.r_[by_column, whole]
        names.append(_unique("Total", [row, *names]))
    with np.errstate(all="ignore"):
        if column is None:
            values = [counts[:, 0], counts[:, 0] / whole]
            names.append(_unique("percent", [row]))
        else:
            values = list(
                (
                    counts / {"row": by_row, "column": by_column, "all": whole}[normalize]
                    if normalize
                    else counts
                ).T
            )
    return pl.DataFrame(
        [keys, *(pl.Series(*pair, nan_to_null=True) for pair in zip(names, values, strict=True))]
    )


def expected_counts(counts: Array) -> Array:
    """Under independence, within each leading layer."""
    rows, columns = counts.sum(axis=-1, keepdims=True), counts.sum(axis=-2, keepdims=True)
    fitted: Array = rows * (columns / rows.sum(axis=-2, keepdims=True))
    return fitted


def expected(data: Data, row: str, column: str, *, freq: Measure | None = None) -> pl.DataFrame:
    """Per cell, the counts observed and expected under independence, and their residuals.

    Rows with a null key are left out, and counted in `n_dropped`.
    """
    found = Crosstab.of(data, row, column, freq)
    observed = found.counts[0].astype(float)
    if not (whole := observed.sum()):
        raise DataError("The table has no rows.")
    fitted, at = expected_counts(observed), np.indices(observed.shape).reshape(2, -1)
    with np.errstate(all="ignore"):
        pearson = (observed - fitted) / np.sqrt(fitted)
        spread = np.sqrt(
            np.outer(1 - observed.sum(axis=1) / whole, 1 - observed.sum(axis=0) / whole)
        )
        standard = np.where(spread > 0, pearson / spread, np.nan)
    result = output(
        observed=observed.ravel(),
        expected=fitted.ravel(),
        resid_pearson=pearson.ravel(),
        resid_std=standard.ravel(),
        n_dropped=np.full(observed.size, round(found.n_dropped)),
    )
    return with_keys(pl.DataFrame([found.rows[at[0]], found.columns[at[1]]]), result)
