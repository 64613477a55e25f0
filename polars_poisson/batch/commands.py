"""What `fit`, `xtab` and `predict` do once their arguments are parsed."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from polars_poisson.batch.folder import Owner, publishing
from polars_poisson.batch.outputs import check_suffix, frame_text, write_frame, write_scores
from polars_poisson.core.errors import DataError, FitError, UsageError
from polars_poisson.core.writing import replacing
from polars_poisson.data.batches import needed_columns
from polars_poisson.data.files.reading import find_files, is_binary, read
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import collect
from polars_poisson.data.spec import cluster_columns
from polars_poisson.model.fitting import columns_used, fit
from polars_poisson.model.scoring import Prediction
from polars_poisson.tables import crosstabs, independence

Options = dict[str, Any]

_WORKER_SECONDS = 3


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        distributed = import_module("distributed")
    except ImportError:
        raise UsageError("--scheduler needs the package's extra `dask`.") from None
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


def _data(source: str, used: list[str] | None, reading: Options) -> Any:
    """Parquet stays a path, so that workers can share out its files and errors can name them."""
    return source if is_binary(find_files(source)[0]) else read(source, used=used, **reading)


def fit_command(
    source: str,
    formula: str,
    options: Options,
    reading: Options,
    *,
    out: Path | None,
    report: bool,
    augment: bool,
    scheduler: str | None,
) -> str:
    if (report or augment) and out is None:
        raise UsageError("--report and --augment write files, so they need --out.")
    if report:
        import_module("polars_poisson.report")  # Fail now if the extra is missing.
    others = (
        *(options[role] for role in ("exposure", "weights", "freq")),
        *options["cluster"],
        *cluster_columns(options["cluster"]),
        *options["by"],
    )
    data = _data(source, columns_used(formula, options["zero"], *others), reading)
    with _executor(scheduler) as executor:
        # These decide the labels of levels, and so belong to the model.
        spelling = {name: value for name, value in reading.items() if name in ("text", "case")}
        model = fit(data, formula, executor=executor, **options)._with_recipe(Recipe({}, spelling))
        if not (glance := model.glance())["converged"].any():
            raise FitError(glance["message"][0])
        if out is not None:
            with publishing(out, Owner("polars-poisson fit")) as draft:
                frames = {"tidy": model.tidy(), "glance": glance} | (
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
    out: Path | None,
    scheduler: str | None,
) -> str:
    data = _data(source, [*keys, *options["sum"], *filter(None, [options["freq"]])], reading)
    with _executor(scheduler) as executor:
        cells = collect(crosstabs.to_cells(data, *keys, executor=executor, **options))
    frames, n = {"cells": cells}, options["name"]
    shown = [frame_text(cells)]
    if len(keys) == 2 and not options["sum"] and cells[keys[1]].n_unique() <= 20:
        frames["table"] = crosstabs.table(cells, keys[0], keys[1], totals=True, freq=n)
        shown = [frame_text(frames["table"], f"{keys[0]} by {keys[1]}")]
        try:
            frames["test"] = independence.test(cells, keys[0], keys[1], freq=n)
            shown.append(frame_text(frames["test"]))
        except DataError as error:
            shown.append(f"No test of independence: {error}")
    if out is not None:
        with publishing(out, Owner("polars-poisson xtab")) as draft:
            for name, frame in frames.items():
                write_frame(frame, draft / f"{name}.parquet", source=source)
    return "\n\n".join(shown)


def predict_command(
    model: Path, source: str, options: Options, reading: Options, *, out: Path
) -> None:
    from polars_poisson.model.loading import load

    suffix, loaded = check_suffix(out), load(model / "model.json" if model.is_dir() else model)
    spec, reading = loaded._scorer.spec, {**loaded._recipe.reading, **reading}
    used = loaded._recipe.inputs([*loaded.by, *needed_columns(spec, ("offset", "exposure"))])
    if suffix in (".csv", ".tsv") and not is_binary(find_files(source)[0]):
        # From text to text, the other columns pass through as they are: 250.10 stays 250.10.
        others = [
            name for name in _data(source, used, reading).collect_schema() if name not in used
        ]
        reading = reading | {"text": list({*others, *reading.get("text", ())})}
    with replacing(out) as draft:
        request = Prediction(options.pop("type"), **options)
        write_scores(
            loaded, _data(source, used, reading), request, draft, source=source, suffix=suffix
        )
