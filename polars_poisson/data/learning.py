"""Learning an encoding from the data: the order of levels, and the constants of bases."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, floats
from polars_poisson.core.errors import DataError, FormulaError, listing, suggestion
from polars_poisson.core.levels import check_paired, is_text, labels, level_order
from polars_poisson.data.reader import Batch
from polars_poisson.data.spec import LARGEST, Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.bases import Basis, NaturalSpline, Polynomial
from polars_poisson.formula.compiler import OFF_DIAGONAL
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.terms import Formula, Variable

MAX_COLUMNS = 8_000
# A factor with more levels than this, and about a level per row, is taken for an id.
_ID_LEVELS = 250
_NUMBERED = r"^\s*[<>≤≥]?=?\s*[0-9]"
_DIGIT_BITS, _SORTABLE_ROWS = 16, 30_000

Fold = Callable[[Callable[[Batch], Any]], Any]


def ordered_levels(spec: Spec, variable: Variable, totals: LevelTotals) -> LevelTotals:
    """The levels as labels, in the order that the call asks for."""
    key, order = variable.source.text, level_order(totals.values).to_numpy()
    if (order[1:] < order[:-1]).any():
        totals = totals.take(order)
    totals = LevelTotals(labels(totals.values), totals.exposure, totals.events)
    first = spec.reference.get(key, OFF_DIAGONAL if key.startswith("diag(") else None)
    if key not in spec.levels and (first is None or variable.kind == "score"):
        return totals
    places = {level: k for k, level in enumerate(totals.values)}
    wanted = list(dict.fromkeys(spec.levels.get(key, places)))
    if unlisted := places.keys() - set(wanted):
        raise DataError(f"levels= leaves out {listing(sorted(unlisted))} of {variable.name!r}.")
    at = [places[level] for level in wanted if level in places]
    if first is not None and variable.kind == "factor":
        if first not in places and first not in (LARGEST, OFF_DIAGONAL):
            raise DataError(
                f"{variable.name!r} has no level {first!r}. {suggestion(first, places)}"
            )
        front = places.get(first, max(at, key=totals.exposure.__getitem__))
        at = [front, *(place for place in at if place != front)]
    return totals.take(np.array(at))


def _scores(spec: Spec, variable: Variable, dtype: pl.DataType, levels: pl.Series) -> Array:
    """Numbers score as themselves, and anything else by its place in an order that it has."""
    key, numbers = variable.source.text, levels.cast(pl.Float64, strict=False)
    order = spec.levels.get(key, dtype.categories.to_list() if isinstance(dtype, pl.Enum) else None)
    if dtype.is_numeric() or (order is None and numbers.is_finite().fill_null(False).all()):
        return numbers.to_numpy()
    if order is None and is_text(dtype) and not levels.str.contains(_NUMBERED).all():
        raise DataError(
            f"{variable.name} needs an order, and the labels {listing(levels)} have none. "
            f"Pass levels={{{variable.columns[0]!r}: [...]}} from low to high, or make it an Enum."
        )
    ranks = {level: k + 1.0 for k, level in enumerate(dict.fromkeys(order or levels))}
    return np.array([ranks[level] for level in levels])


def check_square(formula: Formula, levels: Mapping[str, pl.Series]) -> None:
    """The sides of `diag` and `symm` must share their labels. `levels` is by source text."""
    for call in (variable.source for variable in formula.variables):
        names = [arg.text for arg in call.args]
        if call.kind == "call" and call.value in ("diag", "symm") and set(names) <= set(levels):
            check_paired(call.text, names, levels[names[0]], levels[names[1]])


def check_levels(spec: Spec, levels: dict[str, LevelTotals], nobs: float) -> None:
    """Refuse factors that cannot be meant, before their levels are even sorted."""
    formula = spec.formula
    check_square(formula, {key: totals.values for key, totals in levels.items()})
    in_terms = {i for part in formula.parts for term in part.terms for i in term}
    for variable in (formula.variables[i] for i in sorted(in_terms)):
        if variable.kind != "factor":
            continue
        name, values = variable.name, levels[variable.source.text].values
        if (size := len(values)) == 1:
            only = labels(values)[0]
            raise DataError(f"The factor {name!r} has only one level, {only!r}. Leave it out.")
        if size > MAX_COLUMNS or (size > max(_ID_LEVELS, 0.9 * nobs) and not spec.is_table):
            family = "" if spec.sums_suffice else " with family='poisson'"
            raise DataError(
                f"The factor {name!r} has {size:,} levels in {nobs:,.0f} rows, like an id. "
                f"Leave it out, or absorb it after '|'{family}: y ~ x | {variable.source.text}."
            )


def check_width(encoding: Encoding) -> None:
    if (width := sum(map(encoding.width, range(len(encoding.parts))))) > MAX_COLUMNS:
        raise FormulaError(
            f"The model has {width:,} columns, past the limit of {MAX_COLUMNS:,}. "
            "Drop interactions, or absorb large factors after '|'."
        )


def learn(
    spec: Spec, levels: dict[str, LevelTotals], fold: Fold
) -> tuple[Encoding, list[LevelTotals]]:
    """The encoding, and the totals of each of its factors in level order."""
    learnt, totals = [], []
    for variable in spec.formula.variables:
        if variable.reads_levels:
            found = levels[variable.source.text]
            ordered = ordered_levels(spec, variable, found)
            scores = None
            if variable.kind == "score":
                scores = _scores(spec, variable, found.values.dtype, ordered.values)
            learnt.append(Learnt(variable, ordered.values, scores=scores))
            totals += [ordered] * (variable.kind == "factor")
        else:
            learnt.append(
                Learnt(variable, basis=_basis(variable, fold) if variable.is_learnt else None)
            )
    return Encoding(tuple(learnt), spec.formula.parts), totals


@dataclass(frozen=True)
class _Range:
    """The ends of a column, and enough of its distinct values to tell whether it has enough."""

    low: float
    high: float
    some: frozenset[float]

    def __add__(self, other: "_Range") -> "_Range":
        some = frozenset(sorted(self.some | other.some)[:1_000])
        return _Range(min(self.low, other.low), max(self.high, other.high), some)


def _range(key: str, enough: int, batch: Batch) -> tuple[_Range, float]:
    x = batch.number(key)
    some = np.unique(x[:2_000])
    some = some if len(some) >= enough else np.unique(x)
    ends = _Range(float(x.min()), float(x.max()), frozenset(some[:enough].tolist()))
    return ends, float(batch.block.multiplicity.sum())


def _basis(variable: Variable, fold: Fold) -> Basis:
    key, needed = variable.source.text, variable.degree + 1
    ends, nobs = fold(partial(_range, key, needed))
    if len(ends.some) < needed:
        raise DataError(
            f"{variable.name} needs at least {needed} distinct values of {key}, but there are "
            f"{len(ends.some)}."
        )
    if variable.kind == "ns":
        return _spline(variable, ends, nobs, fold)
    basis = Polynomial((), ())
    for _ in range(needed):
        norm, moment = fold(partial(_moments, key, basis))
        basis = Polynomial((*basis.centres, float(moment / norm)), (*basis.norms, float(norm)))
    if not all(0 < norm < np.inf for norm in basis.norms):
        raise DataError(f"{variable.name} overflows. Rescale {key}, or lower the degree.")
    norms = basis.norms if variable.kind == "poly" else (nobs, basis.norms[1] / (nobs - 1))
    return Polynomial(basis.centres[:-1], norms)


def _moments(key: str, basis: Polynomial, batch: Batch) -> Array:
    x = floats(batch.number(key))
    squares = basis.monic(x)[-1] ** 2 * batch.block.multiplicity
    return np.array([squares.sum(), squares @ x])


def _spline(variable: Variable, ends: _Range, nobs: float, fold: Fold) -> NaturalSpline:
    key = variable.source.text
    if variable.knots is None:
        knots = _quantiles(key, np.arange(1, variable.degree) / variable.degree, nobs, fold)
        if len(inside := knots[(knots > ends.low) & (knots < ends.high)]):
            # As R does, move knots that fall on an end an eighth of the way to the next one.
            knots[knots == ends.low] += (inside[0] - ends.low) / 8
            knots[knots == ends.high] -= (ends.high - inside[-1]) / 8
    else:
        knots = np.array(variable.knots)
    if ((knots <= ends.low) | (knots >= ends.high)).any():
        raise DataError(
            f"The knots of {variable.name}, {listing(knots.tolist())}, must lie inside the range "
            f"of {key}, "
            f"{ends.low:g} to {ends.high:g}. With few distinct values, give knots=[...] or use "
            f"C({key})."
        )
    return NaturalSpline((ends.low, *knots.tolist(), ends.high))


def _sortable_bits(x: Array) -> Array:
    """Floats as unsigned integers in the same order."""
    bits = (floats(x) + 0.0).view(np.int64)
    sortable: Array = (bits ^ ((bits >> 63) | np.int64(-(2**63)))).view(np.uint64)
    return sortable


def _in_buckets(
    key: str, prefixes: Array, shift: int, batch: Batch
) -> Iterator[tuple[Array, Array, Array]]:
    """For each prefix of the bits above `shift`, its rows' values, bits and counts."""
    x, counts = batch.number(key), batch.block.multiplicity
    bits = _sortable_bits(x)
    known = bits >> np.uint64(shift) if shift < 64 else None
    for prefix in prefixes:
        at = slice(None) if known is None else np.flatnonzero(known == prefix)
        yield x[at], bits[at], counts[at]


def _next_digits(key: str, prefixes: Array, shift: int, batch: Batch) -> Array:
    buckets, lower = _in_buckets(key, prefixes, shift, batch), np.uint64(shift - _DIGIT_BITS)
    return np.array(
        [Scatter((bits >> lower).astype(np.uint16), 2**_DIGIT_BITS)(n) for _, bits, n in buckets]
    )


def _distinct(key: str, prefixes: Array, shift: int, batch: Batch) -> tuple[list[Array], ...]:
    def tallied(x: Array, counts: Array) -> list[Array]:
        values, places = np.unique(x, return_inverse=True)
        return [np.array([values, Scatter(places, len(values))(counts)])]

    return tuple(tallied(x, counts) for x, _, counts in _in_buckets(key, prefixes, shift, batch))


def _quantiles(key: str, shares: Array, nobs: float, fold: Fold) -> Array:
    """R's default quantiles, exactly. Each pass settles 16 more bits of the answers, until the
    rows that share those bits are few enough to sort."""
    if not len(shares):
        return shares
    places = (nobs - 1) * shares
    ranks = np.r_[np.floor(places), np.ceil(places)]
    prefixes, which, shift, left = np.zeros(1, np.uint64), np.zeros(len(ranks), int), 64, nobs
    while shift and left > _SORTABLE_ROWS:
        counts = fold(partial(_next_digits, key, prefixes, shift))
        ends = counts.cumsum(axis=1)
        digits = np.array(
            [ends[row].searchsorted(rank, "right") for row, rank in zip(which, ranks, strict=True)]
        )
        left = counts[which, digits].max()
        ranks = ranks - ends[which, digits] + counts[which, digits]
        longer = (prefixes[which] << np.uint64(_DIGIT_BITS)) | digits.astype(np.uint64)
        (prefixes, which), shift = np.unique(longer, return_inverse=True), shift - _DIGIT_BITS
    buckets = [np.hstack(parts) for parts in fold(partial(_distinct, key, prefixes, shift))]
    ordered = [bucket[:, bucket[0].argsort()] for bucket in buckets]
    found = [
        ordered[row][0, ordered[row][1].cumsum().searchsorted(rank, "right")]
        for row, rank in zip(which, ranks, strict=True)
    ]
    low, high = np.reshape(found, (2, -1))
    quantiles: Array = low + (places - np.floor(places)) * (high - low)
    return quantiles
