"""How a model's columns are laid out, so that the one-hot matrix is never built.

Numeric columns are stacked densely. Terms with factors go into *sheets*: a joint code over a few
factors, an optional numeric multiplier, and a small matrix from joint cells to model columns.
Products are summed by joint code, and mapped to model columns once, after the last block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, joint_codes
from polars_poisson.core.blocks import BLOCK_ROWS, Coding, Term

# Two sheets of this many cells have a cross table that still fits a core's cache.
SHEET_CELLS = 360
# The tables of so many cells in all take 25 MB. BLAS multiplies the second many columns by as many
# others in the time that one pair of sheets takes.
_ALL_CELLS, _COLUMNS_PER_SHEET, _OPEN_SHEETS = 2_500, 7, 50
_DENSE_MAP_ENTRIES, _DENSE_PAIR_ENTRIES = 40_000, 3_000


@dataclass(frozen=True, eq=False)
class Sheet:
    factors: tuple[int, ...]
    shape: tuple[int, ...]
    values: tuple[int, ...]
    columns: Array
    cells_to_columns: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def indicators(self) -> Array:
        matrix = self.cells_to_columns.T
        return np.ascontiguousarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())

    @cached_property
    def columns_to_cells(self) -> Any:
        """The transpose, in the form that multiplies a table of cells by cells quickest."""
        matrix = self.cells_to_columns.T
        return (
            scipy.sparse.csr_array(matrix)
            if math.prod(matrix.shape) > _DENSE_PAIR_ENTRIES
            else matrix
        )


def _coding_matrix(size: int, coding: Coding, sparse: bool) -> Any:
    identity = scipy.sparse.eye_array(size, format="csr") if sparse else np.eye(size)
    if coding != "sum":
        return identity if coding == "full" else identity[:, 1:]
    return identity[:, 1:] - identity[:, np.zeros(size - 1, int)]


def _sheet(terms: Sequence[Term], sizes: Sequence[int]) -> Sheet:
    factors = tuple(dict.fromkeys(factor for term in terms for factor in term.factors))
    shape = tuple(sizes[factor] for factor in factors)
    columns = np.concatenate([term.columns for term in terms])
    sparse = math.prod(shape) * len(columns) > _DENSE_MAP_ENTRIES
    levels = np.unravel_index(np.arange(math.prod(shape)), shape, order="F")
    blocks = []
    for term in terms:
        own = [sizes[factor] for factor in term.factors]
        matrices = [_coding_matrix(*pair, sparse) for pair in zip(own, term.codings, strict=True)]
        matrix = reduce(scipy.sparse.kron if sparse else np.kron, reversed(matrices))
        cells = joint_codes([levels[factors.index(factor)] for factor in term.factors], own)
        blocks.append((matrix.tocsr() if sparse else matrix)[cells])
    joined = scipy.sparse.hstack(blocks, format="csr") if sparse else np.hstack(blocks)
    return Sheet(factors, shape, terms[0].values, columns, joined)


def _cells(terms: Sequence[Term], sizes: Sequence[int]) -> int:
    return math.prod(sizes[factor] for factor in {f for term in terms for f in term.factors})


def _packed(terms: Sequence[Term], sizes: Sequence[int], limit: int) -> list[list[Term]]:
    """First-fit packing of terms into sheets, largest first."""
    sheets: list[list[Term]] = []
    # By their numeric multiplier, the sheets with their factors. Only the latest may grow.
    forms: dict[tuple[int, ...], list[tuple[set[int], list[Term]]]] = {}
    for term in sorted(terms, key=lambda own: _cells([own], sizes), reverse=True):
        alike = forms.setdefault(term.values, [])
        for factors, sheet in alike[-_OPEN_SHEETS:]:
            joint = factors.union(term.factors)
            if len(joint) == len(factors) or math.prod(sizes[f] for f in joint) <= limit:
                factors.update(joint)
                sheet.append(term)
                break
        else:
            sheets.append([term])
            alike.append((set(term.factors), sheets[-1]))
    return sheets


class Layout:
    """Where each column lives. With `expand`, which suits small data, all columns are dense."""

    def __init__(
        self,
        terms: Sequence[Term],
        sizes: Sequence[int],
        absorbed: Sequence[int] = (),
        *,
        expand: bool = False,
        sheet_cells: int = SHEET_CELLS,
    ) -> None:
        self.terms, self.sizes, self.absorbed = terms, sizes, absorbed
        self.width = sum(len(term.columns) for term in terms)
        coded = [term for term in terms if term.factors and len(term.columns)]
        self.plain = [term for term in terms if not term.factors]
        self.has_constant = bool(terms) and not (terms[0].factors or terms[0].values)
        self.expanded = [_sheet([term], sizes) for term in coded if expand]
        packed = [] if expand else _packed(coded, sizes, sheet_cells)
        self.sheets = [_sheet(sheet, sizes) for sheet in packed]
        stacked = [term.columns for term in self.plain] + [s.columns for s in self.expanded]
        self.dense_columns = np.concatenate([np.zeros(0, np.intp), *stacked])
        # Coefficient vectors hold the columns, then the effects of each absorbed factor.
        ends = np.cumsum([self.width, *(sizes[factor] for factor in absorbed)]).tolist()
        self.effects = [slice(*ends[k : k + 2]) for k in range(len(absorbed))]
        self.length: int = ends[-1]

    @cached_property
    def is_numeric(self) -> Array:
        numeric = np.zeros(self.width, bool)
        for term in self.terms:
            numeric[term.columns] = bool(term.values)
        return numeric

    @cached_property
    def narrow(self) -> "Layout":
        """The layout with the fewest cells, for sums that are kept per cluster or level."""
        if not self.sheets:
            return self
        return Layout(self.terms, self.sizes, self.absorbed, sheet_cells=0)


def lay_out(
    terms: Sequence[Term], sizes: Sequence[int], absorbed: Sequence[int], *, expand: bool
) -> Layout:
    """The quickest layout. Each pair of sheets has a table, so many factors need small sheets."""
    coded = [term for term in terms if term.factors and len(term.columns)]
    indicators, limit = sum(len(term.columns) for term in coded), SHEET_CELLS
    if expand or indicators <= 2:
        return Layout(terms, sizes, absorbed, expand=True)
    cells = [_cells(sheet, sizes) for sheet in _packed(coded, sizes, limit)]
    while sum(cells) > max(_ALL_CELLS, 2 * indicators) and limit > 1:
        limit //= 2
        cells = [_cells(sheet, sizes) for sheet in _packed(coded, sizes, limit)]
    is_dense = limit < SHEET_CELLS and indicators < _COLUMNS_PER_SHEET * len(cells)
    return Layout(terms, sizes, absorbed, expand=is_dense, sheet_cells=limit)


@dataclass(frozen=True, eq=False)
class Design:
    """A layout in *solver coordinates*.

    Normal equations square the condition number. So a column that is nearly a combination of
    others (`year^2`, a value near 1e9) is replaced by what it adds to them: column
    `derived_at[k]` becomes the model's columns times `derived[k]`, computed row by row.
    """

    layout: Layout
    derived_at: tuple[int, ...] = ()
    derived: tuple[Array, ...] = field(default=(), repr=False)

    @property
    def block_rows(self) -> int:
        """Rows per block: few enough to stay in cache, many enough to outweigh the cross tables."""
        stacked = len(self.layout.dense_columns) + len(self.derived)
        largest = sorted([1, 1, *(sheet.size for sheet in self.layout.sheets)])[-2:]
        cached = min(BLOCK_ROWS, max(2_048, 700_000 // (stacked + 1)))
        return max(cached, min(math.prod(largest) // 2, 8_000_000 // (stacked + 8)))

    @cached_property
    def dense_slots(self) -> Array:
        """Each stacked column's place among the model's columns followed by the derived ones."""
        extra = np.arange(len(self.derived)) + self.layout.width
        return np.concatenate([self.layout.dense_columns, extra])

    @cached_property
    def solver_slots(self) -> Array:
        slots = np.arange(self.layout.width)
        slots[list(self.derived_at)] = np.arange(len(self.derived)) + self.layout.width
        return slots

    @property
    def slot_count(self) -> int:
        return self.layout.width + len(self.derived)

    @property
    def cell_count(self) -> int:
        return len(self.dense_slots) + sum(sheet.size for sheet in self.layout.sheets)

    def spread(self, values: Array, at: Array) -> Array:
        """A vector of full length that holds `values` at the given columns."""
        full = np.zeros((*values.shape[:-1], self.layout.length))
        full[..., at] = values
        return full

    def marks(self, columns: Array) -> Array:
        """For each of the model's columns, whether it is one of these."""
        marked = np.zeros(self.layout.width, bool)
        marked[columns] = True
        return marked

    def to_model(self, solver: Array) -> Array:
        """Solver coordinates, along the last axis, as the model's coefficients."""
        if not self.derived:
            return solver
        plain = solver.copy()
        plain[..., self.derived_at] = 0
        model: Array = plain + solver[..., self.derived_at] @ np.array(self.derived)
        return model

    def to_solver_rows(self, rows: Array) -> Array:
        """Linear functions of the model's columns as functions of solver coordinates."""
        if not self.derived:
            return rows
        moved = rows.copy()
        moved[..., self.derived_at] = rows @ np.array(self.derived)[:, : self.layout.width].T
        return moved

    def deriving(self, at: Array, combinations: Array) -> "Design":
        """Replace columns by combinations of the present solver columns."""
        added = zip(at.tolist(), self.to_model(combinations), strict=True)
        known = dict(zip(self.derived_at, self.derived, strict=True)) | dict(added)
        return replace(self, derived_at=tuple(known), derived=tuple(known.values()))

    @cached_property
    def narrow(self) -> "Design":
        return replace(self, layout=self.layout.narrow)

    def cells_to_solver(self, sums: Array) -> Array:
        """Map the rows of `Products.by_key` (stacked columns, then cells) to solver columns."""
        start = len(self.dense_slots)
        result = np.zeros((self.slot_count, *sums.shape[1:]))
        result[self.dense_slots] = sums[:start]
        for sheet in self.layout.sheets:
            result[sheet.columns] = sheet.cells_to_columns.T @ sums[start : start + sheet.size]
            start += sheet.size
        return result[self.solver_slots] if self.derived else result
