"""Learning an encoding from the data: the order of levels, and their scores."""

from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, FormulaError, listing, suggestion
from polars_poisson.core.levels import check_paired, is_text, labels, level_order
from polars_poisson.data.spec import LARGEST, Spec
from polars_poisson.data.totals import LevelTotals
from polars_poisson.formula.bases import Basis
from polars_poisson.formula.compiler import OFF_DIAGONAL
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.terms import Formula, Variable

MAX_COLUMNS = 8_000
# A factor with more levels than this, and about a level per row, is taken for an id.
_ID_LEVELS = 250
_NUMBERED = r"^\s*[<>≤≥]?=?\s*[0-9]"


def ordered_levels(spec: Spec, variable: Variable, totals: LevelTotals) -> tuple[LevelTotals, int]:
    """The levels as labels, in the order that the call asks for, and where the first came from."""
    key, order = variable.source.text, level_order(totals.values).to_numpy()
    if (order[1:] < order[:-1]).any():
        totals = totals.take(order)
    totals = LevelTotals(labels(totals.values), totals.exposure, totals.events)
    first = spec.reference.get(key, OFF_DIAGONAL if key.startswith("diag(") else None)
    if key not in spec.levels and (first is None or variable.kind == "score"):
        return totals, 0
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
        return totals.take(np.array([front, *(place for place in at if place != front)])), at.index(
            front
        )
    return totals.take(np.array(at)), 0


def _has_order(spec: Spec, variable: Variable, values: pl.Series) -> bool:
    """Numbers, dates and an Enum have one, and so do labels such as `<25`, `25-40` and `other`."""
    if variable.source.text in spec.levels or values.dtype not in (pl.String, pl.Categorical):
        return True
    return 2 * labels(values).str.contains("[0-9]").sum() > len(values)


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
        if (size := len(values)) == 1 and variable.effect != "penalised":
            only = labels(values)[0]
            raise DataError(f"The factor {name!r} has only one level, {only!r}. Leave it out.")
        if variable.effect != "fixed":
            continue
        if size > MAX_COLUMNS or (size > max(_ID_LEVELS, 0.9 * nobs) and not spec.is_table):
            family = "" if spec.family.takes_absorbed else " with family='poisson'"
            raise DataError(
                f"The factor {name!r} has {size:,} levels in {nobs:,.0f} rows, like an id. "
                f"Leave it out, make it a random intercept with (1 | {variable.source.text}), "
                f"or absorb it after '|'{family}: y ~ x | {variable.source.text}."
            )


def check_width(encoding: Encoding) -> None:
    if (width := encoding.total_width) > MAX_COLUMNS:
        fix = "Drop interactions, or write a large factor as (1 | g), or absorb it after '|'."
        if any(variable.effect == "penalised" for variable in encoding.variables):
            fix = "Write an interaction as C(a:b), which has only the combinations that occur."
        elif len(encoding.random) > 1:
            fix = "Each level of a random factor counts, except those of the largest factor."
        raise FormulaError(
            f"The model has {width:,} columns, past the limit of {MAX_COLUMNS:,}. {fix}"
        )


def learn(
    spec: Spec, levels: dict[str, LevelTotals], basis_of: Callable[[Variable], Basis | None]
) -> tuple[Encoding, list[LevelTotals]]:
    """The encoding, and the totals of each of its factors in level order."""
    learnt, totals = [], []
    for variable in spec.formula.variables:
        if variable.reads_levels:
            found = levels[variable.source.text]
            ordered, moved_from = ordered_levels(spec, variable, found)
            scores = None
            if variable.kind == "score":
                scores = _scores(spec, variable, found.values.dtype, ordered.values)
            is_ordered = moved_from > 0 and _has_order(spec, variable, found.values)
            learnt.append(Learnt(variable, ordered.values, None, scores, moved_from, is_ordered))
            totals += [ordered] * (variable.kind == "factor")
        else:
            learnt.append(
                Learnt(variable, basis=basis_of(variable) if variable.is_learnt else None)
            )
    return Encoding(tuple(learnt), spec.formula.parts), totals
