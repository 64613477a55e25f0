"""Each chart plots the numbers that it claims to, here worked out from the rows."""

import numpy as np
import polars as pl
import pytest
import scipy

import polars_poisson as pp
from tests.helpers import simulate


def plotted(chart, channel):
    """The values that a layer maps to a channel."""
    field = chart.encoding[channel].shorthand.partition(":")[0]
    values = chart.data["values"] if isinstance(chart.data, dict) else chart.data.values
    return np.array([row[field] for row in values])


def layer(chart, number):
    """With its data, which Altair lifts to the parent when all layers share it."""
    own = chart.layer[number].copy()
    own.data = own.data if isinstance(own.data, dict) or hasattr(own.data, "values") else chart.data
    return own


@pytest.fixture(scope="module")
def rows():
    return simulate(n=600)


@pytest.fixture(scope="module")
def fit(rows):
    return pp.fit(rows, "y ~ a + x", exposure="t")


@pytest.fixture(scope="module")
def mean(fit, rows):
    return fit.predict(rows)["fitted"].to_numpy()


def test_random_effects_and_the_path(rows):
    few, many = (pp.fit(rows, f"wide ~ (1 | {factor})") for factor in ("g", "g:h"))
    highs = [np.exp(own.random_effects().sort("estimate")["conf_high"]) for own in (few, many)]
    assert plotted(layer(few.plot.random_effects(), 1), "x2")[::-1] == pytest.approx(highs[0])
    assert plotted(layer(many.plot.random_effects(), 0), "y2") == pytest.approx(highs[1])
    lasso = pp.fit(rows, "y ~ a + x", penalty=pp.Penalty([1, 0.1, 0.01]))
    assert plotted(layer(lasso.plot.path(), 1), "y") == pytest.approx(lasso.path()["cv_deviance"])


def test_autocorrelation(fit):
    chart, lags = fit.plot.autocorrelation("g", 4), fit.autocorrelation("g", 4)
    assert plotted(layer(chart, 1), "y") == pytest.approx(lags["autocorrelation"].to_numpy())
    assert plotted(layer(chart, 0), "y2") == pytest.approx(1.959964 / np.sqrt(12))


def test_dots_and_limits(fit):
    for chart, table, value in (
        (fit.plot.coefficients(), fit.tidy(exponentiate=True)[1:], "estimate"),
        (fit.plot.rates("a", per=100), fit.adjusted_rates("a", per=100), "rate"),
    ):
        assert plotted(layer(chart, 0), "x") == pytest.approx(table[value].to_numpy())
        assert plotted(layer(chart, 1), "x") == pytest.approx(table["conf_low"].to_numpy())
        assert plotted(layer(chart, 1), "x2") == pytest.approx(table["conf_high"].to_numpy())


def test_curves_and_their_bands(rows):
    fit = pp.fit(rows, "y ~ ns(x, 3) * b", exposure="t")
    for chart, table, value in (
        (fit.plot.rates("x", per=10), fit.adjusted_rates("x", per=10), "rate"),
        (fit.plot.rate_ratios("x", "b", versus=1), fit.rate_ratios("x", "b", versus=1), "estimate"),
    ):
        assert plotted(layer(chart, 0), "y") == pytest.approx(table[value].to_numpy())
        assert plotted(layer(chart, 1), "y") == pytest.approx(table["conf_low"].to_numpy())
        assert plotted(layer(chart, 1), "y2") == pytest.approx(table["conf_high"].to_numpy())


def test_the_forest_leaves_out_bases_and_takes_terms(rows):
    fit = pp.fit(rows, "y ~ ns(x, 3) + poly(t, 2) * b + a + log(w)")
    assert list(plotted(layer(fit.plot.coefficients(), 0), "y")) == [
        "b[v]",
        "a[q]",
        "a[r]",
        "log(w)",
    ]
    chosen = fit.plot.coefficients(terms=["w", "a[r]"])
    assert list(plotted(layer(chosen, 0), "y")) == ["log(w)", "a[r]"]
    with pytest.raises(pp.FitError, match="plot.rate_ratios"):
        fit.plot.coefficients(terms="x")


def test_bands_keep_their_order_whatever_the_reference(rows):
    fit, bands = pp.fit(rows, "y ~ cut(g, [2, 10])", reference="largest"), ["<2", "2-10", "10+"]
    for chart in (fit.plot.rates("g"), fit.plot.rate_ratios("g")):
        assert list(plotted(layer(chart, 0), "y")) == bands
    for table in (
        fit.tidy(include_reference=True),
        fit.relativities(),
        pp.model_table(m=fit).frame,
    ):
        assert [level for level in table["level"] if level] == bands


def test_one_way(fit, rows):
    totals = fit.predict(rows).group_by("b").agg(pl.col("y", "fitted", "t").sum()).sort("b")
    bars, rates = fit.plot.one_way(rows, "b").layer
    assert plotted(bars, "y") == pytest.approx(totals["t"].to_numpy())
    assert plotted(layer(rates, 0), "y") == pytest.approx(totals["fitted"] / totals["t"])
    assert plotted(layer(rates, 1), "y") == pytest.approx(totals["y"] / totals["t"])
    for x in ("x", pl.col("x") / 100 + 2020, pl.col("t").log().alias("exposure")):
        exposures = plotted(fit.plot.one_way(rows, x, bins=5).layer[0], "y")
        assert exposures == pytest.approx([rows["t"].sum() / 5] * 5, rel=0.6)
        assert exposures.sum() == pytest.approx(rows["t"].sum())


def test_residuals(fit, rows, mean):
    dots, order = layer(fit.plot.residuals(type="pearson"), 0), np.argsort(mean)
    assert plotted(dots, "x") == pytest.approx(mean[order])
    assert plotted(dots, "y") == pytest.approx(((rows["y"].to_numpy() - mean) / mean**0.5)[order])


def test_linearity_by_level(fit, rows):
    totals = rows.group_by("a").agg((pl.col("y").sum() / pl.col("t").sum()).log()).sort("a")
    for number in (0, 1):  # The model has the factor, so it matches each level's events.
        assert plotted(layer(fit.plot.linearity("a"), number), "y") == pytest.approx(
            totals["y"].to_numpy()
        )


def test_mean_variance_and_lift(fit, rows):
    line, dots = (layer(fit.plot.mean_variance(), number) for number in (0, 1))
    assert plotted(line, "y") == pytest.approx(plotted(line, "x"))
    assert plotted(dots, "y") == pytest.approx(fit.mean_variance()["variance"].to_numpy())
    for number in (0, 1):
        rates = plotted(layer(fit.plot.lift(rows), number), "y")
        assert rates.mean() == pytest.approx(rows["y"].sum() / rows["t"].sum())


def test_rootogram(fit, rows, mean):
    bars, observed = layer(fit.plot.rootogram(), 0), np.bincount(rows["y"])
    expected = scipy.stats.poisson.pmf(np.arange(len(observed))[:, None], mean).sum(axis=1)
    assert plotted(bars, "y") ** 2 == pytest.approx(expected, rel=1e-3)  # The means are banded.
    assert (plotted(bars, "y") - plotted(bars, "y2")) ** 2 == pytest.approx(observed)


def test_excess_over_time_and_the_funnel(fit, rows):
    table, wide = (fit.excess(rows, "g", level) for level in (0.95, 0.998))
    band, line, dots = (layer(fit.plot.excess(rows, "g"), number) for number in range(3))
    assert plotted(band, "y2") == pytest.approx(table["expected_high"].to_numpy())
    assert plotted(line, "y") == pytest.approx(table["expected"].to_numpy())
    assert plotted(dots, "y") == pytest.approx(table["observed"].to_numpy())
    funnel, table, wide = fit.plot.funnel(rows, "g"), table.sort("expected"), wide.sort("expected")
    assert plotted(layer(funnel, 0), "y") == pytest.approx(wide["expected_low"] / wide["expected"])
    assert plotted(layer(funnel, 2), "y") == pytest.approx(table["ratio"].to_numpy())


def test_the_qq_plot_spans_the_quantile_residuals(fit):
    dots, residuals = layer(fit.plot.qq(), 1), fit.augment()["resid_quantile"].to_numpy()
    shares = scipy.stats.norm.cdf(plotted(dots, "x"))
    wanted = np.quantile(residuals, shares, method="hazen")
    assert plotted(dots, "y") == pytest.approx(wanted, abs=0.1)


def test_distributions(rows):
    line = layer(pp.plot.pmf(3.3), 0)
    assert plotted(line, "y") == pytest.approx(scipy.stats.poisson.pmf(plotted(line, "x"), 3.3))
    shares = plotted(layer(rows.poisson.plot.distribution("y"), 0), "y")
    assert shares[:5] == pytest.approx(np.bincount(rows["y"])[:5] / rows.height)
    box = rows.poisson.plot.boxplot("y")
    quartiles = [
        plotted(layer(box, k), channel)[0] for k, channel in ((1, "x"), (2, "x"), (1, "x2"))
    ]
    assert quartiles == pytest.approx(np.percentile(rows["y"], [25, 50, 75]))


def test_a_mosaics_areas_are_shares(rows):
    tiles = layer(rows.xtab.plot.mosaic("a", "b"), 0)
    areas = (plotted(tiles, "x2") - plotted(tiles, "x")) * (
        plotted(tiles, "y2") - plotted(tiles, "y")
    )
    assert areas == pytest.approx(
        rows.group_by("a", "b").len().sort("a", "b")["len"].to_numpy() / rows.height
    )
