"""Writing a model as JSON."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import polars as pl

from polars_poisson.core.errors import DataError, FitError
from polars_poisson.data.spec import ModelMeasure, Spec
from polars_poisson.inference.relativities import with_curve_values
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import replacing
from polars_poisson.model.groups import Fitted
from polars_poisson.model.model import Model
from polars_poisson.model.store.records import FORMAT, VERSION, SavedModel, SavedShrinkage
from polars_poisson.solver.shrinkage.links import LevelCovariance
from polars_poisson.solver.shrinkage.records import Shrinkage
from polars_poisson.solver.solution import Predictor

Fields = dict[str, object]


def checksum(model: object) -> str:
    return hashlib.sha256(
        json.dumps(model, sort_keys=True, separators=(",", ":")).encode()
    ).hexdigest()


def _measure(role: str, measure: ModelMeasure) -> str:
    if isinstance(measure, pl.Expr):
        raise FitError(
            f"A saved model can keep only arithmetic on columns of numbers, and {role}= does more. "
            "Make it a column with with_columns, and fit with that column's name."
        )
    return measure.text


def _type(name: str, dtype: pl.DataType) -> Fields:
    known = "time_unit", "time_zone", "precision", "scale"
    parameters = (
        [dtype.categories.to_list()]
        if isinstance(dtype, pl.Enum)
        else [getattr(dtype, own) for own in known if hasattr(dtype, own)]
    )
    return {"name": name, "dtype": type(dtype).__name__, "parameters": parameters}


def _spec(spec: Spec) -> Fields:
    formula = spec.formula
    return {
        "formula": formula.text,
        "zero": spec.zero,
        "family": spec.family.name,
        "response": formula.response.text,
        "offsets": [offset.text for offset in formula.offsets],
        "measures": {role: _measure(role, measure) for role, measure in spec.measures.items()},
        "variables": [
            {"name": v.name, "kind": v.kind, "source": v.source.text, "degree": v.degree}
            | {"period": v.period, "effect": v.effect}
            for v in formula.variables
        ],
        "parts": [vars(part) for part in formula.parts],
        "is_table": spec.is_table,
        "left_out": spec.left_out,
        "mean_weight": spec.mean_weight,
        "types": [_type(name, dtype) for name, dtype in spec.types.items()],
        "penalty": spec.penalty and vars(spec.penalty),
    }


def _predictor(predictor: Predictor) -> Fields:
    design, active = predictor.design, predictor.active
    rays = {"alias_probe": predictor.alias_probe, "limit_probe": predictor.limit_probe}
    return {name: ray and ray._asdict() for name, ray in rays.items()} | {
        "coefficients": predictor.coefficients,
        "free": predictor.free.tolist(),
        "aliased": np.flatnonzero(predictor.aliased).tolist(),
        "separated": np.flatnonzero(predictor.separated).tolist(),
        "inactive": [] if active is None else np.flatnonzero(~active).tolist(),
        "rank": predictor.rank,
        "derived_at": design.derived_at,
        # Their absorbed part serves only leverage and robust errors, which need the rows.
        "derived": np.array([vector[: design.layout.width] for vector in design.derived]),
        "directions": [ray._asdict() for ray in predictor.directions],
    }


def _levels(levels: LevelCovariance) -> Fields:
    links, places, entries = levels.regression, np.zeros(0), np.zeros(0)
    if links.sparse is not None:
        table = links.sparse.tocoo()
        places, entries = table.row * float(links.width) + table.col, table.data
    own = {"at": links.at.tolist(), "dense": links.dense, "places": places, "entries": entries}
    return own | {"noise": levels.noise, "extra": levels.extra}


def _shrinkage(shrinkage: Shrinkage) -> Fields:
    fields = {name: getattr(shrinkage, name) for name in SavedShrinkage.model_fields}
    return fields | {"levels": shrinkage.levels and _levels(shrinkage.levels)}


def _fit(fitted: Fitted) -> Fields:
    estimates, errors = fitted.estimates, fitted.estimates.covariance
    constants = "knots", "centres", "norms", "centre", "heights", "roughness"
    return {
        "members": fitted.members.tolist(),
        "is_stack": bool(estimates.groups),
        "learnt": [
            {name: getattr(item.basis, name, None) for name in constants}
            | {"levels": item.labels or None, "scores": item.scores, "moved_from": item.moved_from}
            | {"is_ordered": item.is_ordered, "values": estimates.curve_values.get(position)}
            for position, item in enumerate(estimates.encoding.learnt)
        ],
        "level_exposure": [own.exposure for own in estimates.level_totals],
        "level_events": [own.events for own in estimates.level_totals],
        "predictors": list(map(_predictor, estimates.solution.predictors)),
        "covariance": {
            "kind": errors.vcov.kind,
            "cluster": errors.vcov.cluster,
            "about": errors.vcov.about,
            "counts": errors.counts,
            "information": estimates.solution.information,
            "matrix": errors.matrix if errors.vcov.is_robust else None,
            "noise": errors.noise,
            "exact": errors.exact,
        },
        "statistics": estimates.statistics._asdict() | dict(estimates.extra),
        "dropped": estimates.dropped,
        "rank_is_bound": estimates.solution.rank_is_bound,
        "shrinkage": (shrinkage := estimates.solution.shrinkage) and _shrinkage(shrinkage),
    }


def _key(series: pl.Series) -> Fields:
    values = series.to_physical() if series.dtype.is_temporal() else series
    return _type(series.name, series.dtype) | {"values": values.cast(pl.String).to_list()}


def _with_curve_values(model: Model) -> list[Fitted]:
    if model.dataset and model.origin and not model.origin.was_distributed:
        with suppress(DataError, RuntimeError):  # The rows, or their executor, are gone.
            estimates = with_curve_values(model.estimates, model.dataset)
            return [model.fitted[0]._replace(estimates=estimates)]
    return list(model.fitted)


def write_model(model: Model, path: FilePath, options: StorageOptions) -> None:
    record = SavedModel.model_validate(
        {
            "spec": _spec(model.spec),
            "recipe": {
                "columns": list(model.recipe.columns.items()),
                "reading": model.recipe.reading,
                "floats": model.recipe.floats,
            },
            "keys": list(map(_key, model.keys)),
            "fits": list(map(_fit, _with_curve_values(model))),
            "failures": model.failures,
            "error_ratio": model.doubts.ratios[0],
            "better_family": model.doubts.family,
        }
    )
    content = json.loads(record.model_dump_json())
    header = {"format": FORMAT, "format_version": VERSION, "written_by": version("polars_poisson")}
    with replacing(path, options) as draft:
        draft.write_text(
            json.dumps(header | {"sha256": checksum(content), "model": content}) + "\n",
            encoding="utf-8",
        )
