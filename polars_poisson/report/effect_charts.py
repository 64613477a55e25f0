"""Charts of what a fit estimates: dots with limits for levels, and curves with bands."""

from typing import NamedTuple

import altair as alt
import numpy as np
import polars as pl

from polars_poisson.core.errors import FitError
from polars_poisson.core.levels import labels
from polars_poisson.families.base import Family
from polars_poisson.report.theme import (
    BLUE,
    MOST_LEVELS,
    PALETTE,
    SKY,
    along,
    chart,
    drawable,
    first_levels,
    guide,
    layers,
    series,
)

_MOST_RANKS = 200
_NUMBERS = ["value", "conf_low", "conf_high"]


class Axis(NamedTuple):
    """That of the estimates. Ratios are on a log scale, about a line at 1."""

    title: str
    is_ratio: bool

    @property
    def scale(self) -> alt.Scale:
        return (
            alt.Scale(type="log", nice=False, padding=12) if self.is_ratio else alt.Scale(zero=True)
        )

    def guides(self, channel: str) -> list[alt.Chart]:
        return [guide(**{channel: 1})] * self.is_ratio

    def drawn(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Without the numbers that the axis cannot show."""
        fits = pl.col(_NUMBERS).is_between(1e-100 * self.is_ratio, 1e100)
        return rows.with_columns(pl.when(fits).then(pl.col(_NUMBERS)).name.keep())


RATIO = Axis("Rate ratio with 95% limits (log scale)", True)


def rate_axis(per: float) -> Axis:
    return Axis(f"Rate{'' if per == 1 else f' per {per:,g}'} with 95% limits", False)


def intervals(rows: pl.DataFrame, title: str, name: str, axis: Axis) -> alt.LayerChart:
    """A dot and a line for each row of `label`, `value`, `conf_low` and `conf_high`."""
    shown, subtitle = first_levels(axis.drawn(rows).select("label", *_NUMBERS))
    subtitle = subtitle or "A row without a dot has no estimate" * shown["value"].has_nulls()
    order = alt.Scale(domain=[drawable(label) for label in shown["label"]])
    base = chart(shown, height=max(60, 20 * shown.height)).encode(
        y=alt.Y("label:N", title=drawable(name), scale=order, axis=alt.Axis(labelLimit=260))
    )
    dots = base.mark_point(filled=True, size=55, opacity=1, color=BLUE).encode(
        x=alt.X("value:Q", title=axis.title, scale=axis.scale)
    )
    lines = base.mark_rule(color=BLUE, strokeWidth=2).encode(
        x=alt.X("conf_low:Q", title=axis.title), x2="conf_high:Q"
    )
    return layers(title, dots, lines, *axis.guides("x"), subtitle=subtitle)


def ranked(rows: pl.DataFrame, title: str, axis: Axis) -> alt.LayerChart:
    """Too many levels to name, from low to high."""
    count, rows = rows.height, axis.drawn(rows).drop_nulls("value").sort("value")
    ranks = np.unique(
        np.linspace(0, rows.height - 1, min(_MOST_RANKS, rows.height)).round()
    ).astype(int)
    base = chart(rows[ranks, _NUMBERS].with_columns(rank=ranks + 1))
    base = base.encode(x=alt.X("rank:Q", title="Rank", scale=alt.Scale(nice=False)))
    lines = base.mark_rule(color=SKY).encode(
        y=alt.Y("conf_low:Q", title=axis.title, scale=axis.scale), y2="conf_high:Q"
    )
    dots = base.mark_circle(size=12, color=BLUE, opacity=1).encode(
        y=alt.Y("value:Q", title=axis.title)
    )
    subtitle = f"{len(ranks)} of {count:,} levels, evenly spaced by rank" * (len(ranks) < count)
    return layers(title, lines, dots, *axis.guides("y"), subtitle=subtitle)


def curves(
    rows: pl.DataFrame, x: pl.Series, title: str, axis: Axis, strata: pl.Series | None = None
) -> alt.LayerChart:
    """A line in its band, or one for each of the `strata`."""
    values, position = along(x)
    rows = axis.drawn(rows).select(*_NUMBERS, x=values)
    colour: alt.Color | alt.ColorValue = alt.ColorValue(BLUE)
    if strata is not None:
        names = labels(strata).unique(maintain_order=True).to_list()
        if len(names) > len(PALETTE):
            raise FitError(
                f"{strata.name!r} has {len(names):,} values, and a chart takes {len(PALETTE)}."
            )
        rows = rows.with_columns(series=labels(strata))
        colour = series(list(map(drawable, names)), drawable(strata.name))
    base = chart(rows).encode(x=position)
    band = base.mark_area(opacity=0.2).encode(
        y=alt.Y("conf_low:Q", title=axis.title, scale=axis.scale), y2="conf_high:Q", color=colour
    )
    line = base.mark_line().encode(y=alt.Y("value:Q", title=axis.title), color=colour)
    return layers(title, line, band, *axis.guides("y"))


def of_settings(
    rows: pl.DataFrame, x: pl.Series, title: str, axis: Axis, strata: pl.Series | None = None
) -> alt.LayerChart:
    """The chart that suits a factor's levels, or a number's values."""
    if x.dtype != pl.String and x.alias("").n_unique() > 2:
        return curves(rows, x, title, axis, strata)
    if rows.height > MOST_LEVELS:
        return ranked(rows, title, axis)
    names = labels(x) if strata is None else labels(strata) + ": " + labels(x)
    name = x.name if strata is None else f"{strata.name}: {x.name}"
    return intervals(rows.with_columns(label=names), title, name, axis)


def forest(ratios: pl.DataFrame, family: Family) -> alt.LayerChart:
    rows = ratios.rename({"term": "label", "estimate": "value"})
    return intervals(
        rows, "Rate ratios" + " of the count part" * family.modifies_zero, "Term", RATIO
    )


def caterpillar(effects: pl.DataFrame) -> alt.LayerChart:
    """One factor's rows of `random_effects`, from low to high."""
    factor = effects["factor"][0]
    rows = effects.sort("estimate", descending=True).rename({"level": "label", "estimate": "value"})
    rows, title = rows.with_columns(pl.col(_NUMBERS).exp()), f"Random effects of {factor}"
    if rows.height > MOST_LEVELS:
        return ranked(rows, title, RATIO)
    return intervals(rows, title, factor, RATIO)
