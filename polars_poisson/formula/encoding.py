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
from polars_poisson.formula.bases import Basis
from polars_poisson.formula.terms import Part, Variable

INTERCEPT = "(Intercept)"


@dataclass(frozen=True, eq=False)
class Learnt:
    """A variable with its levels (as labels, reference first) or its basis.

    `scores` holds the number that stands for each level of a `score()`.
    """

    variable: Variable
    levels: pl.Series | None = None
    basis: Basis | None = None
    scores: Array | None = None

    per_group = ("basis",)

    @property
    def is_factor(self) -> bool:
        return self.variable.kind == "factor"

    @cached_property
    def labels(self) -> list[str]:
        return [] if self.levels is None else self.levels.to_list()

    @property
    def size(self) -> int:
        """The number of levels of a factor, or of columns of anything else."""
        is_coded = self.is_factor and self.levels is not None
        return len(self.levels) if is_coded and self.levels is not None else self.variable.degree

    @cached_property
    def _dtype(self) -> pl.Enum:
        return pl.Enum([] if self.levels is None else self.levels)

    def positions(self, labels: pl.Series) -> Array:
        """Each label's place among the levels, or -1."""
        if self.levels is not None and labels.equals(self.levels):
            return np.arange(len(labels))
        codes = labels.cast(self._dtype, strict=False).to_physical()
        return codes.cast(pl.Int64).fill_null(-1).to_numpy()


class Coefficient(NamedTuple):
    """The name of one model column. `term` counts from 0; the intercept's is -1."""

    name: str
    variable: str
    level: str | None
    term: int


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

    def shape(self, part: int, term: int) -> list[int]:
        """How many columns each variable of a term contributes."""
        pairs = zip(self.parts[part].terms[term], self.codings[part][term], strict=True)
        return [self.learnt[i].size - (self.learnt[i].is_factor and c != "full") for i, c in pairs]

    def width(self, part: int) -> int:
        terms = range(len(self.parts[part].terms))
        return self.parts[part].intercept + sum(math.prod(self.shape(part, t)) for t in terms)

    @property
    def total_width(self) -> int:
        return sum(map(self.width, range(len(self.parts))))

    def term_name(self, part: int, term: int) -> str:
        return ":".join(self.variables[i].name for i in self.parts[part].terms[term])

    def design_terms(self, part: int, *, sum_coded: bool = False) -> list[Term]:
        """The columns in R's order, where a term's first variable varies fastest."""
        start = int(self.parts[part].intercept)
        result = [Term((), (), (), np.zeros(1, np.intp))] * start
        for index, term in enumerate(self.parts[part].terms):
            shape = self.shape(part, index)
            grid = np.arange(start, start + math.prod(shape)).reshape(shape, order="F")
            start += grid.size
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
        return [(f"{name}[{level}]", level) for level in item.labels[item.size - count :]]
    if item.variable.kind in ("poly", "ns"):
        return [(f"{name}[{k + 1}]", None) for k in range(count)]
    return [(name, None)]
