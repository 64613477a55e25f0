import json
import re

import polars as pl
import pytest
import vl_convert

import polars_poisson as pp
from tests.helpers import simulate
from tests.report.viewers import Page, chromium, needs_chromium

MARKUP = "<script>document.title='ran'</script>\"'"
CHARTS = {
    "coefficients": lambda fit, rows: fit.plot.coefficients(),
    "residuals": lambda fit, rows: fit.plot.residuals(),
    "residuals by number": lambda fit, rows: fit.plot.residuals("x"),
    "residuals by level": lambda fit, rows: fit.plot.residuals(MARKUP),
    "linearity": lambda fit, rows: fit.plot.linearity("x"),
    "mean_variance": lambda fit, rows: fit.plot.mean_variance(),
    "rootogram": lambda fit, rows: fit.plot.rootogram(),
    "rates": lambda fit, rows: fit.plot.rates(MARKUP),
    "curve": lambda fit, rows: fit.plot.rates("x"),
    "rate_ratios": lambda fit, rows: fit.plot.rate_ratios("x", MARKUP),
    "one_way": lambda fit, rows: fit.plot.one_way(rows, MARKUP),
    "one_way by number": lambda fit, rows: fit.plot.one_way(rows, "x"),
    "lift": lambda fit, rows: fit.plot.lift(rows),
    "distribution": lambda fit, rows: rows.poisson.plot.distribution("y"),
    "boxplot": lambda fit, rows: rows.poisson.plot.boxplot("y", MARKUP),
    "mosaic": lambda fit, rows: rows.xtab.plot.mosaic(MARKUP, "b"),
    "pmf": lambda fit, rows: pp.plot.pmf([1.5, 3.3]),
}


def marked_up(n):
    rows = (
        simulate(n=n)
        .with_columns(pl.col("a").replace("q", "q<img src=x onerror=alert(1)>"))
        .rename({"a": MARKUP})
    )
    return rows.poisson.fit(f"y ~ `{MARKUP}` + x", exposure="t"), rows


@pytest.fixture(scope="module", params=[200, 100_000])
def fit_and_rows(request):
    return marked_up(request.param)


@pytest.mark.parametrize("name", CHARTS)
def test_charts_are_small_titled_and_hold_only_text(fit_and_rows, name):
    spec = CHARTS[name](*fit_and_rows).to_dict()
    svg = vl_convert.vegalite_to_svg(spec)
    assert len(json.dumps(spec)) < 60_000
    assert svg.count("role-axis-title") >= 2
    assert "role-mark" in svg
    assert "<script" not in svg
    assert "<img" not in svg


@needs_chromium
def test_the_report_in_a_browser(tmp_path):
    report = marked_up(200)[0].report(tmp_path / "report.html")
    page = Page(chromium(report, "--dump-dom"))
    assert "script" not in page.tags
    assert [link[:18] for link in page.links if link[0] != "#"] == ["data:image/svg+xml"] * 7
    assert f"{MARKUP}[q<img src=x onerror=alert(1)>]" in page.text
    chromium(report, f"--print-to-pdf={tmp_path / 'report.pdf'}")
    assert (tmp_path / "report.pdf").stat().st_size > 20_000


@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
@pytest.mark.parametrize(
    ("formula", "options", "says"),
    [
        ("wide ~ a * x", {}, "Overdispersion"),
        ("y ~ 1", {}, "No rows were dropped"),
        ("holes ~ a", {"family": "zip"}, "odds ratios"),
        ("wide ~ a", {"family": "negbin", "cluster": "g"}, "Wald tests"),
        ("I(y * (a != 'r')) ~ a + x | g", {}, "Separation"),
        ("y ~ x", {"by": "a"}, "by group"),
    ],
)
def test_every_kind_of_fit_has_a_report(rows, tmp_path, formula, options, says):
    fit = rows.poisson.fit(formula, **options)
    assert says in fit.report(tmp_path / "report.html").read_text()
    assert (
        "Rate ratios"
        in pp.load(fit.save(tmp_path / "model.json")).report(tmp_path / "report.html").read_text()
    )


def report_text(fit, folder):
    return re.sub(r"<img[^>]*>", "", fit.report(folder / "report.html").read_text(encoding="utf-8"))


def test_sentences_are_true_of_the_fit(rows, tmp_path):
    clustered = report_text(rows.poisson.fit("I(1000 * wide) ~ x", cluster="g"), tmp_path)
    assert "clustered on g (12 clusters)" in clustered
    assert "ispersion" not in clustered
    crossed = rows.with_columns(y=pl.col("y") + 6 * ((pl.col("b") == "u") ^ (pl.col("h") > 3)))
    text = report_text(crossed.poisson.fit("y ~ b * I(h > 3)"), tmp_path)
    assert "part of an interaction" in text
    assert "no clear effect" not in text
    assert "The intercept is" not in report_text(rows.poisson.fit("y ~ ns(x, 3)"), tmp_path)


def test_a_report_is_html_by_name(rows, tmp_path):
    with pytest.raises(pp.UsageError, match="must end in .html"):
        rows.poisson.fit("y ~ x").report(tmp_path / "report.docx")


def test_control_characters_can_be_drawn(rows, tmp_path):
    rows = rows.select("y", pl.col("a").replace("q", "q\x01\uffff").alias("a\x02"), "b")
    fit = rows.poisson.fit("y ~ `a\x02`")
    assert fit.report(tmp_path / "report.html").exists()
    charts = (
        fit.plot.rates("a\x02"),
        fit.plot.residuals("a\x02"),
        rows.xtab.plot.mosaic("a\x02", "b"),
    )
    for chart in (*charts, rows.poisson.plot.boxplot("y", "a\x02")):
        chart.save(tmp_path / "chart.svg")
        assert "q\\x01" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


def test_the_report_opens_with_findings_and_contents(rows, tmp_path):
    text = report_text(rows.poisson.fit("wide ~ a + ns(x, 3)"), tmp_path)
    findings, rest = text.split("<nav>")
    assert all(own in findings for own in ("600 rows", "show an effect of", "Overdispersion"))
    targets = re.findall(r'href="#(\w+)"', rest)
    assert targets
    assert targets == re.findall(r'<h\d id="(\w+)"', rest)


def test_every_term_is_drawn_and_many_levels_are_folded_away(tmp_path):
    rows = simulate(n=30_000).with_columns(area=(pl.row_index() % 600).cast(pl.String))
    page = rows.poisson.fit("y ~ area + s(x) + a * t").report(tmp_path / "report.html").read_text()
    assert re.findall(r'alt="Rate ratios by (\w+)', page) == ["area", "x", "a", "t"]
    assert "area[599]" in page
    shown = re.sub(r"(?s)<details>.*?</details>", "", page)
    assert shown.count("<tr>") < 30
    assert "a[r]:t" in shown
