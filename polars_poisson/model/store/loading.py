"""Reading a saved model. Nothing in the file is ever run."""

import json
import zlib
from dataclasses import replace

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, PoissonError
from polars_poisson.data.learning import check_width
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.families import family_named
from polars_poisson.formula.bases import Basis, Centred, NaturalSpline, Polynomial, Smooth
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.syntax import parse_expression
from polars_poisson.formula.terms import Formula, Part, Variable
from polars_poisson.inference.covariance import vcov_saved
from polars_poisson.inference.covariance.base import Covariance, ModelBased, NoErrors
from polars_poisson.inference.estimates import Estimates, design_of
from polars_poisson.inference.statistics import Statistics
from polars_poisson.io.faults import reading
from polars_poisson.io.options import ReadOptions
from polars_poisson.io.storage import FilePath, StorageOptions, read_bytes
from polars_poisson.model import tidy
from polars_poisson.model.groups import Fitted
from polars_poisson.model.model import Doubts, Model
from polars_poisson.model.store import records as saved
from polars_poisson.model.store.migration import upgraded
from polars_poisson.model.store.saving import checksum
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Ray
from polars_poisson.solver.shrinkage.links import LevelCovariance, Links
from polars_poisson.solver.shrinkage.records import Shrinkage
from polars_poisson.solver.solution import Predictor, Solution, within_active

Shape = tuple[int, ...]
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    zlib.error,
)


def _type(own: saved.SavedType) -> pl.DataType:
    kind = getattr(pl.datatypes, own.dtype)
    if not issubclass(kind, pl.DataType):
        raise ValueError(f"{own.dtype!r} is not a type")
    dtype: pl.DataType = kind(*own.parameters)
    return dtype


def _spec(spec: saved.SavedSpec) -> Spec:
    formula = Formula(
        text=spec.formula,
        response=parse_expression(spec.response),
        variables=tuple(
            Variable(v.name, v.kind, parse_expression(v.source), v.degree, None, v.period, v.effect)
            for v in spec.variables
        ),
        parts=tuple(
            Part(tuple(map(tuple, p.terms)), p.intercept, tuple(p.absorbed), tuple(p.shrunk))
            for p in spec.parts
        ),
        offsets=tuple(map(parse_expression, spec.offsets)),
    )
    return Spec(
        formula,
        family_named(spec.family),
        {role: parse_expression(text) for role, text in spec.measures.items()},
        spec.zero,
        is_table=spec.is_table,
        left_out=spec.left_out,
        mean_weight=spec.mean_weight,
        types={own.name: _type(own) for own in spec.types},
        penalty=Penalty(**dict(spec.penalty)) if spec.penalty else None,
    )


def _basis(variable: Variable, own: saved.SavedLearnt, groups: Shape) -> Basis | None:
    if not variable.is_learnt:
        return Centred(own.centre) if own.centre is not None and variable.kind == "number" else None
    if variable.kind == "s":
        knots, roughness = np.ravel(np.asarray(own.knots)), np.ravel(np.asarray(own.roughness))
        heights = np.asarray(own.heights).reshape(len(knots), len(roughness))
        return Smooth(knots, heights, roughness, variable.period is not None)
    if own.knots is not None:
        return NaturalSpline(own.knots.reshape(*groups, variable.degree + 1))
    centres, norms = np.asarray(own.centres), np.asarray(own.norms)
    return Polynomial(
        centres.reshape(*groups, variable.degree), norms.reshape(*groups, variable.degree + 1)
    )


def _encoding(spec: Spec, fit: saved.SavedFit, groups: Shape) -> Encoding:
    learnt = []
    for variable, own in zip(spec.formula.variables, fit.learnt, strict=True):
        levels = pl.Series(own.levels or [], dtype=pl.String) if variable.reads_levels else None
        if levels is not None and levels.n_unique() < max(1, len(levels)):
            raise ValueError(f"{variable.name!r} does not match its levels")
        scores = (
            np.asarray(own.scores).reshape(len(own.levels or []))
            if variable.kind == "score"
            else None
        )
        basis = _basis(variable, own, groups)
        learnt.append(Learnt(variable, levels, basis, scores, own.moved_from, own.is_ordered))
    encoding = Encoding(tuple(learnt), spec.formula.parts)
    check_width(encoding)
    return encoding


def _covariance(
    own: saved.SavedCovariance, spec: Spec, solution: Solution, found: Statistics
) -> Covariance:
    if own.matrix is None:
        return (NoErrors() if spec.penalty else ModelBased()).estimate(solution, None, found)
    shape = solution.information.shape
    vcov = vcov_saved(own.kind, tuple(own.cluster), own.about, solution.family)
    counts = own.counts
    return Covariance(
        vcov=vcov,
        bread=solution.bread,
        matrix=within_active(solution.predictors, own.matrix.reshape(shape)),
        noise=None if own.noise is None else own.noise.reshape(shape[:-2]),
        exact=None
        if own.exact is None
        else within_active(solution.predictors, own.exact.reshape(shape)),
        counts=None if counts is None else counts.reshape(*shape[:-2], len(own.cluster) or 2),
    )


def _predictor(design: Design, own: saved.SavedPredictor, groups: Shape) -> Predictor:
    width, length = design.layout.width, design.layout.length

    def marks(places: list[int]) -> Array:
        marked = np.zeros((*groups, width), bool)
        marked.flat[places] = True
        return marked

    def ray(saved_ray: saved.SavedRay) -> Ray:
        return Ray(saved_ray.vector.reshape(*groups, length), saved_ray.noise, saved_ray.share)

    columns = np.arange(width)
    derived = design.spread(own.derived.reshape(len(own.derived_at), width), columns)
    return Predictor(
        design=replace(
            design, derived_at=tuple(columns[own.derived_at].tolist()), derived=tuple(derived)
        ),
        free=columns[own.free],
        coefficients=own.coefficients.reshape(*groups, length),
        rank=own.rank.reshape(groups).astype(int)[()],
        aliased=marks(own.aliased),
        separated=marks(own.separated),
        active=~marks(own.inactive) if groups else None,
        directions=tuple(map(ray, own.directions)),
        alias_probe=ray(own.alias_probe) if own.alias_probe else None,
        limit_probe=ray(own.limit_probe) if own.limit_probe else None,
    )


def _levels(own: saved.SavedLevels, count: Predictor) -> LevelCovariance:
    shape = count.design.layout.length - count.design.layout.width, len(count.free) + len(own.extra)
    places = np.unravel_index(own.places.astype(np.int64), shape)
    sparse = scipy.sparse.csr_array((own.entries, places), shape) if len(own.entries) else None
    links = Links(
        shape[1], np.arange(shape[1])[own.at], own.dense.reshape(shape[0], len(own.at)), sparse
    )
    return LevelCovariance(
        links, own.noise.reshape(shape[0]), own.extra.reshape(len(own.extra), shape[1])
    )


def _shrinkage(own: saved.SavedShrinkage, count: Predictor, edf: float) -> Shrinkage:
    levels = _levels(own.levels, count) if own.levels else None
    ridge = own.ridge.reshape(len(count.free))
    return Shrinkage(
        ridge,
        edf,
        own.parameters,
        own.std_devs,
        own.log_errors,
        levels=levels,
        path=own.path,
        held=own.held,
    )


def _fitted(spec: Spec, fit: saved.SavedFit) -> Fitted:
    groups = (len(fit.members),) if fit.is_stack else ()
    encoding, extra = _encoding(spec, fit, groups), dict(fit.statistics)
    found = Statistics(*(extra.pop(name).reshape(groups)[()] for name in Statistics._fields))
    parts = enumerate(zip(spec.family.parts, encoding.parts, fit.predictors, strict=True))
    predictors = tuple(
        _predictor(design_of(encoding, k, stacked=fit.is_stack), own, groups)
        for k, (*_, own) in parts
    )
    size = sum(len(predictor.free) for predictor in predictors)
    solution = Solution(
        family=spec.family.with_theta(found.theta),
        predictors=predictors,
        information=fit.covariance.information.reshape(*groups, size, size),
        loss=found.deviance,
        deviance=found.deviance,
        pearson=found.pearson_chi2,
        converged=found.converged != 0,
        iterations=found.iterations,
        rank_is_bound=fit.rank_is_bound,
        shrinkage=_shrinkage(fit.shrinkage, predictors[0], found.edf) if fit.shrinkage else None,
    )
    totals = [
        LevelTotals(
            pl.Series(item.labels), *(own.reshape(*groups, len(item.labels)) for own in amounts)
        )
        for item, *amounts in zip(
            encoding.factors, fit.level_exposure, fit.level_events, strict=True
        )
    ]
    errors = _covariance(fit.covariance, spec, solution, found)
    more = {name: float(own) for name, own in extra.items()}
    values = {k: own.values for k, own in enumerate(fit.learnt) if own.values is not None}
    return Fitted(
        np.array(fit.members),
        Estimates(spec, encoding, solution, errors, found, totals, fit.dropped, more, values),
    )


def _key(key: saved.SavedKey) -> pl.Series:
    dtype, text = _type(key), pl.Series(key.name, key.values, pl.String)
    if dtype == pl.Boolean:
        return text == "true"
    return (text.cast(pl.Int64) if dtype.is_temporal() else text).cast(dtype)


def _model(record: saved.SavedModel) -> Model:
    spec, keys = _spec(record.spec), pl.DataFrame(list(map(_key, record.keys)))
    numbers = [*record.failures, *(member for own in record.fits for member in own.members)]
    if sorted(numbers) != list(range(max(keys.height, 1))):
        raise ValueError("its groups do not match its keys")
    fitted = [_fitted(spec, own) for own in record.fits]
    ReadOptions.of(record.recipe.reading)
    model = Model(
        spec,
        fitted,
        keys,
        record.failures,
        doubts=Doubts(np.array([record.error_ratio]), record.better_family),
    )
    recipe = record.recipe
    return model.with_recipe(Recipe(dict(recipe.columns), recipe.reading, recipe.floats))


def read_model(path: FilePath, storage_options: StorageOptions) -> Model:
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
            f"{name} has format version {found!r:.20}, "
            f"and this release reads versions 1 to {saved.VERSION}.{newer}"
        )
    try:
        if checksum(file["model"]) != file["sha256"]:
            raise ValueError("its contents do not match its checksum")
        model = _model(
            saved.SavedModel.model_validate(upgraded(file["model"], file["format_version"]))
        )
        # These touch every number, so that nothing fails later.
        tidy.glance(model)
        tidy.tidy(model, tidy.TidyOptions())
    except (*_MALFORMED, PoissonError, pl.exceptions.PolarsError) as error:
        raise DataError(f"{name} is damaged: {str(error)[:300]}.") from None
    return model
