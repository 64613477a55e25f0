"""Answers in the user's terms: rates by level, averaged over the data, and their ratios."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.core.columns import flattened, output, refuse_overwrite, with_keys
from polars_poisson.core.errors import (
    FitError,
    UsageError,
    check_choice,
    check_per,
    suggestion,
    warn,
)
from polars_poisson.core.group_axis import PerGroup, along_rows
from polars_poisson.data.stacks import FitData
from polars_poisson.data.totals import risk_and_events
from polars_poisson.formula.encoding import Learnt
from polars_poisson.inference import wald
from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.inference.shrunk import random_effects
from polars_poisson.inference.vanishing import Vanishing
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Solution, free_part


def _position(estimates: Estimates, name: str) -> int:
    """Where a factor stands among the variables. Its column must not enter in another way too."""
    encoding = estimates.encoding
    used = {i for part in encoding.parts for term in part.terms for i in term}
    used -= set(encoding.random)
    factors = {encoding.variables[i].name: i for i in sorted(used) if encoding.learnt[i].is_factor}
    by_column = {encoding.variables[i].columns[0]: i for i in factors.values()}
    if not isinstance(name, str):
        raise UsageError(f"Expected the name of one factor, not {name!r:.80}.")
    if (found := factors.get(name, by_column.get(name))) is None:
        if name in (encoding.variables[i].name for i in encoding.random):
            raise FitError(f"{name!r} is a random factor. Its levels are in random_effects().")
        raise FitError(
            f"{name!r} is not a factor among the model's terms. {suggestion(name, factors)}"
        )
    columns = set(encoding.variables[found].columns)
    for i, other in enumerate(encoding.variables):
        if i != found and columns & set(other.columns) and other.effect != "random":
            raise FitError(
                f"{name!r} cannot be set alone: {other.name!r} is made from the same column."
            )
    return found


def _is_additive(estimates: Estimates, positions: Sequence[int]) -> bool:
    """Whether these factors multiply every row's rate by the same amount."""
    terms = (set(term) for term in estimates.encoding.parts[0].terms)
    apart = all(term <= set(positions) or not term & set(positions) for term in terms)
    return apart and len(estimates.encoding.parts) == 1


def _set_levels(block: Block, slots: Sequence[int], levels: Array) -> Block:
    codes = list(block.codes)
    for slot, level in zip(slots, levels, strict=True):
        codes[slot] = np.broadcast_to(level, block.y.shape)
    return replace(block, codes=tuple(codes), columns=None)


class _Counterfactual(NamedTuple):
    """Per setting, the expected events if all rows had it, and their gradient."""

    events: Array
    gradients: Array
    exposure: PerGroup


class _LogRates(NamedTuple):
    values: Array
    gradients: Array


def _counterfactual(
    solution: Solution,
    slots: Sequence[int],
    settings: Array,
    vanishing: Vanishing | None,
    block: Block,
) -> _Counterfactual:
    events, gradients = [], []
    for levels in settings:
        products = [
            Products(p.design, _set_levels(block, slots, levels)) for p in solution.predictors
        ]
        etas = [p.extrapolated(x) for p, x in zip(solution.predictors, products, strict=True)]
        if vanishing and (is_zero := np.isneginf(etas[0])).any():
            etas[0][is_zero & ~vanishing.is_sure(products[0], block)] = np.nan
        mean = scaled(solution.family.mean(etas, block.exposure), block.mass)
        slopes = zip(products, solution.family.log_mean_slopes(etas), strict=True)
        events.append(total(mean))
        gradient = free_part(
            solution.predictors, [x.transposed(scaled(mean, s)) for x, s in slopes]
        )
        if solution.levels:
            by_level = Scatter(products[0].levels[0], len(solution.levels.noise))(mean)
            gradient = np.concatenate([gradient, by_level])
        gradients.append(gradient)
    exposure = total(risk_and_events(block)[0])
    return _Counterfactual(np.stack(events, axis=-1), np.stack(gradients, axis=-2), exposure)


def _is_determined(estimates: Estimates) -> bool:
    return not np.isin(estimates.status, (Status.ALIASED, Status.SEPARATED)).any()


def _log_rates(estimates: Estimates, data: FitData | None, positions: Sequence[int]) -> _LogRates:
    """For every setting, last factor fastest.

    Without data they are relative to the first setting, which needs an additive model.
    """
    solution, encoding = estimates.solution, estimates.encoding
    slots = [encoding.slots[i] for i in positions]
    settings = np.array(list(product(*(range(len(encoding.learnt[i].labels)) for i in positions))))
    shifts_suffice = data is None or (
        _is_additive(estimates, positions) and _is_determined(estimates)
    )
    values, gradients = np.zeros(1), np.zeros((1, solution.information.shape[-1]))
    if data:
        source, tried = data.source(), settings[:1] if shifts_suffice else settings
        kernel = partial(
            _counterfactual, solution, slots, tried, Vanishing.of(solution.count, source)
        )
        events, gradients, exposure = source.reduce(kernel, solution.block_rows)
        if solution.levels:
            gradients = solution.levels.condensed(gradients)
        with np.errstate(all="ignore"):
            events = np.where(events > 0, events, np.nan)  # A level without events has no estimate.
            values, gradients = np.log(events / along_rows(exposure)), gradients / events[..., None]
    if shifts_suffice:
        shifts = level_rows(estimates, slots, settings)
        shifts = shifts - shifts[0]
        shifts = np.where(estimates.estimable(shifts)[..., None], shifts, np.nan)
        values = values + np.vecdot(shifts, estimates.coefficients[..., None, :])
        shifts = estimates.to_solver(shifts)
        gradients = gradients + np.pad(
            shifts, [(0, 0)] * (shifts.ndim - 1) + [(0, gradients.shape[-1] - shifts.shape[-1])]
        )
    return _LogRates(values, gradients)


def _seen(estimates: Estimates, position: int) -> Array:
    """The levels that each group has."""
    return estimates.level_totals[estimates.encoding.slots[position]].exposure > 0


def level_rows(estimates: Estimates, slots: Sequence[int], settings: Array) -> Array:
    """The count part's columns with these factors at each setting, and the rest at zero."""
    zeros, encoding = np.zeros(len(settings), np.intp), estimates.encoding
    values = sum(item.size for item in encoding.learnt if not item.is_factor)
    block = _set_levels(
        Block((zeros,) * len(encoding.factors), (zeros,) * values, zeros), slots, settings.T
    )
    rows = Products(estimates.solution.count.design, block).rows()
    return np.pad(rows, ((0, 0), (0, len(estimates.names) - rows.shape[1])))


def _warn_of_gaps(log_rates: Array, item: Learnt) -> None:
    if np.isnan(log_rates).any():
        warn(
            f"Some rates by {item.variable.name!r} are null: "
            "the data do not determine them for every row."
        )


def _keys(item: Learnt, at: Array) -> pl.DataFrame:
    assert item.levels is not None
    return item.levels.gather(at).to_frame(item.variable.name)


def adjusted_rates(
    estimates: Estimates, data: FitData | None, factor: str, per: float, conf_level: float
) -> pl.DataFrame:
    check_per(per)
    estimates.spec.require_rate()
    if estimates.encoding.parts[0].absorbed:
        raise FitError(
            "Adjusted rates need the errors of the absorbed effects, which are not computed. "
            "Use rate_ratios()."
        )
    item = estimates.encoding.learnt[position := _position(estimates, factor)]
    (log_rates, gradients) = _log_rates(estimates, data, [position])
    seen = _seen(estimates, position)
    _warn_of_gaps(log_rates[seen], item)
    errors = wald.std_errors(estimates, np.where(seen[..., None], gradients, np.nan))
    degrees = along_rows(estimates.degrees)
    found = wald.wald_columns(
        log_rates + np.log(per), errors, degrees, conf_level, exponentiate=True
    )
    numbers = {"rate": found.estimate, "std_error": found.estimate * errors}
    numbers |= {"conf_low": found.conf_low, "conf_high": found.conf_high}
    refuse_overwrite([item.variable.name], numbers, "Rename it first.")
    return flattened(_keys(item, np.arange(len(item.labels))).get_columns(), seen, numbers)


def rate_ratios(
    estimates: Estimates,
    data: FitData | None,
    factor: str,
    within: str | None,
    pairs: str,
    conf_level: float,
) -> pl.DataFrame:
    check_choice("pairs", pairs, ("reference", "all"))
    positions = [_position(estimates, name) for name in (within, factor) if name is not None]
    if len(set(positions)) < len(positions):
        raise UsageError("within= must name another factor.")
    additive = _is_additive(estimates, positions)
    if not additive and (data is None or estimates.encoding.parts[0].absorbed):
        raise FitError(
            f"{factor!r} interacts with other variables, so its ratios are averages over the data. "
            "These are not available for a loaded fit or with absorbed factors; use contrast()."
        )
    determined = _is_determined(estimates) or estimates.encoding.parts[0].absorbed
    log_rates, gradients = _log_rates(
        estimates, None if additive and determined else data, positions
    )
    item, seen = estimates.encoding.learnt[positions[-1]], _seen(estimates, positions[-1])
    references = seen.argmax(axis=-1)  # A group's own is the first level that it has.
    size = len(item.labels)
    bases = range(size) if pairs == "all" else np.unique(references)
    versus, level = np.array([(a, b) for a in bases for b in range(a + 1, size)]).T
    strata = np.repeat(np.arange(log_rates.shape[-1] // size), len(level))
    versus, level = (np.resize(side, len(strata)) for side in (versus, level))
    shown = (
        seen[..., level]
        & seen[..., versus]
        & ((versus == along_rows(references)) | (pairs == "all"))
    )
    if within is not None:
        shown &= _seen(estimates, positions[0])[..., strata]
    top, bottom = strata * size + level, strata * size + versus
    with np.errstate(invalid="ignore"):
        ratios = log_rates[..., top] - log_rates[..., bottom]
    ratios = np.where(np.isfinite(ratios), ratios, np.nan)
    _warn_of_gaps(ratios[shown], item)
    slopes = np.where(shown[..., None], gradients[..., top, :] - gradients[..., bottom, :], np.nan)
    errors, degrees = wald.std_errors(estimates, slopes), along_rows(estimates.degrees)
    found = wald.wald_columns(ratios, errors, degrees, conf_level, exponentiate=True)
    numbers = {
        name: getattr(found, name) for name in ("estimate", "conf_low", "conf_high", "p_value")
    }
    labels = output(level=_keys(item, level).to_series(), versus=_keys(item, versus).to_series())
    if within is not None:
        labels = with_keys(_keys(estimates.encoding.learnt[positions[0]], strata), labels)
        refuse_overwrite(labels.columns, numbers, "Rename it first.")
    return flattened(labels.get_columns(), shown, numbers)


def relativities(estimates: Estimates, conf_level: float) -> pl.DataFrame:
    """Multipliers whose product, times the rate at the reference levels, is the fitted rate."""
    encoding, frames = estimates.encoding, list[tuple[Any, ...]]()
    names = "factor", "level", "exposure", "events", "relativity", "conf_low", "conf_high"
    for index, term in enumerate(encoding.parts[0].terms):
        if not all(encoding.learnt[i].is_factor for i in term):
            continue
        if term[0] in encoding.random:
            own = random_effects(estimates, conf_level).filter(
                factor=encoding.variables[term[0]].name
            )
            own = own.with_columns(pl.col("estimate", "conf_low", "conf_high").exp())
            frames.append(tuple(own.rename({"estimate": "relativity"}).select(names)))
            continue
        if len(term) == 1:
            item, slot = encoding.learnt[term[0]], encoding.slots[term[0]]
            rows = level_rows(estimates, [slot], np.arange(len(item.labels))[:, None])
            rows[:, [name.term != index for _, name in estimates.names]] = 0
            rows, levels, totals = rows - rows[0], item.labels, estimates.level_totals[slot]
            exposure = totals.exposure * (1 if estimates.spec.has_rate else np.nan)
            events = totals.events
        else:
            at = [
                k
                for k, (part, name) in enumerate(estimates.names)
                if (part, name.term) == (0, index) and estimates.is_listed[k]
            ]
            rows = np.eye(len(estimates.names))[at]
            levels = [str(estimates.names[k][1].level) for k in at]
            exposure = events = np.full(len(at), np.nan)
        values, errors = wald.combinations(estimates, rows)
        errors = np.where(rows.any(axis=1), errors, np.nan)
        found = wald.wald_columns(values, errors, estimates.degrees, conf_level, exponentiate=True)
        factor = [encoding.term_name(0, index)] * len(levels)
        frames.append(
            (factor, levels, exposure, events, found.estimate, found.conf_low, found.conf_high)
        )
    return output(
        **{name: [value for frame in frames for value in frame[k]] for k, name in enumerate(names)}
    )
