"""Charts that check a fit, each drawn from a small summary frame."""

import altair as alt
import polars as pl

from polars_poisson.core.errors import FitError
from polars_poisson.core.levels import labels
from polars_poisson.model.diagnostics import RESIDUALS, binned
from polars_poisson.report.theme import (
    BLUE,
    MOST_LEVELS,
    SKY,
    VERMILION,
    WIDTH,
    chart,
    count_axis,
    drawable,
    first_levels,
    guide,
    layers,
    series,
)

_BINS = 30
_RESIDUAL_TITLES = dict(
    zip(RESIDUALS, ("Quantile residual", "Pearson residual", "Deviance residual"), strict=True)
)


def path(rows: pl.DataFrame) -> alt.LayerChart:
    if not rows["cv_deviance"].count():
        raise FitError("One strength has no path to draw. Give Penalty a list, or no strength.")
    cv, error = pl.col("cv_deviance"), pl.col("cv_std_error")
    base = chart(rows.select("strength", cv, low=cv - error, high=cv + error)).encode(
        x=alt.X(
            "strength:Q",
            title="Strength (log scale)",
            scale=alt.Scale(type="log", nice=False, padding=8),
        )
    )
    title, chosen = "Cross-validated deviance", rows.filter("chosen").row(0, named=True)
    bars = base.mark_rule(color=SKY).encode(
        y=alt.Y("low:Q", title=title, scale=alt.Scale(zero=False)), y2="high:Q"
    )
    dots = base.mark_circle(color=BLUE, opacity=1).encode(y=alt.Y("cv_deviance:Q", title=title))
    subtitle = (
        f"With one standard error. The chosen strength leaves {chosen['n_nonzero']:,} coefficients"
    )
    return layers("Path of the penalty", bars, dots, guide(x=chosen["strength"]), subtitle=subtitle)


def _x_axis(rows: pl.DataFrame, title: str) -> tuple[pl.DataFrame, alt.X]:
    title = drawable(title)
    if rows["x"].dtype.is_numeric():
        return rows, alt.X("x:Q", title=title, scale=alt.Scale(zero=False))
    return rows.with_columns(labels(rows["x"]).alias("x")), alt.X("x:N", title=title, sort=None)


def residual_points(points: pl.DataFrame, x_title: str, name: str) -> alt.LayerChart:
    (points, x), title = _x_axis(points, x_title), _RESIDUAL_TITLES[name]
    dots = chart(points.select("x", name)).mark_circle(color=BLUE, opacity=0.6)
    return layers(f"{title}s", dots.encode(x=x, y=alt.Y(f"{name}:Q", title=title)), guide(y=0))


def _means(bands: pl.DataFrame) -> pl.DataFrame:
    if "band" in bands:
        return binned(bands, _BINS)
    return first_levels(bands.select("x", "n", pl.exclude("x", "n") / pl.col("n")))[0]


def residual_bands(bands: pl.DataFrame, x_title: str, name: str) -> alt.LayerChart:
    (means, x), title, mean = _x_axis(_means(bands), x_title), _RESIDUAL_TITLES[name], pl.col(name)
    spread = (pl.col(f"{name}_squared") - mean**2).clip(0).sqrt()
    base = chart(means.select("x", mean=mean, low=mean - spread, high=mean + spread)).encode(x=x)
    bars = base.mark_rule(color=SKY, strokeWidth=2).encode(
        y=alt.Y("low:Q", title=title), y2="high:Q"
    )
    dots = base.mark_circle(color=BLUE, opacity=1).encode(y=alt.Y("mean:Q", title=title))
    return layers(
        f"{title}s", bars, dots, guide(y=0), subtitle="Mean and standard deviation, in bins"
    )


def qq(quantiles: pl.DataFrame) -> alt.LayerChart:
    rows = quantiles.select(x="normal", Observed="residual", Model="normal")
    hint = "Under a true model the dots follow the line"
    return _against_model(
        rows, alt.X("x:Q", title="Normal quantile"), "Quantile residual", "Q-Q plot", hint, size=14
    )


def _against_model(
    rows: pl.DataFrame,
    x: alt.X,
    y_title: str,
    title: str,
    subtitle: str,
    *,
    log: bool = False,
    size: int = 55,
) -> alt.LayerChart:
    """Dots for `Observed` and a line for `Model`."""
    y = alt.Y("value:Q", title=y_title, scale=alt.Scale(zero=not log))
    colour = series(["Observed", "Model"])

    def base(name: str) -> alt.Chart:
        return chart(rows.select("x", value=name, series=pl.lit(name))).encode(
            x=x, y=y, color=colour
        )

    return layers(
        title,
        base("Model").mark_line(),
        base("Observed").mark_circle(size=size, opacity=1),
        subtitle=subtitle,
    )


def linearity(bands: pl.DataFrame, name: str) -> alt.LayerChart:
    means, x = _x_axis(_means(bands), name)
    rows = means.select(
        "x",
        Observed=(pl.col("y") / pl.col("exposure")).log(),
        Model=(pl.col("fitted") / pl.col("exposure")).log(),
    )
    hint = "Dots that bend away from the line call for a curve"
    return _against_model(rows, x, "Log mean rate", f"Linearity in {name}", hint, log=True)


def mean_variance(bins: pl.DataFrame) -> alt.LayerChart:
    rows = bins.select(x="mean", Observed="variance", Model="model_variance")
    hint = "Dots above the line show overdispersion"
    return _against_model(
        rows, alt.X("x:Q", title="Fitted mean"), "Variance about the fit", "Mean and variance", hint
    )


def autocorrelation(lags: pl.DataFrame) -> alt.LayerChart:
    title = "Autocorrelation"
    base = chart(
        lags.select("autocorrelation", k="lag", high="bound", low=-pl.col("bound"), zero=0.0)
    )
    base = base.encode(x=count_axis("Lag"))
    band = base.mark_area(color=SKY, opacity=0.3).encode(y=alt.Y("low:Q", title=title), y2="high:Q")
    bars = base.mark_rule(color=BLUE, strokeWidth=3).encode(
        y=alt.Y("autocorrelation:Q", title=title), y2="zero:Q"
    )
    return layers(
        "Autocorrelation of the residuals",
        band,
        bars,
        subtitle="Bars beyond the band call for HAC errors",
    )


def lift(calibration: pl.DataFrame) -> alt.LayerChart:
    rows = calibration.select(x="bin", Observed="observed_rate", Model="expected_rate")
    x = alt.X(
        "x:O",
        title="Bin of equal exposure, from low to high prediction",
        axis=alt.Axis(labelAngle=0),
    )
    return _against_model(
        rows, x, "Rate", "Lift", "A steep line separates risks; dots on it are well calibrated"
    )


def rootogram(counts: pl.DataFrame) -> alt.LayerChart:
    top, k, title = pl.col("expected").sqrt(), pl.col("k"), "Square root of the number of rows"
    base = chart(
        counts.select(
            "k", top=top, bottom=top - pl.col("observed").sqrt(), left=k - 0.42, right=k + 0.42
        )
    )
    bars = base.mark_rect(color=SKY).encode(
        x=alt.X("left:Q", title="Count"), x2="right:Q", y=alt.Y("top:Q", title=title), y2="bottom:Q"
    )
    line = base.mark_line(
        color=VERMILION, point=alt.OverlayMarkDef(color=VERMILION, size=16)
    ).encode(x=count_axis("Count"), y=alt.Y("top:Q", title=title))
    hint = "Observed bars hang from the model's line; those below 0 are under-predicted"
    return layers("Rootogram", bars, line, guide(y=0), subtitle=hint)


def one_way(totals: pl.DataFrame, name: str) -> alt.LayerChart:
    """From a table of `evaluate` whose first column holds the levels or bands."""
    rows = totals[:, 1:].with_columns(x=labels(totals[:, 0]).fill_null("null"))
    largest = rows.filter(pl.col("exposure").rank("ordinal", descending=True) <= MOST_LEVELS)
    subtitle = "Bars show the exposure"
    subtitle += f"; the {MOST_LEVELS} largest of {rows.height:,}" * (rows.height > MOST_LEVELS)
    order, width = [drawable(own) for own in largest["x"]], max(WIDTH, 12 * largest.height)
    axis = alt.Axis(labelAngle=-45 if sum(map(len, order)) > 50 else 0, labelLimit=120)
    x = alt.X("x:N", title=drawable(name), scale=alt.Scale(domain=order), axis=axis)
    height = alt.Scale(domain=[0, 3 * largest["exposure"].to_numpy().max()])
    bars = (
        chart(largest.select("x", "exposure"), width=width)
        .mark_bar(color="#dddddd")
        .encode(
            x=x,
            y=alt.Y(
                "exposure:Q",
                title="Exposure",
                scale=height,
                axis=alt.Axis(orient="right", grid=False),
            ),
        )
    )

    def rates(events: str, kind: str) -> alt.Chart:
        own = largest.select("x", rate=pl.col(events) / pl.col("exposure"), series=pl.lit(kind))
        y = alt.Y("rate:Q", title="Rate", axis=alt.Axis(orient="left"))
        return chart(own, width=width).encode(x=x, y=y, color=series(["Observed", "Model"]))

    both = alt.layer(
        rates("expected", "Model").mark_point(size=70, opacity=1, shape="diamond", filled=True),
        rates("observed", "Observed").mark_circle(size=55, opacity=1),
    )
    title = f"Observed and predicted by {name}"
    drawn: alt.LayerChart = layers(title, bars, both, subtitle=subtitle).resolve_scale(
        y="independent"
    )
    return drawn
