"""Which imagined rows have a mean of zero, whichever way the separated coefficients run off.

A direction of separation is one of many, and another may raise a row that it lowers. But rows that
agree along the generic `limit_probe` move alike. So a row surely vanishes if it agrees with a
separated row of the data, or with the sum of two.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block, Source
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor

# Rows agree if they differ by less than this share along the probe.
_SAME = 1e-7


def _along_probe(predictor: Predictor, products: Products) -> Array:
    """The group of each row as the real part, by which NumPy sorts first, and its value."""
    assert predictor.limit_probe is not None
    values = products.predict(predictor.limit_probe.vector)
    return np.asarray((np.arange(len(values))[:, None] if values.ndim > 1 else 0) + 1j * values)


def _separated(predictor: Predictor, block: Block) -> list[Array]:
    products = Products(predictor.design, block)
    is_separated = products.limit_signs(predictor.directions) < 0
    return [np.unique(_along_probe(predictor, products)[is_separated])]


@dataclass(frozen=True)
class Vanishing:
    predictor: Predictor
    known: Array

    @classmethod
    def of(cls, predictor: Predictor, source: Source) -> "Vanishing | None":
        if not (predictor.directions and predictor.limit_probe):
            return None
        known = np.concatenate(source.reduce(partial(_separated, predictor)))
        return cls(predictor, np.unique(known)) if len(known) else None

    def _is_known(self, values: Array) -> Array:
        margin = 1j * _SAME * np.abs(values.imag)
        ends = (np.searchsorted(self.known, values + side * margin) for side in (-1, 1))
        return np.asarray(np.not_equal(*ends))

    def open_unsure(self, eta: Array, products: Products, block: Block) -> None:
        """Set to NaN each predictor that is minus infinity only by the way that the fit took."""
        if (is_zero := np.isneginf(eta)).any():
            eta[is_zero & ~self._is_sure(products, block)] = np.nan

    def _is_sure(self, imagined: Products, block: Block) -> Array:
        """`block` holds the rows of the data from which these were imagined."""
        new = _along_probe(self.predictor, imagined)
        old = _along_probe(self.predictor, Products(self.predictor.design, block))
        return self._is_known(new) | self._is_known(new - 1j * old.imag)
