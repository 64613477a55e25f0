"""The sections of a job's report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.data.sources import collect
from polars_poisson.io.faults import without_secrets
from polars_poisson.io.table import Frame
from polars_poisson.jobs.job_data import JobData
from polars_poisson.jobs.job_file import Job, Table
from polars_poisson.report import excess_charts, fit_charts, sentences
from polars_poisson.report.fit_sections import MOST_LEVELS_INLINE, fit_sections
from polars_poisson.report.page import Folded, Part, Section, render, without_empty_columns
from polars_poisson.report.side_by_side import KEYS, Style, side_by_side
from polars_poisson.tables import charts as count_charts

_RANKING = ("model", "family", "rank", "deviance", "dispersion", "log_lik", "aic", "delta_aic")


def _count(rows: Frame) -> int:
    return int(collect(rows.lazy().select(pl.len())).item())


def _about_data(job: Job, data: JobData) -> list[str]:
    unit = "cells of person-time" if job.person_time else "rows"
    lines = [
        f"Read from {without_secrets(', '.join(job.input.path))}: {_count(data.rows):,} {unit}"
        + (f" where {job.input.filter}." if job.input.filter else ".")
    ]
    if job.parameters:
        values = ", ".join(f"{name} = {value}" for name, value in job.parameters.items())
        lines.append(f"Parameters: {without_secrets(values)}.")
    if data.left_out:
        lines.append(f"Left out of the input: {data.left_out}.")
    if job.rules:
        lines.append(f"No row broke the rules: {'; '.join(job.rules.values())}.")
    if data.held_out is not None:
        lines.append(f"{_count(data.held_out):,} rows were held out, to test the models on.")
    return lines


def _table_charts(table: Table, frame: pl.DataFrame, rows: Frame) -> list[Any]:
    if table.kind == "expected" and table.row and table.column and frame.height <= 400:
        return [
            count_charts.mosaic(
                frame.select(pl.nth(0, 1), "observed"), table.row, table.column, freq="observed"
            )
        ]
    if table.kind == "describe" and table.count and not table.survey:
        return [count_charts.boxplot(rows, table.count, table.by, freq=table.freq)]
    if table.kind == "distribution" and table.count:
        return [count_charts.distribution(rows, table.count, support=frame["k"], freq=table.freq)]
    return []


def _comparison(name: str, frame: pl.DataFrame, keys: int) -> Section:
    if "delta_aic" not in frame:
        hint = "Each row tests a model against the one above. A small p-value favours the larger."
        return Section(name, [hint, frame])
    best = frame.filter(delta_aic=0)["model"]
    verdict = (
        [f"By AIC, {best[0]} is the best of {', '.join(frame['model'])}."]
        if len(best) and not keys
        else []
    )
    table = frame[:, :keys].hstack(frame.select(_RANKING)) if keys else frame.select(_RANKING)
    return Section(name, [*verdict, without_empty_columns(table)], findings=verdict)


def _side_by_side(fits: Mapping[str, Fit]) -> list[Section]:
    models = {name + " " * (name in KEYS): fit.model for name, fit in fits.items() if not fit.by}
    if len(models) < 2:
        return []
    table = side_by_side(models, Style({}))
    is_long = pl.len().over("variable") > MOST_LEVELS_INLINE
    parts: list[Part] = ["Rate ratios with 95% limits.", table.filter(~is_long)]
    for (name,), own in table.filter(is_long).partition_by("variable", as_dict=True).items():
        parts.append(Folded(f"The {own.height:,} levels of {name}", own))
    return [Section("Models side by side", parts, level=2)]


def _excess(name: str, table: pl.DataFrame, conf_level: float) -> Section:
    said, keys = sentences.excess(table, conf_level), table.columns.index("observed")
    parts: list[Part] = [said]
    if keys == 1 and table.dtypes[0].is_temporal() and table.height <= excess_charts.MOST_POINTS:
        parts.append(excess_charts.over_time(table, conf_level))
    elif keys:
        parts.append(excess_charts.funnel({conf_level: table}, keys))
    unusual = table.sort("p_value", nulls_last=True, maintain_order=True)
    parts += (
        [table] if table.height <= MOST_LEVELS_INLINE else ["The most unusual:", unusual.head(10)]
    )
    return Section(name, parts, findings=[f"{name}: {said}"])


def check_section(title: str, rows: str, frames: Mapping[str, pl.DataFrame]) -> Section:
    """From a model's `evaluate`, `calibration` and `one_way`, or those of them that it has."""
    said: list[str] = []
    parts: list[Part] = []
    if (evaluation := frames.get("evaluate")) is not None:
        said = sentences.holdout(evaluation, rows) if evaluation.columns[0] == "observed" else []
        parts += [*said, evaluation]
    if (bins := frames.get("calibration")) is not None and bins.columns[0] == "bin":
        parts.append(fit_charts.lift(bins))
    if (totals := frames.get("one_way")) is not None:
        for (name,), own in totals.partition_by(
            "variable", as_dict=True, include_key=False
        ).items():
            parts.append(fit_charts.one_way(own, str(name)))
    return Section(title, parts, findings=said)


def _model(name: str, job: Job, fit: Fit, frames: Mapping[str, pl.DataFrame]) -> list[Section]:
    """The findings are those of the last model, and every model's check on new data."""
    asked = job.models[name]
    own = fit_sections(
        fit.model, per=asked.per, dist=asked.dist, anova=asked.anova or 2, along=asked.linearity
    )
    if name != list(job.models)[-1]:
        own = [replace(section, findings=()) for section in own]
    checks = {
        key.partition(".")[2]: frame for key, frame in frames.items() if key.startswith(f"{name}.")
    }
    title, rows = (
        ("Hold-out", "the held-out rows")
        if job.holdout
        else ("Observed and predicted", "the job's rows")
    )
    own.append(check_section(title, rows, checks))
    named = (replace(s, findings=[f"{name}: {line}" for line in s.findings]) for s in own)
    return [Section(f"Model: {name}", level=2), *named]


def job_page(
    job: Job, title: str, data: JobData, fits: Mapping[str, Fit], frames: Mapping[str, pl.DataFrame]
) -> str:
    about = _about_data(job, data)
    sections = [Section("Data", about, level=2, findings=about[:1] * (not fits))]
    sections += [Section("Tables", level=2)] * bool(job.tables)
    for name, table in job.tables.items():
        sections.append(
            Section(name, [frames[name], *_table_charts(table, frames[name], data.rows)])
        )
    sections += _side_by_side(fits)
    sections += [Section("Comparisons", level=2)] * bool(job.comparisons)
    for name, comparison in job.comparisons.items():
        sections.append(_comparison(name, frames[name], len(fits[comparison.models[0]].by)))
    sections += [Section("Observed and expected totals", level=2)] * bool(job.excess)
    sections += [_excess(name, frames[name], own.conf_level) for name, own in job.excess.items()]
    for name, fit in fits.items():
        sections += _model(name, job, fit, frames)
    return render(title, sections)
