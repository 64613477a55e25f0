"""Answers in the user's terms: rates by level, averaged over the data, and their ratios."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, scaled, total
from polars_poisson.core.blocks import Block
from polars_poisson.core.columns import output, with_keys
from polars_poisson.core.errors import (
    FitError,
    UsageError,
    check_choice,
    check_per,
    suggestion,
    warn,
)
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.totals import risk_and_events
from polars_poisson.formula.encoding import Learnt
from polars_poisson.inference import wald
from polars_poisson.inference.estimates import Estimates
from polars_poisson.solver.likelihood import free_part
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Solution


def _position(estimates: Estimates, name: str) -> int:
    """Where a factor stands among the variables. Its column must not enter in another way too."""
    encoding = estimates.encoding
    used = {i for part in encoding.parts for term in part.terms for i in term}
    factors = {encoding.variables[i].name: i for i in sorted(used) if encoding.learnt[i].is_factor}
    by_column = {encoding.variables[i].columns[0]: i for i in factors.values()}
    if not isinstance(name, str):
        raise UsageError(f"Expected the name of one factor, not {name!r:.80}.")
    if (found := factors.get(name, by_column.get(name))) is None:
        raise FitError(
            f"{name!r} is not a factor among the model's terms. {suggestion(name, factors)}"
        )
    columns = set(encoding.variables[found].columns)
    for i, other in enumerate(encoding.variables):
        if i != found and columns & set(other.columns):
            raise FitError(
                f"{name!r} cannot be set alone: {other.name!r} is made from the same column."
            )
    return found


def _is_additive(estimates: Estimates, positions: Sequence[int]) -> bool:
    """Whether these factors multiply every row's rate by the same amount."""
    terms = (set(term) for term in estimates.encoding.parts[0].terms)
    apart = all(term <= set(positions) or not term & set(positions) for term in terms)
    return apart and len(estimates.encoding.parts) == 1


def _set_levels(block: Block, slots: Sequence[int], levels: Sequence[Any]) -> Block:
    codes = list(block.codes)
    for slot, level in zip(slots, levels, strict=True):
        codes[slot] = np.broadcast_to(level, len(block))
    return replace(block, codes=tuple(codes))


def _counterfactual_sums(
    solution: Solution, slots: Sequence[int], settings: Array, block: Block
) -> tuple[Array, Array, float]:
    """Per setting, the expected events if all rows had it, and their gradient."""
    events, gradients = [], []
    for levels in settings:
        products = [
            Products(p.design, _set_levels(block, slots, levels)) for p in solution.predictors
        ]
        etas = [p.extrapolated(x) for p, x in zip(solution.predictors, products, strict=True)]
        mean = scaled(solution.family.mean(etas, block.exposure), block.mass)
        slopes = zip(products, solution.family.log_mean_slopes(etas), strict=True)
        events.append(total(mean))
        gradients.append(
            free_part(solution.predictors, [x.transposed(scaled(mean, s)) for x, s in slopes])
        )
    return np.array(events), np.array(gradients), total(risk_and_events(block)[0])


def _log_rates(
    estimates: Estimates, dataset: Dataset | None, positions: Sequence[int]
) -> tuple[Array, Array]:
    """Log rates and their gradients for every setting, last factor fastest.

    Without a dataset they are relative to the first setting, which needs an additive model.
    """
    solution, encoding = estimates.solution, estimates.encoding
    slots = [encoding.slots[i] for i in positions]
    settings = np.array(list(product(*(range(encoding.learnt[i].size) for i in positions))))
    shifts_suffice = dataset is None or (
        _is_additive(estimates, positions) and (estimates.status == "ok").all()
    )
    log_rates, gradients = np.zeros(1), np.zeros((1, len(solution.information)))
    if dataset:
        kernel = partial(
            _counterfactual_sums, solution, slots, settings[:1] if shifts_suffice else settings
        )
        events, gradients, exposure = dataset.source().reduce(kernel, solution.block_rows)
        with np.errstate(all="ignore"):
            events = np.where(events > 0, events, np.nan)  # A level without events has no estimate.
            log_rates, gradients = np.log(events / exposure), gradients / events[:, None]
    if shifts_suffice:
        shifts = level_rows(estimates, slots, settings)
        shifts = shifts - shifts[0]
        shifts[~estimates.estimable(shifts)] = np.nan
        return log_rates + shifts @ estimates.coefficients, gradients + estimates.to_solver(shifts)
    return log_rates, gradients


def level_rows(estimates: Estimates, slots: Sequence[int], settings: Array) -> Array:
    """The count part's columns with these factors at each setting, and the rest at zero."""
    zeros, encoding = np.zeros(len(settings), np.intp), estimates.encoding
    values = sum(item.size for item in encoding.learnt if not item.is_factor)
    block = _set_levels(
        Block((zeros,) * len(encoding.factors), (zeros,) * values, zeros), slots, list(settings.T)
    )
    rows = Products(estimates.solution.count.design, block).rows()
    return np.pad(rows, ((0, 0), (0, len(estimates.status) - rows.shape[1])))


def _warn_of_gaps(log_rates: Array, item: Learnt) -> None:
    if np.isnan(log_rates).any():
        warn(
            f"Some rates by {item.variable.name!r} are null: the data do not determine them "
            "for "
            "every row."
        )


def _keys(item: Learnt, at: Array) -> pl.DataFrame:
    assert item.levels is not None
    return item.levels.gather(at).to_frame(item.variable.name)


def adjusted_rates(
    estimates: Estimates, dataset: Dataset, factor: str, per: float, conf_level: float
) -> pl.DataFrame:
    check_per(per)
    estimates.spec.require_rate()
    if estimates.encoding.parts[0].absorbed:
        raise FitError(
            "Adjusted rates need the errors of the absorbed effects, which are not computed. "
            "Use "
            "rate_ratios()."
        )
    item = estimates.encoding.learnt[position := _position(estimates, factor)]
    log_rates, gradients = _log_rates(estimates, dataset, [position])
    _warn_of_gaps(log_rates, item)
    errors = wald.std_errors(estimates, gradients)
    found = wald.wald_columns(
        log_rates + np.log(per), errors, estimates.degrees, conf_level, exponentiate=True
    )
    limits = {name: found[name] for name in ("conf_low", "conf_high")}
    rates = output(rate=found["estimate"], std_error=found["estimate"] * errors, **limits)
    return with_keys(_keys(item, np.arange(item.size)), rates)


def rate_ratios(
    estimates: Estimates,
    dataset: Dataset | None,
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
    if not additive and (dataset is None or estimates.encoding.parts[0].absorbed):
        raise FitError(
            f"{factor!r} interacts with other variables, so its ratios are averages over the data. "
            "These are not available for a loaded fit or with absorbed factors; use contrast()."
        )
    determined = (
        np.isin(estimates.status, ("ok", "absorbed")).all() or estimates.encoding.parts[0].absorbed
    )
    log_rates, gradients = _log_rates(
        estimates, None if additive and determined else dataset, positions
    )
    item = estimates.encoding.learnt[positions[-1]]
    _warn_of_gaps(log_rates, item)
    chosen = (
        combinations(range(item.size), 2) if pairs == "all" else product([0], range(1, item.size))
    )
    versus, level = np.array(list(chosen)).T
    strata = np.repeat(np.arange(len(log_rates) // item.size), len(level))
    versus, level = (np.resize(side, len(strata)) for side in (versus, level))
    top, bottom = strata * item.size + level, strata * item.size + versus
    with np.errstate(invalid="ignore"):
        ratios = log_rates[top] - log_rates[bottom]
    errors = wald.std_errors(estimates, gradients[top] - gradients[bottom])
    ratios = np.where(np.isfinite(ratios), ratios, np.nan)
    found = wald.wald_columns(ratios, errors, estimates.degrees, conf_level, exponentiate=True)
    numbers = {name: found[name] for name in ("estimate", "conf_low", "conf_high", "p_value")}
    result = output(
        level=_keys(item, level).to_series(), versus=_keys(item, versus).to_series(), **numbers
    )
    return (
        result
        if within is None
        else with_keys(_keys(estimates.encoding.learnt[positions[0]], strata), result)
    )


def relativities(estimates: Estimates, conf_level: float) -> pl.DataFrame:
    """Multipliers whose product, times the rate at the reference levels, is the fitted rate."""
    encoding, frames = estimates.encoding, []
    for index, term in enumerate(encoding.parts[0].terms):
        if not all(encoding.learnt[i].is_factor for i in term):
            continue
        if len(term) == 1:
            item, slot = encoding.learnt[term[0]], encoding.slots[term[0]]
            rows = level_rows(estimates, [slot], np.arange(item.size)[:, None])
            rows[:, [name.term != index for _, name in estimates.names]] = 0
            rows, levels, totals = rows - rows[0], item.labels, estimates.level_totals[slot]
            exposure, events = (
                totals.exposure * (1 if estimates.spec.has_rate else np.nan),
                totals.events,
            )
        else:
            at = [
                k
                for k, (part, name) in enumerate(estimates.names)
                if (part, name.term) == (0, index)
            ]
            rows, levels = (
                np.eye(len(estimates.names))[at],
                [str(estimates.names[k][1].level) for k in at],
            )
            exposure = events = np.full(len(at), np.nan)
        values, errors = wald.combinations(estimates, rows)
        errors = np.where(rows.any(axis=1), errors, np.nan)
        found = wald.wald_columns(values, errors, estimates.degrees, conf_level, exponentiate=True)
        factor = [encoding.term_name(0, index)] * len(levels)
        frames.append(
            (
                factor,
                levels,
                exposure,
                events,
                found["estimate"],
                found["conf_low"],
                found["conf_high"],
            )
        )
    names = "factor", "level", "exposure", "events", "relativity", "conf_low", "conf_high"
    return output(
        **{name: [value for frame in frames for value in frame[k]] for k, name in enumerate(names)}
    )
