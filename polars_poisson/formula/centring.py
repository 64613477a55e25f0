"""Numbers far from zero, such as 20240301, are fitted about a centre.

Their columns are all but copies of the intercept, and so many digits cancel that no test of rank
or of separation is safe. Where the model has every margin of such a number, centring it changes
only the coefficients of those margins, and by a known matrix.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product
from math import prod
from typing import Any

import scipy

from polars_poisson.formula.bases import Centred
from polars_poisson.formula.encoding import Encoding

# A model column: the level of each of its factors, and the values that it multiplies.
_Key = tuple[frozenset[tuple[int, int]], frozenset[int]]


class _NoMarginError(Exception):
    pass


def centred(encoding: Encoding, centres: Mapping[str, float]) -> Encoding:
    """Centre each number, by its source text, for which that gives the same model."""
    for k, variable in enumerate(encoding.variables):
        if variable.kind == "number" and variable.source.text in centres:
            if _would_move_shrunk(encoding, k):
                continue
            item = replace(encoding.learnt[k], basis=Centred(centres[variable.source.text]))
            trial = replace(
                encoding, learnt=(*encoding.learnt[:k], item, *encoding.learnt[k + 1 :])
            )
            try:
                uncentring(trial)
            except _NoMarginError:
                continue
            encoding = trial
    return encoding


def _would_move_shrunk(encoding: Encoding, position: int) -> bool:
    """Only the intercept may take up a centre beside coefficients that are drawn towards zero."""
    part = encoding.parts[0]
    interacts = any(position in term and len(term) > 1 for term in part.terms)
    return bool(part.shrunk) and (interacts or not part.intercept)


def uncentred(encoding: Encoding) -> Encoding:
    plain = (replace(v, basis=None) if isinstance(v.basis, Centred) else v for v in encoding.learnt)
    return replace(encoding, learnt=tuple(plain))


def uncentring(encoding: Encoding) -> Any:
    """The sparse matrix from fitted coefficients to the formula's. None if they are the same."""
    pairs = zip(encoding.slots, encoding.learnt, strict=True)
    centres = {slot: v.basis.centre for slot, v in pairs if isinstance(v.basis, Centred)}
    if not centres:
        return None
    blocks = [_of_part(encoding, part, centres) for part in range(len(encoding.parts))]
    return scipy.sparse.csr_array(scipy.sparse.block_diag(blocks))


def _of_part(encoding: Encoding, part: int, centres: Mapping[int, float]) -> Any:
    """Multiply out (x - c)(z - d)..., and find each product among the earlier columns."""
    columns = _columns(encoding, part)
    matrix = scipy.sparse.eye_array(encoding.width(part), format="lil")
    for (levels, values), column in columns.items():
        moved = sorted(values & centres.keys())
        for gone in (some for n in range(len(moved)) for some in combinations(moved, n + 1)):
            margin = _expressed((levels, values - set(gone)), columns, encoding.sizes)
            if max(margin) > column:  # Aliasing is decided in order, which must not change.
                raise _NoMarginError
            for other, weight in margin.items():
                matrix[other, column] += weight * prod(-centres[slot] for slot in gone)
    return matrix


def _columns(encoding: Encoding, part: int) -> dict[_Key, int]:
    columns: dict[_Key, int] = {}
    for term in encoding.design_terms(part):
        pairs = list(zip(term.factors, term.codings, strict=True))[::-1]
        choices = [
            [(factor, level) for level in range(coding != "full", encoding.sizes[factor])]
            for factor, coding in pairs
        ]
        for levels, column in zip(product(*choices), term.columns.tolist(), strict=True):
            columns.setdefault((frozenset(levels), frozenset(term.values)), column)
    if len(columns) < encoding.width(part):
        raise _NoMarginError
    return columns


def _expressed(key: _Key, columns: Mapping[_Key, int], sizes: tuple[int, ...]) -> Counter[int]:
    """A product of indicators and values, as a sum of the model's columns."""
    if key in columns:
        return Counter({columns[key]: 1})
    levels, values = key
    for factor in (factor for factor, level in levels if level == 0):
        # The first level is what the others leave.
        rest = levels - {(factor, 0)}
        terms = _expressed((rest, values), columns, sizes)
        for level in range(1, sizes[factor]):
            terms.subtract(_expressed((rest | {(factor, level)}, values), columns, sizes))
        return terms
    for factor, size in enumerate(sizes):
        every_level = [(levels | {(factor, level)}, values) for level in range(size)]
        if all(own in columns for own in every_level):
            return Counter(columns[own] for own in every_level)
    raise _NoMarginError
