"""Observed totals against expected ones, with limits for both chance and the estimates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.blocks import Block, Resident
from polars_poisson.core.columns import output, with_keys
from polars_poisson.core.errors import DataError, FitError, check_conf_level, listing, warn
from polars_poisson.core.parallel import merge, single_threaded_blas
from polars_poisson.data.dataset import Keyed
from polars_poisson.data.encoder import encode_known, with_curves
from polars_poisson.data.keyed_sums import KeyedSums, distinct, summed_by
from polars_poisson.data.keys import Runs, find_groups
from polars_poisson.data.reader import Reader
from polars_poisson.families.base import Family
from polars_poisson.families.counts import Counts
from polars_poisson.formula.terms import Formula
from polars_poisson.inference.covariance.keyed_scores import of_batch
from polars_poisson.inference.covariance.leverage import Leverage, RandomShare
from polars_poisson.inference.estimates import Estimates
from polars_poisson.io.inputs import Data
from polars_poisson.model.breakdown import Breakdown, Keys
from polars_poisson.model.groups import Fitted
from polars_poisson.model.model import Model
from polars_poisson.model.queries import Scoring
from polars_poisson.model.requests import Observation, check_unseen, count_limits
from polars_poisson.model.rows import new_rows
from polars_poisson.model.scoring import Scorer

_NEEDED = ("y", "fitted", "spread", "mass", "count_mean", "positive_share")
_ALL, _EFFECT = "<all>", "<effect>"
_SAME_EVENTS = 1e-9


class _Totals(NamedTuple):
    """The last two describe a total of a single row."""

    observed: Array
    expected: Array
    variance: Array
    rows: Array
    dropped: Array
    count_mean: Array
    positive_share: Array


@dataclass(frozen=True)
class _Gradient:
    """Stands in for a family, so that its scores are the derivatives of each row's mean."""

    family: Family

    def scores(self, block: Block, etas: Sequence[Array]) -> tuple[Array, ...]:
        mean = scaled(self.family.mean(etas, block.exposure), block.mass)
        return tuple(scaled(mean, s) for s in self.family.log_mean_slopes(etas, block.exposure))


def _own_effects(estimates: Estimates, by: Sequence[str]) -> Array:
    encoding = estimates.encoding
    named = (i for i in encoding.random if set(encoding.variables[i].columns) & set(by))
    return np.concatenate([np.zeros(0, int), *map(encoding.places, named)])


def _without_own_effects(model: Model, by: Sequence[str]) -> Model:
    def zeroed(estimates: Estimates) -> Estimates:
        count = estimates.solution.count
        coefficients = count.coefficients.copy()
        coefficients[_own_effects(estimates, by)] = 0
        solution = replace(
            estimates.solution, predictors=(replace(count, coefficients=coefficients),)
        )
        return replace(estimates, solution=solution)

    return replace(model, fitted=[Fitted(members, zeroed(own)) for members, own in model.fitted])


def _gradients(
    estimates: Estimates,
    request: Observation,
    frame: pl.DataFrame,
    keys: pl.DataFrame,
    means: Array,
) -> tuple[KeyedSums, KeyedSums | None]:
    """Of each key's expected total: by the columns, and by the effects that its rows have."""
    batch = Reader(estimates.spec, frame.schema, request.roles(estimates.spec))(frame).batch
    assert batch is not None
    solution, (ids, found) = estimates.solution, distinct(keys)
    (block, *_), layout = encode_known(estimates.encoding, batch), solution.count.design.layout
    keyed = replace(block, codes=(*block.codes, ids))
    rows = Resident([keyed], partial(with_curves, estimates.encoding))
    by_column = of_batch(
        replace(solution, family=cast(Family, _Gradient(solution.family))), Keyed(rows, found)
    )
    parts = []
    for factor, effects in zip(layout.absorbed, layout.effects, strict=True):
        places = pl.Series(_EFFECT, block.codes[factor].astype(np.int64) + effects.start)
        parts.append((keys.with_columns(places), means[:, None]))
    return by_column, KeyedSums((KeyedSums(tuple(parts)).summed(),)) if parts else None


def _uncertainty(
    estimates: Estimates,
    leverage: Leverage | None,
    by: Sequence[str],
    sums: tuple[KeyedSums, KeyedSums | None],
) -> tuple[pl.DataFrame, Array]:
    """The keys, and g'Vg for each."""
    (keys, gradients), solution = sums[0].summed(), estimates.solution
    gradients, held, layout = (
        gradients[:, :-1],
        _own_effects(estimates, by),
        solution.count.design.layout,
    )
    gradients[:, np.flatnonzero(np.isin(solution.count.free, held))] = 0
    if estimates.spec.penalty:
        return keys, np.zeros(keys.height)
    if sums[1] is None:
        return keys, estimates.covariance.variances(gradients)
    pairs, totals = sums[1].summed()
    places = find_groups(pairs, keys), pairs[_EFFECT].to_numpy()
    matrix = scipy.sparse.csr_array(
        (totals[:, 0] * ~np.isin(places[1], held), places), (keys.height, layout.length)
    )
    by_effect = [matrix[:, effects] for effects in layout.effects]
    if random := RandomShare.of(solution, solution.count):
        return keys, random.of_totals(gradients, by_effect[0]) * estimates.statistics.scale**2
    assert leverage and leverage.effects and not isinstance(leverage.effects, RandomShare)
    own = leverage.effects.of_totals(by_effect) * estimates.statistics.scale**2
    return keys, estimates.covariance.variances(gradients) + own


def _table(
    totals: _Totals, uncertainty: Array, thetas: Array, family: Family, conf_level: float
) -> pl.DataFrame:
    observed, expected = (np.where(totals.rows > 0, own, np.nan) for own in totals[:2])
    counts, is_own = Counts.with_variance(expected, totals.variance + uncertainty), totals.rows == 1
    is_own &= family.modifies_zero
    counts = Counts(
        np.where(is_own, totals.count_mean, expected), np.where(is_own, thetas, counts.theta)
    )
    share = np.where(is_own, totals.positive_share, 1)
    low, high = count_limits(counts, share, conf_level, 0)
    below, own, above = counts.tails(np.floor(observed))
    at_most = np.where(is_own, 1 - share * above, below + own)
    at_least = np.where(observed > 0, share * (above + own * (observed % 1 == 0)), 1)
    return output(
        observed=observed,
        expected=expected,
        expected_low=np.maximum(low, family.least_count * totals.rows),
        expected_high=high,
        excess=observed - expected,
        ratio=observed / expected,
        p_value=np.where(np.isnan(high), np.nan, np.minimum(2 * np.minimum(at_most, at_least), 1)),
        n_dropped=totals.dropped,
    )


def _has_fixed_effects(formula: Formula, names: set[str]) -> bool:
    """Whether a term of factors gives each combination of these columns an effect of its own."""
    part = formula.parts[0]
    fixed = [term for k, term in enumerate(part.terms) if k not in part.shrunk]
    for term in [*fixed, *((i,) for i in part.absorbed)]:
        variables = [formula.variables[i] for i in term]
        columns = {name for own in variables if own.source.kind != "call" for name in own.columns}
        if names <= columns and all(own.kind == "factor" for own in variables):
            return True
    return False


def _warn_if_fitted_by_construction(model: Model, by: Sequence[str], observed: float) -> None:
    named = set(by) - set(model.by)
    events = sum(own.level_totals[0].events.sum() for _, own in model.fitted if own.level_totals)
    is_same_data = abs(events - observed) <= _SAME_EVENTS * observed
    if named and is_same_data and _has_fixed_effects(model.spec.formula, named):
        warn(
            f"The model has an effect for each level of {listing(sorted(named))}, so on its own "
            "rows the ratios are 1, or nearly, by construction. Leave that term out, or make it "
            "(1 | g)."
        )


class _Tally:
    """The totals of each key, and per group of the model their gradients, batch by batch."""

    def __init__(self, scoring: Scoring, request: Observation, names: Sequence[str]) -> None:
        self._scoring, self._request, self._names = scoring, request, list(names)
        self._model = scoring.scorer.model
        self._estimates: dict[int, Estimates] = {}
        self._gradients: dict[int, tuple[KeyedSums, KeyedSums | None]] = {}
        self._totals: KeyedSums | None = None

    def add(self, frame: pl.DataFrame) -> None:
        y, mean, spread, mass, *single = self._scoring.values(frame)
        is_scored, model = np.isfinite(y), self._model
        keys = frame[:, self._names] if self._names else _one_key(frame.height)
        amounts = [mass * y, mass * mean, mass * spread, mass, ~is_scored, *single]
        ids, found = distinct(keys)
        sums = summed_by(ids, found.height, np.nan_to_num(np.column_stack(amounts)))
        self._totals = merge(self._totals, KeyedSums(((found, sums),)))
        rows = np.flatnonzero(is_scored)
        groups = find_groups(frame, model.keys)[rows] if model.by else np.zeros(len(rows), int)
        runs = Runs(groups, model.n_groups)
        for group in np.flatnonzero(runs.sizes).tolist():
            if group not in self._estimates:
                home, place = model.homes[:, group]
                self._estimates[group] = model.fitted[home].alone(place)
            at = rows[runs[group]]
            own = _gradients(
                self._estimates[group], self._request, frame[at], keys[at], amounts[1][at]
            )
            self._gradients[group] = merge(self._gradients.get(group), own)

    def summed(self, by: Sequence[str]) -> tuple[pl.DataFrame, _Totals, Array, Array]:
        """The keys, and for each its totals, their variance from the estimates, and theta."""
        if not (self._totals and self._gradients):
            raise DataError("The data has no rows that the model can score.")
        keys, sums = self._totals.summed()
        found, variances, thetas = [], [], []
        for group, gradients in self._gradients.items():
            estimates, leverage = self._estimates[group], self._scoring.scorer.leverage_of(group)
            own_keys, variance = _uncertainty(estimates, leverage, by, gradients)
            theta = np.nan_to_num(estimates.statistics.theta, nan=np.inf, posinf=np.inf)
            found.append(own_keys)
            variances.append(variance)
            thetas.append(np.full(len(variance), theta))
        placed = np.full((2, keys.height), np.nan)
        placed[:, find_groups(pl.concat(found), keys)] = np.hstack(variances), np.hstack(thetas)
        return keys, _Totals(*sums.T), placed[0], placed[1]


def _one_key(rows: int) -> pl.DataFrame:
    return pl.DataFrame({_ALL: np.zeros(rows, np.uint8)})


@single_threaded_blas()
def excess(
    scorer: Scorer, data: Data, by: Keys, conf_levels: Sequence[float], unseen: str
) -> list[pl.DataFrame]:
    """A table for each level, from one pass."""
    for conf_level in conf_levels:
        check_conf_level(conf_level)
    model, breakdown = scorer.model, Breakdown.of(by, scorer.keys)
    names, units = breakdown.names, Breakdown.of(by).columns
    if any(own.covariance.vcov.is_design for _, own in model.fitted):
        raise FitError(
            "A survey's totals need its design. Use rates(survey=), or predict(interval='count')."
        )
    scorer.learn_errors()
    if model.spec.formula.has_random:
        scorer = Scorer(model := _without_own_effects(model, units))
    request = Observation(_NEEDED, check_unseen(unseen))
    scoring = Scoring(scorer, request)
    tally = _Tally(scoring, request, names)
    for frame in scoring.batches(new_rows(model, data, breakdown, request), names):
        tally.add(frame)
    with np.errstate(all="ignore"):
        keys, totals, uncertainty, thetas = tally.summed(units)
        family = model.spec.family
        tables = [_table(totals, uncertainty, thetas, family, level) for level in conf_levels]
    _warn_if_fitted_by_construction(model, units, totals.observed.sum())
    return [breakdown.named(with_keys(keys, table)) if names else table for table in tables]
