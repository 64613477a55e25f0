"""Observed and expected events by the levels of one column, or by bands of it."""

import numpy as np
import polars as pl

from polars_poisson.core.errors import DataError
from polars_poisson.core.levels import is_text
from polars_poisson.data.measures import Measure, measure_expr
from polars_poisson.data.sources import collect, schema_of
from polars_poisson.formula.compiler import band_labels, banded, is_date
from polars_poisson.formula.syntax import number_text
from polars_poisson.io.inputs import Data
from polars_poisson.model import holdout, rows
from polars_poisson.model.breakdown import Breakdown
from polars_poisson.model.requests import Observation
from polars_poisson.model.scoring import Scorer

_KEY, _MOST_PERIODS = "<x>", 40


def _periods(x: pl.Expr, values: pl.LazyFrame) -> pl.Expr:
    """Days, months, quarters or years: the shortest of which there are few enough."""
    days = collect(values.select((pl.first().max() - pl.first().min()).dt.total_days())).item() or 0
    lengths = {"1d": 1, "1mo": 30, "1q": 91}
    period = next((name for name, own in lengths.items() if days <= _MOST_PERIODS * own), "1y")
    return x.dt.date().dt.truncate(period)


def _bands(x: pl.Expr, values: pl.LazyFrame, bins: int) -> pl.Expr:
    """At round numbers, with about as many rows in each. A few values stay as they are."""
    own = pl.first().cast(pl.Float64)
    values = values.filter(own.is_finite())
    low, high, count = collect(
        values.select(low=own.min(), high=own.max(), n=own.approx_n_unique())
    ).row(0)
    if count <= 2 * bins:
        return x
    centre = round(low, -int(np.log10(high - low))) if abs(low) > high - low else 0.0
    near = (own - centre).round_sig_figs(2) + centre
    edges, sizes = collect(values.group_by(near).len().sort(pl.first())).to_numpy().T
    places = sizes.cumsum().searchsorted(sizes.sum() * np.arange(1, bins) / bins, "right")
    breaks = sorted({float(f"{edge:.12g}") for edge in edges[np.clip(places, 1, len(edges) - 1)]})
    names = band_labels(list(map(number_text, breaks)), " to " if breaks[0] < 0 else "-")
    finite = pl.when(x.cast(pl.Float64).is_finite()).then(x)
    return banded(finite, breaks, pl.Enum(names))


def one_way(scorer: Scorer, data: Data, x: Measure, bins: int, unseen: str) -> pl.DataFrame:
    """A table of `evaluate`, whose first column holds the levels or bands."""
    holdout.check_bins(bins)
    scorer.model.require_single()
    scorer.spec.require_rate()
    by, key = Breakdown.of([x]), measure_expr(x)
    values = rows.new_rows(scorer.model, data, by, Observation((), unseen))
    values = values.select(measure_expr(by.names[0]).alias(_KEY))
    if is_date(dtype := schema_of(values)[_KEY]):
        levels = _periods(key, values)
    elif dtype.is_numeric():
        levels = _bands(key, values, max(bins, 2))
    elif is_text(dtype) or dtype == pl.Boolean:
        levels = key
    else:
        raise DataError(f"A one-way chart takes labels, numbers or dates, and not {dtype}.")
    return rows.evaluated(scorer, data, levels.alias(_KEY), unseen)
