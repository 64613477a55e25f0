"""Weighted totals by key and PSU, and the design-based variances of their ratios."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.columns import column, require_columns
from polars_poisson.data import rules
from polars_poisson.data.counting import Tally
from polars_poisson.data.keyed_sums import distinct, summed_by
from polars_poisson.data.sampling import Sampling
from polars_poisson.data.sources import as_frame, collect, schema_of
from polars_poisson.data.survey import FPC, SUBSET, WEIGHT, Survey
from polars_poisson.io.inputs import Data
from polars_poisson.io.table import Frame

_ROWS, _INSIDE, _USED = "<rows>", "<inside>", "<used>"
_NO_ERROR = 1e-7  # As a share of the estimate, this is rounding.
Amounts = Callable[[pl.Expr], Mapping[str, pl.Expr]]


class Ratios(NamedTuple):
    """A row for each domain, and a column for each ratio."""

    values: Array
    std_errors: Array
    degrees: Array


@dataclass(frozen=True, eq=False)
class Units:
    """The cells of the subset. A *unit* is a PSU or, where each row is a PSU, a whole stratum."""

    survey: Survey
    sampling: Sampling
    cells: pl.DataFrame

    @classmethod
    def of(cls, survey: Survey, cells: pl.DataFrame) -> "Units":
        sampling = Sampling(pl.DataFrame(), np.zeros(1), np.zeros(1))
        if cells.height:
            sampling = Sampling.of(survey, cells, floats(cells[_ROWS].to_numpy()))
        return cls(survey, sampling, cells.filter(pl.col(_INSIDE) > 0))

    def __getitem__(self, name: str) -> Array:
        return floats(self.cells[name].to_numpy())

    @property
    def used(self) -> Array:
        return self[_USED]

    @property
    def dropped(self) -> Array:
        return self[_INSIDE] - self[_USED]

    def numbered(self, keys: Sequence[str]) -> tuple[Array, pl.DataFrame]:
        """Each cell's place among the distinct values of these keys, and those."""
        if not keys:
            return np.zeros(self.cells.height, np.intp), pl.DataFrame()
        return distinct(self.cells[:, list(dict.fromkeys(keys))])

    def degrees(self, domains: Array, count: int, rows: Array | None = None) -> Array:
        """The PSUs less the strata, of those that hold a domain's rows."""
        rows = self.used if rows is None else rows
        has_rows = rows > 0

        def occurring(ids: Array) -> Array:
            pairs = np.unique(np.column_stack([domains, ids])[has_rows], axis=0)
            return np.bincount(pairs[:, 0], minlength=count)

        units = np.bincount(domains, rows, count)
        units = occurring(self.numbered(self.survey.keys)[0]) if self.survey.psu else units
        left = units - occurring(self.sampling.places(self.cells))
        return np.where(left > 0, left, np.nan)

    def ratios(
        self, by: Sequence[str], tops: Array, bottoms: Array, squares: Sequence[Array]
    ) -> Ratios:
        """The totals of the columns of `tops` over that of `bottoms`, in each domain of `by`.

        `squares` are the sums of top x top, top x bottom and bottom x bottom over each cell's rows.
        """
        domains, keys = self.numbered(by)
        count, strata, bottoms = (
            keys.height if by else 1,
            self.sampling.places(self.cells),
            bottoms[:, None],
        )
        totals = summed_by(domains, count, bottoms)
        values = summed_by(domains, count, tops) / np.where(totals > 0, totals, np.nan)
        own = np.nan_to_num(values[domains])
        parts, factors = tops - own * bottoms, self.sampling.factors[strata, None]

        def squared_totals(ids: Array, weights: Array) -> Array:
            _, first, places = np.unique(
                domains + count * ids.astype(np.int64), return_index=True, return_inverse=True
            )
            return summed_by(
                domains[first], count, summed_by(places, len(first), parts) ** 2 * weights[first]
            )

        if self.survey.psu:
            within = squared_totals(self.numbered(self.survey.keys)[0], factors)
        else:
            top, both, bottom = squares
            within = summed_by(domains, count, factors * (top - 2 * own * both + own**2 * bottom))
        variances = within - squared_totals(strata, factors * self.sampling.centring[strata, None])
        degrees = self.degrees(domains, count)[:, None]
        # A domain inside a single PSU would seem to have no error at all.
        errors = np.sqrt(np.maximum(variances, 0)) / np.where(totals > 0, totals, np.nan)
        return Ratios(
            values,
            np.where(np.isnan(degrees) & (errors < _NO_ERROR * abs(values)), np.nan, errors),
            degrees,
        )


def _tally(
    frame: Frame,
    survey: Survey,
    keys: Sequence[str],
    known: pl.Expr,
    amounts: Amounts,
    required: Sequence[rules.Requirement],
) -> Tally:
    require_columns(keys, schema := schema_of(frame))
    computed = survey.computed(schema)
    inside = computed.get(SUBSET, pl.lit(True)) & (computed[WEIGHT] > 0)
    sums: dict[str, pl.Expr | None] = {_ROWS: None, _INSIDE: inside, _USED: inside & known}
    for name, amount in amounts(computed[WEIGHT]).items():
        sums[name] = pl.when(inside & known).then(amount)
    checks = [rules.Requirement(r.name, r.rule, r.values, r.broken & inside) for r in required]
    checks += survey.requirements(computed, schema)
    names = tuple(dict.fromkeys([*keys, *survey.keys]))
    derived = {FPC: computed[FPC]} if FPC in computed else {}
    return Tally(names, sums, checks, derived=derived)


def by_unit(
    frame: Frame,
    survey: Survey,
    keys: Sequence[str],
    known: pl.Expr,
    amounts: Amounts,
    required: Sequence[rules.Requirement],
    finish: Callable[[Units], pl.DataFrame],
) -> Frame:
    """`amounts` gives what to sum, from the weight. Rows that are not `known` add nothing."""

    def finished(cells: pl.DataFrame) -> pl.DataFrame:
        with np.errstate(all="ignore"):
            return finish(Units.of(survey, cells))

    return _tally(frame, survey, keys, known, amounts, required).query(frame, finished)


def weighted_cells(data: Data, survey: Survey, keys: Sequence[str], needed: Sequence[str]) -> Units:
    """The sums of the weights `<w>` and their squares `<ww>`, where no `needed` key is null."""
    frame = as_frame(data, [*keys, *survey.columns()])
    known = pl.all_horizontal(column(name).is_not_null() for name in needed)
    tally = _tally(
        frame, survey, keys, known, lambda weight: {"<w>": weight, "<ww>": weight**2}, ()
    )
    return Units.of(survey, collect(tally.query(frame)))


def ratio_sums(weight: pl.Expr, top: pl.Expr, bottom: pl.Expr) -> dict[str, pl.Expr]:
    top, bottom = weight * top, weight * bottom
    return {
        "<top>": top,
        "<bottom>": bottom,
        "<tt>": top**2,
        "<tb>": top * bottom,
        "<bb>": bottom**2,
    }


def one_ratio(units: Units, by: Sequence[str]) -> Ratios:
    """Of the `ratio_sums`, as vectors."""
    squares = [units[name][:, None] for name in ("<tt>", "<tb>", "<bb>")]
    found = units.ratios(by, units["<top>"][:, None], units["<bottom>"], squares)
    return Ratios(*(own[:, 0] for own in found))
