"""The steps of a job, each of which adds to its outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from polars_poisson.api.comparing import anova, compare
from polars_poisson.api.fit import Fit, as_fit
from polars_poisson.core.errors import FitError, PoissonError, warn
from polars_poisson.data.first_pass import first_pass
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import collect, open_input, schema_of
from polars_poisson.io.faults import reading
from polars_poisson.io.inputs import read
from polars_poisson.io.storage import is_url
from polars_poisson.io.table import Frame
from polars_poisson.jobs import frozen, job_data
from polars_poisson.jobs.job_data import JobData, Setting
from polars_poisson.jobs.job_file import TABLE_KINDS, Input, Model, Scored, Table
from polars_poisson.jobs.outputs import one_ways, shrinkage_frames, write_frame, write_scores
from polars_poisson.jobs.thresholds import Breach, breaches
from polars_poisson.model.estimation import Settings
from polars_poisson.model.fitting import fit_model
from polars_poisson.model.rating_workbook import write_rating_workbook
from polars_poisson.model.requests import Prediction


@contextmanager
def step(name: str) -> Iterator[None]:
    """Say which part of the job an error is from."""
    try:
        with reading(also=()):
            yield
    except PoissonError as error:
        error.args = (f"In {name}: {error}",)
        raise


@dataclass
class Steps:
    """`fits` take the job's input. `_ready` holds the same models for rows with its [columns]."""

    setting: Setting
    data: JobData
    draft: Path
    fits: dict[str, Fit] = field(default_factory=dict)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    broken: list[Breach] = field(default_factory=list)
    _ready: dict[str, Fit] = field(default_factory=dict)

    def _origin(self, source: Input | None = None) -> str:
        names = (source or self.setting.job.input).path
        return ", ".join(own if is_url(own) else str(self.setting.folder / own) for own in names)

    def _keep(self, name: str, frame: Frame, formula: str = "") -> None:
        write_frame(frame, self.draft / f"{name}.parquet", source=self._origin(), formula=formula)
        if isinstance(frame, pl.DataFrame):
            self.frames[name] = frame

    def _rows_of(self, scored: Scored) -> Frame:
        return (
            job_data.read_scored_input(self.setting, scored)
            if scored.input
            else self.data.everything
        )

    def _arguments(self, table: Table) -> dict[str, Any]:
        arguments = {key: own for key, own in table.given().items() if key not in ("kind", "keys")}
        if table.survey:
            arguments["survey"] = table.survey.design()
        if table.support:
            arguments["support"] = range(table.support[0], table.support[1] + 1)
        if table.standard:
            dialect = self.setting.job.input.given("decimal", "encoding", "na", "case")
            path = job_data.located(self.setting.folder, table.standard)
            arguments["standard"] = read(path, storage_options=self.setting.storage, **dialect)
        return arguments

    def tables(self) -> None:
        for name, table in self.setting.job.tables.items():
            with step(f"tables.{name}"):
                made = TABLE_KINDS[table.kind](
                    self.data.rows, *table.keys, **self._arguments(table)
                )
                self._keep(name, collect(made))

    def _fitted(self) -> dict[str, Fit]:
        """One pass over the rows makes the cells of all models."""
        job, source, specs, fits = self.setting.job, open_input(self.data.training), {}, {}
        for name, model in job.models.items():
            with step(f"models.{name}"):
                self.setting.check(model.contract, self.data.everything)
                if not model.load:
                    specs[name] = replace(model.options().spec(source), left_out=self.data.left_out)
        plain = {name: spec for name, spec in specs.items() if not spec.by}
        with step("the models' data"):
            found = first_pass(source, list(plain.values()), job.memory_budget) if plain else []
        firsts = dict(zip(plain, found, strict=True))
        del found  # Each model's cells go once it is fitted.
        for name, spec in specs.items():
            with step(f"models.{name}"):
                settings = Settings(job.models[name].options().errors(), job.memory_budget)
                first = firsts.pop(name, None)
                fits[name] = as_fit(fit_model(source, spec, settings, is_lazy=True, first=first))
        return fits

    def _recipe(self) -> Recipe:
        """Cells of person-time are not made by [columns] alone, so such a model takes cells."""
        job = self.setting.job
        options = frozen.spelling_of(self.setting.loaded) | job.input.options
        options.pop("separator", None)
        return Recipe() if job.person_time else Recipe(job.columns, options, self.data.floats)

    def models(self) -> None:
        job, fitted = self.setting.job, self._fitted()
        for name, model in job.models.items():
            with step(f"models.{name}"):
                if model.load:
                    self.fits[name] = self.setting.loaded[name]
                    fit = self._ready[name] = frozen.after_columns(self.fits[name], job.columns)
                else:
                    fit = self._ready[name] = fitted[name]
                    self.fits[name] = as_fit(fit.model.with_recipe(self._recipe()))
                frames = _described(model, fit) | self._checked(model, fit)
                for kind, frame in frames.items():
                    self._keep(f"{name}.{kind}", frame, fit.formula)
                self._hold_to_thresholds(name, frames, [*fit.by, *model.by])
                if model.augment:
                    self._keep(f"{name}.augment", fit.augment(), fit.formula)
                if model.relativities == "xlsx":
                    path = self.draft / f"{name}.relativities.xlsx"
                    write_rating_workbook(frames["relativities"], fit.model.spec, 1, path)
                self.fits[name].save(self.draft / f"{name}.model.json")

    def _hold_to_thresholds(
        self, name: str, frames: dict[str, pl.DataFrame], keys: Sequence[str]
    ) -> None:
        """A statistic of both tables is that of a fitted model's `glance`."""
        model = self.setting.job.models[name]
        for statistic, limits in model.thresholds.items():
            is_of_fit = statistic in frames["glance"] and not model.load
            frame = frames["glance" if is_of_fit else "evaluate"]
            self.broken += breaches(f"models.{name}", frame, {statistic: limits}, keys)

    def _checked(self, model: Model, fit: Fit) -> dict[str, pl.DataFrame]:
        """On the hold-out. Without one, a loaded model is checked on all rows that have counts."""
        holdout, held_out = self.setting.job.holdout, self.data.held_out
        rows = self.data.rows if held_out is None else held_out
        unseen = holdout.unseen if holdout and not model.given("unseen") else model.unseen
        frames = {"one_way": one_ways(fit, rows, model.one_way, unseen)} if model.one_way else {}
        present = set(schema_of(rows))
        counts = fit.model.recipe.inputs(
            [own.value for own in fit.model.spec.formula.response.names()], present
        )
        is_asked = bool(model.thresholds or model.by or present >= set(counts))
        if is_asked if model.load else held_out is not None:
            frames["evaluate"] = fit.evaluate(rows, model.by, unseen=unseen)
            if fit.model.spec.has_rate:
                frames["calibration"] = fit.calibration(rows, unseen=unseen)
            if left_out := frames["evaluate"]["n_dropped"].sum():
                which = "rows" if held_out is None else "held-out rows"
                warn(f"{left_out:,} {which} have a null or no prediction, and are not evaluated.")
        return frames

    def comparisons(self) -> None:
        for name, asked in self.setting.job.comparisons.items():
            with step(f"comparisons.{name}"):
                fits = {own: self.fits[own] for own in asked.models}
                frame = (
                    compare(**fits)
                    if asked.test == "aic"
                    else anova(*fits.values(), test=asked.test)
                )
                self._keep(name, frame, "; ".join(fit.formula for fit in fits.values()))

    def excess(self) -> None:
        for name, asked in self.setting.job.excess.items():
            with step(f"excess.{name}"):
                fit, rows = self._ready[asked.model], self._rows_of(asked)
                frame = fit.excess(rows, asked.by, asked.conf_level, unseen=asked.unseen)
                keys = [*fit.by, *asked.by]
                self.broken += breaches(f"excess.{name}", frame, asked.thresholds, keys)
                self._keep(name, frame, fit.formula)

    def scores(self) -> None:
        for name, own in self.setting.job.scores.items():
            with step(f"scores.{name}"):
                request = Prediction(
                    own.type, own.per, own.conf_level, own.name, own.unseen, own.interval
                )
                fit, path = self._ready[own.model], self.draft / f"{name}.parquet"
                write_scores(fit, self._rows_of(own), request, path, source=self._origin(own.input))


def _described(model: Model, fit: Fit) -> dict[str, pl.DataFrame]:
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
    return frames
