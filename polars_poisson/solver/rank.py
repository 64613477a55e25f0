"""Which columns the rows determine, decided in term order with the accuracy of a QR."""

from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.blocks import Array, Block, Source, floats
from polars_poisson.core.errors import DataError
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import independent, remainders, without_noise
from polars_poisson.solver.products import Products, assemble

# A column with less than this share of its squared length to itself is recomputed on the rows.
WEAK_PIVOT = 1e-5
# The share of its length that a column must keep: the tolerance of R's glm.
ALIAS_TOLERANCE = 1e-11
_MAX_REFINEMENTS = 8


class Rows(NamedTuple):
    """A choice of rows: all, those with events, or those that `directions` do not separate."""

    events: bool = False
    directions: tuple[Array, ...] = ()

    def weights(self, products: Products) -> Array:
        if self.events:
            return floats(products.block.y > 0)
        return floats(products.limit_signs(self.directions) == 0)


class Span(NamedTuple):
    """`null` has a row, in the model's columns, for each of the `dependent` columns."""

    design: Design
    free: Array
    dependent: Array
    null: Array


def _gram_tables(design: Design, rows: Rows, block: Block) -> tuple[Array, ...]:
    products = Products(design, block)
    return products.cross(products, rows.weights(products))


def _gram(source: Source, design: Design, rows: Rows, columns: Array) -> Array:
    tables = source.reduce(partial(_gram_tables, design, rows), design.block_rows)
    gram = assemble(tables, design)[columns[:, None], columns]
    if not np.isfinite(gram).all():
        raise DataError("A predictor is so large that its square overflows. Rescale it.")
    return gram


def span(source: Source, design: Design, columns: Array, rows: Rows) -> Span:
    """Split `columns` into free and dependent ones on the chosen rows."""
    gram = _gram(source, design, rows, columns)
    lengths, numeric = np.sqrt(gram.diagonal()), design.layout.is_numeric[columns]
    noise, refinements = ALIAS_TOLERANCE * lengths, 0
    while True:
        own = gram.diagonal()
        keep = independent(gram, np.maximum(WEAK_PIVOT * own, noise**2))
        if keep.all():
            return Span(design, columns, columns[:0], np.zeros((0, design.layout.length)))
        weak, combinations = columns[~keep], without_noise(remainders(gram, keep), np.sqrt(own))
        left = np.vecdot(combinations @ gram, combinations)
        combinations = design.spread(combinations, columns)
        vectors = design.to_model(combinations)[:, columns]
        noise[~keep] = np.maximum(noise[~keep], 1e-14 * np.abs(vectors) @ lengths)
        vectors = without_noise(vectors, lengths)
        # Indicator columns have a Gram matrix of whole numbers, which needs no second look.
        counted = ~vectors[:, numeric].any(axis=1) & (left < 1e-6 + 1e-12 * own[~keep])
        whole = counted[:, None] & (np.abs(vectors - vectors.round()) < 1e-7)
        vectors = np.where(whole, vectors.round(), vectors)
        unsure = ~counted & (left + 1e-13 * own[~keep] > noise[~keep] ** 2)
        if not unsure.any() or refinements == _MAX_REFINEMENTS:
            return Span(
                _without(design, weak), columns[keep], weak, design.spread(vectors, columns)
            )
        design, refinements = design.deriving(weak[unsure], combinations[unsure]), refinements + 1
        gram = _gram(source, design, rows, columns)


def _without(design: Design, columns: Array) -> Design:
    pairs = zip(design.derived_at, design.derived, strict=True)
    kept = {at: vector for at, vector in pairs if at not in columns}
    return Design(design.layout, tuple(kept), tuple(kept.values()))


def reconditioned(design: Design, free: Array, information: Array) -> Design:
    """Derive the columns that very unequal weights have made nearly collinear."""
    keep = independent(information, WEAK_PIVOT * information.diagonal())
    return design.deriving(free[~keep], design.spread(remainders(information, keep), free))
