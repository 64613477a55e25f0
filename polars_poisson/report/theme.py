"""What all charts share. Users' text enters only as data and titles, never as a field's name."""

import re
from typing import Any

import altair as alt
import polars as pl

from polars_poisson.core.errors import printable
from polars_poisson.core.levels import labels
from polars_poisson.formula.compiler import is_date

Chart = alt.Chart | alt.LayerChart | alt.HConcatChart

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION, SKY, GREY = "#0072B2", "#D55E00", "#56B4E9", "#666666"
PALETTE = [BLUE, VERMILION, "#009E73", "#E69F00", SKY, "#CC79A7", GREY]
WIDTH, HEIGHT = 420, 240
MOST_LEVELS = 60


def drawable(text: str) -> str:
    """Spell out what SVG cannot hold, on which the renderer would abort the process."""
    return re.sub("[\x00-\x1f\x7f\ufffe\uffff]", lambda found: printable(found[0]), text)


def chart(data: pl.DataFrame, *, width: int = WIDTH, height: Any = HEIGHT) -> alt.Chart:
    """The data is inlined as plain values, with anything infinite as null."""
    numbers = pl.col(pl.Float64)
    rows = data.with_columns(pl.when(numbers.is_finite()).then(numbers).name.keep()).to_dicts()
    values = [{k: drawable(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    return alt.Chart({"values": values}, width=width, height=height)


def layers(title: str, *parts: Any, subtitle: str = "") -> alt.LayerChart:
    heading = alt.Title(drawable(title), subtitle=subtitle or alt.Undefined, anchor="start")
    return alt.LayerChart(layer=list(parts), title=heading)


def series(names: list[str], title: str | None = None) -> alt.Color:
    """Colour by the field `series`."""
    return alt.Color(
        "series:N",
        title=title,
        scale=alt.Scale(domain=names, range=PALETTE),
        legend=alt.Legend(orient="bottom", symbolOpacity=1),
    )


def guide(**position: float) -> alt.Chart:
    """A dashed line at `x=` or `y=`."""
    line = alt.Chart({"values": [{}]}).mark_rule(color=GREY, strokeDash=[4, 3])
    encoding: dict[str, Any] = {axis: alt.datum(value) for axis, value in position.items()}
    drawn: alt.Chart = line.encode(**encoding)
    return drawn


def along(values: pl.Series) -> tuple[pl.Series, alt.X]:
    """Numbers, times or labels as the field `x`, and its axis."""
    title, values = drawable(values.name), values.alias("x")
    if values.dtype.is_numeric():
        scale, axis = alt.Scale(zero=False, nice=False), alt.Axis(format="~r")
        return values.cast(pl.Float64), alt.X("x:Q", title=title, scale=scale, axis=axis)
    if is_date(values.dtype):
        local = values if values.dtype == pl.Date else values.dt.replace_time_zone(None)
        return local.dt.epoch("ms"), alt.X("x:T", title=title, scale=alt.Scale(type="utc"))
    return labels(values), alt.X("x:N", title=title, sort=None)


def count_axis(title: str) -> alt.X:
    return alt.X(
        "k:Q",
        title=drawable(title),
        axis=alt.Axis(format="d", tickMinStep=1),
        scale=alt.Scale(nice=False, zero=False, padding=8),
    )


def first_levels(frame: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """No more rows than can be read, and a subtitle if some were cut."""
    return frame.head(MOST_LEVELS), f"The first {MOST_LEVELS} of {frame.height:,}" * (
        frame.height > MOST_LEVELS
    )
