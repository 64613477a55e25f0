"""Numeric bases whose constants were learnt from the rows.

In a stack each group has constants of its own, and `group` says whose each value of x is.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, Scatter, floats, look_up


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


def _located(knots: Array, x: Array, group: Array | None) -> tuple[Array, Array]:
    """Each value's piece, where 0 is before the first knot, and its distance from that's origin."""
    origins = np.concatenate([knots[..., :1], knots], axis=-1)
    x, passed = floats(x), np.zeros(x.shape, np.uint16)
    for knot in _of(knots, group):
        passed += x >= knot
    piece = passed.astype(np.intp) if group is None else passed + group * origins.shape[-1]
    return piece, x - look_up(origins, piece)


def _piecewise(knots: Array, pieces: Array, x: Array, group: Array | None) -> list[Array]:
    """`pieces` holds coefficients by falling power, column, group and piece."""
    piece, distance = _located(knots, x, group)
    highest, *lower = pieces.reshape(*pieces.shape[:2], -1)
    values = look_up(highest, piece, axis=1)
    for coefficients in lower:
        values *= distance
        values += look_up(coefficients, piece, axis=1)
    return list(values)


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
    def pieces(self) -> Array:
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
        return np.ascontiguousarray(np.moveaxis(taylor[..., ::-1, :, :], (-3, -1), (0, 1)))

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        return _piecewise(self.knots, self.pieces, x, group)


@dataclass(frozen=True, eq=False)
class Smooth:
    """The cubic splines of mgcv's `cr` and `cc`, each given by its `heights` at the knots.

    The integrated squared second derivative of a sum of them is, up to a constant, the sum of
    `roughness` times the squared coefficients.
    """

    knots: Array
    heights: Array
    roughness: Array
    is_cyclic: bool

    @classmethod
    def on(cls, knots: Array, *, is_cyclic: bool) -> "Smooth":
        """Every such spline but the constant. Unless they are cyclic, the last is a line."""
        places = (knots - knots[0]) / (knots[-1] - knots[0])
        flat = np.vander(places[:-1], 1) if is_cyclic else np.vander(places, 2)
        bent = np.linalg.qr(flat, mode="complete").Q[:, flat.shape[1] :]
        bent, roughness = bent[np.arange(len(knots)) % len(bent)], np.zeros(0)
        if bent.size:
            cubes, squares = _interpolated(places, bent, is_cyclic).c[:2]
            widths = np.diff(places)[:, None]
            middles, rises = 2 * squares + 3 * widths * cubes, 6 * widths * cubes
            root = np.vstack([middles * np.sqrt(widths), rises * np.sqrt(widths / 12)])
            _, sizes, directions = np.linalg.svd(root, full_matrices=False)
            bent, roughness = bent @ directions.T, (sizes / sizes[-1]) ** 2
        if is_cyclic:
            bent[-1] = bent[0]
            return cls(knots, bent, roughness, True)
        return cls(knots, np.column_stack([bent, places]), np.r_[roughness, 0], False)

    @cached_property
    def pieces(self) -> Array:
        spline = _interpolated(self.knots, self.heights, self.is_cyclic)
        beyond = np.zeros((4, 2, len(self.roughness)))
        beyond[2], beyond[3] = spline(self.knots[[0, -1]], 1), self.heights[[0, -1]]
        pieces = np.concatenate([beyond[:, :1], spline.c, beyond[:, 1:]], axis=1)
        return np.ascontiguousarray(pieces.swapaxes(1, 2))

    def _wrapped(self, x: Array) -> Array:
        return floats(x) % self.knots[-1] if self.is_cyclic else x

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        return _piecewise(self.knots, self.pieces, self._wrapped(x), None)

    def totals(self, x: Array, counts: Array) -> Array:
        """Of each column over the rows, from the moments of each piece."""
        piece, distance = _located(self.knots, self._wrapped(x), None)
        scatter, moments = Scatter(piece, len(self.knots) + 1), []
        for _ in range(4):
            moments.append(scatter(counts))
            counts = counts * distance
        return np.tensordot(self.pieces.swapaxes(0, 1), moments[::-1])


def _interpolated(knots: Array, heights: Array, is_cyclic: bool) -> "scipy.interpolate.CubicSpline":
    ends = "periodic" if is_cyclic else "natural"
    return scipy.interpolate.CubicSpline(knots, heights, bc_type=ends, extrapolate=True)


@dataclass(frozen=True)
class Centred:
    """A number less a value in its range. See `formula/centring.py`."""

    centre: float

    def __call__(self, x: Array, group: Array | None = None) -> list[Array]:
        return [floats(x) - self.centre]


Basis = Polynomial | NaturalSpline | Smooth | Centred
