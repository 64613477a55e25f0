"""What the report says of one model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import FitError, PoissonError, PoissonWarning
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.inference.adequacy import goodness_of_fit
from polars_poisson.inference.covariance.autocorrelated import Autocorrelated
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.term_tests import term_tests
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import check_suffix, replacing
from polars_poisson.model import messages, summary
from polars_poisson.model.advice import advice, doubts_of
from polars_poisson.model.model import Model
from polars_poisson.model.scoring import Scorer
from polars_poisson.model.tidy import TidyOptions, glance, tidy
from polars_poisson.report import effect_charts, effects, sentences
from polars_poisson.report.page import Folded, Part, Section, render, without_empty_columns
from polars_poisson.report.plots import FitPlots, has_whole_counts
from polars_poisson.report.theme import Chart

# A term with more coefficients than this gets a table of its own, folded away.
MOST_LEVELS_INLINE = 25
_MOST_EFFECTS = 16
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


def _effects(model: Model) -> Iterator[Part]:
    """A loaded model lacks the rows for some of them."""
    wanted = list(effects.comparisons(model.estimates.encoding, has_rows=model.dataset is not None))
    for comparison in wanted[:_MOST_EFFECTS]:
        drawn = None
        with (
            suppress(PoissonError),
            warnings.catch_warnings(action="ignore", category=PoissonWarning),
        ):
            drawn = effects.ratios(model, comparison)
        yield from filter(None, [drawn])
    if len(wanted) > _MOST_EFFECTS:
        yield f"These are the first {_MOST_EFFECTS} of {len(wanted):,} variables."


def _ratio_table(model: Model, ratios: pl.DataFrame) -> pl.DataFrame:
    table = ratios.drop("variable", "level", "std_error", "statistic").rename(
        {"estimate": "rate_ratio"}
    )
    table = table.drop(["p_value", "conf_low", "conf_high"] * bool(model.spec.penalty))
    return table.drop("status") if (ratios["status"] == "ok").all() else table


def _ratios(model: Model, ratios: pl.DataFrame, per: float) -> Section:
    estimates, encoding = model.estimates, model.estimates.encoding
    curves = [
        encoding.term_name(k, index)
        for k, part in enumerate(encoding.parts)
        for index, term in enumerate(part.terms)
        if effects.is_curve(encoding, term)
    ]
    is_folded = (pl.len().over("variable") > MOST_LEVELS_INLINE) | pl.col("variable").is_in(curves)
    inline = ratios.filter(~is_folded)
    drawn = effects.forest_rows(encoding, inline)
    clearest = sentences.strongest_effect(estimates, effects.forest_rows(encoding, ratios))
    parts: list[Part] = [
        *clearest,
        *sentences.errors(estimates),
        *sentences.intercept(estimates, per),
    ]
    parts += [
        "In the zero part, the ratios are odds ratios of a zero."
    ] * model.spec.family.has_components
    parts += [sentences.COUNT_PART] * (not model.spec.family.is_proportional)
    if base := effects.base_term(encoding):
        parts.append(f"Without an intercept, the rows of {base} are rates, and no ratios.")
    parts += [_ratio_table(model, inline)] * bool(inline.height)
    for (name,), own in ratios.filter(is_folded).partition_by("variable", as_dict=True).items():
        parts.append(Folded(f"The {own.height:,} coefficients of {name}", _ratio_table(model, own)))
    parts += [effect_charts.forest(drawn, model.spec.family)] if drawn.height else []
    return Section(
        "Rate ratios", parts, findings=[own for own in clearest if own != sentences.INTERACTIONS]
    )


def _tests(model: Model, kind: int) -> Section:
    title = f"Tests of the terms (type {kind})"
    try:
        tests = _term_tests(model, model.estimates, kind)
    except FitError as error:
        return Section(title, [str(error)])
    if tests.is_empty():
        return Section(title)
    said = sentences.term_tests(model.estimates, tests)
    return Section(title, [*said, tests], findings=said[:1])


def _adequacy(model: Model, remark: str | None) -> Section:
    estimates = model.estimates
    is_robust = estimates.covariance.vcov.is_robust
    testable = model.spec.family.fixes_variance and not is_robust
    goodness = goodness_of_fit(estimates, model.dataset) if testable and model.dataset else None
    statistics = without_empty_columns(glance(model).select(_STATISTICS))
    statistics = statistics.drop(["dispersion"] * is_robust, strict=False)
    parts: list[Part] = [*sentences.adequacy(estimates, remark, goodness), statistics]
    return Section("Fit", parts, findings=[remark] if remark else [])


def _of_groups(model: Model, ratios: pl.DataFrame, remark: str | None) -> list[Section]:
    shown = "nobs", "n_dropped", *_STATISTICS, "vcov", "n_clusters", "df_errors", "message"
    groups = without_empty_columns(glance(model).select(*map(column, model.by), *shown))
    remarks, fitted = [remark] if remark else [], model.n_groups - len(model.failures)
    count = f"{fitted:,} of {model.n_groups:,} groups by {', '.join(model.by)} have a model."
    parts: list[Part] = [*summary.heading(model.spec), groups, *remarks]
    return [
        Section("Data and fit by group", parts, findings=[count, *remarks]),
        Section("Rate ratios", [_ratio_table(model, ratios)]),
    ]


def fit_sections(
    model: Model,
    *,
    per: float = 1,
    dist: str | None = None,
    anova: int = 2,
    along: Sequence[str] = (),
) -> list[Section]:
    """`along` names columns to check linearity in."""
    ratios = tidy(model, TidyOptions(exponentiate=True, per=per, dist=dist))
    remark = advice(model, doubts_of(model))
    if model.by:
        return _of_groups(model, ratios, remark)
    estimates, has_rows = model.estimates, model.dataset is not None
    used = (
        f"The model {'uses' if has_rows else 'was fitted to'} {summary.rows_sentence(estimates)}."
    )
    about = [
        *summary.heading(model.spec),
        used + " No rows were dropped." * (not estimates.dropped),
        *summary.score_lines(estimates),
        *messages.sentences(messages.notes(estimates)),
    ]
    return [
        Section("Data", about, findings=[used, *messages.sentences(messages.cautions(estimates))]),
        _ratios(model, ratios, per),
        Section("Effects", list(_effects(model))),
        Section("Shrinkage", list(_shrinkage(model))),
        _tests(model, anova),
        _adequacy(model, remark),
        Section("Diagnostics", list(_diagnostics(model, along)) if has_rows else []),
    ]


def write_report(model: Model, path: FilePath, options: StorageOptions) -> None:
    check_suffix(path, (".html", ".htm"))
    sections = [replace(section, level=2) for section in fit_sections(model) if section.parts]
    page = render(model.spec.formula.text, sections)
    with replacing(path, options) as draft:
        draft.write_text(page, encoding="utf-8")
