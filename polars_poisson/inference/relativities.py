"""The whole model as a rating table: a base rate, and multipliers to look up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, even_slices, floats, joint_codes
from polars_poisson.core.blocks import Block
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError, check_per, listing, warn
from polars_poisson.core.levels import labels
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.reader import Batch
from polars_poisson.data.spec import Spec
from polars_poisson.data.stacks import FitData
from polars_poisson.data.totals import risk_and_events
from polars_poisson.formula.bases import Centred, NaturalSpline, Polynomial, Smooth
from polars_poisson.formula.compiler import from_years, is_date
from polars_poisson.formula.encoding import Learnt
from polars_poisson.inference import wald
from polars_poisson.inference.averaging import rows_at
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.settings import Axis, factor_axis
from polars_poisson.inference.shrunk import random_effects

BASE = "(Base rate)"
MAX_VALUES, MAX_ROWS = 20_000, 2_000_000
# exp() of more than this is no number to put in a table.
_MAX_LOG = 300
_ENTRIES = 2_000_000
_ROWS_PER_KEPT_VALUE = 5


class _Part(NamedTuple):
    """Some rows of the table. Their estimates are logs."""

    factor: str
    levels: Sequence[str | None] | pl.Series
    unit: str | None
    values: Array
    errors: Array
    totals: Array | None = None


def _refusal(why: str) -> FitError:
    return FitError(f"No table of relativities can express this model: {why}")


def _distinct(keys: Sequence[str], batch: Batch) -> tuple[list[Array], ...]:
    return tuple([np.unique(floats(batch.number(key)))[: MAX_VALUES + 1]] for key in keys)


def _values_of(items: Sequence[Learnt], data: Dataset) -> list[Array]:
    """The distinct values of each, from one pass."""
    kernel = partial(_distinct, [item.variable.source.text for item in items])
    found = kernel(data.cells) if data.cells else data.passes.fold(kernel)
    return [np.unique(np.concatenate(parts)) for parts in found]


def _spans_whole_numbers(values: Array) -> bool:
    return bool(not (values % 1).any() and values[-1] - values[0] < MAX_VALUES)


def with_curve_values(estimates: Estimates, data: Dataset) -> Estimates:
    """With what a table needs of the rows, unless that would give single rows away."""
    learnt, kept = enumerate(estimates.encoding.learnt), {}
    curves = {k: item for k, item in learnt if item.variable.kind in ("poly", "ns", "s")}
    if not curves:
        return estimates
    for position, values in zip(curves, _values_of(list(curves.values()), data), strict=True):
        if _spans_whole_numbers(values):
            kept[position] = values[[0, -1]]
        elif len(values) <= min(MAX_VALUES, data.totals.nobs / _ROWS_PER_KEPT_VALUE):
            kept[position] = values
    return replace(estimates, curve_values=kept)


def _curve_values(estimates: Estimates, data: FitData | None, position: int) -> Array:
    """Those of the fitted rows, and any whole numbers between them if all are whole."""
    item = estimates.encoding.learnt[position]
    name, key, basis = item.variable.name, item.variable.source.text, item.basis
    if isinstance(data, Dataset):
        (values,) = _values_of([item], data)
    elif position in estimates.curve_values:
        values = estimates.curve_values[position]
    elif isinstance(basis, NaturalSpline | Smooth) and _spans_whole_numbers(basis.knots[[0, -1]]):
        values = basis.knots[[0, -1]]
    else:
        raise FitError(
            f"A table of {name} needs the values of {key}, and this loaded fit does not hold "
            "them. Make the table before saving."
        )
    if _spans_whole_numbers(values):
        return np.arange(values[0], values[-1] + 1)
    if len(values) > MAX_VALUES:
        raise _refusal(
            f"{name} has over {MAX_VALUES:,} values. Round {key}, or band it with cut()."
        )
    return values


def _unit(item: Learnt, spec: Spec) -> str:
    if item.variable.kind == "number" and is_date(
        spec.types.get(item.variable.source.value, pl.Null())
    ):
        return f"(1970 + days from 1970-01-01 to {item.variable.name} / 365.25)"
    if item.variable.kind != "scale":
        return item.variable.name
    assert isinstance(item.basis, Polynomial)
    centre, spread = item.basis.centres[0], math.sqrt(item.basis.norms[1])
    return f"({item.variable.source.text} - {centre:.13g}) / {spread:.13g}"


def _axis(estimates: Estimates, data: FitData | None, position: int) -> Axis:
    """A number that is not looked up has one value, 1, and no name."""
    item, slot = estimates.encoding.learnt[position], estimates.encoding.slots[position]
    if item.is_factor:
        axis = factor_axis(estimates, position)
        return replace(
            axis, values=axis.values.gather(item.own_order), codes={slot: item.own_order}
        )
    if item.scores is not None and item.levels is not None:
        return Axis(item.variable.name, item.levels, [position], {}, {slot: item.scores})
    if item.variable.kind in ("number", "scale"):
        return Axis("", pl.Series([""]), [position], {}, {slot: np.ones(1)})
    values, source = _curve_values(estimates, data, position), item.variable.source
    assert item.basis
    dtype = estimates.spec.types.get(source.value if source.kind == "name" else "", pl.Float64())
    shown = (
        from_years(values, dtype)
        if is_date(dtype)
        else pl.Series(values).cast(dtype if dtype.is_float() else pl.Float64)
    )
    name = source.value if source.kind == "name" else source.text
    return Axis(name, labels(shown), [position], {}, dict(enumerate(item.basis(values), slot)))


def _cell_totals(slots: Sequence[int], sizes: Sequence[int], block: Block) -> Array:
    scatter = Scatter(joint_codes([block.codes[slot] for slot in slots], sizes), math.prod(sizes))
    return np.array([scatter(amount) for amount in risk_and_events(block)])


def _totals(
    estimates: Estimates, data: FitData | None, axes: Sequence[Axis], settings: Array
) -> Array | None:
    """The exposure and events of each combination of factors."""
    if not all(axis.codes for axis in axes) or (len(axes) > 1 and data is None):
        return None
    slots = [min(axis.codes) for axis in axes]
    codes = [axis.codes[slot][at] for axis, slot, at in zip(axes, slots, settings.T, strict=True)]
    if data is None or len(axes) == 1:
        own = estimates.level_totals[slots[0]]
        return np.array([own.exposure, own.events])[:, codes[0]]
    sizes = [estimates.encoding.sizes[slot] for slot in slots]
    return data.source().reduce(partial(_cell_totals, slots, sizes))[:, joint_codes(codes, sizes)]


def _estimated(estimates: Estimates, rows: Array) -> tuple[Array, Array]:
    """An aliased column is left out of the model, and so adds nothing."""
    rows = rows * ~np.isin(estimates.status, (Status.ALIASED, Status.ABSORBED))
    values, errors = wald.combinations(estimates, rows)
    return values, np.where(rows.any(axis=1), errors, np.nan)


def _of_term(estimates: Estimates, data: FitData | None, index: int, base: Array) -> _Part:
    """The reference of a main effect has the relativity 1, and anything more goes to `base`."""
    encoding, term = estimates.encoding, estimates.encoding.parts[0].terms[index]
    axes, is_own = (
        [_axis(estimates, data, i) for i in term],
        np.isin(np.arange(len(base)), encoding.columns(index)),
    )
    if math.prod(map(len, axes)) > MAX_ROWS:
        raise _refusal(f"{encoding.term_name(0, index)} has over {MAX_ROWS:,} combinations.")
    settings, reference = (
        np.indices(list(map(len, axes))).reshape(len(axes), -1).T,
        np.zeros(len(base)),
    )
    if len(term) == 1 and axes[0].codes and index not in encoding.parts[0].shrunk:
        reference = rows_at(estimates, [], settings[:1, :0])[0] * is_own
        base += reference
    parts = []
    for some in even_slices(len(settings), _ENTRIES // len(base)):
        rows = rows_at(estimates, axes, settings[some]) * is_own - reference
        parts.append(
            (*_estimated(estimates, rows), rows[:, estimates.status == Status.ALIASED].any(axis=1))
        )
    values, errors, is_aliased = map(np.concatenate, zip(*parts, strict=True))
    totals = _totals(estimates, data, axes, settings)
    if len(term) > 1 and is_aliased.any() and all(axis.codes for axis in axes):
        values[is_aliased if totals is None else totals[0] == 0] = np.nan
    named = [(axis, at) for axis, at in zip(axes, settings.T, strict=True) if axis.name]
    units = [
        _unit(encoding.learnt[axis.positions[0]], estimates.spec) for axis in axes if not axis.name
    ]
    if not named:
        return _Part(encoding.term_name(0, index), [None], " * ".join(units), values, errors)
    keys = pl.DataFrame(
        [axis.values.gather(at).alias(str(k)) for k, (axis, at) in enumerate(named)]
    )
    levels = keys.select(pl.concat_str(pl.all(), separator=":")).to_series()
    return _Part(
        ":".join(axis.name for axis, _ in named),
        levels,
        " * ".join(units) or None,
        values,
        errors,
        totals,
    )


def _of_effects(estimates: Estimates) -> Iterator[tuple[_Part, float]]:
    """Of the absorbed and random factors, each with what it adds to the log base rate."""
    encoding, count = estimates.encoding, estimates.solution.count
    for position, effects in zip(
        encoding.parts[0].absorbed, count.design.layout.effects, strict=False
    ):
        item, totals = encoding.learnt[position], estimates.level_totals[encoding.slots[position]]
        values, order = (
            np.where(totals.events > 0, count.coefficients[effects], np.nan),
            item.own_order,
        )
        first, amounts = (
            values[np.isfinite(values).argmax()],
            np.array([totals.exposure, totals.events]),
        )
        yield (
            _Part(
                item.variable.name,
                totals.values.gather(order),
                None,
                values[order] - first,
                values * np.nan,
                amounts[:, order],
            ),
            first,
        )
    for (name,), own in (
        random_effects(estimates, 0.95).partition_by("factor", as_dict=True)
        if encoding.random
        else {}
    ).items():
        values, errors, *sums = (
            own.select("estimate", "std_error", "exposure", "events").to_numpy().T
        )
        yield _Part(name, own["level"], None, values, errors, np.array(sums)), 0.0


def _zero_share(estimates: Estimates) -> float:
    """The log of what a constant zero part leaves of the rate."""
    family, parts = estimates.spec.family, estimates.encoding.parts
    if not family.is_proportional or any(part.terms for part in parts[1:]):
        raise _refusal(
            f"the mean of family={family.name!r} is no product of its terms here. Use predict() on "
            "the combinations that you need."
        )
    etas = [np.zeros(1), *(own.coefficients for own in estimates.solution.predictors[1:])]
    return float(np.log(estimates.solution.family.mean(etas, None)[0]))


def relativities(
    estimates: Estimates, data: FitData | None, per: float, conf_level: float
) -> pl.DataFrame:
    check_per(per)
    spec, part, shift = estimates.spec, estimates.encoding.parts[0], _zero_share(estimates)
    base = np.eye(1, len(estimates.names))[0] * part.intercept
    terms = (k for k, term in enumerate(part.terms) if term[0] not in estimates.encoding.random)
    parts, effects = (
        [_of_term(estimates, data, index, base) for index in terms],
        list(_of_effects(estimates)),
    )
    parts += [own for own, _ in effects]
    for offset in spec.formula.offsets if "exposure" in spec.measures or not spec.has_rate else ():
        parts.append(
            _Part(f"offset({offset.text})", [None], offset.text, np.ones(1), np.full(1, np.nan))
        )
    value, error = _estimated(estimates, base[None])
    value += (
        shift + sum(first for _, first in effects) + (estimates.values[0] if part.absorbed else 0)
    )
    if np.isnan(value).any():
        warn("The base rate is null: a reference level has no estimate. Pass reference='largest'.")
    error *= np.nan if part.absorbed or spec.family.has_components else 1
    parts.insert(0, _Part(BASE, [None], None, value + np.log(per), error))
    if any((abs(own.values) > _MAX_LOG).any() for own in parts):
        far = [
            own.variable.name for own in estimates.encoding.learnt if isinstance(own.basis, Centred)
        ]
        raise _refusal(
            "a multiplier overflows. Centre the numbers that are far from 0, as in "
            f"I({far[0] if far else 'year'} - 2020)."
        )
    if (aliased := np.flatnonzero(estimates.status == Status.ALIASED)).size:
        names = listing(estimates.labels[k] for k in aliased)
        warn(f"{names} is aliased, so the table holds only for rows that are like the fitted ones.")
    if any(np.isnan(own.values).any() for own in parts):
        warn("Some relativities are null: they have no events, or no rows, to be estimated from.")
    return pl.concat(_frame(estimates, own, conf_level) for own in parts)


def _frame(estimates: Estimates, part: _Part, conf_level: float) -> pl.DataFrame:
    found = wald.wald_columns(
        part.values, part.errors, estimates.degrees, conf_level, exponentiate=True
    )
    count = len(part.values)
    exposure, events = np.full((2, count), np.nan) if part.totals is None else part.totals
    return output(
        factor=pl.repeat(part.factor, count, eager=True),
        level=part.levels,
        exposure=exposure * (1 if estimates.spec.has_rate else np.nan),
        events=events,
        relativity=found.estimate,
        conf_low=found.conf_low,
        conf_high=found.conf_high,
        unit=pl.repeat(part.unit, count, dtype=pl.String, eager=True),
    )
