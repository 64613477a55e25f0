"""Dense linear algebra on Gram matrices."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.parallel import single_threaded_blas

_EIGEN_FLOOR = 1e-14
# Shares of the largest entry below which a pivot, and an entry of a basis, are rounding error.
_NO_PIVOT, _NO_ENTRY = 1e-9, 1e-11
# How far from optimal a least-squares solution may be, and the precision asked of its slower twin.
_OPTIMAL, _BVLS_PRECISION = 1e-12, 1e-14


def cholesky(matrix: Array) -> Array | None:
    factor, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True)  # Transposed: LAPACK's order.
    return None if failed else factor


def independent(gram: Array, floor: Array) -> Array:
    """Which columns, in order, add more than `floor` in squared length to the earlier kept ones."""
    keep: Array = gram.diagonal() > floor
    if not keep.all():
        keep[keep] = independent(gram[np.ix_(keep, keep)], floor[keep])
        return keep
    if len(gram) < 2:
        return keep
    factor = cholesky(gram)
    if factor is not None and (factor.diagonal() ** 2 > floor).all():
        return keep
    half = len(gram) // 2
    first = independent(gram[:half, :half], floor[:half])
    at = np.flatnonzero(first)
    lower = np.linalg.cholesky(gram[np.ix_(at, at)])
    shared = scipy.linalg.solve_triangular(lower, gram[at, half:], lower=True, check_finite=False)
    second = independent(gram[half:, half:] - shared.T @ shared, floor[half:])
    return np.concatenate([first, second])


def remainders(gram: Array, keep: Array) -> Array:
    """For each column not kept, the combination that removes the earlier kept ones from it."""
    kept, rest = np.flatnonzero(keep), np.flatnonzero(~keep)
    combinations = np.zeros((len(rest), len(gram)))
    combinations[np.arange(len(rest)), rest] = 1
    if len(kept) and len(rest):
        lower = np.linalg.cholesky(gram[np.ix_(kept, kept)])
        half = scipy.linalg.solve_triangular(lower, gram[np.ix_(kept, rest)], lower=True)
        half *= kept[:, None] < rest
        combinations[:, kept] = -scipy.linalg.solve_triangular(lower.T, half).T
    return combinations


def without_noise(vectors: Array, lengths: Array, share: float = _NO_PIVOT) -> Array:
    """Zero the entries of null vectors that are rounding error, given the columns' lengths."""
    sizes = np.abs(vectors) * lengths
    noise = sizes < share * sizes.max(axis=-1, keepdims=True, initial=0)
    return np.where(noise & (lengths > 0), 0.0, vectors)


class Solved(NamedTuple):
    """`pivot` is the least share of a column that is its own; negative if not a maximum."""

    values: Array
    pivot: Any


def solve_symmetric(matrix: Array, right: Array) -> Solved:
    """Solve for the columns of `right`. Negative curvature is flipped, so steps still go uphill."""
    return solver_of(matrix)(right)


def solver_of(matrix: Array) -> Callable[[Array], Solved]:
    """`solve_symmetric`, with one factorisation for any number of calls."""
    diagonal = np.abs(matrix.diagonal(axis1=-2, axis2=-1))
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))[..., None]
    unit = matrix * scale
    unit *= scale.swapaxes(-1, -2)
    factor = cholesky(unit) if matrix.ndim == 2 and matrix.size else None
    other = unit if factor is None else np.zeros(0)

    def solve(right: Array) -> Solved:
        if not matrix.size:
            return Solved(right, np.ones(matrix.shape[:-2])[()])
        if factor is not None:
            values = scipy.linalg.lapack.dpotrs(factor, right * scale, lower=True)[0]
            pivot = factor.diagonal().min() ** 2
        elif matrix.ndim == 3:
            values, pivot = _solve_stack(other, right * scale)
        else:
            roots, vectors = np.linalg.eigh(np.nan_to_num(other))
            sizes, pivot = np.maximum(np.abs(roots), _EIGEN_FLOOR), roots[0]
            values = (vectors / sizes) @ (vectors.T @ (right * scale))
        return Solved(values * scale, pivot)

    return solve


def _solve_stack(unit: Array, right: Array) -> tuple[Array, Array]:
    """Elimination in all groups at once. LAPACK would fail them all if one were singular."""
    size = unit.shape[-1]
    work = np.ascontiguousarray(np.concatenate([unit, right], axis=-1).transpose(1, 2, 0))
    pivots = np.empty((size, len(unit)))
    for k in range(size):
        # A column that a group does not have is all zero, and gets a zero step.
        pivots[k] = np.where(unit[:, k, k] == 0, 1.0, work[k, k])
        row = work[k, k + 1 :] / np.copysign(np.maximum(np.abs(pivots[k]), _EIGEN_FLOOR), pivots[k])
        work[k + 1 :, k + 1 :] -= work[k + 1 :, k, None] * row
        work[k, k + 1 :] = row
    values = work[:, size:] * np.sign(pivots)[:, None]
    for k in range(size - 1, 0, -1):
        values[:k] -= work[:k, k, None] * values[k]
    return values.transpose(2, 0, 1), pivots.min(axis=0)


def inverse_of_factor(factor: Array) -> Array:
    if not factor.size:
        return factor
    lower: Array = scipy.linalg.lapack.dpotri(factor, lower=True)[0]
    lower += np.tril(lower, -1).T
    return lower


def inverse(matrix: Array) -> Array:
    if matrix.ndim == 2 and len(matrix) > 100:
        with single_threaded_blas():  # A loaded model must get the same bits.
            if (factor := cholesky(matrix)) is not None:
                return inverse_of_factor(factor)
    identity = np.broadcast_to(np.eye(matrix.shape[-1]), matrix.shape)
    return symmetric(solve_symmetric(matrix, identity).values)


def symmetric(matrix: Array) -> Array:
    """Without the differences that rounding leaves between the two triangles."""
    mean: Array = (matrix + matrix.swapaxes(-1, -2)) / 2
    return mean


def _balanced(rows: Array) -> tuple[Array, Array]:
    """Rows and columns scaled to a largest entry of one, and the columns' scale."""
    unit = rows / np.abs(rows).max(axis=1, keepdims=True)
    scale = np.abs(unit).max(axis=0)
    scale[scale == 0] = 1
    return unit / scale, scale


def null_space(rows: Array) -> Array:
    """A sparse basis, from a pivoted QR."""
    if not rows.any():
        return np.eye(rows.shape[1])
    scaled, scale = _balanced(rows[rows.any(axis=1)])
    upper, order = scipy.linalg.qr(scaled, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(upper.diagonal()) > _NO_PIVOT * abs(upper[0, 0]))
    basis = np.eye(len(order))[order[rank:]]
    basis[:, order[:rank]] = -scipy.linalg.solve_triangular(
        upper[:rank, :rank], upper[:rank, rank:]
    ).T
    sparse: Array = np.where(np.abs(basis) > _NO_ENTRY, basis, 0.0) / scale
    return sparse


def nonnegative_least_squares(matrix: Array, target: Array) -> Array:
    """Lawson and Hanson's method is quick, but dependent columns can lead it astray unnoticed."""
    with suppress(RuntimeError):
        weights: Array = scipy.optimize.nnls(matrix, target, maxiter=10 * matrix.shape[1])[0]
        slopes = (matrix @ weights - target) @ matrix
        slack = _OPTIMAL * (np.abs(target).sum() + weights.sum() + 1)
        if slopes.min() > -slack and slopes[weights > 0].max(initial=0) < slack:
            return weights
    return np.asarray(
        scipy.optimize.lsq_linear(matrix, target, (0, np.inf), "bvls", tol=_BVLS_PRECISION).x
    )


def dips(losses: Array) -> Array:
    """Which entries along the first axis are below their neighbours."""
    wall = np.full((1, *losses.shape[1:]), np.inf)
    padded = np.concatenate([wall, losses, wall])
    is_dip: Array = (losses < padded[:-2]) & (losses <= padded[2:])
    return is_dip
