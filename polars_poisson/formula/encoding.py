"""What a fit has learnt about its variables, and the model columns that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Coding, Term
from polars_poisson.core.levels import FEW_VALUES
from polars_poisson.formula.bases import Basis, Smooth
from polars_poisson.formula.terms import Part, Variable, term_name

INTERCEPT, SPARE = "(Intercept)", "(a new level)"


@dataclass(frozen=True, eq=False)
class Learnt:
    """A variable with its levels (as labels, reference first) or its basis.

    `scores` holds the number that stands for each level of a `score()`. `moved_from` is the
    place that the reference had before it was moved to the front, and `is_ordered` says whether
    that place means something, as for bands.
    """

    variable: Variable
    levels: pl.Series | None = None
    basis: Basis | None = None
    scores: Array | None = None
    moved_from: int = 0
    is_ordered: bool = False

    per_group = ("basis",)

    @property
    def is_factor(self) -> bool:
        return self.variable.kind == "factor"

    @cached_property
    def labels(self) -> list[str]:
        return [] if self.levels is None else self.levels.to_list()

    @property
    def size(self) -> int:
        """The number of codes of a factor, or of columns of anything else."""
        if self.is_factor and self.levels is not None:
            return len(self.levels) + self.has_spare
        return len(self.basis.roughness) if isinstance(self.basis, Smooth) else self.variable.degree

    @property
    def own_order(self) -> Array:
        """The codes, with the reference back in its place."""
        count = 0 if self.levels is None else len(self.levels)
        return np.insert(np.arange(1, count), min(self.moved_from, count - 1), 0)

    @property
    def shown_order(self) -> Array:
        """As R lists levels, with the reference first, unless they have an order of their own."""
        return self.own_order if self.is_ordered else np.sort(self.own_order)

    @property
    def has_spare(self) -> bool:
        """A shrunk factor has a last code that no fitted row has, which serves new levels."""
        return self.variable.effect != "fixed"

    @cached_property
    def _dtype(self) -> pl.Enum:
        return pl.Enum([] if self.levels is None else self.levels)

    def positions(self, labels: pl.Series) -> Array:
        """Each label's place among the levels, or else the spare code, or -1."""
        if self.levels is not None and labels.equals(self.levels):
            return np.arange(len(labels))
        other = self.size - 1 if self.has_spare else -1
        if len(labels) + self.size <= FEW_VALUES:
            places = {label: k for k, label in enumerate(self.labels)}
            return np.array([places.get(label, other) for label in labels.to_list()], np.int64)
        codes = labels.cast(self._dtype, strict=False).to_physical()
        return codes.cast(pl.Int64).fill_null(other).to_numpy()


class Coefficient(NamedTuple):
    """The name of one model column. `term` counts from 0; the intercept's is -1."""

    name: str
    variable: str
    level: str | None
    term: int


class Curve(NamedTuple):
    name: str
    term: int
    columns: Array
    roughness: Array


@dataclass(frozen=True, eq=False)
class Encoding:
    """Variables in the order of a block's `codes` and `values`, and the terms over them."""

    learnt: tuple[Learnt, ...]
    parts: tuple[Part, ...]

    per_group = ("learnt",)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(item.variable for item in self.learnt)

    @cached_property
    def factors(self) -> tuple[Learnt, ...]:
        return tuple(item for item in self.learnt if item.is_factor)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(item.size for item in self.factors)

    @cached_property
    def slots(self) -> list[int]:
        """Where each variable starts among a block's `codes`, or among its `values`."""
        codes = accumulate((item.is_factor for item in self.learnt), initial=0)
        values = accumulate((0 if item.is_factor else item.size for item in self.learnt), initial=0)
        return [
            c if v.is_factor else x for v, c, x in zip(self.learnt, codes, values, strict=False)
        ]

    @cached_property
    def codings(self) -> list[list[tuple[Coding, ...]]]:
        return [part.codings(self.variables) for part in self.parts]

    @cached_property
    def has_smooths(self) -> bool:
        return any(variable.kind == "s" for variable in self.variables)

    @cached_property
    def random(self) -> list[int]:
        return [k for k, variable in enumerate(self.variables) if variable.effect == "random"]

    @cached_property
    def lead(self) -> int | None:
        """The random factor with most levels. Like an absorbed one, it has no columns."""
        return max(self.random, key=lambda k: self.learnt[k].size, default=None)

    def columns(self, term: int) -> Array:
        """Those of a term of the first part."""
        return np.arange(*self._starts[0][term : term + 2])

    def places(self, random: int) -> Array:
        """Where a random factor's effects are in the vector of coefficients."""
        if random == self.lead:
            return np.arange(self.learnt[random].size) + self.width(0)
        return self.columns(self.parts[0].terms.index((random,)))

    @cached_property
    def curves(self) -> list["Curve"]:
        """One for each `s()`, or for each level of its `by`."""
        found = []
        for index in self.parts[0].shrunk:
            *by, item = sorted(
                (self.learnt[i] for i in self.parts[0].terms[index]),
                key=lambda own: own.variable.kind == "s",
            )
            if isinstance(item.basis, Smooth):
                grid = self.columns(index).reshape(self.shape(0, index), order="F")
                grid = grid.T if self.learnt[self.parts[0].terms[index][0]] is item else grid
                ends = [f"[{label}]" for label in by[0].labels] if by else [""]
                for end, columns in zip(ends, np.atleast_2d(grid), strict=True):
                    found.append(
                        Curve(item.variable.name + end, index, columns, item.basis.roughness)
                    )
        return found

    def shape(self, part: int, term: int) -> list[int]:
        """How many columns each variable of a term contributes."""
        return self._shapes[part][term]

    @cached_property
    def _shapes(self) -> list[list[list[int]]]:
        def shape(term: tuple[int, ...], codings: tuple[Coding, ...]) -> list[int]:
            pairs = zip((self.learnt[i] for i in term), codings, strict=True)
            sizes = [item.size - (item.is_factor and own != "full") for item, own in pairs]
            return [0] if term == (self.lead,) else sizes

        return [
            list(map(shape, p.terms, own)) for p, own in zip(self.parts, self.codings, strict=True)
        ]

    @cached_property
    def _starts(self) -> list[list[int]]:
        pairs = zip(self.parts, self._shapes, strict=True)
        return [list(accumulate(map(math.prod, own), initial=int(p.intercept))) for p, own in pairs]

    def width(self, part: int) -> int:
        return self._starts[part][-1]

    @property
    def total_width(self) -> int:
        return sum(map(self.width, range(len(self.parts))))

    def term_name(self, part: int, term: int) -> str:
        return term_name(self.variables, self.parts[part].terms[term])

    def design_terms(self, part: int, *, sum_coded: bool = False) -> list[Term]:
        """The columns in R's order, where a term's first variable varies fastest."""
        start = int(self.parts[part].intercept)
        result = [Term((), (), (), np.zeros(1, np.intp))] * start
        for index, term in enumerate(self.parts[part].terms):
            shape = self.shape(part, index)
            grid = np.arange(start, start + math.prod(shape)).reshape(shape, order="F")
            start += grid.size
            if term == (self.lead,):
                continue
            coded = [k for k, i in enumerate(term) if self.learnt[i].is_factor]
            numeric = [k for k in range(len(term)) if k not in coded]
            codings = tuple(
                "sum" if sum_coded and coding == "treatment" else coding
                for coding in (self.codings[part][index][k] for k in coded)
            )
            factors = tuple(self.slots[term[k]] for k in coded)
            grid = grid.transpose(numeric + coded)
            for picks in product(*(range(shape[k]) for k in numeric)):
                values = tuple(self.slots[term[k]] + j for k, j in zip(numeric, picks, strict=True))
                result.append(Term(factors, codings, values, np.ravel(grid[picks], order="F")))
        return result

    def coefficients(self, part: int) -> Iterator[Coefficient]:
        if self.parts[part].intercept:
            yield Coefficient(INTERCEPT, INTERCEPT, None, -1)
        for index, term in enumerate(self.parts[part].terms):
            name = self.term_name(part, index)
            sized = zip((self.learnt[i] for i in term), self.shape(part, index), strict=True)
            choices = [_column_names(item, count) for item, count in sized]
            for backwards in product(*reversed(choices)):
                names, levels = zip(*reversed(backwards), strict=True)
                found = [level for level in levels if level is not None]
                yield Coefficient(":".join(names), name, ":".join(found) if found else None, index)

    def with_factors(self, *factors: Learnt) -> "Encoding":
        """The same columns, with more factors at the end of each block's `codes`."""
        return replace(self, learnt=self.learnt + factors)


def _column_names(item: Learnt, count: int) -> list[tuple[str, str | None]]:
    name = item.variable.name
    if item.is_factor:
        labels = [*item.labels, *[SPARE] * item.has_spare][item.size - count :] if count else []
        return [(f"{name}[{level}]", level) for level in labels]
    if item.variable.kind in ("poly", "ns", "s"):
        return [(f"{name}[{k + 1}]", None) for k in range(count)]
    return [(name, None)]
