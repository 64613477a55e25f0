"""`describe` and `rates` under a design, as `svymean` and `svyratio` by domain."""

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter
from polars_poisson.core.columns import output, with_keys
from polars_poisson.data import rules
from polars_poisson.data.counting import Amount
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.sources import as_frame, schema_of
from polars_poisson.data.survey import Survey
from polars_poisson.inference.wald import cutoff
from polars_poisson.io.inputs import Data
from polars_poisson.io.table import Frame
from polars_poisson.tables.surveyed import Units, by_unit, one_ratio, ratio_sums


def _totals(units: Units, by: tuple[str, ...], *amounts: Array) -> tuple[pl.DataFrame, list[Array]]:
    domains, keys = units.numbered(by)
    return keys, list(map(Scatter(domains, keys.height if by else 1), amounts))


def survey_means(data: Data, count: Measure, by: tuple[str, ...], survey: Survey) -> Frame:
    frame = as_frame(data, [*by, *measure_columns(count), *survey.columns()])
    amount = Amount.of(count, schema_of(frame))
    y = amount.values.cast(pl.Float64)

    def sums(weight: pl.Expr) -> dict[str, pl.Expr]:
        return ratio_sums(weight, y, pl.lit(1.0)) | {
            "<yy>": weight * y**2,
            "<zeros>": weight * (y == 0),
        }

    def finish(units: Units) -> pl.DataFrame:
        amounts = units.used, units.dropped, units["<bottom>"], units["<yy>"], units["<zeros>"]
        keys, (nobs, dropped, weight, squares, zeros) = _totals(units, by, *amounts)
        mean, error, _ = one_ratio(units, by)
        variance = (
            np.maximum(squares / weight - mean**2, 0) * nobs / np.where(nobs > 1, nobs - 1, np.nan)
        )
        result = output(
            nobs=nobs,
            mean=mean,
            std_error=error,
            variance=variance,
            std=np.sqrt(variance),
            dispersion=variance / mean,
            share_zero=zeros / weight,
            share_zero_expected=np.exp(-mean),
            n_dropped=dropped,
        )
        return with_keys(keys, result)

    return by_unit(frame, survey, by, y.is_not_null(), sums, amount.must_be(rules.AMOUNT), finish)


def survey_rates(
    data: Data,
    count: Measure,
    exposure: Measure,
    by: tuple[str, ...],
    per: float,
    conf_level: float,
    survey: Survey,
) -> Frame:
    frame = as_frame(data, [*by, *measure_columns(count, exposure), *survey.columns()])
    events, time = (Amount.of(own, schema_of(frame)) for own in (count, exposure))
    required = events.must_be(rules.AMOUNT) + time.must_be(rules.EXPOSURE, events.values)

    def sums(weight: pl.Expr) -> dict[str, pl.Expr]:
        return ratio_sums(weight, events.values, time.values)

    def finish(units: Units) -> pl.DataFrame:
        keys, (top, bottom, dropped) = _totals(
            units, by, units["<top>"], units["<bottom>"], units.dropped
        )
        rate, error, degrees = one_ratio(units, by)
        spread = np.exp(cutoff(conf_level, degrees) * error / rate)
        result = output(
            events=top,
            exposure=bottom,
            rate=per * rate,
            std_error=per * error,
            conf_low=per * rate / spread,
            conf_high=per * rate * spread,
            n_dropped=dropped,
        )
        return with_keys(keys, result)

    known = events.values.is_not_null() & time.values.is_not_null()
    return by_unit(frame, survey, by, known, sums, required, finish)
