"""The report: one HTML page with its charts inside, and no script."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
import vl_convert

from polars_poisson.core.columns import column
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.inference.estimates import Estimates
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import replacing
from polars_poisson.model import summary
from polars_poisson.model.estimation import notes
from polars_poisson.model.fit import Fit
from polars_poisson.report import fit_charts, sentences
from polars_poisson.report.theme import Chart

_MOST_ROWS, _MOST_COLUMNS = 200, 30
# Past this many rows times terms, refitting for each term would cost far more than the fit.
_MOST_REFITTING = 3_000_000
_STATISTICS = (
    "deviance",
    "df_residual",
    "null_deviance",
    "dispersion",
    "theta",
    "log_lik",
    "aic",
    "bic",
)


@dataclass(frozen=True)
class Section:
    """`parts` are sentences, frames and charts, in order."""

    title: str
    parts: Sequence[str | pl.DataFrame | Chart] = field(default_factory=list)
    level: int = 3


def _rendered(part: str | pl.DataFrame | Chart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, pl.DataFrame):
        shown = part[:_MOST_ROWS, :_MOST_COLUMNS]
        rows = summary.cells(shown)
        cut = (
            f"Showing {shown.height} of {part.height:,} rows and {shown.width} of {part.width:,} "
            "columns."
        )
        return {
            "header": shown.columns,
            "numeric": [dtype.is_numeric() for dtype in shown.dtypes],
            "rows": rows,
            "cut": cut * (shown.shape != part.shape),
        }
    spec = part.to_dict(validate=False)
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return {
        "image": base64.b64encode(svg.encode()).decode(),
        "alt": spec.get("title", {}).get("text", "Residuals"),
    }


def render(title: str, sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("polars_poisson.report", "."), autoescape=True
    )
    shown = [
        (section, list(map(_rendered, section.parts)))
        for section in sections
        if section.parts or section.level == 2
    ]
    return templates.get_template("page.html").render(
        title=title, sections=shown, version=version("polars_poisson")
    )


def without_empty_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([series for series in frame if series.count()])


def _term_tests(fit: Fit, estimates: Estimates, kind: Any) -> pl.DataFrame:
    work = estimates.statistics["n_cells"] * sum(
        len(part.terms) for part in estimates.encoding.parts
    )
    refitting = fit._dataset is not None and work <= _MOST_REFITTING
    return fit.anova(kind, None if refitting else "wald")


def _diagnostics(fit: Fit, along: Sequence[str]) -> Iterator[Chart]:
    plots, found = fit.plot, fit._estimates.statistics
    if found["df_residual"] > 0:
        yield plots.residuals()
    if found["nobs"] >= 30:
        yield plots.mean_variance()
        if fit._estimates.spec.family != "quasipoisson":
            yield plots.rootogram()
    for name in along:
        yield from (plots.linearity(name), plots.residuals(name))


def fit_sections(
    fit: Fit, *, per: float = 1, dist: Any = None, anova: int = 2, along: Sequence[str] = ()
) -> list[Section]:
    """What the page says of one model. `along` names columns to check linearity in."""
    ratios, spec = fit.tidy(exponentiate=True, per=per, dist=dist), fit._scorer.spec
    table = ratios.drop("variable", "level", "std_error", "statistic").rename(
        {"estimate": "rate_ratio"}
    )
    table = table.drop("status") if (ratios["status"] == "ok").all() else table
    if fit.by:
        groups = without_empty_columns(
            fit.glance().select(
                *map(column, fit.by),
                "nobs",
                "n_dropped",
                *_STATISTICS,
                "vcov",
                "n_clusters",
                "message",
            )
        )
        return [
            Section("Data and fit by group", [*summary.heading(spec), groups]),
            Section("Rate ratios", [table]),
        ]
    estimates, has_rows = fit._estimates, fit._dataset is not None
    used = f"The model uses {summary.rows_sentence(estimates)}." + " No rows were dropped." * (
        not estimates.dropped
    )
    base = [*sentences.errors(estimates), *sentences.intercept(estimates, per)]
    base += ["In the zero part, the ratios are odds ratios of a structural zero."] * (
        spec.family == "zip"
    )
    drawn = fit_charts.forest_rows(ratios)
    forest = [fit_charts.forest(ratios)] if drawn.height else []
    try:
        tests = _term_tests(fit, estimates, anova)
        tested: list[str | pl.DataFrame] = (
            [*sentences.term_tests(estimates, tests), tests] if tests.height else []
        )
    except FitError as error:
        tested = [str(error)]
    is_robust = estimates.covariance.is_robust
    testable = has_rows and spec.family == "poisson" and not is_robust
    goodness = fit.goodness_of_fit() if testable else None
    statistics = without_empty_columns(fit.glance().select(_STATISTICS))
    statistics = statistics.drop(["dispersion"] * is_robust, strict=False)
    return [
        Section(
            "Data",
            [*summary.heading(spec), used, *summary.score_lines(estimates), *notes(estimates)],
        ),
        Section(
            "Rate ratios", [*sentences.strongest_effect(estimates, drawn), *base, table, *forest]
        ),
        Section(f"Tests of the terms (type {anova})", tested),
        Section("Fit", [*sentences.adequacy(estimates, fit._advice, goodness), statistics]),
        Section("Diagnostics", list(_diagnostics(fit, along)) if has_rows else []),
    ]


def write_report(fit: Fit, path: FilePath, options: StorageOptions) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UsageError(
            f"A report is an HTML page, so the name of {str(path)!r} must end in .html."
        )
    page = render(
        fit.formula, [replace(section, level=2) for section in fit_sections(fit) if section.parts]
    )
    with replacing(path, options) as draft:
        draft.write_text(page, encoding="utf-8")
