"""The share of each level of a column, with its limits."""

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.columns import (
    Names,
    as_names,
    output,
    require_columns,
    with_keys,
)
from polars_poisson.core.errors import check_conf_level
from polars_poisson.data.counting import Tally, check_cell_count, levels_of
from polars_poisson.data.keyed_sums import distinct, summed_by
from polars_poisson.data.keys import find_groups
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.sources import as_frame, collect, schema_of
from polars_poisson.data.survey import Survey, check_survey
from polars_poisson.inference.wald import cutoff
from polars_poisson.io.inputs import Data
from polars_poisson.tables.crosstabs import frequency
from polars_poisson.tables.surveyed import Units, weighted_cells


class _Grid:
    """Cells as a table, with a row for each group and a column for each level that is not null."""

    def __init__(self, cells: pl.DataFrame, by: tuple[str, ...], name: str) -> None:
        self.levels = levels_of(cells[name]).alias("").drop_nulls().alias(name)
        self.ids, self.keys = (
            distinct(cells[:, list(by)]) if by else (np.zeros(cells.height, int), pl.DataFrame())
        )
        self.count = self.keys.height if by else 1
        self.places = find_groups(cells, self.levels.to_frame())
        check_cell_count({name: len(self.levels), ", ".join(by): self.count})

    def spread(self, amounts: Array) -> Array:
        """A row for each cell, with its amount under its level."""
        check_cell_count({self.levels.name: len(self.levels), "their PSUs": len(amounts)})
        return np.asarray((self.places[:, None] == np.arange(len(self.levels))) * amounts[:, None])

    def table(self, amounts: Array) -> Array:
        table, is_known = np.zeros((self.count, len(self.levels))), self.places >= 0
        np.add.at(table, (self.ids[is_known], self.places[is_known]), amounts[is_known])
        return table

    def summed(self, rows: Array) -> Array:
        return summed_by(self.ids, self.count, rows)

    def frame(self, counts: Array, dropped: Array, **numbers: Array) -> pl.DataFrame:
        group, level = np.indices(counts.shape).reshape(2, -1)
        keys = pl.DataFrame([*(key[group] for key in self.keys), self.levels[level]])
        values = output(
            n=counts.ravel(),
            **{k: v.ravel() for k, v in numbers.items()},
            n_dropped=dropped[group, 0],
        )
        return with_keys(keys, values.cast({"n": pl.Int64}))


def _wilson(cells: pl.DataFrame, by: tuple[str, ...], name: str, conf_level: float) -> pl.DataFrame:
    grid, rows, z = _Grid(cells, by, name), floats(cells["<n>"].to_numpy()), cutoff(conf_level)
    counts = grid.table(rows)
    total = counts.sum(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        share = counts / total
        error, centre = np.sqrt(share * (1 - share) / total), counts + z**2 / 2
        margin = z * np.sqrt(counts * (1 - share) + z**2 / 4)
        low, high = np.clip((centre + np.array([-margin, margin])) / (total + z**2), 0, 1)
    limits = {"conf_low": np.where(share == 0, 0, low), "conf_high": np.where(share == 1, 1, high)}
    return grid.frame(
        counts, grid.summed(rows[:, None]) - total, share=share, std_error=error, **limits
    )


@np.errstate(all="ignore")
def _design_based(units: Units, by: tuple[str, ...], name: str, conf_level: float) -> pl.DataFrame:
    grid = _Grid(units.cells, by, name)
    totals, squares = grid.spread(units["<w>"]), grid.spread(units["<ww>"])
    share, error, degrees = units.ratios(
        by, totals, units["<w>"], [squares, squares, units["<ww>"][:, None]]
    )
    margin = cutoff(conf_level, degrees) * error / (share * (1 - share))
    low, high = scipy.special.expit(scipy.special.logit(share) + np.array([-margin, margin]))
    counts, dropped = grid.table(units.used), grid.summed(units.dropped[:, None])
    return grid.frame(
        counts,
        dropped,
        share=share,
        std_error=error,
        conf_low=low,
        conf_high=high,
        total=grid.summed(totals),
    )


def shares(
    data: Data,
    column: str,
    by: Names = (),
    conf_level: float = 0.95,
    *,
    freq: Measure | None = None,
    survey: Survey | None = None,
) -> pl.DataFrame:
    """Each level's rows `n` and its share within each group of `by`, with Wilson's limits.

    With `survey`, shares are weighted, their limits are formed on the logit scale, and `total` is
    the level's weight. Rows where `column` is null are left out, and counted in `n_dropped`.

    Examples
    --------
    >>> found = valve.xtab.shares("Age", freq="Deaths")
    >>> found.select("Age", "n", pl.col("share", "conf_low").round(2)).rows()
    [('<55', 5, 0.24, 0.11), ('55+', 16, 0.76, 0.55)]
    """
    check_conf_level(conf_level)
    check_survey(survey, freq=freq)
    keys = as_names([*(groups := as_names(by)), column])
    if survey:
        return _design_based(
            weighted_cells(data, survey, keys, [column]), groups, column, conf_level
        )
    frame = as_frame(data, [*keys, *measure_columns(freq)])
    require_columns(keys, schema := schema_of(frame))
    count, required = frequency(freq, schema, whole=True)
    return _wilson(
        collect(Tally(keys, {"<n>": count}, required).query(frame)), groups, column, conf_level
    )
