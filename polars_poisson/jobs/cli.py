"""The command line. The work is imported only once a command runs, so that help is quick."""

import atexit
import gc
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from polars_poisson.core.errors import FormulaError, PoissonError, UsageError, printable

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    help="Poisson regression, rates and contingency tables.\n\n"
    "Exit status: 0 on success, 1 for a data or fit failure, 2 for a wrong call.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _text(description: str, metavar: str) -> Any:
    return Option(help=description, metavar=metavar)


Source = Annotated[
    str,
    Argument(
        metavar="INPUT",
        help="A file, glob, folder or URL: Parquet, Delta, text, xlsx, Stata, SPSS or SAS.",
    ),
]
Folder = Annotated[str | None, _text("Write the outputs here, all together or not at all.", "DIR")]
Freq = Annotated[str | None, _text("How many identical rows each row stands for.", "COL")]
Saved = Annotated[str, Argument(metavar="MODEL", help="A model.json.")]
Unseen = Annotated[str, _text("What a new level gives.", "raise|null|reference")]
Scheduler = Annotated[
    str | None, _text("Have the workers of this Dask scheduler read the files.", "ADDRESS")
]


def _survey(
    survey: Annotated[str | None, _text("Survey: the column of weights.", "COL")] = None,
    strata: Annotated[list[str] | None, _text("Survey: the strata. Repeatable.", "COL")] = None,
    psu: Annotated[
        list[str] | None, _text("Survey: the sampling units. Repeatable.", "COL")
    ] = None,
    fpc: Annotated[
        str | None, _text("Survey: each stratum's PSUs in the population.", "COL")
    ] = None,
    subset: Annotated[
        str | None, _text("Survey: the subpopulation, such as 'age >= 65'.", "SQL")
    ] = None,
    lonely: Annotated[
        str | None, _text("Survey: for a stratum of one PSU.", "adjust|certainty")
    ] = None,
) -> None:
    """The options of a design."""


def _penalty(
    penalty: Annotated[
        str | None, _text("A strength, several to cross-validate, or cv for the usual.", "S,S|cv")
    ] = None,
    l1_ratio: Annotated[float | None, _text("Penalty: 1 is the lasso, 0 the ridge.", "R")] = None,
    folds: Annotated[
        str | None, _text("Penalty: how many folds, or their column.", "N|COL")
    ] = None,
    exempt: Annotated[
        list[str] | None, _text("Penalty: a term to leave free. Repeatable.", "TERM")
    ] = None,
) -> None:
    """The options of a penalty."""


def _hac(
    hac: Annotated[
        str | None, _text("Errors that allow for autocorrelation in this time.", "COL")
    ] = None,
    lags: Annotated[int | None, _text("HAC: the number of lags.", "N")] = None,
) -> None:
    """The options of HAC errors."""


def _reading(
    separator: Annotated[
        str | None, _text("CSV: the separator, if it is not detected.", "CHAR")
    ] = None,
    decimal: Annotated[str | None, _text("CSV: the decimal mark, . or ,", "MARK")] = None,
    encoding: Annotated[str | None, _text("CSV: the encoding, if not UTF-8.", "NAME")] = None,
    na: Annotated[
        list[str] | None,
        _text("CSV: a word for a missing value, in place of NA. Repeatable.", "WORD"),
    ] = None,
    text: Annotated[
        list[str] | None, _text("CSV: a column to keep as text. Repeatable.", "COL")
    ] = None,
    date_format: Annotated[
        str | None, _text("CSV: the form of dates, such as %d/%m/%Y.", "FORM")
    ] = None,
    case: Annotated[
        str | None, _text("CSV: keep, or lower, labels that differ only in case.", "keep|lower")
    ] = None,
    skip_rows: Annotated[
        int | None, _text("CSV: the number of rows above the header.", "N")
    ] = None,
    sheet: Annotated[str | None, _text("xlsx: the sheet to read.", "NAME")] = None,
    totals: Annotated[
        str | None, _text("Rows that may be totals are data, or are not.", "keep|drop")
    ] = None,
) -> None:
    """The options of every command that reads a file."""


Command = Callable[..., None]


def _with_options(group: Command) -> Callable[[Command], Command]:
    """Add a group of options to a command, which gets those that were given under its name."""
    name, shared = group.__name__.lstrip("_"), inspect.signature(group).parameters

    def extended(command: Command) -> Command:
        own = inspect.signature(command)

        @wraps(command)
        def with_options(**arguments: Any) -> None:
            given = {
                key: value for key in shared if (value := arguments.pop(key)) not in (None, [])
            }
            if given and name in shared and name not in given:
                raise UsageError(f"--{min(given).replace('_', '-')} needs --{name}.")
            command(**{name: given}, **arguments)

        others = (p for p in own.parameters.values() if p.name != name)
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*others, *shared.values())]
        with_options.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_options

    return extended


def _pairs(option: str, items: list[str] | None) -> dict[str, str]:
    if not all("=" in item for item in items or ()):
        raise UsageError(f"--{option} takes NAME=VALUE.")
    pairs = {name: value for name, _, value in (item.partition("=") for item in items or ())}
    if option in ("min", "max") and len(pairs) < len(items or ()):
        raise UsageError(f"--{option} is given twice for one name.")
    return pairs


@app.command()
@_with_options(_reading)
@_with_options(_survey)
@_with_options(_penalty)
@_with_options(_hac)
def fit(
    reading: dict[str, Any],
    survey: dict[str, Any],
    penalty: dict[str, Any],
    hac: dict[str, Any],
    source: Source,
    formula: Annotated[
        str, Argument(metavar="FORMULA", help="As in R, such as 'claims ~ age * region'.")
    ],
    exposure: Annotated[str | None, _text("Time at risk, or population.", "COL")] = None,
    weights: Annotated[str | None, _text("Prior weights.", "COL")] = None,
    freq: Freq = None,
    family: Annotated[
        str, _text("Such as poisson, quasipoisson, negbin, zip or hurdle.", "NAME")
    ] = "poisson",
    zero: Annotated[
        str | None, _text("The zero part of a zip or hurdle model, such as '~ age'.", "FORMULA")
    ] = None,
    vcov: Annotated[str, _text("model, or HC0 to HC3.", "KIND")] = "model",
    cluster: Annotated[
        list[str] | None, _text("Cluster the errors on this column, or on a:b. Repeatable.", "COL")
    ] = None,
    reference: Annotated[
        list[str] | None, _text("A factor's first level, or `largest`. Repeatable.", "COL=LEVEL")
    ] = None,
    levels: Annotated[
        list[str] | None, _text("The order of a factor's levels. Repeatable.", "COL=A,B,C")
    ] = None,
    by: Annotated[list[str] | None, _text("Fit a model for each group. Repeatable.", "COL")] = None,
    out: Folder = None,
    report: Annotated[bool, Option("--report", help="Also write report.html.")] = False,
    augment: Annotated[bool, Option("--augment", help="Also write augment.parquet.")] = False,
    scheduler: Scheduler = None,
    memory_budget: Annotated[
        int | None, _text("The most bytes of the input to keep in memory.", "BYTES")
    ] = None,
) -> None:
    """Fit a model and print its summary.

    With --out, write tidy.parquet, glance.parquet and model.json, and any smooths, variances,
    random_effects or path.
    """
    from polars_poisson.jobs.commands import fit_command, penalty_of, survey_of, vcov_of

    options: dict[str, Any] = {
        "exposure": exposure,
        "weights": weights,
        "freq": freq,
        "family": family,
        "zero": zero,
    }
    options |= {
        "cluster": cluster or (),
        "by": by or (),
        "reference": "largest" if reference == ["largest"] else _pairs("reference", reference),
        "levels": {name: order.split(",") for name, order in _pairs("levels", levels).items()},
    }
    options |= {
        "penalty": penalty_of(penalty),
        "survey": survey_of(survey),
        "vcov": vcov_of(vcov, hac),
    }
    print(
        fit_command(
            source,
            formula,
            options,
            reading,
            out=out,
            report=report,
            augment=augment,
            scheduler=scheduler,
            memory_budget=memory_budget,
        )
    )


@app.command()
@_with_options(_reading)
@_with_options(_survey)
def xtab(
    reading: dict[str, Any],
    survey: dict[str, Any],
    source: Source,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="The columns to count by.")],
    sum: Annotated[list[str] | None, _text("Also total this column. Repeatable.", "COL")] = None,
    freq: Freq = None,
    name: Annotated[str, _text("The name of the column of counts.", "NAME")] = "n",
    complete: Annotated[bool, Option(help="Include combinations that have no rows.")] = True,
    out: Folder = None,
    scheduler: Scheduler = None,
) -> None:
    """Count rows by one or more columns.

    With --out, write cells.parquet; for two keys, also table.parquet and test.parquet.
    """
    from polars_poisson.jobs.commands import survey_of, xtab_command

    options: dict[str, Any] = {"sum": sum or (), "freq": freq, "name": name, "complete": complete}
    options["survey"] = survey_of(survey)
    print(xtab_command(source, keys, options, reading, out=out, scheduler=scheduler))


@app.command()
@_with_options(_reading)
def predict(
    reading: dict[str, Any],
    model: Saved,
    source: Source,
    out: Annotated[str, _text("A .parquet, .arrow or .csv file.", "FILE")],
    type: Annotated[str, _text("count, rate, link or zero.", "T")] = "count",
    per: Annotated[float, _text("Rates are per this many units of exposure.", "N")] = 1,
    conf_level: Annotated[
        float | None, _text("Add limits at this level, such as 0.95.", "LEVEL")
    ] = None,
    interval: Annotated[
        str, _text("Limits for the mean, or for the count.", "mean|count")
    ] = "mean",
    name: Annotated[str, _text("The name of the new column.", "NAME")] = "fitted",
    unseen: Unseen = "raise",
) -> None:
    """Add a saved model's prediction to every row."""
    from polars_poisson.jobs.commands import predict_command

    options = {"type": type, "per": per, "conf_level": conf_level, "name": name, "unseen": unseen}
    predict_command(model, source, options | {"interval": interval}, reading, out=out)


@app.command()
@_with_options(_reading)
def evaluate(
    reading: dict[str, Any],
    model: Saved,
    source: Source,
    by: Annotated[list[str] | None, _text("A row for each level. Repeatable.", "COL")] = None,
    one_way: Annotated[
        list[str] | None, _text("Also total by this column, in bands. Repeatable.", "COL")
    ] = None,
    min: Annotated[
        list[str] | None, _text("Fail below this, as in ratio=0.9. Repeatable.", "NAME=X")
    ] = None,
    max: Annotated[list[str] | None, _text("Fail above this. Repeatable.", "NAME=X")] = None,
    unseen: Unseen = "raise",
    out: Folder = None,
    report: Annotated[bool, Option("--report", help="Also write report.html.")] = False,
) -> None:
    """Check a saved model against the counts that were observed.

    With --out, write evaluate.parquet, calibration.parquet and any one_way.parquet.
    """
    from polars_poisson.jobs.evaluating import evaluate_command

    evaluate_command(
        model,
        source,
        reading,
        by=by or [],
        one_way=one_way or [],
        unseen=unseen,
        limits=(_pairs("min", min), _pairs("max", max)),
        out=out,
        report=report,
    )


@app.command()
def run(
    job: Annotated[Path, Argument(metavar="JOB.toml", help="The job file.")],
    out: Folder = None,
    set: Annotated[
        list[str] | None, _text("A value for one of its [parameters]. Repeatable.", "NAME=VALUE")
    ] = None,
) -> None:
    """Run a job file: tables, models, comparisons, scores and a report."""
    from polars_poisson.jobs.running import run_job

    result = run_job(job, out, parameters=_pairs("set", set))
    for name, model in result.fits.items():
        print(f"[{name}] {model!r}\n")
    print(printable(f"Wrote {len(result.files)} files to {result.out}"))
    for path in result.files:
        if str(path).endswith(".html"):
            print(printable(f"Report: {path}"))


def _say(kind: str, message: object) -> None:
    print(f"{kind}: " + "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def main() -> None:
    # Most of a small run is imports, whose objects the collector would search again and again.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("Warning", message)
        try:
            app(prog_name="polars-poisson", windows_expand_args=False)
        except (PoissonError, OSError, MemoryError) as error:
            _say("Error", str(error) or "There is not enough memory.")
            sys.exit(2 if isinstance(error, FormulaError | UsageError) else 1)
