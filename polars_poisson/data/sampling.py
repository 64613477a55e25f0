"""What the data say of a design: the PSUs of each stratum, and so the variance of any total."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter
from polars_poisson.core.columns import as_names
from polars_poisson.core.errors import DataError, listing
from polars_poisson.data import rules
from polars_poisson.data.keyed_sums import KeyedSums, distinct
from polars_poisson.data.keys import find_groups
from polars_poisson.data.measures import measure_name
from polars_poisson.data.survey import FPC, SUBSET, WEIGHT, Survey

_WHOLE = "<whole sample>"


def count_units(survey: Survey, frame: pl.DataFrame) -> tuple[rules.Failures, KeyedSums | None]:
    """By stratum, PSU and fpc: the rows, those in the subset, and their weight."""
    amounts = [WEIGHT, *[FPC] * (survey.fpc is not None)]
    if not all(
        _is_plain(frame.get_column(name), name in amounts) for name in [*amounts, *survey.keys]
    ):
        computed = {name: pl.col(name) for name in amounts}
        if found := rules.failures(frame, survey.requirements(computed, frame.schema)):
            return found, None
    keys = frame[:, [*survey.keys, *amounts[1:]]]
    if not keys.width:
        keys = pl.zeros(frame.height, pl.UInt8, eager=True).to_frame(_WHOLE)
    ids, units = distinct(keys)
    weights = frame.get_column(WEIGHT).to_numpy()
    if survey.subset is not None:
        weights = weights * frame.get_column(SUBSET).to_numpy()
    scatter = Scatter(ids, units.height)
    sums = [scatter(np.ones(len(ids))), scatter(np.sign(weights)), scatter(weights)]
    return rules.Failures(), KeyedSums(((units, np.column_stack(sums)),))


def _is_plain(values: pl.Series, is_amount: bool) -> bool:
    """Whether the column surely breaks no rule."""
    if values.has_nulls() or values.is_empty():
        return False
    limits = rules.AMOUNT if is_amount else (rules.FINITE,)
    return not values.dtype.is_float() or rules.plainly_hold(limits, values.to_numpy())


@dataclass(frozen=True, eq=False)
class Sampling:
    """A total's variance is, over the `strata`, `factors` x (sum of zz' - `centring` x TT').

    Here z is a PSU's part of the total, and T is the stratum's.
    """

    strata: pl.DataFrame
    factors: Array
    centring: Array

    @classmethod
    def of(cls, survey: Survey, units: pl.DataFrame, rows: Array) -> "Sampling":
        """`units` holds the strata, PSUs and fpc of all sampled rows, and `rows` their number."""
        names = as_names(survey.strata)
        ids, strata = (
            distinct(units[:, list(names)]) if names else (np.zeros(len(rows), int), pl.DataFrame())
        )
        sizes = Scatter(ids, max(strata.height, 1))(rows)
        if survey.psu:
            first = np.unique(distinct(units[:, list(survey.keys)])[0], return_index=True)[1]
            sizes = np.bincount(ids[first], minlength=len(sizes)) * 1.0

        def named(marks: Array) -> str:
            if not names:
                return "the sample"
            labels = [":".join(map(str, row)) for row in strata.filter(marks).head(7).rows()]
            more = f" (of {marks.sum():,} such)" * int(marks.sum() > 6)
            return f"the stratum {listing(labels[:6])}{more} of {':'.join(names)!r}"

        unsampled = np.ones(len(sizes))
        if survey.fpc is not None:
            given, population, name = (
                units[FPC].to_numpy(),
                np.zeros(len(sizes)),
                measure_name(survey.fpc),
            )
            population[ids] = given
            if (varies := np.bincount(ids, population[ids] != given, len(sizes)) > 0).any():
                raise DataError(
                    f"fpc={name!r} varies within {named(varies)}. It is one number for each."
                )
            if (is_short := population < sizes).any():
                raise DataError(
                    f"fpc={name!r} is below the number of PSUs sampled in {named(is_short)}. It is "
                    "their number in the population, and not a share."
                )
            unsampled = 1 - sizes / population
        if (is_lonely := (sizes == 1) & (unsampled > 0)).any() and survey.lonely == "raise":
            raise DataError(
                f"There is only one PSU in {named(is_lonely)}, so its variance is unknown. Pass "
                "lonely='adjust' to measure it against the overall mean, or lonely='certainty' if "
                "it had to be chosen. If you filtered the rows, use subset= instead."
            )
        factors = unsampled * np.where(
            is_lonely, survey.lonely == "adjust", sizes / np.maximum(sizes - 1, 1)
        )
        return cls(strata, factors, np.where(is_lonely, 0, 1 / sizes))

    def places(self, keys: pl.DataFrame) -> Array:
        """The stratum of each row of keys."""
        if not self.strata.width:
            return np.zeros(keys.height, np.intp)
        if ((places := find_groups(keys, self.strata)) < 0).any():
            raise DataError("The source has changed since it was first read: it has new strata.")
        return places

    def between(self, strata: Array, totals: Array) -> Array:
        """The sum of `factors` x `centring` x TT', from the totals of any units in these strata."""
        count = len(self.factors)
        sums = Scatter(strata, count)(np.ones(len(strata)), np.ascontiguousarray(totals))
        return np.asarray(sums.T @ (sums * (self.factors * self.centring)[:, None]))
