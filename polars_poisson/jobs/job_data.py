"""A job's rows: read, derived, filtered, checked against its rules and split."""

from collections.abc import Mapping
from dataclasses import dataclass
from glob import escape
from pathlib import Path

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.columns import column, require_columns
from polars_poisson.core.errors import DataError
from polars_poisson.data import rules
from polars_poisson.data.counting import Tally
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import collect, like, schema_of
from polars_poisson.data.sql import parse_sql
from polars_poisson.io.inputs import open_table
from polars_poisson.io.storage import StorageOptions, is_url
from polars_poisson.io.table import Frame, Table, left_out_text
from polars_poisson.jobs import frozen
from polars_poisson.jobs.job_file import Holdout, Input, Job, Model, Scored
from polars_poisson.tables.person_time import person_time

_BYTES_PER_VALUE = 12
_HELD_OUT, _KEPT = "<held out>", "<kept>"


@dataclass(frozen=True)
class JobData:
    """`everything` has all columns. The others may be in memory, with only those that are used."""

    everything: pl.LazyFrame
    rows: Frame
    training: Frame
    held_out: Frame | None
    left_out: str
    floats: Mapping[str, int]


@dataclass(frozen=True)
class Setting:
    """A job with its folder, and the models that it has loaded."""

    job: Job
    folder: Path
    storage: StorageOptions
    loaded: Mapping[str, Fit]

    @property
    def loaded_columns(self) -> list[str]:
        """Some may be absent: data to score has no response."""
        asked = (self.job.models[name] for name in self.loaded)
        named = [name for model in asked for name in (*model.by, *model.one_way)]
        return [*named, *(name for fit in self.loaded.values() for name in frozen.inputs_of(fit))]

    def check(self, contract: str | None, rows: pl.LazyFrame) -> None:
        if contract:
            from polars_poisson.jobs.contracts import check_contract

            check_contract(located(self.folder, contract), rows, self.storage)


def located(folder: Path, name: str) -> Path | str:
    """A path or glob from a job file. The folder's own name is never read as a pattern."""
    if is_url(name):
        return name
    path = folder / Path(name).expanduser()
    return path if path.exists() else Path(escape(str(folder))) / Path(name).expanduser()


def model_columns(model: Model) -> list[str]:
    return [] if model.load else [*model.options().columns(), *model.linearity, *model.one_way]


def _roots(*texts: str | None) -> list[str]:
    return [name for text in texts if text for name in parse_sql(text).columns]


def _used(job: Job) -> list[str]:
    """The columns that the job names. A `.` among them stands for all."""
    names = [name for table in job.tables.values() for name in table.columns] + _roots(
        *job.rules.values()
    )
    names += [name for model in job.models.values() for name in model_columns(model)]
    names += [name for own in job.excess.values() if not own.input for name in own.by]
    if own_time := job.person_time:
        names += [
            own_time.entry,
            own_time.exit,
            own_time.event,
            *own_time.by,
            *own_time.origin.values(),
        ]
    if job.holdout:
        names += [*_roots(job.holdout.where), *filter(None, [job.holdout.key])]
    return list(dict.fromkeys(names))


def _with_condition(frame: pl.LazyFrame, text: str, name: str) -> pl.LazyFrame:
    return parse_sql(text).added(frame, name, condition=True)


def read_input(setting: Setting, source: Input) -> tuple[Table, pl.LazyFrame]:
    """The input as it is stored, and with derived columns and the filter."""
    job, paths = setting.job, [located(setting.folder, name) for name in source.path]
    named = [*_used(job), *setting.loaded_columns, *_roots(source.filter), *job.columns]
    has_contract = source.contract or any(model.contract for model in job.models.values())
    used = None if has_contract else Recipe(job.columns).inputs(named)
    options = frozen.spelling_of(setting.loaded) | source.options
    raw = open_table(paths, used, options | {"storage_options": setting.storage})
    setting.check(source.contract, raw.frame.lazy())
    frame = raw.frame.lazy()
    for name, text in job.columns.items():
        # Data to score may lack the response, and so what is derived from it.
        if source is job.input or set(_roots(text)) <= set(schema_of(frame)):
            frame = parse_sql(text).added(frame, name)
    if source.filter:
        frame = _with_condition(frame, source.filter, _KEPT).filter(_KEPT).drop(_KEPT)
    return raw, frame


def read_scored_input(setting: Setting, score: Scored) -> pl.LazyFrame:
    """A score's own input, which must meet the rules on the columns that it has."""
    assert score.input
    job, rows = setting.job, read_input(setting, score.input)[1]
    present = set(schema_of(rows))
    _check_rules({n: text for n, text in job.rules.items() if set(_roots(text)) <= present}, rows)
    fit = setting.loaded.get(score.model)
    needed = frozen.inputs_of(fit) if fit else model_columns(job.models[score.model])
    Recipe(job.columns).leading_to(present if "." in needed else needed).check_applies_to_new_rows(
        schema_of(rows)
    )
    return rows


def _check_rules(conditions: Mapping[str, str], rows: pl.LazyFrame) -> None:
    """As in an SQL constraint, a rule that gives null is not broken."""
    required = []
    for k, (name, text) in enumerate(conditions.items()):
        rows = _with_condition(rows, text, f"<rule {k}>")
        broken, roots = ~pl.col(f"<rule {k}>"), _roots(text)
        rule = rules.Rule(name, lambda values, _: values, f"It requires: {text}")
        shown = column(roots[0]) if roots else broken
        required.append(rules.Requirement(roots[0] if roots else name, rule, shown, broken))
    if required:
        collect(Tally((), {"n": None}, required).query(rows))


def _with_held_out(holdout: Holdout, frame: pl.LazyFrame) -> pl.LazyFrame:
    if holdout.where:
        marked = _with_condition(frame, holdout.where, _HELD_OUT)
        return marked.with_columns(pl.col(_HELD_OUT).fill_null(False))
    require_columns(filter(None, [holdout.key]), schema_of(frame))
    key = column(holdout.key).cast(pl.String) if holdout.key else pl.row_index()
    # Hashed twice, because one round leaves consecutive numbers in a pattern.
    share = key.hash(holdout.seed).hash(holdout.seed) / 2.0**64
    return frame.with_columns((share < holdout.share).alias(_HELD_OUT))


def load(setting: Setting) -> JobData:
    job, (raw, everything) = setting.job, read_input(setting, setting.job.input)
    left_out, stored = left_out_text(raw.left_out), schema_of(raw.frame)
    floats = {
        name: 64 if own == pl.Float64 else 32 for name, own in stored.items() if own.is_float()
    }
    schema, used = schema_of(everything), _used(job)
    needs_all = "." in used or any(model.augment for model in job.models.values())
    wanted = {*used, *setting.loaded_columns}
    names = [name for name in schema if needs_all or name in wanted]
    rows: Frame = everything
    # An input that fits the budget is read once, for everything that follows.
    if (
        collect(raw.frame.select(pl.len())).item() * len(names) * _BYTES_PER_VALUE
        <= job.memory_budget
    ):
        require_columns([] if job.person_time else set(used) - {".", "pi"}, schema)
        rows = collect(everything.select(map(column, names)))
    if collect(rows.head(1)).is_empty():
        raise DataError("There are no rows" + " after the filter" * bool(job.input.filter) + ".")
    _check_rules(job.rules, rows.lazy())
    if job.person_time:
        rows = collect(person_time(rows, **job.person_time.given()))
        everything = rows.lazy()
    if not job.holdout:
        return JobData(everything, rows, rows, None, left_out, floats)
    marked = like(rows, _with_held_out(job.holdout, rows.lazy()))
    training, held_out = (
        marked.filter(pl.col(_HELD_OUT) == side).drop(_HELD_OUT) for side in (False, True)
    )
    return JobData(everything, rows, training, held_out, left_out, floats)
