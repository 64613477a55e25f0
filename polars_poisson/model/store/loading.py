"""Reading a saved model. Nothing in the file is ever run."""

import json
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, PoissonError
from polars_poisson.data.learning import check_width
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.bases import Basis, Centred, NaturalSpline, Polynomial
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.syntax import parse_expression
from polars_poisson.formula.terms import Formula, Part, Variable
from polars_poisson.inference.covariance.sandwich import model_covariance
from polars_poisson.inference.estimates import Covariance, Estimates, design_of
from polars_poisson.io.faults import reading
from polars_poisson.io.options import ReadOptions
from polars_poisson.io.storage import FilePath, StorageOptions, read_bytes
from polars_poisson.model.fit import Fit
from polars_poisson.model.grouped_fit import GroupedFit
from polars_poisson.model.groups import Groups
from polars_poisson.model.stacks import Stacked
from polars_poisson.model.store import records as saved
from polars_poisson.model.store.migration import upgraded
from polars_poisson.model.store.saving import checksum
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import POISSON, Family, NegativeBinomial, ZeroInflated
from polars_poisson.solver.products import Ray
from polars_poisson.solver.solution import Predictor, Solution

_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    zlib.error,
)


def _spec(spec: saved.SavedSpec) -> Spec:
    formula = Formula(
        text=spec.formula,
        response=parse_expression(spec.response),
        variables=tuple(
            Variable(v.name, v.kind, parse_expression(v.source), v.degree) for v in spec.variables
        ),
        parts=tuple(
            Part(tuple(map(tuple, p.terms)), p.intercept, tuple(p.absorbed)) for p in spec.parts
        ),
        offsets=tuple(map(parse_expression, spec.offsets)),
    )
    return Spec(
        formula,
        spec.family,
        {role: parse_expression(text) for role, text in spec.measures.items()},
        spec.zero,
        is_table=spec.is_table,
        left_out=spec.left_out,
    )


def _encoding(spec: Spec, fit: saved.SavedFit) -> Encoding:
    learnt = []
    for variable, own in zip(spec.formula.variables, fit.learnt, strict=True):
        basis: Basis | None = None
        if variable.is_learnt:
            basis = (
                NaturalSpline(tuple(own.knots))
                if own.knots
                else Polynomial(tuple(own.centres or ()), tuple(own.norms or ()))
            )
        elif own.centre is not None and variable.kind == "number":
            basis = Centred(own.centre)
        levels = pl.Series(own.levels or [], dtype=pl.String) if variable.reads_levels else None
        scores = (
            _shaped(np.asarray(own.scores), len(own.levels or []))
            if variable.kind == "score"
            else None
        )
        learnt.append(Learnt(variable, levels, basis, scores))
        if (len(basis(np.zeros(1))) if basis else 1) != variable.degree or (
            levels is not None and levels.n_unique() < max(1, len(levels))
        ):
            raise ValueError(f"{variable.name!r} does not match its levels or basis")
    encoding = Encoding(tuple(learnt), spec.formula.parts)
    check_width(encoding)
    return encoding


def _shaped(values: Array | None, *shape: int) -> Any:
    return None if values is None else values.reshape(shape)


def _covariance(
    own: saved.SavedCovariance, statistics: Any, *shape: int
) -> tuple[Covariance, Array]:
    information = _shaped(own.information, *shape)
    covariance = model_covariance(information, statistics)
    if own.matrix is not None:
        covariance = Covariance(
            bread=covariance.bread,
            matrix=_shaped(own.matrix, *shape),
            noise=_shaped(own.noise, *shape[:-2]),
            exact=_shaped(own.exact, *shape),
            kind=own.kind,
            cluster=tuple(own.cluster),
            cluster_counts=tuple(own.cluster_counts),
        )
    return covariance, information


def _ray(own: saved.SavedRay, length: int) -> Ray:
    return Ray(_shaped(own.vector, length), own.noise, own.share)


def _predictor(design: Design, own: saved.SavedPredictor) -> Predictor:
    width, length = design.layout.width, design.layout.length
    free, aliased, separated, derived_at = (
        np.arange(width)[at] for at in (own.free, own.aliased, own.separated, own.derived_at)
    )
    derived = design.spread(_shaped(own.derived, len(derived_at), width), np.arange(width))
    return Predictor(
        design=replace(design, derived_at=tuple(derived_at.tolist()), derived=tuple(derived)),
        free=free,
        coefficients=_shaped(own.coefficients, length),
        rank=own.rank,
        aliased=aliased,
        separated=separated,
        directions=tuple(_ray(direction, length) for direction in own.directions),
        alias_probe=_ray(own.alias_probe, length) if own.alias_probe else None,
        limit_probe=_ray(own.limit_probe, length) if own.limit_probe else None,
    )


def _single(spec: Spec, fit: saved.SavedSingle) -> Estimates:
    encoding, found = _encoding(spec, fit), fit.statistics
    parts = zip(range(1 + (spec.family == "zip")), encoding.parts, fit.predictors, strict=True)
    predictors = tuple(_predictor(design_of(encoding, k), own) for k, _, own in parts)
    covariance, information = _covariance(
        fit.covariance, found, *[sum(len(p.free) for p in predictors)] * 2
    )
    family: Family = NegativeBinomial(found["theta"]) if np.isfinite(found["theta"]) else POISSON
    solution = Solution(
        family=ZeroInflated() if spec.family == "zip" else family,
        predictors=predictors,
        information=information,
        loss=found["deviance"],
        deviance=found["deviance"],
        pearson=found["pearson_chi2"],
        converged=bool(found["converged"]),
        iterations=int(found["iterations"]),
        theta=found["theta"],
        rank_is_bound=fit.rank_is_bound,
    )
    totals = [
        LevelTotals(
            pl.Series(item.labels), _shaped(exposure, item.size), _shaped(events, item.size)
        )
        for item, exposure, events in zip(
            encoding.factors, fit.level_exposure, fit.level_events, strict=True
        )
    ]
    return Estimates(
        spec, encoding, solution, covariance, found, totals, fit.dropped, fit.error_ratio
    )


def _stack(spec: Spec, fit: saved.SavedStack) -> Stacked:
    encoding = _encoding(spec, fit)
    count, width = len(fit.members), encoding.width(0)
    found = {name: _shaped(values, count) for name, values in fit.statistics.items()}
    covariance, information = _covariance(fit.covariance, found, count, width, width)
    coefficients, owns, present = (
        _shaped(values, count, width) for values in (fit.coefficients, fit.owns, fit.present)
    )
    exposure, events = (
        [_shaped(values, count, size) for values, size in zip(amounts, encoding.sizes, strict=True)]
        for amounts in (fit.level_exposure, fit.level_events)
    )
    return Stacked(
        spec,
        encoding,
        np.array(fit.members),
        coefficients,
        information,
        covariance,
        owns != 0,
        present != 0,
        found,
        exposure,
        events,
    )


def _key(key: saved.SavedKey) -> pl.Series:
    kind = getattr(pl.datatypes, key.dtype)
    if not issubclass(kind, pl.DataType):
        raise ValueError(f"{key.dtype!r} is not a type")
    dtype, text = kind(*key.parameters), pl.Series(key.name, key.values, pl.String)
    if dtype == pl.Boolean:
        return text == "true"
    return (text.cast(pl.Int64) if dtype.is_temporal() else text).cast(dtype)


def _fit(model: saved.SavedModel) -> Fit:
    spec = _spec(model.spec)
    singles = {group: _single(spec, own) for group, own in model.singles.items()}
    if not model.keys:
        return Fit(singles[0])
    table, stacks = (
        pl.DataFrame(list(map(_key, model.keys))),
        [_stack(spec, own) for own in model.stacks],
    )
    numbers = [
        *singles,
        *model.failures,
        *(member for own in model.stacks for member in own.members),
    ]
    if sorted(numbers) != list(range(table.height)):
        raise ValueError("its groups do not match its keys")
    return GroupedFit(Groups(spec, table, stacks, singles, model.failures))


def load(path: FilePath, *, storage_options: StorageOptions = None) -> Fit:
    """Read a model that `Fit.save` wrote.

    It predicts bit for bit what the fit did. Verbs that need the fit's rows say so.
    """
    with reading(path):
        content = read_bytes(path, storage_options)
    name = repr(str(path))
    try:
        file = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{name} is damaged, or is not a saved model: it is not valid JSON ({error})."
        ) from None
    if not isinstance(file, dict) or file.get("format") != saved.FORMAT:
        raise DataError(f"{name} is not a saved polars_poisson model.")
    if (found := file.get("format_version")) not in range(1, saved.VERSION + 1):
        newer = " It is from a newer release: upgrade polars_poisson." * (
            isinstance(found, int) and found > saved.VERSION
        )
        raise DataError(
            f"{name} has format version {found!r:.20}, and this release reads versions 1 to "
            f"{saved.VERSION}.{newer}"
        )
    try:
        if checksum(file["model"]) != file["sha256"]:
            raise ValueError("its contents do not match its checksum")
        model = saved.SavedModel.model_validate(upgraded(file["model"], file["format_version"]))
        ReadOptions.of(options := model.recipe.reading)
        fit = _fit(model)._with_recipe(Recipe(dict(model.recipe.columns), options))
        repr(fit)  # Touches every number, so that nothing fails later.
    except (*_MALFORMED, PoissonError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{name} is damaged: {str(error)[:300]}.") from None
    return fit
