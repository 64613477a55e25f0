"""Numeric bases whose constants were learnt from the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, floats, look_up


@dataclass(frozen=True)
class Polynomial:
    """Orthogonal polynomials by their three-term recurrence, as R's `poly`.

    `norms[k]` is the squared length of the monic polynomial of degree k. `scale(x)` is the
    polynomial of degree 1 with the variance for its squared length.
    """

    centres: tuple[float, ...]
    norms: tuple[float, ...]

    def monic(self, x: Array) -> list[Array]:
        columns = [np.ones(x.shape)]
        for k, centre in enumerate(self.centres):
            columns.append((floats(x) - centre) * columns[k])
            if k:
                columns[-1] -= self.norms[k] / self.norms[k - 1] * columns[k - 1]
        return columns

    def __call__(self, x: Array) -> list[Array]:
        return [p / np.sqrt(n) for p, n in zip(self.monic(x)[1:], self.norms[1:], strict=True)]


@dataclass(frozen=True)
class NaturalSpline:
    """The basis of R's `ns`: cubic between the outer `knots`, and linear beyond them."""

    knots: tuple[float, ...]

    @cached_property
    def _pieces(self) -> tuple[Array, Array]:
        """Each piece's origin, and Taylor coefficients by column, falling power and piece."""
        knots = np.array(self.knots)
        padded = np.r_[[knots[0]] * 3, knots, [knots[-1]] * 3]
        splines = scipy.interpolate.BSpline(padded, np.eye(len(padded) - 4)[:, 1:], 3)
        # The combinations of B-splines without curvature at either end.
        natural = np.linalg.qr(splines(knots[[0, -1]], nu=2).T, mode="complete").Q[:, 2:]
        origins = np.r_[knots[0], knots]
        taylor = np.array(
            [splines(origins, nu=k) @ natural / f for k, f in enumerate((1, 1, 2, 6))]
        )
        taylor[2:, [0, -1]] = 0
        return origins, np.ascontiguousarray(taylor[::-1].transpose(2, 0, 1))

    def __call__(self, x: Array) -> list[Array]:
        origins, taylor = self._pieces
        x = floats(x)
        passed = np.zeros(x.shape, np.uint16)
        for knot in self.knots:
            passed += x >= knot
        piece = passed.astype(np.intp)
        distance = x - look_up(origins, piece)
        columns = []
        for highest, *lower in taylor:
            values = look_up(highest, piece)
            for coefficients in lower:
                values *= distance
                values += look_up(coefficients, piece)
            columns.append(values)
        return columns


@dataclass(frozen=True)
class Centred:
    """A number less a value in its range. See `formula/centring.py`."""

    centre: float

    def __call__(self, x: Array) -> list[Array]:
        return [floats(x) - self.centre]


Basis = Polynomial | NaturalSpline | Centred
