"""Charts of counts and tables that need no model."""

from collections.abc import Iterable, Sequence
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from polars_poisson.core.columns import Names, as_names, column
from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.core.levels import label_expr, labels
from polars_poisson.data.measures import Measure, measure_name
from polars_poisson.data.sources import collect
from polars_poisson.families.special import log_probability
from polars_poisson.io.inputs import Data
from polars_poisson.report import theme
from polars_poisson.report.theme import chart, count_axis, drawable, layers, series
from polars_poisson.tables import crosstabs, distributions

_MOST_BARS, _MOST_OUTLIERS, _MOST_TILES = 300, 40, 1_000


def pmf(means: float | Sequence[float]) -> alt.LayerChart:
    """The Poisson probabilities of each count, for up to seven means."""
    values = np.atleast_1d(np.array(means, float))
    if not (0 < len(values) <= len(theme.PALETTE) and ((values >= 0) & (values < 1e12)).all()):
        raise UsageError(f"Give 1 to {len(theme.PALETTE)} means that are not negative.")
    frames = []
    for mean in values:
        k = np.unique(
            np.linspace(
                max(0, mean - 5 * mean**0.5 - 5), mean + 5 * mean**0.5 + 3, _MOST_BARS
            ).round()
        )
        frames.append(
            pl.DataFrame({"k": k, "p": np.exp(log_probability(k, mean)), "series": f"{mean:g}"})
        )
    lines = chart(pl.concat(frames)).mark_line(point=True, strokeWidth=1)
    colour = series([f"{mean:g}" for mean in values], "Mean")
    return layers(
        "Poisson distributions",
        lines.encode(x=count_axis("Count"), y=alt.Y("p:Q", title="Probability"), color=colour),
    )


def distribution(
    data: Data, count: Measure, *, support: Iterable[int] | None = None, freq: Measure | None = None
) -> alt.LayerChart:
    """The observed share of each count, under lines for a Poisson, negative binomial and normal."""
    shares = distributions.distribution(data, count, support=support, freq=freq)
    name = drawable(measure_name(count))
    step, k = -(-shares.height // _MOST_BARS), pl.col("k")
    shares = shares.group_by(pl.int_range(pl.len()) // max(step, 1), maintain_order=True).agg(
        pl.col("^p_.*$").sum(), k.mean(), left=k.min() - 0.42, right=k.max() + 0.42
    )
    models = {"p_poisson": "Poisson", "p_negbin": "Negative binomial", "p_normal": "Normal"}
    y, names = "Share of rows", list(models.values())
    bars = chart(shares.select("left", "right", "p_observed")).mark_rect(color="#CCCCCC")
    bars = bars.encode(
        x=alt.X("left:Q", title=name),
        x2="right:Q",
        y=alt.Y("p_observed:Q", title=y),
        y2=alt.datum(0),
    )
    lines = chart(
        shares.rename(models).unpivot(names, index="k", variable_name="series")
    ).mark_line()
    dashes = alt.StrokeDash(
        "series:N", title=None, scale=alt.Scale(domain=names), legend=alt.Legend(orient="bottom")
    )
    lines = lines.encode(
        x=count_axis(name), y=alt.Y("value:Q", title=y), color=series(names), strokeDash=dashes
    )
    return layers(
        f"Distribution of {name}",
        bars,
        lines,
        subtitle="Bars are observed" + f", {step} counts to a bar" * (step > 1),
    )


def _box(
    label: str, k: np.ndarray, n: np.ndarray
) -> tuple[dict[str, object], list[dict[str, object]]]:
    places, ends = (n.sum() - 1) * np.array([0.25, 0.5, 0.75]), n.cumsum()
    low, high = (
        k[np.searchsorted(ends, edge(places), side="right")] for edge in (np.floor, np.ceil)
    )
    q1, median, q3 = low + places % 1 * (high - low)
    inside = (k >= q1 - 1.5 * (q3 - q1)) & (k <= q3 + 1.5 * (q3 - q1))
    far = k[~inside]
    far = far[np.linspace(0, len(far) - 1, min(len(far), _MOST_OUTLIERS)).astype(int)]
    box = {
        "label": label,
        "q1": q1,
        "median": median,
        "q3": q3,
        "low": k[inside].min(),
        "high": k[inside].max(),
    }
    return box, [{"label": label, "value": value} for value in far]


def boxplot(
    data: Data, count: Measure, by: Names = (), *, freq: Measure | None = None
) -> alt.LayerChart:
    """Quartiles, whiskers and outliers of a count, per group."""
    keys, name = as_names(by), drawable(measure_name(count))
    cells = collect(distributions.frequency_table(data, count, keys, freq)).filter(
        pl.col("<k>").is_not_null(), pl.col("<n>") > 0
    )
    if cells.is_empty():
        raise DataError("There are no counts that are not null.")
    parts = [label_expr(column(key), cells.schema[key]).fill_null("null") for key in keys] or [
        pl.lit("all")
    ]
    cells = cells.select(
        label=pl.concat_str(parts, separator=", "), k=pl.col("<k>").cast(float), n="<n>"
    )
    groups, subtitle = theme.first_levels(
        cells.group_by("label", maintain_order=True).agg("k", "n")
    )
    boxes, outliers = zip(
        *(_box(label, np.array(k), np.array(n)) for label, k, n in groups.iter_rows()), strict=True
    )
    y = alt.Y(
        "label:N",
        title=drawable(", ".join(keys)) or "Rows",
        sort=list(map(drawable, groups["label"])),
    )
    height = 20 + 30 * len(boxes)
    base = chart(pl.DataFrame(boxes), height=height).encode(y=y)
    far = chart(
        pl.DataFrame([point for own in outliers for point in own], {"label": str, "value": float}),
        height=height,
    )
    return layers(
        f"{name} by {', '.join(keys)}" if keys else name,
        base.mark_rule().encode(x=alt.X("low:Q", title=name), x2="high:Q"),
        base.mark_bar(color=theme.SKY, size=18).encode(x=alt.X("q1:Q", title=name), x2="q3:Q"),
        base.mark_tick(color="black", size=18, thickness=2).encode(x=alt.X("median:Q", title=name)),
        far.mark_point(color=theme.BLUE).encode(x=alt.X("value:Q", title=name), y=y),
        subtitle=subtitle,
    )


def mosaic(data: Data, row: str, column: str, *, freq: Measure | None = None) -> alt.LayerChart:
    """Tiles with the area of each cell, shaded by its Pearson residual under independence."""
    cells = crosstabs.expected(data, row, column, freq=freq)
    if cells.height > _MOST_TILES:
        raise DataError(
            f"A mosaic takes at most {_MOST_TILES:,} cells, and this table has {cells.height:,}."
        )
    tiles = cells.select(
        "observed", "resid_pearson", a=pl.lit(labels(cells[row])), b=pl.lit(labels(cells[column]))
    )
    n = pl.col("observed")
    tiles = tiles.filter(n > 0).with_columns(
        height=n.sum().over("a") / n.sum(), width=n / n.sum().over("a")
    )
    tiles = tiles.with_columns(
        right=pl.col("width").cum_sum().over("a"), bottom=n.cum_sum() / n.sum()
    )
    tiles = tiles.with_columns(pl.col("bottom").max().over("a"))
    left, top = pl.col("right") - pl.col("width"), pl.col("bottom") - pl.col("height")
    tiles = tiles.with_columns(
        left=left, top=top, x=left + pl.col("width") / 2, y=top + pl.col("height") / 2
    )
    reach = max(2.0, float(np.abs(tiles["resid_pearson"].to_numpy()).max()))
    shades = alt.Scale(
        domain=[-reach, 0, reach], range=[theme.VERMILION, "#F4F4F4", theme.BLUE], interpolate="rgb"
    )

    def axis(channel: type[alt.X] | type[alt.Y], field: str, title: str) -> Any:
        bare = alt.Axis(
            labels=False,
            ticks=False,
            grid=False,
            domain=False,
            titlePadding=60 if channel is alt.Y else 45,
        )
        return channel(
            f"{field}:Q",
            title=drawable(title),
            axis=bare,
            scale=alt.Scale(domain=[0, 1], reverse=channel is alt.Y),
        )

    fill = alt.Color("resid_pearson:Q", title="Pearson residual", scale=shades)
    x, y = axis(alt.X, "x", column), axis(alt.Y, "y", row)
    rectangles = chart(tiles).mark_rect(stroke="white", strokeWidth=2)
    rectangles = rectangles.encode(
        x=axis(alt.X, "left", column),
        x2="right:Q",
        y=axis(alt.Y, "top", row),
        y2="bottom:Q",
        color=fill,
    )
    rows = (
        chart(tiles.unique("a"))
        .mark_text(align="right", dx=-4, limit=62)
        .encode(x=alt.value(0), y=y, text="a:N")
    )
    columns = chart(tiles.unique("b", keep="last")).mark_text(
        align="right", angle=315, dy=6, limit=62
    )
    return layers(
        f"{row} by {column}",
        rectangles,
        rows,
        columns.encode(x=x, y=alt.value(theme.HEIGHT + 2), text="b:N"),
    )
