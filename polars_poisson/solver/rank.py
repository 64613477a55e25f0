"""Which columns the rows determine, decided in term order with the accuracy of a QR."""

from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, floats
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.errors import DataError
from polars_poisson.core.parallel import Largest
from polars_poisson.solver.design import Design
from polars_poisson.solver.linalg import independent, remainders, without_noise
from polars_poisson.solver.products import CANCELLATION, Products, Ray, assemble

# A column with less than this share of its squared length to itself is recomputed on the rows.
WEAK_PIVOT = 1e-5
# The share of its length that a column must keep: the tolerance of R's glm.
ALIAS_TOLERANCE = 1e-11
# What is left of a null vector on a row, as a share of its largest term on a typical one.
_NULL_NOISE = 1e-12
_MAX_REFINEMENTS = 8
# With more, it pays to leave out the rows that are not chosen.
_MANY_COLUMNS = 100
# The rounding of a combination of columns, and of its squared length through the Gram matrix.
_VECTOR_NOISE, _GRAM_NOISE = 1e-14, 1e-13
# Among indicators, a squared remainder below the first two is zero, and the last rounds a weight.
_NO_COUNT, _NO_SHARE, _NEARLY_WHOLE = 1e-6, 1e-12, 1e-7


class Rows(NamedTuple):
    """A choice of rows: all, those with events, or those that `directions` do not separate."""

    events: bool = False
    directions: tuple[Ray, ...] = ()

    def weights(self, products: Products) -> Array:
        if self.events:
            return floats(products.block.y > 0)
        return floats(products.limit_signs(self.directions) == 0)


class Span(NamedTuple):
    """`null` has a row, in the model's columns, for each of the `dependent` columns.

    `noise` bounds what rounding leaves of each on the rows, and `touched` marks the columns that
    any of them holds.
    """

    design: Design
    free: Array
    dependent: Array
    null: Array
    noise: Array
    touched: Array

    @property
    def probe(self) -> Ray | None:
        return generic_ray(self.null, self.noise) if len(self.null) else None


def generic_ray(vectors: Array, noise: Array) -> Ray:
    """A mix of the vectors: a row that misses it, almost surely, misses them all."""
    sizes = np.where(noise > 0, noise / _NULL_NOISE, np.abs(vectors).max(axis=1))
    weights = np.random.default_rng(0).uniform(1, 2, len(vectors)) / sizes
    return Ray(weights @ vectors, float(np.linalg.norm(weights * noise)), 10 * CANCELLATION)


def _gram_tables(design: Design, rows: Rows, block: Block) -> tuple[tuple[Array, ...], float]:
    products = Products(design, block)
    weights = rows.weights(products)
    if len(design.dense_slots) > _MANY_COLUMNS and weights.any():
        products, weights = (
            Products(design, block.take(np.flatnonzero(weights))),
            weights[weights > 0],
        )
    return products.cross(products, weights), weights.sum()


def _gram(source: Source, design: Design, rows: Rows, columns: Array) -> tuple[Array, float]:
    """The Gram matrix, and the number of rows in it."""
    tables, count = source.reduce(partial(_gram_tables, design, rows), design.block_rows)
    gram = assemble(tables, design)[columns[:, None], columns]
    if not np.isfinite(gram).all():
        raise DataError("A predictor is so large that its square overflows. Rescale it.")
    return gram, count


def span(source: Source, design: Design, columns: Array, rows: Rows) -> Span:
    """Split `columns` into free and dependent ones on the chosen rows."""
    gram, count = _gram(source, design, rows, columns)
    lengths, numeric = np.sqrt(gram.diagonal()), design.layout.is_numeric[columns]
    noise, refinements = ALIAS_TOLERANCE * lengths, 0
    while True:
        own = gram.diagonal()
        keep = independent(gram, np.maximum(WEAK_PIVOT * own, noise**2))
        if keep.all():
            nothing = np.zeros((0, design.layout.length))
            return Span(design, columns, columns[:0], nothing, np.zeros(0), columns[:0])
        weak, combinations = columns[~keep], without_noise(remainders(gram, keep), np.sqrt(own))
        left = np.vecdot(combinations @ gram, combinations)
        combinations = design.spread(combinations, columns)
        vectors = design.to_model(combinations)[:, columns]
        noise[~keep] = np.maximum(noise[~keep], _VECTOR_NOISE * np.abs(vectors) @ lengths)
        clean = without_noise(vectors, lengths)
        # Indicator columns have a Gram matrix of whole numbers, which needs no second look.
        counted = ~clean[:, numeric].any(axis=1) & (left < _NO_COUNT + _NO_SHARE * own[~keep])
        unsure = ~counted & (left + _GRAM_NOISE * own[~keep] > noise[~keep] ** 2)
        if not unsure.any() or refinements == _MAX_REFINEMENTS:
            break
        design, refinements = design.deriving(weak[unsure], combinations[unsure]), refinements + 1
        gram = _gram(source, design, rows, columns)[0]
    is_whole = counted & (np.abs(clean - clean.round()) < _NEARLY_WHOLE).all(axis=1)
    vectors = np.where(
        is_whole[:, None], clean.round(), without_noise(vectors, lengths, _VECTOR_NOISE)
    )
    largest_terms = (np.abs(vectors) * lengths).max(axis=1) / np.sqrt(max(count, 1))
    null, errors = design.spread(vectors, columns), _NULL_NOISE * largest_terms * ~is_whole
    if errors.any():  # More is left where the columns are ill-conditioned, or only nearly aliased.
        ray = generic_ray(null, errors)
        felt = source.reduce(partial(_largest_felt, design, rows, ray), design.block_rows).value
        errors *= max(1.0, 10 * felt / ray.noise)
    touched = columns[clean.any(axis=0)]
    return Span(_without(design, weak), columns[keep], weak, null, errors, touched)


def _largest_felt(design: Design, rows: Rows, ray: Ray, block: Block) -> Largest:
    products = Products(design, block)
    beyond = np.abs(products.predict(ray.vector)) - ray.share * products.predict(
        ray.vector, absolute=True
    )
    return Largest((beyond * rows.weights(products)).max())


def _without(design: Design, columns: Array) -> Design:
    pairs = zip(design.derived_at, design.derived, strict=True)
    kept = {at: vector for at, vector in pairs if at not in columns}
    return Design(design.layout, tuple(kept), tuple(kept.values()))


def reconditioned(design: Design, free: Array, information: Array) -> Design:
    """Derive the columns that very unequal weights have made nearly collinear."""
    keep = independent(information, WEAK_PIVOT * information.diagonal())
    return design.deriving(free[~keep], design.spread(remainders(information, keep), free))
