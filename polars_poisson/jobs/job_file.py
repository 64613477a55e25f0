"""The layout of a job file, and every check that needs no data."""

import inspect
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from polars_poisson import xtab
from polars_poisson.core.columns import GLANCE
from polars_poisson.core.errors import PoissonError, UsageError, printable, suggestion
from polars_poisson.data.first_pass import MEMORY_BUDGET
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.sql import parse_sql
from polars_poisson.data.survey import Survey
from polars_poisson.formula.syntax import parse_expression, parse_formula
from polars_poisson.inference.covariance.autocorrelated import HAC
from polars_poisson.io.options import MISSING, ReadOptions
from polars_poisson.jobs.parameters import Parameters, in_sql, in_text, settled
from polars_poisson.model.options import ModelOptions
from polars_poisson.model.requests import Unseen
from polars_poisson.tables import distributions, rates, standardization

VERSION = 1
MAX_BYTES = 1_000_000
HOLDOUT_METRICS = ("observed", "expected", "ratio", "mean_deviance", "d2", "gini", "exposure")
TABLE_KINDS: dict[str, Callable[..., Any]] = {
    "cells": xtab.to_cells,
    "table": xtab.table,
    "shares": xtab.shares,
    "expected": xtab.expected,
    "test": xtab.test,
    "odds_ratios": xtab.odds_ratios,
    "rates": rates.rates,
    "rate_ratios": rates.rate_ratios,
    "standardize": standardization.standardize,
    "describe": distributions.describe,
    "distribution": distributions.distribution,
    "compare_distributions": distributions.compare_distributions,
}


def _parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        try:
            parse(text)
        except PoissonError as error:
            raise ValueError(str(error)) from None
        return text

    return AfterValidator(check)


def _known(name: str, known: Any, what: str) -> None:
    if name not in known:
        raise ValueError(f"There is no {what} {name!r}. {suggestion(name, known)}")


def _filled_in(fill: Callable[[str, Parameters], str]) -> AfterValidator:
    return AfterValidator(lambda text, info: fill(text, info.context or {}))


_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Sql = Annotated[str, _filled_in(in_sql), _parsed_by(parse_sql)]
Text = Annotated[str, _filled_in(in_text)]
Terms = Annotated[str, _parsed_by(parse_expression)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$")]
Names = Annotated[list[str], _AS_LIST]
Level = str | bool | int | float
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _no_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            _known(key, cls.model_fields, "key")
        return values

    def given(self, *names: str) -> dict[str, Any]:
        """The keys that the file sets, out of `names` or else of all."""
        return {
            name: getattr(self, name)
            for name in names or type(self).model_fields
            if name in self.model_fields_set
        }


class Input(Section):
    path: Annotated[list[Text], _AS_LIST, Field(min_length=1)]
    contract: Text | None = None
    filter: Sql | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    na: Names = Field(default=list(MISSING))
    text: Names = []
    date_format: str | None = None
    case: Literal["keep", "lower"] | None = None
    sheet: Text | None = None
    skip_rows: int | None = None
    totals: Literal["keep", "drop"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.given(*ReadOptions.__dataclass_fields__)

    @model_validator(mode="after")
    def _valid_options(self) -> Self:
        ReadOptions.of(self.options)
        return self


class Holdout(Section):
    where: Sql | None = None
    share: Share | None = None
    key: str | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    unseen: Unseen = "raise"

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.where is None) == (self.share is None):
            raise ValueError("Give either `where` or `share`.")
        return self


class PersonTime(Section):
    entry: str
    exit: str
    event: str
    breaks: dict[str, list[float] | list[date]]
    origin: dict[str, str] = {}
    by: Names = []
    unit: Literal["years", "months", "weeks", "days", "hours"] = "years"
    closed: Literal["right", "left"] = "right"


class SurveySection(Section):
    weights: str
    strata: Names = []
    psu: Names = []
    fpc: str | None = None
    subset: Sql | None = None
    lonely: Literal["raise", "adjust", "certainty"] = "raise"

    def design(self) -> Survey:
        return Survey(**self.given())


class Table(Section):
    """The keys are the arguments of the function that `kind` names."""

    kind: str
    keys: Names = []
    sum: Names = []
    by: Names = []
    strata: Names = []
    row: str | None = None
    column: str | None = None
    count: str | None = None
    exposure: str | None = None
    factor: str | None = None
    freq: str | None = None
    name: str | None = None
    standard: Text | None = None
    survey: SurveySection | None = None
    reference: Level | None = None
    complete: bool = True
    totals: bool = False
    normalize: Literal["row", "column", "all"] | None = None
    normal: Literal["rounded", "density"] | None = None
    method: str | None = None
    support: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None
    per: Positive = 1
    conf_level: Share = 0.95

    @property
    def columns(self) -> list[str]:
        single = self.row, self.column, self.count, self.exposure, self.factor, self.freq
        design = self.survey.design().columns() if self.survey else []
        return [*self.keys, *self.sum, *self.by, *self.strata, *filter(None, single), *design]

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        _known(self.kind, TABLE_KINDS, "kind of table")
        _, *parameters = inspect.signature(TABLE_KINDS[self.kind]).parameters.values()
        accepted = {p.name: p for p in parameters if p.name in type(self).model_fields}
        for key in self.model_fields_set - {"kind"}:
            _known(key, accepted, f"key, for kind {self.kind!r},")
        if missing := [
            name
            for name, p in accepted.items()
            if p.default is p.empty and name not in self.model_fields_set
        ]:
            raise ValueError(f"A table of kind {self.kind!r} needs the key {missing[0]!r}.")
        if self.method is not None:
            _known(self.method, get_args(accepted["method"].annotation), "method")
        return self


class Range(Section):
    min: float = -float("inf")
    max: float = float("inf")

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not self.min <= self.max:
            raise ValueError("No value lies between this min and this max.")
        return self


class PenaltySection(Section):
    strength: float | list[float] | None = None
    l1_ratio: float = 1.0
    folds: int | str = 5
    seed: int = 0
    exempt: Names = []


class HacSection(Section):
    time: str
    lags: int | None = None


# The keys that go with `load`.
_OF_LOADED = (
    *("load", "unseen", "by", "conf_level", "exponentiate", "dist", "per", "contract"),
    *("relativities", "one_way", "thresholds"),
)


class Model(Section):
    """One to fit, or one to `load`. For the second, `by` breaks its evaluation down."""

    formula: Annotated[str, _parsed_by(parse_formula)] = ""
    load: Text | None = None
    unseen: Unseen = "raise"
    contract: Text | None = None
    exposure: str | None = None
    weights: str | None = None
    freq: str | None = None
    family: str = "poisson"
    zero: Terms | None = None
    penalty: PenaltySection | None = None
    survey: SurveySection | None = None
    vcov: str | HacSection = "model"
    cluster: Names = []
    reference: dict[str, Level] | Literal["largest"] | None = None
    levels: dict[str, list[Level]] | None = None
    by: Names = []
    conf_level: Share = 0.95
    exponentiate: bool = False
    conf_method: Literal["wald", "profile"] = "wald"
    dist: Literal["z", "t"] | None = None
    per: Positive = 1
    anova: Literal[1, 2, 3] | None = None
    relativities: bool | Literal["xlsx"] = False
    augment: bool = False
    linearity: Names = []
    one_way: Names = []
    thresholds: dict[str, Range] = {}

    def options(self) -> ModelOptions:
        given = self.given(*ModelOptions.__dataclass_fields__)
        given["penalty"] = self.penalty and Penalty(**self.penalty.given())
        given["survey"] = self.survey and self.survey.design()
        given["vcov"] = self.vcov if isinstance(self.vcov, str) else HAC(**self.vcov.given())
        return ModelOptions(**given)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.formula) == bool(self.load):
            raise ValueError("Give either `formula` or `load`.")
        if self.load:
            for key in self.model_fields_set:
                _known(key, _OF_LOADED, "key, for a model that is loaded,")
            numbers = ["n_dropped"]
        else:
            if "unseen" in self.model_fields_set:
                raise ValueError("For a model that is fitted, `unseen` belongs in [holdout].")
            if self.by and self.one_way:
                raise ValueError("`one_way` describes one model, and `by` fits several.")
            self.options()
            numbers = [name for name in GLANCE if name not in ("family", "vcov", "message")]
        for name in self.thresholds:
            _known(name, [*numbers, *HOLDOUT_METRICS], "statistic")
        return self


class Comparison(Section):
    models: Annotated[list[str], Field(min_length=2)]
    test: Literal["lr", "rao", "wald", "f", "aic"] | None = None


class Scored(Section):
    """A model with the rows that it is applied to: by default, the job's."""

    model: str
    input: Input | None = None
    unseen: Unseen = "raise"


class Score(Scored):
    type: Literal["count", "response", "rate", "link", "zero"] = "count"
    per: Positive = 1
    conf_level: Share | None = None
    interval: Literal["mean", "count"] = "mean"
    name: str = "fitted"


class Excess(Scored):
    by: Names = []
    conf_level: Share = 0.95
    thresholds: dict[Literal["observed", "excess", "ratio", "p_value", "n_dropped"], Range] = {}


class Job(Section):
    version: Literal[1] = 1
    parameters: dict[str, Any] = {}
    title: Text | None = None
    out: Text | None = None
    report: bool = False
    memory_budget: Annotated[int, Field(ge=0)] = MEMORY_BUDGET
    input: Input
    columns: dict[str, Sql] = {}
    rules: dict[str, Sql] = {}
    person_time: PersonTime | None = None
    holdout: Holdout | None = None
    tables: dict[Name, Table] = {}
    models: dict[Name, Model] = {}
    comparisons: dict[Name, Comparison] = {}
    scores: dict[Name, Score] = {}
    excess: dict[Name, Excess] = {}

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        names = [
            name.casefold()
            for name in (*self.tables, *self.models, *self.comparisons, *self.scores, *self.excess)
        ]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"The name {twice[0]!r} is used twice, and names become file names.")
        if not names:
            raise ValueError("The job has no tables and no models.")
        for name in (
            *(m for own in self.comparisons.values() for m in own.models),
            *(s.model for s in (*self.scores.values(), *self.excess.values())),
        ):
            _known(name, self.models, "model")
        for name, own in self.comparisons.items():
            if any(self.models[model].load for model in own.models):
                raise ValueError(f"The comparison {name!r} needs models that the job fits.")
        for name, model in self.models.items():
            if self.holdout and model.survey:
                raise ValueError(f"A [holdout] would drop PSUs from the design of model {name!r}.")
            needing = set(model.thresholds) & set(HOLDOUT_METRICS)
            if needing and not (self.holdout or model.load):
                raise ValueError(
                    f"The threshold on {min(needing)!r} of model {name!r} needs a [holdout]."
                )
        return self


def read_job(path: Path, given: Mapping[str, object]) -> Job:
    """Raise `UsageError` with every fault that the file has."""
    name = repr(str(path))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the job file {name}: {error}") from None
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise UsageError(
            f"{name} is a version {version} job, from a newer release. Upgrade polars_poisson."
        )
    values = settled(content.get("parameters", {}), given)
    try:
        return Job.model_validate(content | {"parameters": values}, context=values)
    except ValidationError as error:
        faults = (
            (
                f"{printable('.'.join(map(str, fault['loc']))) or 'job'}: "
                f"{fault['msg'].removeprefix('Value error, ')}"
            )
            for fault in error.errors()[:20]
        )
        raise UsageError("\n  ".join([f"The job file {name} is not valid.", *faults])) from None
