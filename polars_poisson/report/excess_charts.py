"""Observed against expected totals: by unit as a funnel, and over time."""

from collections.abc import Mapping

import altair as alt
import polars as pl

from polars_poisson.core.errors import FitError
from polars_poisson.core.levels import labels
from polars_poisson.report.theme import (
    GREY,
    SKY,
    WIDTH,
    along,
    chart,
    guide,
    layers,
    series,
)

MOST_POINTS, _MOST_LABELS = 2_000, 8
_KINDS = ["Within the limits", "Outside"]


def _marked(table: pl.DataFrame) -> pl.DataFrame:
    is_inside = pl.col("observed").is_between("expected_low", "expected_high").fill_null(True)
    kind = pl.when(is_inside).then(pl.lit(_KINDS[0])).otherwise(pl.lit(_KINDS[1]))
    return table.with_columns(series=kind).drop_nulls("expected")


def funnel(tables: Mapping[float, pl.DataFrame], keys: int) -> alt.LayerChart:
    """From tables of `excess` by rising `conf_level`, whose first columns are the keys."""
    inner = tables[min(tables)]
    names = pl.DataFrame(
        [labels(key).fill_null("null").alias(str(k)) for k, key in enumerate(inner[:, :keys])]
    )
    limits = {
        f"{side}{k}": table[f"expected_{side}"] / table["expected"]
        for k, table in enumerate(tables.values())
        for side in ("low", "high")
    }
    rows = _marked(
        inner[:, keys:].with_columns(
            label=names.select(pl.concat_str(pl.all(), separator=", ")).to_series(), **limits
        )
    )
    rows, count = rows.sort("p_value", nulls_last=True).head(MOST_POINTS), rows.height
    x, title = alt.X("expected:Q", title="Expected events"), "Observed over expected"
    base = chart(
        rows.sort("expected").select("expected", "ratio", "series", *limits),
        width=WIDTH * 4 // 3,
        height=300,
    ).encode(x=x)
    bands = [
        base.mark_area(color=SKY, opacity=0.22).encode(
            y=alt.Y(f"low{k}:Q", title=title), y2=f"high{k}:Q"
        )
        for k in reversed(range(len(tables)))
    ]
    dots = base.mark_circle(size=40, opacity=1).encode(
        y=alt.Y("ratio:Q", title=title), color=series(_KINDS)
    )
    named = chart(
        rows.filter(series=_KINDS[1]).head(_MOST_LABELS).select("expected", "ratio", "label"),
        width=WIDTH * 4 // 3,
        height=300,
    )
    text = named.mark_text(align="left", dx=6, limit=120).encode(
        x=x, y=alt.Y("ratio:Q", title=title), text="label:N"
    )
    subtitle = "Limits at " + " and ".join(f"{100 * level:g}%" for level in tables)
    subtitle += f"; the {rows.height:,} most unusual of {count:,}" * (count > rows.height)
    return layers(
        f"Funnel plot by {', '.join(inner.columns[:keys])}",
        *bands,
        dots,
        guide(y=1),
        text,
        subtitle=subtitle,
    )


def over_time(table: pl.DataFrame, conf_level: float) -> alt.LayerChart:
    """From a table of `excess` whose first column is the time."""
    time, title = table[:, 0], "Events"
    if table.height > MOST_POINTS:
        raise FitError(
            f"There are {table.height:,} times, and a chart takes {MOST_POINTS:,}. Round them, or "
            "filter."
        )
    time, x = along(time)
    rows = _marked(table[:, 1:].with_columns(x=time)).drop_nulls("x")
    base = chart(
        rows.select("x", "observed", "expected", "expected_low", "expected_high", "series"),
        width=WIDTH * 3 // 2,
    ).encode(x=x)
    y = alt.Y("expected_low:Q", title=title, scale=alt.Scale(zero=False))
    band = base.mark_area(color=SKY, opacity=0.35).encode(y=y, y2="expected_high:Q")
    line = base.mark_line(color=GREY, strokeWidth=1).encode(y=alt.Y("expected:Q", title=title))
    dots = base.mark_circle(size=25, opacity=1).encode(
        y=alt.Y("observed:Q", title=title), color=series(_KINDS)
    )
    return layers(
        "Observed and expected",
        band,
        line,
        dots,
        subtitle=f"The line is expected, with {100 * conf_level:g}% limits for the count",
    )
