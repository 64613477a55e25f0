"""Writing a model as JSON."""

import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import FitError
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.spec import ModelMeasure, Spec
from polars_poisson.formula.encoding import Encoding
from polars_poisson.inference.estimates import Covariance, Estimates
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import replacing
from polars_poisson.model.groups import Groups
from polars_poisson.model.scoring import ModelScorer, Scorer
from polars_poisson.model.stacks import Stacked
from polars_poisson.model.store.records import FORMAT, VERSION, SavedModel
from polars_poisson.solver.solution import Predictor


def checksum(model: Any) -> str:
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


def _spec(spec: Spec) -> dict[str, Any]:
    formula = spec.formula
    return {
        "formula": formula.text,
        "zero": spec.zero,
        "family": spec.family,
        "response": formula.response.text,
        "offsets": [offset.text for offset in formula.offsets],
        "measures": {role: _measure(role, measure) for role, measure in spec.measures.items()},
        "variables": [
            {"name": v.name, "kind": v.kind, "source": v.source.text, "degree": v.degree}
            for v in formula.variables
        ],
        "parts": [vars(part) for part in formula.parts],
        "is_table": spec.is_table,
        "left_out": spec.left_out,
    }


def _common(
    encoding: Encoding,
    exposure: Sequence[Array],
    events: Sequence[Array],
    covariance: Covariance,
    information: Array,
) -> dict[str, Any]:
    constants = "knots", "centres", "norms", "centre"
    return {
        "learnt": [
            {name: getattr(item.basis, name, None) for name in constants}
            | {"levels": item.labels or None, "scores": item.scores}
            for item in encoding.learnt
        ],
        "level_exposure": exposure,
        "level_events": events,
        "covariance": {
            name: getattr(covariance, name)
            for name in ("kind", "cluster", "cluster_counts", "noise", "exact")
        }
        | {
            "information": information,
            "matrix": covariance.matrix if covariance.is_robust else None,
        },
    }


def _predictor(predictor: Predictor) -> dict[str, Any]:
    design, rays = (
        predictor.design,
        {"alias_probe": predictor.alias_probe, "limit_probe": predictor.limit_probe},
    )
    return {
        **{name: getattr(predictor, name).tolist() for name in ("free", "aliased", "separated")},
        **{name: ray and ray._asdict() for name, ray in rays.items()},
        "coefficients": predictor.coefficients,
        "rank": predictor.rank,
        "derived_at": design.derived_at,
        # Their absorbed part serves only leverage and robust errors, which need the rows.
        "derived": np.array([vector[: design.layout.width] for vector in design.derived]),
        "directions": [ray._asdict() for ray in predictor.directions],
    }


def _single(estimates: Estimates) -> dict[str, Any]:
    solution, totals = estimates.solution, estimates.level_totals
    amounts = [own.exposure for own in totals], [own.events for own in totals]
    return _common(estimates.encoding, *amounts, estimates.covariance, solution.information) | {
        "predictors": list(map(_predictor, solution.predictors)),
        "statistics": {
            name: bool(v) if name == "converged" else float(v)
            for name, v in estimates.statistics.items()
        },
        "dropped": estimates.dropped,
        "rank_is_bound": solution.rank_is_bound,
        "error_ratio": estimates.error_ratio,
    }


def _stack(stack: Stacked) -> dict[str, Any]:
    common = _common(
        stack.encoding,
        stack.level_exposure,
        stack.level_events,
        stack.covariance,
        stack.information,
    )
    names = "coefficients", "owns", "present", "statistics"
    return common | {"members": stack.members.tolist()} | {n: getattr(stack, n) for n in names}


def _key(series: pl.Series) -> dict[str, Any]:
    dtype = series.dtype
    names = "time_unit", "time_zone", "precision", "scale"
    parameters = (
        [dtype.categories.to_list()]
        if isinstance(dtype, pl.Enum)
        else [getattr(dtype, n) for n in names if hasattr(dtype, n)]
    )
    values = (series.to_physical() if dtype.is_temporal() else series).cast(pl.String).to_list()
    return {
        "name": series.name,
        "dtype": type(dtype).__name__,
        "parameters": parameters,
        "values": values,
    }


def write_model(scorer: Scorer, recipe: Recipe, path: FilePath, options: StorageOptions) -> None:
    groups = (
        Groups(scorer.spec, pl.DataFrame(), singles={0: scorer.estimates})
        if isinstance(scorer, ModelScorer)
        else scorer
    )
    assert isinstance(groups, Groups)
    record = SavedModel.model_validate(
        {
            "spec": _spec(groups.spec),
            "recipe": {"columns": list(recipe.columns.items()), "reading": recipe.reading},
            "keys": list(map(_key, groups.table)),
            "singles": {group: _single(estimates) for group, estimates in groups.singles.items()},
            "stacks": list(map(_stack, groups.stacks)),
            "failures": groups.failures,
        }
    )
    model = json.loads(record.model_dump_json())
    header = {"format": FORMAT, "format_version": VERSION, "written_by": version("polars_poisson")}
    with replacing(path, options) as draft:
        draft.write_text(
            json.dumps(header | {"sha256": checksum(model), "model": model}) + "\n",
            encoding="utf-8",
        )
