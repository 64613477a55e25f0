"""How the levels of the largest random factor, the *lead*, are tied to the columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter, even_slices, floats, look_up, scaled
from polars_poisson.core.parallel import WORKERS, fold
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Products

# A factor with more cells than this meets each level in few of them.
_DENSE_CELLS = 16
_FEW_LEVELS = 2_000  # These are not worth sharing between cores.
# The entries of a table of levels by columns that is made at one time.
TABLE_ENTRIES = 2_000_000
Levels = slice | Array
EVERY_LEVEL = slice(None)


@dataclass(frozen=True, eq=False)
class Links:
    """A row for each level and `width` columns: dense `at` some of them, and sparse elsewhere."""

    width: int
    at: Array
    dense: Array
    sparse: "scipy.sparse.csr_array | None" = None

    def __add__(self, other: "Links") -> "Links":
        sparse = None if self.sparse is None else self.sparse + other.sparse
        return replace(self, dense=self.dense + other.dense, sparse=sparse)

    def of(self, levels: Levels) -> "Links":
        sparse = None if self.sparse is None else self.sparse[levels]
        return replace(self, dense=self.dense[levels], sparse=sparse)

    def scaled(self, by_level: Array) -> "Links":
        sparse = self.sparse
        if sparse is not None:
            data = sparse.data * np.repeat(by_level, np.diff(sparse.indptr))
            sparse = scipy.sparse.csr_array((data, sparse.indices, sparse.indptr), sparse.shape)
        return replace(self, dense=self.dense * by_level[:, None], sparse=sparse)

    def widened(self, columns: Array) -> "Links":
        width, sparse = self.width + columns.shape[1], self.sparse
        if sparse is not None:
            parts = sparse.data, sparse.indices, sparse.indptr
            sparse = scipy.sparse.csr_array(parts, (len(columns), width))
        at = np.r_[self.at, self.width : width]
        return Links(width, at, np.hstack([self.dense, columns]), sparse)

    def times(self, matrix: Array) -> Array:
        product: Array = np.dot(self.dense, matrix[self.at])
        if self.sparse is not None:
            product += self.sparse @ matrix
        return product

    def transposed(self, by_level: Array) -> Array:
        """A vector over the levels, or each row of a matrix, times the links."""
        sums = np.zeros((*by_level.shape[:-1], self.width))
        sums[..., self.at] = np.dot(by_level, self.dense)
        return sums if self.sparse is None else sums + by_level @ self.sparse

    def summed(self, by_level: "scipy.sparse.csr_array") -> Array:
        """As `transposed`, for a sparse matrix."""
        sums = np.zeros((by_level.shape[0], self.width))
        sums[:, self.at] = by_level @ self.dense
        return sums if self.sparse is None else sums + (by_level @ self.sparse).toarray()

    @cached_property
    def _by_column(self) -> "scipy.sparse.csr_array":
        assert self.sparse is not None
        return self.sparse.T.tocsr()

    def gram(self, by_level: Array) -> Array:
        parts = zip(self._shares, even_slices(len(by_level), self._share_rows), strict=True)
        return fold(lambda part: part[0]._gram(by_level[part[1]]), list(parts))

    @property
    def _share_rows(self) -> int:
        return max(-(-len(self.dense) // WORKERS), _FEW_LEVELS)

    @cached_property
    def _shares(self) -> list["Links"]:
        return list(map(self.of, even_slices(len(self.dense), self._share_rows)))

    def _gram(self, by_level: Array) -> Array:
        weighted, gram = self.scaled(by_level), np.zeros((self.width, self.width))
        if self.sparse is not None:
            gram = (self._by_column @ weighted.sparse).toarray()
            gram[:, self.at] = mixed = self._by_column @ weighted.dense
            gram[self.at] += mixed.T
        gram[np.ix_(self.at, self.at)] = np.dot(self.dense.T, weighted.dense)
        return gram

    def dot_rows(self, table: Array) -> Array:
        """Each row times the same row of a table."""
        sums: Array = np.einsum("ij,ij->i", self.dense, table[:, self.at])
        if self.sparse is not None:
            rows = np.repeat(np.arange(len(table)), np.diff(self.sparse.indptr))
            sums += Scatter(rows, len(table))(self.sparse.data * table[rows, self.sparse.indices])
        return sums


class Places(NamedTuple):
    """Where each stacked column, and each cell of a narrow sheet, is among the free columns.

    One that is not among them has the place -1.
    """

    width: int
    dense: Array
    cells: list[Array]

    @classmethod
    def of(cls, design: Design, free: Array) -> "Places":
        places = np.full(design.slot_count, -1)
        places[design.solver_slots[free]] = np.arange(len(free))
        cells = [
            np.rint(sheet.cells_to_columns @ (places[sheet.columns] + 1.0)).astype(np.int32) - 1
            for sheet in design.layout.sheets
        ]
        return cls(len(free), places[design.dense_slots], cells)

    @property
    def has_sparse(self) -> bool:
        return any(len(cells) > _DENSE_CELLS for cells in self.cells)

    def links(self, products: Products, lead: Scatter, weights: Array) -> Links:
        """The weighted sums of the free columns, for each level."""
        at, tables, entries = [self.dense], [products.dense_by(lead, weights)], []
        for cells, key, scale in zip(self.cells, products.keys, products.scales, strict=True):
            values = scaled(weights, scale)
            if len(cells) > _DENSE_CELLS:
                columns = look_up(cells, key)
                entries.append((values * (columns >= 0), lead.codes, np.maximum(columns, 0)))
            else:
                pairs = np.multiply(lead.codes, len(cells), dtype=np.int32) + key
                tables.append(Scatter(pairs, lead.size * len(cells))(values).reshape(lead.size, -1))
                at.append(cells)
        sparse, places = None, np.concatenate(at)
        if entries:
            values, *pair = map(np.concatenate, zip(*entries, strict=True))
            sparse = scipy.sparse.csr_array((values, tuple(pair)), (lead.size, self.width))
            sparse.eliminate_zeros()
        return Links(self.width, places[places >= 0], np.hstack(tables)[:, places >= 0], sparse)


class LevelCovariance(NamedTuple):
    """Each effect of the lead is minus its `regression` on the columns, plus noise of its own.

    Under maximum likelihood it is also regressed on the log precisions, whose covariances with
    the columns and with each other are the rows of `extra`.
    """

    regression: Links
    noise: Array
    extra: Array

    def joint(self, covariance: Array) -> Array:
        """The columns' covariance with `extra`, and a last column of zeros for the place -1."""
        size, width = len(covariance), self.regression.width
        joint = np.zeros((width, width + 1))
        joint[:size, :size] = covariance
        joint[size:, :width], joint[:width, size:width] = self.extra, self.extra.T
        return joint

    @property
    def block_rows(self) -> int:
        return TABLE_ENTRIES // (self.regression.width + 1)

    def of_levels(self, joint: Array, levels: Levels) -> tuple[Array, Array]:
        """The variance of each effect, and minus its covariance with each column."""
        regression = self.regression.of(levels)
        table = regression.times(joint)
        return self.noise[levels] + regression.dot_rows(table), table

    def of_rows(self, joint: Array, places: Places, products: Products) -> Array:
        """What the lead adds to the variance of each row's predictor, for `block_rows` or fewer."""
        codes = products.levels[0]
        low, high = int(codes.min()), int(codes.max()) + 1
        levels: Levels = slice(low, high)
        if high - low > len(codes):
            levels, local = np.unique(codes, return_inverse=True)
        else:
            local = np.subtract(codes, low, dtype=np.intp)
        variances, table = self.of_levels(joint, levels)
        shared = np.einsum("ij,ji->i", look_up(table[:, places.dense], local, 0), products.dense)
        for cells, key, scale in zip(places.cells, products.keys, products.scales, strict=True):
            shared += scaled(table[local, look_up(cells, key)], scale)
        return floats(look_up(variances, local) - 2 * shared)
