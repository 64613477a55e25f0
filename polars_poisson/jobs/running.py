"""Running a job file."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from polars_poisson.api.comparing import anova, compare
from polars_poisson.api.fit import Fit, Unseen, as_fit
from polars_poisson.core.errors import FitError, PoissonError, UsageError, listing, warn
from polars_poisson.data.first_pass import first_pass
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import collect, open_input
from polars_poisson.io.faults import reading
from polars_poisson.io.inputs import read
from polars_poisson.io.publishing import Owner, publishing
from polars_poisson.io.storage import FilePath, StorageOptions, is_url
from polars_poisson.io.table import Frame
from polars_poisson.io.writing import written
from polars_poisson.jobs import job_data
from polars_poisson.jobs.job_file import TABLE_KINDS, Job, Model, Range, Scored, Table, read_job
from polars_poisson.jobs.outputs import shrinkage_frames, write_frame, write_scores
from polars_poisson.model.estimation import Settings
from polars_poisson.model.fitting import fit_model
from polars_poisson.model.requests import Prediction


@dataclass(frozen=True)
class JobResult:
    """What a job made. `frames` are its summary outputs, by file name without `.parquet`."""

    out: Path | str
    fits: dict[str, Fit] = field(default_factory=dict)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    files: list[Path | str] = field(default_factory=list)


@contextmanager
def _step(name: str) -> Iterator[None]:
    """Say which part of the job an error is from."""
    try:
        with reading(also=()):
            yield
    except PoissonError as error:
        error.args = (f"In {name}: {error}",)
        raise


def table_arguments(
    table: Table, job: Job, folder: Path, storage: StorageOptions
) -> dict[str, Any]:
    arguments = {
        name: value for name, value in table.given().items() if name not in ("kind", "keys")
    }
    if table.survey:
        arguments["survey"] = table.survey.design()
    if table.support:
        arguments["support"] = range(table.support[0], table.support[1] + 1)
    if table.standard:
        dialect = job.input.given("decimal", "encoding", "na", "case")
        arguments["standard"] = read(
            job_data.located(folder, table.standard), storage_options=storage, **dialect
        )
    return arguments


def _fit_models(job: Job, data: job_data.JobData) -> dict[str, Fit]:
    """One pass over the rows makes the cells of all models."""
    source, specs = open_input(data.training), {}
    fits: dict[str, Fit] = {}
    for name, model in job.models.items():
        with _step(f"models.{name}"):
            specs[name] = replace(model.options().spec(source), left_out=data.left_out)
    plain = {name: spec for name, spec in specs.items() if not spec.by}
    with _step("the models' data"):
        found = first_pass(source, list(plain.values()), job.memory_budget) if plain else []
    firsts = dict(zip(plain, found, strict=True))
    del found  # Each model's cells go once it is fitted.
    for name, model in job.models.items():
        vcov = model.options().errors()
        with _step(f"models.{name}"):
            settings, first = Settings(vcov, job.memory_budget), firsts.pop(name, None)
            fits[name] = as_fit(fit_model(source, specs[name], settings, is_lazy=True, first=first))
    return fits


def _check_threshold(frame: pl.DataFrame, name: str, limits: Range, keys: Sequence[str]) -> None:
    for value, *own_keys in frame[:, [name, *keys]].iter_rows():
        if value is None or not limits.min <= value <= limits.max:
            shown = "null" if value is None else f"{value:.6g}"
            where = f" for {listing(own_keys)}" if keys else ""
            raise FitError(
                f"{name} is {shown}{where}, outside its threshold of {limits.min:g} to "
                f"{limits.max:g}. No output was replaced."
            )


def _model_frames(
    model: Model, fit: Fit, held_out: Frame | None, unseen: Unseen
) -> dict[str, pl.DataFrame]:
    frames = {
        "tidy": fit.tidy(**model.given("conf_level", "exponentiate", "conf_method", "dist", "per")),
        "glance": fit.glance(),
    }
    if not frames["glance"]["converged"].any():
        raise FitError("The fit did not converge.")
    frames |= shrinkage_frames(fit)
    if model.anova:
        frames["anova"] = fit.anova(model.anova)
    if model.relativities:
        frames["relativities"] = fit.relativities(conf_level=model.conf_level)
    if held_out is not None:
        frames["evaluate"] = fit.evaluate(held_out, unseen=unseen)
        frames["calibration"] = fit.calibration(held_out, unseen=unseen)
        if left_out := frames["evaluate"]["n_dropped"].sum():
            warn(f"{left_out:,} held-out rows have a null or no prediction, and are not evaluated.")
    for name, limits in model.thresholds.items():
        _check_threshold(
            frames["glance" if name in frames["glance"] else "evaluate"], name, limits, fit.by
        )
    return frames


def _origin(folder: Path, names: Sequence[str]) -> str:
    return ", ".join(name if is_url(name) else str(folder / name) for name in names)


def _run(
    job: Job, folder: Path, result: JobResult, draft: Path, title: str, storage: StorageOptions
) -> None:
    with _step("the input"):
        data = job_data.load(job, folder, storage)
    source = _origin(folder, job.input.path)

    def keep(name: str, frame: Frame, formula: str = "") -> None:
        write_frame(frame, draft / f"{name}.parquet", source=source, formula=formula)
        if isinstance(frame, pl.DataFrame):
            result.frames[name] = frame

    def rows_of(scored: Scored) -> Frame:
        if scored.input:
            return job_data.read_scored_input(job, scored, folder, storage)
        return data.everything

    for name, table in job.tables.items():
        with _step(f"tables.{name}"):
            keep(
                name,
                collect(
                    TABLE_KINDS[table.kind](
                        data.rows, *table.keys, **table_arguments(table, job, folder, storage)
                    )
                ),
            )
    fitted, unseen = _fit_models(job, data), job.holdout.unseen if job.holdout else "raise"
    # Cells of person-time are not made by [columns] alone, so such a model takes cells.
    options = {name: value for name, value in job.input.options.items() if name != "separator"}
    recipe = Recipe() if job.person_time else Recipe(job.columns, options)
    for name, fit in fitted.items():
        with _step(f"models.{name}"):
            for kind, frame in _model_frames(job.models[name], fit, data.held_out, unseen).items():
                keep(f"{name}.{kind}", frame, fit.formula)
            if job.models[name].augment:
                keep(f"{name}.augment", fit.augment(), fit.formula)
            result.fits[name] = as_fit(fit.model.with_recipe(recipe))
            result.fits[name].save(draft / f"{name}.model.json")
    for name, comparison in job.comparisons.items():
        with _step(f"comparisons.{name}"):
            fits = {own: result.fits[own] for own in comparison.models}
            frame = (
                compare(**fits)
                if comparison.test == "aic"
                else anova(*fits.values(), test=comparison.test)
            )
            keep(name, frame, "; ".join(fit.formula for fit in fits.values()))
    for name, score in job.scores.items():
        with _step(f"scores.{name}"):
            origin = _origin(folder, (score.input or job.input).path)
            request = Prediction(
                score.type, score.per, score.conf_level, score.name, score.unseen, score.interval
            )
            write_scores(
                fitted[score.model],
                rows_of(score),
                request,
                draft / f"{name}.parquet",
                source=origin,
            )
    for name, asked in job.excess.items():
        with _step(f"excess.{name}"):
            fit = fitted[asked.model]
            frame = fit.excess(rows_of(asked), asked.by, asked.conf_level, unseen=asked.unseen)
            for statistic, limits in asked.thresholds.items():
                _check_threshold(
                    frame, statistic, limits, list(dict.fromkeys([*fit.by, *asked.by]))
                )
            keep(name, frame, fit.formula)
    if job.report:
        with _step("the report"):
            page = import_module("polars_poisson.jobs.job_report").job_page(
                job, title, data, result.fits, result.frames
            )
            (draft / "report.html").write_text(page, encoding="utf-8")


def _owner(file: Path, out: Path | str) -> Owner:
    """By its path from the outputs, which stays the same when a whole project is moved."""
    path = file.resolve()
    with suppress(ValueError):  # On another drive.
        path = Path(os.path.relpath(path, out.resolve() if isinstance(out, Path) else None))
    return Owner(path.as_posix(), hashlib.sha256(file.read_bytes()).hexdigest())


def run_job(
    path: FilePath, out: FilePath | None = None, *, storage_options: StorageOptions = None
) -> JobResult:
    """Run a job file. Its outputs appear in `out` all together, or not at all.

    `out` defaults to the file's own `out` key, which like every path in it is relative to the file.
    """
    file = Path(path)
    job, folder = read_job(file), file.parent
    if out is None and job.out is None:
        raise UsageError("Say where the outputs go: pass --out, or set `out` in the job file.")
    if job.report:
        import_module("polars_poisson.report")  # Fail now if the extra is missing.
    if out is None:
        out = str(job.out) if is_url(job.out) else folder / str(job.out)
    result = JobResult(target := written(out))
    with publishing(target, _owner(file, target), storage_options) as draft:
        _run(job, folder, result, draft, job.title or file.stem, storage_options)
        names = sorted(own.name for own in draft.iterdir())
    result.files.extend(written(f"{str(target).rstrip('/')}/{name}") for name in names)
    return result
