"""`tidy`, `glance` and `absorbed`: a row per coefficient, per fit and per absorbed level."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import GLANCE, flattened, output, with_keys
from polars_poisson.core.errors import FitError, check_choice, check_conf_level, check_per
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.formula.encoding import Coefficient, Encoding
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.profile import profile_limits
from polars_poisson.inference.wald import Wald, wald_columns
from polars_poisson.model.messages import messages
from polars_poisson.model.model import Model

_STATUS = pl.Series("status", [status.name.lower() for status in Status])
Name = tuple[int, Coefficient]


@dataclass(frozen=True)
class TidyOptions:
    conf_level: float = 0.95
    exponentiate: bool = False
    conf_method: str = "wald"
    dist: str | None = None
    include_reference: bool = False
    per: float = 1

    def __post_init__(self) -> None:
        check_conf_level(self.conf_level)
        check_choice("conf_method", self.conf_method, ("wald", "profile"))
        check_choice("dist", self.dist, (None, "z", "t"))
        check_per(self.per)

    def degrees(self, default: PerGroup, df_residual: PerGroup) -> PerGroup:
        if self.dist == "z":
            return np.inf
        return df_residual if self.dist == "t" and np.isinf(default).all() else default

    def shifts(self, encoding: Encoding, names: Sequence[tuple[int, Coefficient]]) -> Array:
        """`per` moves the intercept or, without one, the levels that stand in for it."""
        part, base = encoding.parts[0], -1
        if self.per != 1 and not part.intercept:
            full = zip(part.terms, encoding.codings[0], strict=True)
            spans = [
                all(encoding.learnt[i].is_factor for i in t) and set(c) == {"full"} for t, c in full
            ]
            base = spans.index(True) if any(spans) else base
        shifts: Array = np.log(self.per) * np.array(
            [(k, name.term) == (0, base) for k, name in names]
        )
        return shifts


def _labels(parts: Sequence[str], names: Sequence[Name]) -> list[pl.Series]:
    columns: dict[str, Sequence[str | None]] = {
        **({"component": [parts[part] for part, _ in names]} if "zero" in parts else {}),
        "term": [name.name for _, name in names],
        "variable": [name.variable for _, name in names],
        "level": [name.level for _, name in names],
    }
    return [pl.Series(name, values, pl.String) for name, values in columns.items()]


def _with_references(estimates: Estimates) -> tuple[list[Name], Array, Array]:
    """Names with a row for the reference of each main effect, their columns, and their status.

    A group that lacks the shared reference has the first level that it does have in its place.
    """
    encoding, names, columns, status = estimates.encoding, list[Name](), [], []
    order: list[int] = []
    for column, (part, name) in enumerate(estimates.names):
        term = encoding.parts[part].terms[name.term] if name.term >= 0 else ()
        own = estimates.status[..., column]
        is_main = len(term) == 1 and (item := encoding.learnt[term[0]]).is_factor
        if is_main and encoding.codings[part][name.term] != ("full",):
            first = (estimates.level_totals[encoding.slots[term[0]]].exposure > 0).argmax(axis=-1)
            if name.level == item.labels[1]:
                level, place, start = item.labels[0], 0, len(names)
                order += (start + item.shown_order).tolist()
                names.append((part, name._replace(name=f"{name.variable}[{level}]", level=level)))
                columns.append(column)
                status.append(np.where(first == 0, Status.REFERENCE, Status.ABSENT))
            place += 1
            own = np.where(first == place, Status.REFERENCE, own)
        else:
            order.append(len(names))
        names.append((part, name))
        columns.append(column)
        status.append(own)
    return [names[k] for k in order], np.array(columns)[order], np.stack(status, -1)[..., order]


def _tidy(estimates: Estimates, data: FitData | None, options: TidyOptions) -> pl.DataFrame:
    names, status = estimates.names, estimates.status
    shifts = options.shifts(estimates.encoding, names)
    values = np.where(status == Status.OK, estimates.values + shifts, np.nan)
    degrees = along_rows(options.degrees(estimates.degrees, estimates.statistics.df_residual))
    found = wald_columns(
        values, estimates.std_errors, degrees, options.conf_level, exponentiate=options.exponentiate
    )
    if options.conf_method == "profile":
        assert isinstance(data, Dataset)
        limits = profile_limits(estimates, data, options.conf_level).T + shifts
        low, high = np.exp(limits) if options.exponentiate else limits
        found = found._replace(conf_low=low, conf_high=high)
    is_listed = estimates.is_listed
    if options.include_reference and names:
        names, columns, status = _with_references(estimates)
        is_listed = is_listed[columns]
        is_reference = status == Status.REFERENCE
        found = Wald(*(np.where(is_reference, np.nan, own[..., columns]) for own in found))
        found.estimate[is_reference] = options.exponentiate
    shown = (status < Status.ABSORBED) & is_listed
    labels, words = _labels(estimates.spec.family.parts, names), _STATUS[status[shown]]
    return flattened(labels, shown, found._asdict(), words)


def tidy(model: Model, options: TidyOptions) -> pl.DataFrame:
    if options.per != 1:
        model.spec.require_rate()
    if not model.fitted:
        nothing = output(**dict.fromkeys(Wald._fields, np.zeros(0)), status=[])
        return with_keys(
            model.keys.clear(), pl.DataFrame(_labels(model.spec.family.parts, [])).hstack(nothing)
        )
    if options.conf_method == "wald":
        return model.table(partial(_tidy, options=options), batched=True)
    model.rows_for("A profile")
    with single_threaded_blas():
        return model.table(partial(_tidy, options=options), rows=True)


def _glance(estimates: Estimates) -> dict[str, PerGroup]:
    covariance = estimates.covariance
    found = {name: own for name, own in estimates.reported._asdict().items() if name in GLANCE}
    return found | {
        "converged": estimates.statistics.converged != 0,
        "family": estimates.spec.family.name,
        "vcov": covariance.vcov.label,
        "n_clusters": covariance.n_clusters,
        "df_errors": np.where(np.isinf(estimates.degrees), np.nan, estimates.degrees),
        "message": messages(estimates),
    }


def _with_fractional_df(model: Model, frame: pl.DataFrame, df: ArrayLike) -> pl.DataFrame:
    if not (model.spec.formula.has_smooths or model.spec.penalty):
        return frame
    return frame.with_columns(pl.Series("df_residual", np.asarray(df, float), nan_to_null=True))


def glance(model: Model) -> pl.DataFrame:
    """A group that failed has only its family and message."""
    if not model.by:
        row = dict.fromkeys(GLANCE) | _glance(model.estimates) | dict(model.estimates.extra)
        frame = output(**{name: np.asarray(value).item() for name, value in row.items()})
        return _with_fractional_df(model, frame, [model.estimates.statistics.df_residual])
    failed = {"converged": False, "family": model.spec.family.name, "vcov": None, "message": None}
    columns = {name: np.full(model.keys.height, failed.get(name, np.nan)) for name in GLANCE}
    columns["message"][list(model.failures)] = list(model.failures.values())
    for members, estimates in model.fitted:
        for name, values in _glance(estimates).items():
            columns[name][members] = values
    texts = {
        name: pl.Series(columns[name].tolist(), dtype=pl.String)
        for name in ("family", "vcov", "message")
    }
    frame = _with_fractional_df(model, output(**columns | texts), columns["df_residual"])
    return with_keys(model.keys, frame)


def absorbed_effects(estimates: Estimates) -> pl.DataFrame:
    encoding, count = estimates.encoding, estimates.solution.count
    if not encoding.parts[0].absorbed:
        raise FitError("The model has no absorbed factors. They go after '|', as in y ~ x | firm.")
    frames, constant = [], estimates.values[0]
    for position, part in zip(encoding.parts[0].absorbed, count.design.layout.effects, strict=True):
        item, totals = encoding.learnt[position], estimates.level_totals[encoding.slots[position]]
        frames.append(
            output(
                factor=pl.repeat(item.variable.name, item.size, eager=True),
                level=item.levels,
                estimate=np.where(totals.events > 0, count.coefficients[part] + constant, np.nan),
                exposure=totals.exposure * (1 if estimates.spec.has_rate else np.nan),
                events=totals.events,
                status=pl.Series(["separated", "ok"]).gather((totals.events > 0).astype(int)),
            )[item.shown_order]
        )
        constant = 0.0
    return pl.concat(frames)
