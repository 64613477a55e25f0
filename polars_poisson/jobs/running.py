"""Running a job file."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.errors import UsageError
from polars_poisson.io.publishing import Owner
from polars_poisson.io.storage import FilePath, StorageOptions, is_url
from polars_poisson.io.writing import written
from polars_poisson.jobs import job_data
from polars_poisson.jobs.frozen import load_model
from polars_poisson.jobs.job_file import Job, read_job
from polars_poisson.jobs.steps import Steps, step
from polars_poisson.jobs.thresholds import ThresholdError, guarded_outputs


@dataclass(frozen=True)
class JobResult:
    """What a job made. `frames` are its summary outputs, by file name without `.parquet`."""

    out: Path | str
    fits: dict[str, Fit] = field(default_factory=dict)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    files: list[Path | str] = field(default_factory=list)


def _setting(job: Job, folder: Path, storage: StorageOptions) -> job_data.Setting:
    loaded = {}
    for name, model in job.models.items():
        if model.load:
            with step(f"models.{name}"):
                path = model.load if is_url(model.load) else folder / Path(model.load).expanduser()
                loaded[name] = load_model(path, storage)
    return job_data.Setting(job, folder, storage, loaded)


def _run(setting: job_data.Setting, draft: Path, title: str) -> Steps:
    with step("the input"):
        steps = Steps(setting, job_data.load(setting), draft)
    steps.tables()
    steps.models()
    steps.comparisons()
    steps.excess()
    if steps.broken:
        raise ThresholdError(steps.broken)
    steps.scores()
    if setting.job.report:
        with step("the report"):
            job_page = import_module("polars_poisson.jobs.job_report").job_page
            page = job_page(setting.job, title, steps.data, steps.fits, steps.frames)
            (draft / "report.html").write_text(page, encoding="utf-8")
    return steps


def _owner(file: Path, out: Path | str) -> Owner:
    """By its path from the outputs, which stays the same when a whole project is moved."""
    path = file.resolve()
    with suppress(ValueError):  # On another drive.
        path = Path(os.path.relpath(path, out.resolve() if isinstance(out, Path) else None))
    return Owner(path.as_posix(), hashlib.sha256(file.read_bytes()).hexdigest())


def run_job(
    path: FilePath,
    out: FilePath | None = None,
    *,
    parameters: Mapping[str, object] | None = None,
    storage_options: StorageOptions = None,
) -> JobResult:
    """Run a job file. Its outputs appear in `out` all together, or not at all.

    `out` defaults to the file's own `out` key, which like every path in it is relative to the file.
    `parameters` take the place of the defaults in its `[parameters]`.
    """
    file = Path(path)
    job, folder = read_job(file, parameters or {}), file.parent
    if out is None and job.out is None:
        raise UsageError("Say where the outputs go: pass --out, or set `out` in the job file.")
    if job.report:
        import_module("polars_poisson.report")  # Fail now if the extra is missing.
    if out is None:
        out = str(job.out) if is_url(job.out) else folder / str(job.out)
    target, setting = written(out), _setting(job, folder, storage_options)
    with guarded_outputs(
        target, _owner(file, target), file.stem, storage_options, parameters=job.parameters
    ) as draft:
        steps = _run(setting, draft, job.title or file.stem)
        names = sorted(own.name for own in draft.iterdir())
    files = [written(f"{str(target).rstrip('/')}/{name}") for name in names]
    return JobResult(target, steps.fits, steps.frames, files)
