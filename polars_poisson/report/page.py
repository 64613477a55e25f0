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
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.inference.adequacy import goodness_of_fit
from polars_poisson.inference.covariance.autocorrelated import Autocorrelated
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.term_tests import term_tests
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import replacing
from polars_poisson.model import messages, summary
from polars_poisson.model.advice import advice, doubts_of
from polars_poisson.model.model import Model
from polars_poisson.model.scoring import Scorer
from polars_poisson.model.tidy import TidyOptions, glance, tidy
from polars_poisson.report import fit_charts, sentences
from polars_poisson.report.plots import FitPlots, has_whole_counts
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
            f"Showing {shown.height} of {part.height:,} rows and "
            f"{shown.width} of {part.width:,} columns."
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


@single_threaded_blas()
def _term_tests(model: Model, estimates: Estimates, kind: int) -> pl.DataFrame:
    work = estimates.statistics.n_cells * sum(len(part.terms) for part in estimates.encoding.parts)
    refitting = model.dataset is not None and work <= _MOST_REFITTING
    return term_tests(estimates, model.dataset, kind, None if refitting else "wald")


def _diagnostics(model: Model, along: Sequence[str]) -> Iterator[Chart]:
    plots, found = FitPlots(Scorer(model)), model.estimates.statistics
    if found.df_residual > 0:
        yield plots.residuals()
        if has_whole_counts(Scorer(model)):
            yield plots.qq()
    if found.nobs >= 30:
        yield plots.mean_variance()
        if model.spec.family.has_likelihood:
            yield plots.rootogram()
    if isinstance(vcov := model.estimates.covariance.vcov, Autocorrelated) and vcov.options:
        yield plots.autocorrelation(vcov.options.time)
    for name in along:
        yield from (plots.linearity(name), plots.residuals(name))


def _shrinkage(model: Model) -> Iterator[str | pl.DataFrame | Chart]:
    estimates = model.estimates
    yield from summary.shrinkage_lines(estimates)
    for position in estimates.encoding.random:
        yield FitPlots(Scorer(model)).random_effects(estimates.encoding.variables[position].name)
    if model.spec.penalty and model.spec.penalty.is_validated:
        yield FitPlots(Scorer(model)).path()


def fit_sections(
    model: Model,
    *,
    per: float = 1,
    dist: str | None = None,
    anova: int = 2,
    along: Sequence[str] = (),
) -> list[Section]:
    """What the page says of one model. `along` names columns to check linearity in."""
    ratios, spec = tidy(model, TidyOptions(exponentiate=True, per=per, dist=dist)), model.spec
    table = ratios.drop("variable", "level", "std_error", "statistic").rename(
        {"estimate": "rate_ratio"}
    )
    table = table.drop(["p_value", "conf_low", "conf_high"] * bool(spec.penalty))
    table = table.drop("status") if (ratios["status"] == "ok").all() else table
    remark = advice(model, doubts_of(model))
    if model.by:
        groups = without_empty_columns(
            glance(model).select(
                *map(column, model.by),
                "nobs",
                "n_dropped",
                *_STATISTICS,
                "vcov",
                "n_clusters",
                "df_errors",
                "message",
            )
        )
        return [
            Section(
                "Data and fit by group", [*summary.heading(spec), groups, *filter(None, [remark])]
            ),
            Section("Rate ratios", [table]),
        ]
    estimates, has_rows = model.estimates, model.dataset is not None
    used = f"The model uses {summary.rows_sentence(estimates)}." + " No rows were dropped." * (
        not estimates.dropped
    )
    base = [*sentences.errors(estimates), *sentences.intercept(estimates, per)]
    base += ["In the zero part, the ratios are odds ratios of a zero."] * (
        "zero" in spec.family.parts
    )
    drawn = fit_charts.forest_rows(ratios)
    forest = [fit_charts.forest(ratios)] if drawn.height else []
    try:
        tests = _term_tests(model, estimates, anova)
        tested: list[str | pl.DataFrame] = (
            [*sentences.term_tests(estimates, tests), tests] if tests.height else []
        )
    except FitError as error:
        tested = [str(error)]
    is_robust = estimates.covariance.vcov.is_robust
    testable = spec.family.fixes_variance and not is_robust
    goodness = goodness_of_fit(estimates, model.dataset) if testable and model.dataset else None
    statistics = without_empty_columns(glance(model).select(_STATISTICS))
    statistics = statistics.drop(["dispersion"] * is_robust, strict=False)
    return [
        Section(
            "Data",
            [
                *summary.heading(spec),
                used,
                *summary.score_lines(estimates),
                *messages.sentences(messages.notes(estimates)),
            ],
        ),
        Section(
            "Rate ratios", [*sentences.strongest_effect(estimates, drawn), *base, table, *forest]
        ),
        Section("Shrinkage", list(_shrinkage(model))),
        Section(f"Tests of the terms (type {anova})", tested),
        Section("Fit", [*sentences.adequacy(estimates, remark, goodness), statistics]),
        Section("Diagnostics", list(_diagnostics(model, along)) if has_rows else []),
    ]


def write_report(model: Model, path: FilePath, options: StorageOptions) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UsageError(
            f"A report is an HTML page, so the name of {str(path)!r} must end in .html."
        )
    page = render(
        model.spec.formula.text,
        [replace(section, level=2) for section in fit_sections(model) if section.parts],
    )
    with replacing(path, options) as draft:
        draft.write_text(page, encoding="utf-8")
