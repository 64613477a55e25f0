"""Answers in the user's terms: rates by level or along a number, their ratios and differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import flattened, refuse_overwrite
from polars_poisson.core.errors import FitError, UsageError, check_choice, check_per, warn
from polars_poisson.core.group_axis import along_rows
from polars_poisson.data.stacks import FitData
from polars_poisson.inference import wald
from polars_poisson.inference.averaging import is_determined, log_rates, modifiers
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.joint import joint_covariance
from polars_poisson.inference.settings import (
    Axis,
    Column,
    Value,
    Values,
    as_list,
    column_named,
    factor_axis,
    factor_named,
    number_axis,
    places_of,
)


def _axis(
    estimates: Estimates,
    data: FitData | None,
    name: str,
    at: Values | None,
    versus: Value | None = None,
    *,
    compares: bool = False,
) -> tuple[Axis, Array]:
    """And the places of the values to show. To compare numbers, `versus` is the last value."""
    position = factor_named(estimates, name)
    given = [*as_list(() if at is None else at), *([] if versus is None else [versus])]
    if position is not None:
        item = estimates.encoding.learnt[position]
        is_banded = item.variable.source.value == "cut" and item.variable.name != name
        if not (is_banded and given and not any(isinstance(own, str) for own in given)):
            axis = factor_axis(estimates, position)
            return axis, item.shown_order if at is None else places_of(axis, at)
    name, values = column_named(estimates, name), as_list(() if at is None else at)
    if at is None or (compares and versus is None):
        column = Column(estimates, data, name)
        values = column.grid() if at is None else values
        versus = column.median() if compares and versus is None else versus
    if not values:
        raise UsageError("at= needs one or more values.")
    last = [versus] if compares and versus is not None else []
    return number_axis(estimates, data, name, [*values, *last]), np.arange(len(values))


def _warn_of_gaps(values: Array, axis: Axis) -> None:
    if np.isnan(values).any():
        warn(f"Some rates by {axis.name!r} are null: the data do not determine them for every row.")


def _seen(estimates: Estimates, axis: Axis) -> Array:
    return np.ones((*estimates.groups, len(axis)), bool) if axis.seen is None else axis.seen


def adjusted_rates(
    estimates: Estimates,
    data: FitData | None,
    factor: str,
    per: float,
    conf_level: float,
    at: Values | None = None,
) -> pl.DataFrame:
    check_per(per)
    estimates.spec.require_rate()
    axis, places = _axis(estimates, data, factor, at)
    found, shown = log_rates(estimates, data, [axis]), _seen(estimates, axis)[..., places]
    values = found.values[..., places]
    _warn_of_gaps(values[shown], axis)
    variances = joint_covariance(estimates, data, *found[1:]).variances(places, places, (1, 0))
    errors = wald.std_errors(estimates, variances, shown & np.isfinite(values))
    rates = wald.wald_columns(
        values + np.log(per), errors, along_rows(estimates.degrees), conf_level, exponentiate=True
    )
    numbers = {"rate": rates.estimate, "std_error": rates.estimate * errors}
    numbers |= {"conf_low": rates.conf_low, "conf_high": rates.conf_high}
    refuse_overwrite([axis.name], numbers, "Rename it first.")
    return flattened([axis.values.gather(places).alias(axis.name)], shown, numbers)


class _Pairs(NamedTuple):
    """Settings to compare, as places among all of them, and which of those each group has."""

    axes: list[Axis]
    top: Array
    bottom: Array
    shown: Array
    labels: list[pl.Series]


@dataclass(frozen=True)
class Comparison:
    factor: str
    within: str | None = None
    pairs: str = "reference"
    conf_level: float = 0.95
    at: Values | None = None
    versus: Value | None = None

    def __post_init__(self) -> None:
        check_choice("pairs", self.pairs, ("reference", "all"))
        if self.pairs == "all" and self.versus is not None:
            raise UsageError(
                "pairs='all' compares each value with every other, so it takes no versus=."
            )
        if self.at is not None:  # It is read once for each group.
            object.__setattr__(self, "at", as_list(self.at))

    def _pairs(self, estimates: Estimates, data: FitData | None) -> _Pairs:
        is_all = self.pairs == "all"
        axis, places = _axis(
            estimates, data, self.factor, self.at, self.versus, compares=not is_all
        )
        seen, is_base = _seen(estimates, axis), np.ones(len(axis), bool)
        if is_all:
            versus, level = (
                (np.sort(places) if self.at is None else places)[own]
                for own in np.triu_indices(len(places), 1)
            )
        else:
            bases = np.array(len(axis) - 1)
            if axis.seen is not None:  # A group's own reference is the first level that it has.
                bases = (
                    seen.argmax(axis=-1) if self.versus is None else places_of(axis, self.versus)[0]
                )
            is_base = np.arange(len(axis)) == along_rows(bases)
            versus, level = (
                own.ravel() for own in np.meshgrid(np.unique(bases), places, indexing="ij")
            )
            versus, level = versus[versus != level], level[versus != level]
        shown = seen[..., level] & seen[..., versus] & is_base[..., versus]
        labels = [
            axis.values.gather(level).alias("level"),
            axis.values.gather(versus).alias("versus"),
        ]
        if self.within is None:
            return _Pairs([axis], level, versus, shown, labels)
        outer, strata = _axis(estimates, data, self.within, None)
        if set(outer.positions) & set(axis.positions):
            raise UsageError("within= must name another factor.")
        strata, each = strata.repeat(len(level)), np.tile(np.arange(len(level)), len(strata))
        labels = [
            outer.values.gather(strata).alias(outer.name),
            *(own.gather(each) for own in labels),
        ]
        shown, starts = shown[..., each] & _seen(estimates, outer)[..., strata], strata * len(axis)
        return _Pairs([outer, axis], starts + level[each], starts + versus[each], shown, labels)

    def _frame(self, pairs: _Pairs, found: wald.Wald, names: Sequence[str]) -> pl.DataFrame:
        _warn_of_gaps(found.estimate[pairs.shown], pairs.axes[-1])
        taken = [*names, "level", "versus"]
        refuse_overwrite([axis.name for axis in pairs.axes[:-1]], taken, "Rename it first.")
        return flattened(pairs.labels, pairs.shown, {name: getattr(found, name) for name in names})

    def ratios(self, estimates: Estimates, data: FitData | None) -> pl.DataFrame:
        pairs = self._pairs(estimates, data)
        if modifiers(estimates, pairs.axes) == set():
            data = (
                None if is_determined(estimates) or estimates.encoding.parts[0].absorbed else data
            )
        elif data is None:
            raise FitError(
                f"The ratios of {self.factor!r} differ between rows, so they are averages over the "
                "data. These are not available for a loaded fit; use contrast()."
            )
        found = log_rates(estimates, data, pairs.axes)
        with np.errstate(invalid="ignore"):
            ratios = found.values[..., pairs.top] - found.values[..., pairs.bottom]
        ratios = np.where(np.isfinite(ratios), ratios, np.nan)
        variances = joint_covariance(estimates, data, *found[1:]).variances(
            pairs.top, pairs.bottom, (1, 1)
        )
        errors = wald.std_errors(
            estimates,
            np.where(ratios == 0, np.fmax(variances, 0), variances),
            pairs.shown & np.isfinite(ratios),
        )
        numbers = wald.wald_columns(
            ratios, errors, along_rows(estimates.degrees), self.conf_level, exponentiate=True
        )
        return self._frame(pairs, numbers, ("estimate", "conf_low", "conf_high", "p_value"))

    def differences(self, estimates: Estimates, data: FitData | None, per: float) -> pl.DataFrame:
        check_per(per)
        estimates.spec.require_rate()
        pairs = self._pairs(estimates, data)
        found = log_rates(estimates, data, pairs.axes)
        top, bottom = (per * np.exp(found.values[..., own]) for own in (pairs.top, pairs.bottom))
        variances = joint_covariance(estimates, data, *found[1:]).variances(
            pairs.top, pairs.bottom, (top, bottom)
        )
        errors = wald.std_errors(
            estimates,
            np.where(top == bottom, 0, variances),
            pairs.shown & np.isfinite(top - bottom),
        )
        numbers = wald.wald_columns(
            top - bottom, errors, along_rows(estimates.degrees), self.conf_level
        )
        return self._frame(
            pairs, numbers, ("estimate", "std_error", "conf_low", "conf_high", "p_value")
        )
