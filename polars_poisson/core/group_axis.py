"""Results for many groups at once have a leading axis over them. A single fit's is empty.

Code that is written for the last axes serves both. A record lists in `per_group` the fields that
have the axis, and the functions here reach those through any nesting.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from polars_poisson.core.arrays import Array

T = TypeVar("T")
# A number for a single fit, and an array of them for a stack.
PerGroup = Any
Pick = Callable[[Any], Any]


class FitAloneError(Exception):
    """The marked groups of a stack need the care of a fit of their own."""

    def __init__(self, groups: Array) -> None:
        self.groups = groups


def leave_alone(groups: PerGroup) -> None:
    """Raise if any groups of a stack are marked. A single fit carries on."""
    if np.ndim(groups) and groups.any():
        raise FitAloneError(groups)


def refuse(groups: PerGroup, error: type[Exception], message: str) -> None:
    """A single fit raises the error. The marked groups of a stack will each raise their own."""
    if np.count_nonzero(groups):
        leave_alone(groups)
        raise error(message)


def along_rows(values: ArrayLike) -> Array:
    """One value for each group, shaped to meet that group's rows or columns."""
    return np.asarray(values)[..., None]


def _mapped(function: Callable[..., Array], *values: Any) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray):
        return function(*values)
    if (names := getattr(first, "per_group", None)) is not None:
        fields = {name: _mapped(function, *(getattr(v, name) for v in values)) for name in names}
        return replace(first, **fields)
    if isinstance(first, dict):
        return {key: _mapped(function, *(value[key] for value in values)) for key in first}
    if isinstance(first, tuple | list):
        items = [_mapped(function, *alike) for alike in zip(*values, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return first


def taken(value: T, groups: Array | int) -> T:
    """Some of the groups. A single number gives that group without the axis."""
    result: T = _mapped(lambda array: array.take(groups, axis=0), value)
    return result


def joined(values: Sequence[T]) -> T:
    result: T = _mapped(lambda *arrays: np.concatenate(arrays), *values)
    return result


def replaced(value: T, groups: Array, new: T) -> T:
    def put(old: Array, fresh: Array) -> Array:
        copy = old.copy()
        copy[groups] = fresh
        return copy

    result: T = _mapped(put, value, new)
    return result


def revised(value: T, where: PerGroup, revise: Callable[[Pick], T]) -> T:
    """`value`, with the marked groups computed again. `revise` gets what picks out those groups."""
    if not (count := np.count_nonzero(where)):
        return value
    if count == np.size(where):
        return revise(lambda whole: whole)
    groups = np.flatnonzero(where)
    return replaced(value, groups, revise(lambda whole: taken(whole, groups)))


def chosen(where: PerGroup, first: T, otherwise: T) -> T:
    return revised(otherwise, where, lambda pick: pick(first))
