"""What `evaluate` does once its arguments are parsed."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from polars_poisson.core.errors import UsageError, check_choice
from polars_poisson.io.inputs import open_table
from polars_poisson.io.publishing import Owner
from polars_poisson.io.table import left_out_text
from polars_poisson.jobs.frozen import inputs_of, load_model
from polars_poisson.jobs.job_file import HOLDOUT_METRICS, Range
from polars_poisson.jobs.outputs import frame_text, one_ways, write_frame
from polars_poisson.jobs.thresholds import ThresholdError, breaches, guarded_outputs


def _thresholds(lows: Mapping[str, str], highs: Mapping[str, str]) -> dict[str, Range]:
    found = {}
    for name in {**lows, **highs}:
        check_choice("the statistic", name, [*HOLDOUT_METRICS, "n_dropped"])
        try:
            found[name] = Range(
                min=float(lows.get(name, "-inf")), max=float(highs.get(name, "inf"))
            )
        except ValueError:
            raise UsageError(f"The --min and --max of {name} must be numbers, in order.") from None
    return found


def _write_check(draft: Path, title: str, frames: Mapping[str, pl.DataFrame]) -> None:
    section = import_module("polars_poisson.jobs.job_report").check_section
    sections = [replace(section("Observed and predicted", "these rows", frames), level=2)]
    page = import_module("polars_poisson.report.page").render(title, sections)
    (draft / "report.html").write_text(page, encoding="utf-8")


def evaluate_command(
    model: str,
    source: str,
    reading: Mapping[str, Any],
    *,
    by: list[str],
    one_way: list[str],
    unseen: Any,
    limits: tuple[Mapping[str, str], Mapping[str, str]],
    out: str | None,
    report: bool,
) -> None:
    thresholds, loaded = _thresholds(*limits), load_model(model)
    if report and out is None:
        raise UsageError("--report writes a file, so it needs --out.")
    used = [*inputs_of(loaded), *loaded.model.recipe.inputs([*by, *one_way])]
    table = open_table(source, used, {**loaded.model.recipe.reading, **reading})
    frames = {"evaluate": loaded.evaluate(table.frame, by, unseen=unseen)}
    frames |= {"one_way": one_ways(loaded, table.frame, one_way, unseen)} if one_way else {}
    print("\n\n".join(map(frame_text, frames.values())))
    if left_out := left_out_text(table.left_out):
        print(f"\nLeft out of the input: {left_out}")
    broken = list(breaches("evaluate", frames["evaluate"], thresholds, [*loaded.by, *by]))
    outputs = (
        guarded_outputs(out, Owner("polars-poisson evaluate"), "evaluate") if out else nullcontext()
    )
    with outputs as draft:
        if broken:
            raise ThresholdError(broken)
        if draft:
            if loaded.model.spec.has_rate:
                frames["calibration"] = loaded.calibration(table.frame, unseen=unseen)
            for name, frame in frames.items():
                write_frame(frame, draft / f"{name}.parquet", source=source, formula=loaded.formula)
            if report:
                _write_check(draft, loaded.formula, frames)
