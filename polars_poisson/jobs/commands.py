"""What `fit`, `xtab` and `predict` do once their arguments are parsed."""

import glob
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path
from typing import Any

from polars_poisson.api.fit import as_fit
from polars_poisson.api.fitting import fit
from polars_poisson.core.errors import DataError, FitError, UsageError
from polars_poisson.data.first_pass import MEMORY_BUDGET
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.reader import needed_columns
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import collect
from polars_poisson.data.survey import Survey
from polars_poisson.inference.covariance.autocorrelated import HAC
from polars_poisson.io.faults import from_extra
from polars_poisson.io.inputs import open_table
from polars_poisson.io.publishing import Owner, publishing
from polars_poisson.io.storage import as_location, is_url
from polars_poisson.io.table import Frame, left_out_text
from polars_poisson.io.writing import check_suffix, replacing
from polars_poisson.jobs.frozen import load_model
from polars_poisson.jobs.outputs import (
    SUFFIXES,
    frame_text,
    shrinkage_frames,
    write_frame,
    write_scores,
)
from polars_poisson.model.options import ModelOptions
from polars_poisson.model.requests import Prediction
from polars_poisson.tables import crosstabs, independence

Options = dict[str, Any]

_WORKER_SECONDS = 3


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    distributed = from_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot reach the scheduler at {address!r}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            raise DataError(
                f"The scheduler at {address!r} has no workers. Start some first."
            ) from None
        yield client.get_executor()


def _refuse_output_as_input(source: str, out: str) -> None:
    """The next run would read the output as data."""
    inside, pattern = (
        own if is_url(own) else Path(own).resolve().as_posix()
        for own in map(as_location, (out, source))
    )
    if inside != pattern and (
        inside.startswith(pattern.rstrip("/") + "/")
        or (
            glob.has_magic(source)
            and fnmatch(inside, pattern)
            and ("**" in pattern or inside.count("/") == pattern.count("/"))
        )
    ):
        raise UsageError(f"{out!r} would become part of the input {source!r}. Write it elsewhere.")


def penalty_of(given: Options) -> Penalty | None:
    if not given:
        return None
    if given.get("folds", "").isdecimal():
        given["folds"] = int(given["folds"])
    try:
        numbers = (
            [] if (text := given.pop("penalty")) == "cv" else list(map(float, text.split(",")))
        )
    except ValueError:
        raise UsageError("--penalty takes a number, numbers between commas, or cv.") from None
    return Penalty(numbers[0] if len(numbers) == 1 else numbers or None, **given)


def survey_of(given: Options) -> Survey | None:
    return Survey(given.pop("survey"), **given) if given else None


def vcov_of(kind: str, hac: Options) -> str | HAC:
    if hac and kind != "model":
        raise UsageError("Give --vcov or --hac, not both.")
    return HAC(hac.pop("hac"), **hac) if hac else kind


def fit_command(
    source: str,
    formula: str,
    options: Options,
    reading: Options,
    *,
    out: str | None,
    report: bool,
    augment: bool,
    scheduler: str | None,
    memory_budget: int | None,
) -> str:
    if (report or augment) and out is None:
        raise UsageError("--report and --augment write files, so they need --out.")
    if report:
        import_module("polars_poisson.report")  # Fail now if the extra is missing.
    data = open_table(source, ModelOptions(formula, **options).columns(), reading)
    with _executor(scheduler) as executor:
        # These decide the labels of levels, and so belong to the model.
        spelling = {name: value for name, value in reading.items() if name in ("text", "case")}
        budget = MEMORY_BUDGET if memory_budget is None else memory_budget
        model = fit(data, formula, executor=executor, memory_budget=budget, **options)
        model = as_fit(model.model.with_recipe(Recipe({}, spelling)))
        if not (glance := model.glance())["converged"].any():
            raise FitError(glance["message"][0])
        if out is not None:
            with publishing(out, Owner("polars-poisson fit")) as draft:
                frames: dict[str, Frame] = {"tidy": model.tidy(), "glance": glance}
                frames |= shrinkage_frames(model) | (
                    {"augment": model.augment()} if augment else {}
                )
                for name, frame in frames.items():
                    write_frame(frame, draft / f"{name}.parquet", source=source, formula=formula)
                model.save(draft / "model.json")
                if report:
                    model.report(draft / "report.html")
        return repr(model)


def xtab_command(
    source: str,
    keys: list[str],
    options: Options,
    reading: Options,
    *,
    out: str | None,
    scheduler: str | None,
) -> str:
    used, survey = [*keys, *options["sum"], *filter(None, [options["freq"]])], options["survey"]
    data = open_table(source, used + (survey.columns() if survey else []), reading)
    with _executor(scheduler) as executor:
        cells = collect(crosstabs.to_cells(data, *keys, executor=executor, **options))
    frames, n = {"cells": cells}, options["name"]
    shown = [frame_text(cells)]
    if len(keys) == 2 and not options["sum"] and cells[keys[1]].n_unique() <= 20:
        frames["table"] = crosstabs.table(cells, keys[0], keys[1], totals=True, freq=n)
        shown = [frame_text(frames["table"], f"{keys[0]} by {keys[1]}")]
        try:
            rows, how = (data, {"survey": survey}) if survey else (cells, {"freq": n})
            frames["test"] = independence.test(rows, keys[0], keys[1], **how)
            shown.append(frame_text(frames["test"]))
        except DataError as error:
            shown.append(f"No test of independence: {error}")
    if out is not None:
        with publishing(out, Owner("polars-poisson xtab")) as draft:
            for name, frame in frames.items():
                write_frame(frame, draft / f"{name}.parquet", source=source)
    if left_out := left_out_text(data.left_out):
        shown.append(f"Left out of the input: {left_out}")
    return "\n\n".join(shown)


def predict_command(
    model: str, source: str, options: Options, reading: Options, *, out: str
) -> None:
    suffix = check_suffix(out, SUFFIXES)
    _refuse_output_as_input(source, out)
    loaded = load_model(model)
    spec, reading = loaded.model.spec, {**loaded.model.recipe.reading, **reading}
    used = loaded.model.recipe.inputs([*loaded.by, *needed_columns(spec, ("offset", "exposure"))])
    table = open_table(source, used, reading)
    if suffix in (".csv", ".tsv") and table.is_text:
        # From text to text, the other columns pass through as they are: 250.10 stays 250.10.
        read = {*used, *loaded.model.recipe.columns}
        others = [name for name in table.frame.collect_schema() if name not in read]
        table = open_table(
            source, used, reading | {"text": list({*others, *reading.get("text", ())})}
        )
    if left_out := left_out_text(table.left_out):
        print(f"Left out of the input: {left_out}")
    with replacing(out) as draft:
        request = Prediction(options.pop("type"), **options)
        write_scores(loaded, table.frame, request, draft, source=source, suffix=suffix)
