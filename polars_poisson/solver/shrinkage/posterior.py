"""The `Solution` at the best precisions: mgcv's covariance for REML, and glmmTMB's otherwise."""

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.solver.linalg import inverse, symmetric
from polars_poisson.solver.shrinkage.laplace import Evaluation, Laplace
from polars_poisson.solver.shrinkage.links import LevelCovariance
from polars_poisson.solver.shrinkage.records import Shrinkage
from polars_poisson.solver.shrinkage.system import Curvature
from polars_poisson.solver.solution import Solution

# So far past the boundary's precision, in logs, nothing is left of a term in any sum.
_PAST_BOUNDARY = 50.0
# The curvature of a log precision that the data do not determine.
_FLAT = 1e-6


def _argument_covariance(laplace: Laplace, at: Evaluation, inside: Array) -> Array:
    """Of the outer columns and the logs that are `inside` their range."""
    size = len(laplace.outer)
    kept = np.r_[:size, size + inside]
    hessian = np.zeros((len(kept), len(kept)))
    for k in range(size, len(kept)):
        hessian[k] = laplace.hessian_times(at, (np.arange(len(at.gradient)) == kept[k]) * 1.0)[kept]
        hessian[k, k] += _FLAT
    hessian[:size, size:] = hessian[size:, :size].T
    if size:
        hessian[:size, :size] = laplace.column_hessian(at)
    return inverse(symmetric(hessian))


def _with_uncertain_arguments(
    laplace: Laplace, curvature: Curvature, pulls: Array, arguments: Array
) -> tuple[Array, LevelCovariance]:
    """The covariance given the arguments, plus what their own errors move the modes."""
    width, size = curvature.width, len(laplace.outer)
    tangents = np.zeros((width + len(pulls), len(arguments)))
    tangents[:width, :size] = laplace.column_tangents(curvature)
    tangents[width:, size:] = np.eye(len(pulls))
    for k, pull in enumerate(pulls, size):
        tangents[:width, k] = -curvature.solve(pull)[:width]
    joint = tangents @ arguments @ tangents.T
    regression = curvature.levels.regression.widened((pulls[:, width:] * curvature.noise).T)
    information = inverse(symmetric(joint[:width, :width] + curvature.covariance))
    return information, LevelCovariance(regression, curvature.noise, joint[width:])


def posterior(
    laplace: Laplace, at: Evaluation, mode: Array, logs: Array, value: float, tolerance: float
) -> Solution:
    """`mode` and `logs` are a short step from `at`. A log at its boundary is infinite."""
    system, shrinking, found = laplace.system, laplace.shrinking, at.curvature.information
    if found.drift > tolerance:
        found = system.summed(laplace.family.observed(), found.position)
    inside, terms, mode = np.flatnonzero(np.isfinite(logs)), len(laplace.places), mode.copy()
    for places, log in zip(laplace.places, logs, strict=False):
        mode[places] *= np.isfinite(log)
    errors, arguments = np.full(len(logs), np.nan), np.zeros((0, 0))
    if found.theta or any(term.is_random for term in shrinking.terms):
        arguments = _argument_covariance(laplace, at, inside)
        errors[inside] = np.sqrt(arguments.diagonal()[len(laplace.outer) :])
    family, step = laplace.family_at(logs), mode - found.position
    loss = max(found.loss + step @ (found.times(step) - 2 * found.score), 0.0)
    deviance, pearson = loss, found.pearson
    if found.theta:  # As for any negative binomial fit, mgcv takes the expected information.
        expected = system.information(family, mode)
        loss += found.theta.score * -2 * np.nan_to_num(logs[-1] - at.logs[-1], posinf=0)
        deviance, pearson = expected.loss, expected.pearson
        found = expected if shrinking.is_reml else found
    ridge = laplace.ridge(np.where(np.isfinite(logs), logs, at.logs + _PAST_BOUNDARY))
    whole = Curvature(found, ridge, laplace.columns)
    edf = whole.freedom().sum() + system.predictor.rank - len(laplace.unshrunk)
    information, levels = whole.reduced, whole.levels
    if not shrinking.is_reml:
        given = Curvature(found, ridge, laplace.inner)
        information, levels = _with_uncertain_arguments(laplace, given, at.pulls[inside], arguments)
    shrinkage = Shrinkage(
        ridge=ridge[laplace.columns],
        edf=edf,
        parameters=edf if shrinking.is_reml else system.predictor.rank + terms,
        std_devs=np.sqrt(at.scale * np.exp(-logs[:terms])),
        log_errors=errors[:terms] / 2,
        integration=0.0 if shrinking.is_reml else value - loss,
        criterion=value,
        levels=levels if system.n_levels else None,
    )
    return Solution(
        family=family,
        predictors=system.moved(mode),
        information=information,
        loss=loss,
        deviance=deviance,
        pearson=pearson,
        converged=True,
        iterations=0,
        theta_std_error=family.theta * errors[-1],
        shrinkage=shrinkage,
    )
