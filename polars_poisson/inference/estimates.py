"""Everything that a fit knows without its rows: for one model, or for a stack of groups."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.group_axis import PerGroup, taken
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.centring import uncentring
from polars_poisson.formula.encoding import SPARE, Coefficient, Encoding, Learnt
from polars_poisson.inference.covariance.base import Covariance
from polars_poisson.inference.statistics import Statistics
from polars_poisson.solver.design import Design, Layout, lay_out
from polars_poisson.solver.products import Ray
from polars_poisson.solver.solution import Predictor, Solution

_MANY_ROWS = 10**9
# Up to so many columns, and rows times columns, it is quickest to hold every column in full.
_SMALL_WIDTH, _SMALL_ENTRIES = 64, 40_000
# A function feels the separation if its terms cancel along the probe to no less than this share.
_FELT = 1e-7


class Status(IntEnum):
    OK = 0
    ALIASED = 1
    SEPARATED = 2
    REFERENCE = 3
    ABSORBED = 4  # An intercept that the first absorbed factor carries.
    ABSENT = 5  # A column of a stack that the group would not have alone.


def design_of(
    encoding: Encoding,
    part: int,
    rows: int = _MANY_ROWS,
    *,
    sum_coded: bool = False,
    stacked: bool = False,
) -> Design:
    width = encoding.width(part)
    expand = stacked or (width <= _SMALL_WIDTH and rows * width <= _SMALL_ENTRIES)
    form = tuple((item.is_factor, item.size) for item in encoding.learnt)
    # Laying out a small model takes a tenth of its fit, and such fits come in thousands.
    known = _small_designs(encoding.parts[part], form, encoding.lead) if expand else {}
    if sum_coded not in known:
        terms, sizes = encoding.design_terms(part, sum_coded=sum_coded), encoding.sizes
        absorbed = [encoding.slots[i] for i in encoding.parts[part].absorbed]
        if encoding.lead is not None:
            layout = Layout(terms, sizes, [encoding.slots[encoding.lead]], sheet_cells=0)
        else:
            layout = lay_out(terms, sizes, absorbed, expand=expand)
        known[sum_coded] = Design(layout)
    return known[sum_coded]


@lru_cache(maxsize=64)
def _small_designs(*form: Hashable) -> dict[bool, Design]:
    return {}


def owned_columns(design: Design, totals: Sequence[LevelTotals], groups: int) -> Array:
    """The columns that each group would have alone. Its reference is the first level it has."""
    owned = np.ones((groups, design.layout.width), bool)
    for term in design.layout.terms:
        mask = np.ones((groups, 1), bool)
        for factor, coding in zip(term.factors, term.codings, strict=True):
            seen = totals[factor].exposure > 0
            own = seen if coding == "full" else (seen & (seen.cumsum(axis=1) > 1))[:, 1:]
            mask = (own[:, :, None] & mask[:, None, :]).reshape(groups, -1)
        owned[:, term.columns] = mask
    return owned


@dataclass(frozen=True, eq=False)
class Estimates:
    """Vectors here run over all columns of all parts. `extra` holds more numbers for `glance`.

    Linear functions are of the `coefficients` as they were fitted, with far numbers centred.
    `values`, `std_errors` and `status` are of the coefficients that the formula names.
    """

    spec: Spec
    encoding: Encoding
    solution: Solution
    covariance: Covariance
    statistics: Statistics
    level_totals: Sequence[LevelTotals]
    dropped: Mapping[str, int] = field(default_factory=dict)
    extra: Mapping[str, float] = field(default_factory=dict)
    # Kept for a loaded fit's table.
    curve_values: Mapping[int, Array] = field(default_factory=dict)

    per_group = ("encoding", "solution", "covariance", "statistics", "level_totals")

    @property
    def groups(self) -> tuple[int, ...]:
        """The shape of the group axis."""
        return np.shape(self.statistics.nobs)

    @cached_property
    def names(self) -> list[tuple[int, Coefficient]]:
        """Every column of every part, with the part's number."""
        parts = range(len(self.encoding.parts))
        return [(k, name) for k in parts for name in self.encoding.coefficients(k)]

    @cached_property
    def labels(self) -> list[str]:
        """Names that are unique over the parts: those of the zero part start with `zero_`."""
        parts = self.spec.family.parts
        return [f"{parts[k]}_{name.name}" if k else name.name for k, name in self.names]

    @cached_property
    def status(self) -> Array:
        parts = []
        for own in self.solution.predictors:
            status = np.where(own.aliased, Status.ALIASED, own.separated * Status.SEPARATED)
            if self.encoding.parts[0].absorbed:
                status[0] = Status.ABSORBED
            if self.groups:
                status[~owned_columns(own.design, self.level_totals, len(status))] = Status.ABSENT
            parts.append(status)
        status = np.concatenate(parts, axis=-1)
        if self.uncentring is not None:
            is_reached = abs(self.uncentring) @ (status == Status.SEPARATED) > 0
            status[is_reached & (status == Status.OK)] = Status.SEPARATED
        return status

    @cached_property
    def is_listed(self) -> Array:
        """What `tidy` shows: no columns of theta, curves, random effects or new levels."""
        part = self.encoding.parts[0]
        if not part.shrunk:
            return np.array([self.spec.family.parts[k] != "theta" for k, _ in self.names], bool)
        if self.spec.penalty:
            return np.array([SPARE not in (name.level or "") for _, name in self.names])
        return np.array([name.term not in part.shrunk for _, name in self.names], bool)

    @cached_property
    def uncentring(self) -> "scipy.sparse.csr_array | None":
        if (matrix := uncentring(self.encoding)) is None:
            return None
        # An aliased column is left out, so it adds nothing to its margins.
        is_aliased = np.concatenate([p.aliased for p in self.solution.predictors])
        diagonal = scipy.sparse.diags_array
        return (matrix @ diagonal(~is_aliased * 1.0) + diagonal(is_aliased * 1.0)).tocsr()

    def as_fitted(self, rows: Array) -> Array:
        """Linear functions of the formula's coefficients as functions of the fitted ones."""
        return rows if self.uncentring is None else np.asarray(rows @ self.uncentring)

    @cached_property
    def values(self) -> Array:
        fitted = self.coefficients
        return fitted if self.uncentring is None else np.asarray(self.uncentring @ fitted)

    def centring_reaches(self, columns: Array) -> bool:
        """Whether leaving out the marked columns would make the centres part of the model."""
        matrix = self.uncentring
        return matrix is not None and bool(matrix[columns][:, ~columns].count_nonzero())

    @cached_property
    def coefficients(self) -> Array:
        own = [p.coefficients[..., : p.design.layout.width] for p in self.solution.predictors]
        return np.concatenate(own, axis=-1)

    @cached_property
    def std_errors(self) -> Array:
        variances = np.zeros(self.coefficients.shape)
        variances[..., self.free] = self.covariance.variances()
        if self.uncentring is not None or any(p.design.derived for p in self.solution.predictors):
            rows = self.to_solver(self.as_fitted(np.eye(len(variances))[self.is_listed]))
            variances[self.is_listed] = self.covariance.variances(rows)
        is_known = (self.status == Status.OK) & self.covariance.vcov.has_errors
        errors: Array = np.sqrt(np.where(is_known, variances, np.nan))
        return errors

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(p.design.layout.width for p in self.solution.predictors)])

    @property
    def free(self) -> Array:
        pairs = zip(self.solution.predictors, self._starts, strict=False)
        return np.concatenate([predictor.free + start for predictor, start in pairs])

    def _by_part(self, rows: Array) -> list[tuple[Predictor, Array]]:
        parts = np.split(rows, self._starts[1:-1], axis=-1)
        return list(zip(self.solution.predictors, parts, strict=True))

    def to_solver(self, rows: Array) -> Array:
        """Linear functions of the coefficients as functions of the free solver columns."""
        parts = [p.design.to_solver_rows(own)[..., p.free] for p, own in self._by_part(rows)]
        return np.concatenate(parts, axis=-1)

    def estimable(self, rows: Array) -> Array:
        """Whether the data determine each linear function. Aliased columns count as left out."""
        is_left_out = (self.status == Status.ALIASED) | (self.status == Status.ABSORBED)
        result = np.asarray(~((rows != 0) & is_left_out[..., None, :]).any(axis=-1))
        for predictor, own in self._by_part(rows):
            touched = ((own != 0) & predictor.separated[..., None, :]).any(axis=-1)
            if predictor.limit_probe is not None:
                probe = predictor.limit_probe.vector[..., None, : own.shape[-1]]
                touched &= np.abs(np.vecdot(own, probe)) > _FELT * np.vecdot(abs(own), abs(probe))
            result &= ~touched
        return result

    @property
    def degrees(self) -> PerGroup:
        """The degrees of freedom of the default reference distribution: infinite for z."""
        if (own := self.covariance.degrees(self.solution.edf)) is not None:
            return own
        return np.inf if self.spec.family.has_likelihood else self.statistics.df_residual

    @property
    def has_own_degrees(self) -> bool:
        """Whether the errors, and not the family, set the degrees of freedom."""
        return self.covariance.degrees(self.solution.edf) is not None

    @cached_property
    def reported(self) -> Statistics:
        """Under a design there is no likelihood, and the weights count as averaging 1."""
        found, unit = self.statistics, self.spec.mean_weight
        if not self.covariance.vcov.is_design:
            return found
        scaled = "deviance", "null_deviance", "pearson_chi2", "dispersion"
        unknown = "log_lik", "log_lik_kernel", "aic", "bic", "theta_std_error"
        found = found._replace(**{name: getattr(found, name) / unit for name in scaled})
        if self.spec.family.has_likelihood:
            found = found._replace(scaled_deviance=found.deviance)
        else:
            found = found._replace(scale=found.scale / np.sqrt(unit))
        return found._replace(**dict.fromkeys(unknown, np.float64(np.nan)))

    def alone(self, at: int) -> "Estimates":
        """One group of a stack, as the fit that it would have had by itself."""
        own, is_owned = taken(self, at), self.status[at] != Status.ABSENT
        totals = [levels.take(np.flatnonzero(levels.exposure)) for levels in own.level_totals]
        levels = (item.values for item in totals)
        learnt = [_among(i, next(levels)) if i.is_factor else i for i in own.encoding.learnt]
        encoding = replace(own.encoding, learnt=tuple(learnt))
        predictors = tuple(
            _narrowed(predictor, design_of(encoding, k, 1), columns)
            for k, (predictor, columns) in enumerate(own._by_part(is_owned))
        )
        active = np.concatenate(
            [p.free_part(np.ones(len(p.free), bool)) for p in own.solution.predictors]
        )
        information = own.solution.information[np.ix_(active, active)]
        return replace(
            own,
            encoding=encoding,
            solution=replace(own.solution, predictors=predictors, information=information),
            covariance=own.covariance.among(active),
            level_totals=totals,
        )


def _among(item: Learnt, levels: pl.Series) -> Learnt:
    earlier = np.count_nonzero(item.positions(levels) <= item.moved_from) if item.moved_from else 1
    return replace(item, levels=levels, moved_from=int(earlier) - 1)


def _narrowed(predictor: Predictor, design: Design, columns: Array) -> Predictor:
    def narrow(ray: Ray | None) -> Ray | None:
        return ray._replace(vector=ray.vector[columns]) if ray and ray.vector.any() else None

    assert predictor.active is not None
    return Predictor(
        design=design,
        free=np.flatnonzero(predictor.active[columns]),
        coefficients=predictor.coefficients[columns],
        rank=predictor.rank,
        aliased=predictor.aliased[columns],
        separated=predictor.separated[columns],
        directions=tuple(filter(None, map(narrow, predictor.directions))),
        alias_probe=narrow(predictor.alias_probe),
        limit_probe=narrow(predictor.limit_probe),
    )
