"""A model's answers for each row of a frame: new data, or the rows that it was fitted to."""

from collections.abc import Sequence

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.columns import require_columns
from polars_poisson.core.errors import warn
from polars_poisson.data.reader import EVERY_ROLE, FITTED_ROLES, needed_columns
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import as_frame, schema_of
from polars_poisson.data.spec import NO_RATE
from polars_poisson.io.faults import reading
from polars_poisson.io.inputs import Data
from polars_poisson.io.table import Frame
from polars_poisson.model import holdout
from polars_poisson.model.breakdown import Breakdown, Keys
from polars_poisson.model.model import Model
from polars_poisson.model.queries import NullCount, Scoring, after
from polars_poisson.model.requests import Augmentation, Observation, Prediction, check_unseen
from polars_poisson.model.scoring import Scorer


def _opened(model: Model, data: Data, used: Sequence[str]) -> Frame:
    return as_frame(data, [*used, *model.recipe.columns], model.recipe.reading)


def _rows(
    model: Model, data: Data | None, verb: str, keep: Sequence[str] = ()
) -> tuple[Frame, Recipe]:
    if data is None:
        return model.rows_for(verb).frame, Recipe()
    model.spec.check_applies_to_new_rows()
    used = model.recipe.inputs([*model.by, *keep, *needed_columns(model.spec, EVERY_ROLE)])
    return _opened(model, data, used), model.recipe


def predicted(
    scorer: Scorer, data: Data, request: Prediction, nulls: NullCount | None = None
) -> Frame:
    scoring = Scoring(scorer, request.check(scorer.spec), scorer.model.recipe, nulls or NullCount())
    if request.conf_level:
        scorer.learn_errors()
    frame = _opened(scorer.model, data, scoring.inputs())
    return scoring.added_to(frame, overwrite_fix="Choose another with name=.")


def augmented(scorer: Scorer, data: Data | None, prefix: str, unseen: str) -> Frame:
    model, spec = scorer.model, scorer.spec
    frame, recipe = _rows(model, data, "augment without data")
    present = set(schema_of(frame))
    roles = tuple(
        role
        for role in (FITTED_ROLES if data is None else EVERY_ROLE)
        if role in ("offset", "exposure")
        or present >= set(recipe.inputs(needed_columns(spec, [role]), present))
    )
    if not spec.has_rate:
        warn(f"fitted_rate is null. {NO_RATE}")
    request = Augmentation(
        prefix, roles, None if data is None else check_unseen(unseen), spec.has_rate
    )

    def prepare() -> None:
        if data is None and model.origin:
            model.origin.passes.verify()
        scorer.learn_leverage()

    if isinstance(frame, pl.DataFrame):
        prepare()
    result = Scoring(scorer, request, recipe).added_to(frame, overwrite_fix="Pass a prefix=.")
    return result if isinstance(result, pl.DataFrame) else after(prepare, result)


def new_rows(model: Model, data: Data | None, by: Breakdown, request: Observation) -> pl.LazyFrame:
    """With the model's own columns made, so that those can be keys too."""
    frame, recipe = _rows(model, data, "This diagnostic", by.columns)
    wanted = [*by.columns, *needed_columns(model.spec, request.roles(model.spec))]
    rows, schema = frame.lazy(), schema_of(frame)
    require_columns(recipe.inputs(by.columns, schema), schema)
    with reading():
        return with_computed(recipe.leading_to(wanted, schema).applied(rows), by.computed)


def scored(
    scorer: Scorer, data: Data | None, names: Sequence[str], by: Keys, unseen: str
) -> pl.LazyFrame:
    """Every row, as the keys of its `Breakdown` and the named parts of `Observation`."""
    model, keys = scorer.model, Breakdown.of(by, scorer.keys)
    request = Observation(("y", *names), None if data is None else check_unseen(unseen))
    rows = new_rows(model, data, keys, request)
    if data is None and model.origin:
        model.origin.passes.verify()
    marked = [holdout.own(name).meta.output_name() for name in request.names]
    return Scoring(scorer, request).added_to(rows, keep=keys.names, names=marked).lazy()


def observed(
    scorer: Scorer,
    data: Data | None,
    names: Sequence[str],
    keep: Keys = (),
    unseen: str = "raise",
) -> pl.LazyFrame:
    """The rows that one model can score."""
    scorer.model.require_single()
    return scored(scorer, data, names, keep, unseen).filter(holdout.own("y").is_not_null())


def evaluated(scorer: Scorer, data: Data, by: Keys, unseen: str) -> pl.DataFrame:
    keys = Breakdown.of(by, scorer.keys)
    rows = scored(scorer, data, holdout.NEEDED, by, unseen)
    result = keys.named(holdout.evaluate(rows, keys.names))
    if scorer.spec.has_rate:
        return result
    warn(f"gini and exposure are null. {NO_RATE}")
    return result.with_columns(gini=pl.lit(None, pl.Float64), exposure=pl.lit(None, pl.Float64))


def calibration(scorer: Scorer, data: Data, bins: int, unseen: str) -> pl.DataFrame:
    scorer.spec.require_rate()
    return holdout.calibration(scored(scorer, data, holdout.NEEDED, (), unseen), scorer.keys, bins)
