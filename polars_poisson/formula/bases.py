"""Numeric bases whose constants were learnt from the rows.

In a stack each group has constants of its own, and `group` says whose each value of x is.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_poisson.core.arrays import Array, floats, look_up


def _of(constants: Array, group: Array | None) -> list[Array]:
    return [own if group is None else own.take(group) for own in np.moveaxis(constants, -1, 0)]


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Orthogonal polynomials by their three-term recurrence, as R's `poly`.

    `norms[k]` is the squared length of the monic polynomial of degree k. `scale(x)` is the
    polynomial of degree 1 with the variance for its squared length.
    """

    centres: Array
    norms: Array

    per_group = ("centres", "norms")

    def monic(self, x: Array, group: Array | None = None) -> list[Array]:
        columns, norms = [np.ones(x.shape)], _of(self.norms, group)
        for k, centre in enumerate(_of(self.centres, group)):
            columns.append((floats(x) - centre) * columns[k])
            if k:
                columns[-1] -= norms[k] / norms[k - 1] * columns[k - 1]
        return columns

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        pairs = zip(self.monic(x, group)[1:], _of(self.norms, group)[1:], strict=True)
        return [column / np.sqrt(norm) for column, norm in pairs]


def _cubic_pieces(knots: Array) -> Array:
    """The B-splines about the start of each interval: by group, power, interval and spline.

    This is the recursion of Cox and de Boor, on the coefficients of polynomials.
    """
    ends = np.concatenate([knots[..., [0] * 3], knots, knots[..., [-1] * 3]], axis=-1)[
        ..., None, None, :
    ]
    intervals, origins = knots.shape[-1] - 1, knots[..., None, :-1, None]
    pieces = np.zeros((*knots.shape[:-1], 4, intervals, intervals + 6))
    pieces[..., 0, :, :] = np.eye(intervals, intervals + 6, 3)
    for degree in (1, 2, 3):
        spans = ends[..., degree:] - ends[..., :-degree]
        share = np.divide(pieces, spans, out=np.zeros(pieces.shape), where=spans > 0)
        rising = share * (origins - ends[..., :-degree]) + np.roll(share, 1, axis=-3)
        pieces = rising[..., :-1] + (pieces - rising)[..., 1:]
    return pieces


@dataclass(frozen=True, eq=False)
class NaturalSpline:
    """The basis of R's `ns`: cubic between the outer `knots`, and linear beyond them."""

    knots: Array

    per_group = ("knots",)

    @cached_property
    def _pieces(self) -> tuple[Array, Array]:
        """Each piece's origin, and coefficients by column, falling power, group and piece."""
        knots, inner = self.knots, _cubic_pieces(self.knots)[..., 1:]
        step = (knots[..., -1] - knots[..., -2])[..., None, None]
        a, b, c, d = np.moveaxis(inner[..., -1:, :], -3, 0)
        last = [
            a + step * (b + step * (c + step * d)),
            b + step * (2 * c + 3 * step * d),
            c + 3 * step * d,
            d,
        ]
        taylor = np.concatenate([inner[..., :1, :], inner, np.stack(last, axis=-3)], axis=-2)
        # The combinations of B-splines without curvature at either end.
        bends = taylor[..., 2, :, :][..., [0, -1], :].swapaxes(-1, -2)
        bends[..., 2:, 0] = bends[..., :-3, 1] = 0
        taylor = taylor @ np.linalg.qr(bends, mode="complete").Q[..., None, :, 2:]
        taylor[..., 2:, [0, -1], :] = 0
        by_column = np.moveaxis(taylor[..., ::-1, :, :], (-1, -3), (0, 1))
        return np.concatenate([knots[..., :1], knots], axis=-1), np.ascontiguousarray(by_column)

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        origins, taylor = self._pieces
        x, passed = floats(x), np.zeros(x.shape, np.uint16)
        for knot in _of(self.knots, group):
            passed += x >= knot
        piece = passed.astype(np.intp) if group is None else passed + group * origins.shape[-1]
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

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        return [floats(x) - self.centre]


Basis = Polynomial | NaturalSpline | Centred
