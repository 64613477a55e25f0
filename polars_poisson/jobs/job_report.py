"""The sections of a job's report."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.data.sources import collect
from polars_poisson.io.faults import without_secrets
from polars_poisson.io.table import Frame
from polars_poisson.jobs.job_data import JobData
from polars_poisson.jobs.job_file import Job, Table
from polars_poisson.report import fit_charts, sentences
from polars_poisson.report.page import Section, fit_sections, render, without_empty_columns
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


def _comparison(frame: pl.DataFrame, keys: int) -> list[Any]:
    if "delta_aic" in frame:
        best = frame.filter(delta_aic=0)["model"]
        verdict = [f"By AIC, {best[0]} is the best of these."] if len(best) and not keys else []
        return [
            *verdict,
            without_empty_columns(
                frame[:, :keys].hstack(frame.select(_RANKING)) if keys else frame.select(_RANKING)
            ),
        ]
    return [
        (
            "Each row tests a model against the one above it. "
            "A small p-value favours the larger model."
        ),
        frame,
    ]


def job_page(
    job: Job, title: str, data: JobData, fits: Mapping[str, Fit], frames: Mapping[str, pl.DataFrame]
) -> str:
    sections = [Section("Data", _about_data(job, data), level=2)]
    sections += [Section("Tables", level=2)] * bool(job.tables)
    for name, table in job.tables.items():
        sections.append(
            Section(name, [frames[name], *_table_charts(table, frames[name], data.rows)])
        )
    sections += [Section("Comparisons", level=2)] * bool(job.comparisons)
    for name, comparison in job.comparisons.items():
        sections.append(
            Section(name, _comparison(frames[name], len(fits[comparison.models[0]].by)))
        )
    for name, fit in fits.items():
        model = job.models[name]
        sections += [
            Section(f"Model: {name}", level=2),
            *fit_sections(
                fit.model,
                per=model.per,
                dist=model.dist,
                anova=model.anova or 2,
                along=model.linearity,
            ),
        ]
        if (evaluation := frames.get(f"{name}.evaluate")) is not None:
            lift = [] if fit.by else [fit_charts.lift(frames[f"{name}.calibration"])]
            sections.append(
                Section(
                    "Hold-out",
                    [*([] if fit.by else sentences.holdout(evaluation)), evaluation, *lift],
                )
            )
    return render(title, sections)
