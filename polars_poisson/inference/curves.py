"""The expected events of rows at many values of one number, all at once.

With that number's columns set to 1, each model column differs between the values only by a
multiplier. So the rows are laid out once, and the values are one more axis of a matrix product.
"""

from dataclasses import replace

import numpy as np

from polars_poisson.core.arrays import Array, Scatter, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.inference.settings import Axis
from polars_poisson.inference.vanishing import Vanishing
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution

# Rows times values: a few arrays of this many stay in a core's cache.
_ENTRIES = 200_000


class _Part:
    """One linear predictor. Columns with the same `multipliers` share one of the `shapes`."""

    def __init__(self, predictor: Predictor, axis: Axis) -> None:
        self.design = Design(layout := predictor.design.layout)
        self.multipliers = np.ones((len(axis), layout.length))
        for term in layout.terms:
            for slot in set(term.values) & set(axis.numbers):
                self.multipliers[:, term.columns] *= axis.numbers[slot][:, None]
        shapes, kinds = np.unique(self.multipliers[:, : layout.width], axis=1, return_inverse=True)
        self.shapes = np.vstack([shapes.T, np.ones((len(layout.absorbed[:1]), len(axis)))])
        kinds = np.pad(kinds, (0, layout.length - layout.width), constant_values=shapes.shape[1])
        self.pieces = [predictor.coefficients * (kinds == k) for k in range(len(self.shapes))]

    def weights(self, products: Products) -> Array:
        """For each row, how much of each shape its predictor has."""
        return np.column_stack(list(map(products.predict, self.pieces)))


class Curve:
    def __init__(self, solution: Solution, axis: Axis, vanishing: Vanishing | None) -> None:
        self.count, self.vanishing = solution.count, vanishing
        self.family, self.block_rows = solution.family, solution.block_rows
        self.parts = [_Part(predictor, axis) for predictor in solution.predictors]
        self.axis = replace(axis, numbers=dict.fromkeys(axis.numbers, np.ones(1)))

    @property
    def keeps_to_the_data(self) -> bool:
        """Whether the same rows are separated, or not estimable, at every value."""
        moves = (self.parts[0].multipliers != 1).any(axis=0)
        is_felt = any(ray.vector[moves].any() for ray in self.count.rays)
        return not (is_felt or self.family.modifies_zero)

    def _exposure(self, products: Products, block: Block) -> Array | None:
        """Times 0 or NaN for a row whose mean is that."""
        if not self.count.rays:
            return block.exposure
        eta = self.count.extrapolated(products)
        if self.vanishing:
            self.vanishing.open_unsure(eta, products, block)
        return scaled(np.where(np.isfinite(eta), 1, np.exp(eta)), block.exposure)

    def totals(self, block: Block) -> tuple[Array, Array]:
        """For each value, the events and their gradient by all columns and then any effects."""
        count = len(self.axis)
        products = [Products(part.design, self.axis.set_in(block, 0)) for part in self.parts]
        exposures = self._exposure(products[0], block)
        weights = [part.weights(x) for part, x in zip(self.parts, products, strict=True)]
        layout, events = products[0].layout, np.zeros(count)
        columns = [np.zeros((x.layout.width, count)) for x in products]
        effects = np.zeros((layout.length, count))
        step = max(1, _ENTRIES // count)
        for rows in (slice(start, start + step) for start in range(0, len(block), step)):
            etas = [own[rows] @ part.shapes for own, part in zip(weights, self.parts, strict=True)]
            exposure = None if exposures is None else exposures[rows, None]
            mean = self.family.mean(etas, exposure)
            if block.mass is not None:
                mean *= block.mass[rows, None]
            events += np.ones(len(mean)) @ mean
            slopes = self.family.log_mean_slopes(etas, exposure)
            for x, slope, sums in zip(products, slopes, columns, strict=True):
                sums += x.transposed_each(mean if slope is None else mean * slope, rows)
            for places, levels in zip(layout.effects, products[0].levels, strict=True):
                seen, codes = np.unique(levels[rows], return_inverse=True)
                effects[places][seen] += Scatter(codes, len(seen))(np.ones(len(mean)), mean)
        pairs = zip(columns, self.parts, strict=True)
        by_column = [sums.T * part.multipliers[:, : len(sums)] for sums, part in pairs]
        return events, np.hstack([*by_column, effects[layout.width :].T])
