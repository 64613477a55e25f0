"""The products of a design with one block: X b, X'v, X'WX and x'Vx.

A design without sheets also takes blocks with a leading axis of groups.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement, product
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from polars_poisson.core.arrays import (
    Array,
    Scatter,
    floats,
    joint_codes,
    look_up,
    scaled,
    times_vector,
)
from polars_poisson.core.blocks import Block
from polars_poisson.solver.design import Design, Sheet

# Rounding error in x'd, as a share of the terms that cancel in it.
CANCELLATION = 1e-13
_KEPT_ENTRIES = 10_000


class Ray(NamedTuple):
    """A direction d among the coefficients. A row feels it if x'd is more than rounding error.

    That is `noise`, from the errors in d itself, plus `share` of the terms that cancel in x'd.
    """

    vector: Array
    noise: float = 0.0
    share: float = CANCELLATION


class Products:
    def __init__(self, design: Design, block: Block) -> None:
        self.design, self.layout, self.block = design, design.layout, block
        self.keys = [self._key(sheet) for sheet in self.layout.sheets]
        self.scales = [self._value(sheet.values) for sheet in self.layout.sheets]
        self.levels = [block.codes[factor] for factor in self.layout.absorbed]
        # A stack is read so often that it keeps its columns, and so does a small block.
        is_small = block.y.size * len(design.dense_slots) <= _KEPT_ENTRIES and not design.derived
        kept: Any = block.memo if block.columns is None and is_small else block.columns
        if kept is not None and self.layout in kept:
            self.dense: Array = kept[self.layout]
            return
        self.dense = np.empty((*block.y.shape[:-1], len(design.dense_slots), block.y.shape[-1]))
        for row, term in enumerate(self.layout.plain):
            value = self._value(term.values)
            self.dense[..., row, :] = 1.0 if value is None else value
        row = len(self.layout.plain)
        for sheet in self.layout.expanded:
            key, value = self._key(sheet), self._value(sheet.values)
            own = self.dense[..., row : (row := row + len(sheet.indicators)), :]
            own[:] = scaled(look_up(sheet.indicators, key, axis=1), value).swapaxes(0, -2)
        for offset, combination in enumerate(design.derived):
            self.dense[..., row + offset, :] = self.predict(combination)
        if kept is not None:
            kept[self.layout] = self.dense

    def _key(self, sheet: Sheet) -> Array:
        codes = [self.block.codes[factor] for factor in sheet.factors]
        return (joint_codes(codes, sheet.shape) if codes[1:] else codes[0]).astype(
            np.int32, copy=False
        )

    def _value(self, values: tuple[int, ...]) -> Array | None:
        result = None
        for position in values:
            result = scaled(self.block.values[position], result)
        return result

    @cached_property
    def scatters(self) -> list[Scatter]:
        return [Scatter(k, s.size) for k, s in zip(self.keys, self.layout.sheets, strict=True)]

    @cached_property
    def by_row(self) -> Array:
        return (
            np.stack(list(self.dense), axis=1) if 0 < len(self.dense) <= 8 else self.dense.T.copy()
        )

    def predict(
        self, coefficients: Array, *, absolute: bool = False, ordered: bool = False
    ) -> Array:
        """The model's own columns times `coefficients`.

        `absolute` adds the sizes of the terms. `ordered` keeps out BLAS, whose rounding depends
        on where in a block a row falls.
        """
        size: Any = np.abs if absolute else np.asarray
        columns = self.layout.dense_columns
        dense = size(self.dense[..., : len(columns), :])
        weights = size(coefficients[..., columns])
        eta: Array
        if ordered or len(columns) < 2:
            first = int(self.layout.has_constant)
            eta = np.full(self.block.y.shape, weights[..., :1] if first else 0.0)
            for row in range(first, len(columns)):
                eta += weights[..., row, None] * dense[..., row, :]
        else:
            eta = (weights[..., None, :] @ dense)[..., 0, :]
        for sheet, key, scale in zip(self.layout.sheets, self.keys, self.scales, strict=True):
            matrix = abs(sheet.cells_to_columns) if absolute else sheet.cells_to_columns
            eta += size(scaled(look_up(matrix @ size(coefficients[sheet.columns]), key), scale))
        for effects, level in zip(self.layout.effects, self.levels, strict=True):
            eta += look_up(size(coefficients[effects]), level)
        return eta

    def predict_from(self, start: Array, move: Array) -> Array:
        """The predictor at model coefficients `start` plus a `move` in solver coordinates."""
        if not self.design.derived:
            return self.predict(start + move)
        at = list(self.design.derived_at)
        plain = move.copy()
        plain[at] = 0
        # Summed apart, so that the rounding of a large start is the same on every pass.
        eta: Array = self.predict(plain) + move[at] @ self.dense[-len(at) :]
        return eta + self.predict(start) if start.any() else eta

    def signs(self, ray: Ray) -> Array:
        """The sign of each row along a ray, with rounding error counted as zero."""
        along = self.predict(ray.vector)
        if 0 < len(felt := np.flatnonzero(along)) < len(along) // 4 and along.ndim == 1:
            along[felt] = Products(self.design, self.block.take(felt)).signs(ray)
            return along
        if not len(felt):
            return along
        noise = ray.noise + ray.share * self.predict(ray.vector, absolute=True)
        signs: Array = np.sign(along) * (np.abs(along) > noise)
        return signs

    def limit_signs(self, directions: tuple[Ray, ...]) -> Array:
        """Where each row's predictor goes: the first direction that moves it decides."""
        signs = self.signs(directions[0]) if directions else np.zeros(self.block.y.shape)
        for direction in directions[1:]:
            signs = np.where(signs == 0, self.signs(direction), signs)
        return signs

    def transposed(self, vector: Array) -> Array:
        """X'v in solver coordinates."""
        sums = np.zeros((*vector.shape[:-1], self.design.slot_count))
        sums[..., self.design.dense_slots] = times_vector(self.dense, vector)
        for sheet, scatter, scale in zip(
            self.layout.sheets, self.scatters, self.scales, strict=True
        ):
            sums[sheet.columns] = sheet.cells_to_columns.T @ scatter(scaled(vector, scale))
        return sums[..., self.design.solver_slots] if self.design.derived else sums

    def predict_each(self, coefficients: Array, rows: slice) -> Array:
        """For some rows, a column for each column of coefficients. Effects are left out."""
        eta: Array = self.dense[:, rows].T @ coefficients[self.layout.dense_columns]
        for sheet, key, scale in zip(self.layout.sheets, self.keys, self.scales, strict=True):
            own = look_up(sheet.columns_to_cells.T @ coefficients[sheet.columns], key[rows], axis=0)
            eta += own if scale is None else own * scale[rows, None]
        return eta

    def transposed_each(self, values: Array, rows: slice) -> Array:
        """For some rows, X'v for each column of `values`. No column may be derived."""
        sums, ones = np.zeros((self.layout.width, values.shape[1])), np.ones(len(values))
        sums[self.layout.dense_columns] = self.dense[:, rows] @ values
        for sheet, key, scale in zip(self.layout.sheets, self.keys, self.scales, strict=True):
            cells = Scatter(key[rows], sheet.size)(ones if scale is None else scale[rows], values)
            sums[sheet.columns] = sheet.columns_to_cells @ cells
        return sums

    def extents(self) -> Array:
        """A bound on the size of each solver column."""
        kept = {} if self.block.columns is None else self.block.columns
        key = (self.layout, "extents")
        if key not in kept:
            kept[key] = np.maximum(self.dense.max(-1), -self.dense.min(-1))
        sizes = np.ones((*self.dense.shape[:-2], self.design.slot_count))
        sizes[..., self.design.dense_slots] = kept[key]
        for sheet, scale in zip(self.layout.sheets, self.scales, strict=True):
            if scale is not None:
                sizes[sheet.columns] = np.abs(floats(scale)).max()
        return sizes[..., self.design.solver_slots]

    def cross(
        self, other: "Products", weights: Array, *, single: bool = False
    ) -> tuple[Array, ...]:
        """The tables from which `assemble` makes X'WZ. They add up over blocks.

        With `single`, a wide product is in single precision, which errs by about 1e-7.
        """
        tables = [self._dense_cross(other, weights, single), *self._sheets_by_dense(other, weights)]
        if other is not self:
            tables += other._sheets_by_dense(self, weights)
        for i, j in _sheet_pairs(self.design, other.design, other is self):
            left, right = self.layout.sheets[i], other.layout.sheets[j]
            both = scaled(scaled(weights, self.scales[i]), other.scales[j])
            if left.factors == right.factors:
                summed = not right.values and other.layout.has_constant
                tables.append(tables[1 + i][:, 0] if summed else self.scatters[i](both))
            else:
                pairs = np.multiply(self.keys[i], right.size, dtype=np.int32)
                pairs += other.keys[j]
                tables.append(Scatter(pairs, left.size * right.size)(both).reshape(left.size, -1))
        return tuple(tables)

    def _dense_cross(self, other: "Products", weights: Array, single: bool) -> Array:
        left, right = self.dense, other.dense
        rows, columns = left.shape[-2], right.shape[-2]
        table: Array
        if weights.size > 4_096 and (columns <= 2 or max(rows, columns) <= 10):
            # BLAS's matrix kernels are slow on so few columns, and its dot product is not.
            table = np.empty((*left.shape[:-1], columns))
            for k in range(columns):
                is_constant = k == 0 and other.layout.has_constant
                weighted = floats(weights) if is_constant else right[..., k, :] * weights
                start = k if other is self else 0
                table[..., start:, k] = times_vector(left[..., start:, :], weighted)
                table[..., :start, k] = table[..., k, :start] if start else 0
        elif other is self and left.ndim == 2 and rows > 10 and weights.min() >= 0:
            if single:
                rooted = left.astype(np.float32)
                rooted *= np.sqrt(weights.astype(np.float32))
            else:
                rooted = left * np.sqrt(weights)
            table = floats(np.dot(rooted, rooted.T))  # Symmetric, so BLAS does half the work.
        else:
            table = left @ (right * weights[..., None, :]).swapaxes(-1, -2)
        return table

    def _sheets_by_dense(self, other: "Products", weights: Array) -> list[Array]:
        pairs = zip(self.scatters, self.scales, strict=True)
        return [other.dense_by(scatter, scaled(weights, scale)) for scatter, scale in pairs]

    def dense_by(self, scatter: Scatter, weights: Array) -> Array:
        """Weighted sums of the stacked columns, a row for each of `scatter`'s codes."""
        if 0 < len(self.dense) <= 3:
            plain = self.layout.has_constant
            columns = [weights] * plain + [weights * row for row in self.dense[int(plain) :]]
            return np.array(list(map(scatter, columns))).T
        return scatter(weights, self.by_row)

    def by_key(self, scatter: Scatter, weights: Array) -> Array:
        """X'v for each of `scatter`'s codes, as columns. See `Design.cells_to_solver`."""
        tables = [self.dense_by(scatter, weights).T]
        for sheet, key, scale in zip(self.layout.sheets, self.keys, self.scales, strict=True):
            pairs = joint_codes([scatter.codes, key], [scatter.size, sheet.size])
            sums = Scatter(pairs, sheet.size * scatter.size)
            tables.append(sums(scaled(weights, scale)).reshape(sheet.size, -1))
        return np.concatenate(tables) if len(tables) > 1 else tables[0]

    def quadratic(self, form: "Form") -> Array:
        """x'Vx for every row."""
        result: Array = np.einsum("...kn,...kn->...n", form.dense @ self.dense, self.dense)
        if form.by_dense:
            rows = zip(form.by_dense, self.keys, self.scales, strict=True)
            picked = (scaled(look_up(table, key, axis=0).T, scale) for table, key, scale in rows)
            result += np.einsum("kn,kn->n", reduce(iadd, picked), self.dense)
        for (i, j), table in form.pairs.items():
            at = self.keys[i] if table.ndim == 1 else self.keys[i] * table.shape[1] + self.keys[j]
            result += scaled(scaled(look_up(table, at), self.scales[i]), self.scales[j])
        return result

    def solver_rows(self) -> Array:
        """As `rows`, in solver coordinates."""
        rows = self.rows()
        if self.design.derived:
            rows[:, self.design.derived_at] = self.dense[-len(self.design.derived) :].T
        return rows

    def rows(self) -> Array:
        """The model's columns in full. For a handful of rows only."""
        matrix = np.zeros((*self.block.y.shape, self.layout.width))
        columns = self.layout.dense_columns
        matrix[..., columns] = self.dense[..., : len(columns), :].swapaxes(-1, -2)
        for sheet, key, scale in zip(self.layout.sheets, self.keys, self.scales, strict=True):
            matrix[:, sheet.columns] = scaled(_array(sheet.cells_to_columns[key]).T, scale).T
        return matrix


def _array(matrix: Any) -> Array:
    dense: Array = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    return dense


def _sheet_pairs(left: Design, right: Design, symmetric: bool) -> list[tuple[int, int]]:
    rows, columns = range(len(left.layout.sheets)), range(len(right.layout.sheets))
    return list(combinations_with_replacement(rows, 2) if symmetric else product(rows, columns))


def assemble(tables: tuple[Array, ...], left: Design, right: Design | None = None) -> Array:
    """X'WZ in solver coordinates, from summed `Products.cross` tables. Z defaults to X."""
    symmetric, right = right is None, right or left
    remaining = iter(tables)
    matrix = np.zeros((*tables[0].shape[:-2], left.slot_count, right.slot_count))
    matrix[..., left.dense_slots[:, None], right.dense_slots] = next(remaining)

    def place(rows: Array, columns: Array, block: Array) -> None:
        matrix[rows[:, None], columns] = block
        if symmetric:
            matrix[columns[:, None], rows] = block.T

    for sheet in left.layout.sheets:
        place(sheet.columns, right.dense_slots, sheet.cells_to_columns.T @ next(remaining))
    for sheet in [] if symmetric else right.layout.sheets:
        place(left.dense_slots, sheet.columns, (sheet.cells_to_columns.T @ next(remaining)).T)
    for i, j in _sheet_pairs(left, right, symmetric):
        a, b, table = left.layout.sheets[i], right.layout.sheets[j], next(remaining)
        if table.ndim == 1:
            block = a.cells_to_columns.T @ (b.cells_to_columns * table[:, None])
        else:
            block = (b.columns_to_cells @ (a.columns_to_cells @ table).T).T
        place(a.columns, b.columns, _array(block))
    if left.derived or right.derived:
        return matrix[..., left.solver_slots[:, None], right.solver_slots]
    return matrix


@dataclass(frozen=True)
class Form:
    """A symmetric matrix as look-up tables for `Products.quadratic`."""

    dense: Array
    by_dense: list[Array]
    pairs: dict[tuple[int, int], Array]

    per_group = ("dense",)

    @classmethod
    def of(cls, design: Design, free: Array, matrix: Array) -> "Form":
        slots, stacked, sheets = design.solver_slots[free], design.dense_slots, design.layout.sheets
        full = np.zeros((*matrix.shape[:-2], design.slot_count, design.slot_count))
        full[..., slots[:, None], slots] = matrix
        by_dense = [2 * (s.cells_to_columns @ full[s.columns[:, None], stacked]) for s in sheets]
        pairs = {}
        for i, j in _sheet_pairs(design, design, True):
            a, b = sheets[i], sheets[j]
            half = a.cells_to_columns @ full[a.columns[:, None], b.columns]
            if a.factors == b.factors:
                table = (b.cells_to_columns * half).sum(axis=1)
            else:
                table = np.ascontiguousarray((b.cells_to_columns @ half.T).T)
            pairs[i, j] = table * (1 if i == j else 2)
        return cls(full[..., stacked[:, None], stacked], by_dense, pairs)
