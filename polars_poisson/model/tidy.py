"""`tidy`, `glance` and `absorbed`: a row per coefficient, per fit and per absorbed level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import GLANCE, output
from polars_poisson.core.errors import FitError, check_choice, check_conf_level, check_per
from polars_poisson.data.dataset import Dataset
from polars_poisson.formula.encoding import Coefficient, Encoding
from polars_poisson.inference.estimates import COMPONENTS, Estimates
from polars_poisson.inference.profile import profile_limits
from polars_poisson.inference.wald import wald_columns
from polars_poisson.model.estimation import notes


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

    def degrees(self, default: Any, df_residual: Any) -> Any:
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


def coefficient_frame(
    names: Sequence[tuple[int, Coefficient]],
    numbers: dict[str, Array],
    status: Any,
    *,
    components: bool,
) -> pl.DataFrame:
    return output(
        **({"component": [COMPONENTS[part] for part, _ in names]} if components else {}),
        term=[name.name for _, name in names],
        variable=[name.variable for _, name in names],
        level=[name.level for _, name in names],
        **numbers,
        status=status,
    )


def _reference_rows(estimates: Estimates) -> list[tuple[int, tuple[int, Coefficient]]]:
    """The reference level of each main effect, and the row that it goes before."""
    encoding, found = estimates.encoding, {}
    for row, (part, name) in reversed(list(enumerate(estimates.names))):
        term = encoding.parts[part].terms[name.term] if name.term >= 0 else ()
        if (
            len(term) == 1
            and encoding.learnt[term[0]].is_factor
            and encoding.codings[part][name.term] != ("full",)
        ):
            level = encoding.learnt[term[0]].labels[0]
            found[part, name.term] = (
                row,
                (part, name._replace(name=f"{name.variable}[{level}]", level=level)),
            )
    return list(found.values())


def tidy(estimates: Estimates, dataset: Dataset | None, options: TidyOptions) -> pl.DataFrame:
    names, status = list(estimates.names), estimates.status.tolist()
    if options.per != 1:
        estimates.spec.require_rate()
    shifts = options.shifts(estimates.encoding, names)
    values = np.where(estimates.status == "ok", estimates.values + shifts, np.nan)
    degrees = options.degrees(estimates.degrees, estimates.statistics["df_residual"])
    numbers = wald_columns(
        values, estimates.std_errors, degrees, options.conf_level, exponentiate=options.exponentiate
    )
    if dataset is not None:
        limits = profile_limits(estimates, dataset, options.conf_level).T + shifts
        numbers["conf_low"], numbers["conf_high"] = (
            np.exp(limits) if options.exponentiate else limits
        )
    for row, name in _reference_rows(estimates) if options.include_reference else ():
        names.insert(row, name)
        status.insert(row, "reference")
        filling = {"estimate": float(options.exponentiate)}
        numbers = {
            key: np.insert(column, row, filling.get(key, np.nan)) for key, column in numbers.items()
        }
    frame = coefficient_frame(names, numbers, status, components=len(estimates.encoding.parts) > 1)
    return frame[1:] if status[:1] == ["absorbed"] else frame


def glance_values(estimates: Estimates) -> dict[str, Any]:
    message = " ".join(notes(estimates)) or None
    found = {
        **estimates.statistics,
        "family": estimates.spec.family,
        "vcov": estimates.covariance.label,
        "n_clusters": estimates.covariance.n_clusters,
        "message": message,
    }
    return {name: found.pop(name) for name in GLANCE} | found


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
            )
        )
        constant = 0.0
    return pl.concat(frames)
