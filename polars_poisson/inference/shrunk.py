"""The tables of a shrunk fit: its curves, variances, random effects and path."""

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, even_slices
from polars_poisson.core.columns import output
from polars_poisson.core.errors import FitError, listing, warn
from polars_poisson.formula.encoding import Curve
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.shrinkage.records import Shrinkage

PATH = ("strength", "n_nonzero", "deviance", "cv_deviance", "cv_std_error", "chosen")
# A direction with less than this share of the largest variance has been smoothed away.
_NO_VARIANCE = 1e-14


def _shrinkage(estimates: Estimates, is_there: object, missing: str) -> Shrinkage:
    if not (is_there and estimates.solution.shrinkage):
        raise FitError(f"The model has no {missing}.")
    return estimates.solution.shrinkage


def _curve_test(estimates: Estimates, ridge: Array, curve: Curve) -> tuple[float, float, float]:
    """The edf, and Wood's (2013) statistic with its df: a Wald test on the largest directions.

    Its last direction counts in part, and the statistic is the mean over that one's two signs.
    """
    solution = estimates.solution
    at = np.flatnonzero(np.isin(solution.count.free, curve.columns))
    shrunk = solution.bread[at] * ridge
    edf = len(at) - shrunk[:, at].trace()
    rank = np.clip(len(at) - np.vdot(shrunk, solution.bread[at] * ridge[at, None]), 1, len(at))
    if not (len(at) and np.isfinite(estimates.covariance.matrix[np.ix_(at, at)]).all()):
        return edf, np.nan, np.nan
    if estimates.has_own_degrees and rank > estimates.degrees:
        warn(f"{curve.name} has more degrees of freedom than the errors do, so its test is null.")
        return edf, np.nan, np.nan
    # A later column that nearly repeats the curve lends to its coefficients, and to their variance.
    rows = estimates.to_solver(np.eye(len(estimates.names))[solution.count.free[at]])
    values = np.linalg.solve(rows[:, at], estimates.coefficients[solution.count.free[at]])
    used = np.flatnonzero(rows.any(axis=0))
    loadings = np.linalg.solve(rows[:, at], rows[:, used])
    covariance = loadings @ estimates.covariance.matrix[np.ix_(used, used)] @ loadings.T
    own = solution.information[np.ix_(at, at)] - np.diag(ridge[at])
    sizes, directions = np.linalg.eigh(own)
    root = (directions * np.sqrt(np.maximum(sizes, 0))).T
    variances, directions = np.linalg.eigh(root @ covariance @ root.T)
    squares = (root @ values @ directions) ** 2 / np.where(
        variances > _NO_VARIANCE * variances[-1], variances, np.inf
    )
    shares = np.clip(rank - np.arange(len(at)), 0, 1)
    return max(edf, 0.0), shares @ squares[::-1], rank


def smooths(estimates: Estimates) -> pl.DataFrame:
    curves = estimates.encoding.curves
    ridge = _shrinkage(estimates, curves, "smooths. Write one as s(x)").ridge
    edf, statistic, df = np.array([_curve_test(estimates, ridge, curve) for curve in curves]).T
    p_value = scipy.special.chdtrc(df, statistic)
    if not np.isinf(degrees := estimates.degrees):
        statistic = statistic / df
        p_value = scipy.special.fdtrc(df, degrees, statistic)
    terms = [curve.name for curve in curves]
    return output(term=terms, edf=edf, test_df=df, statistic=statistic, p_value=p_value)


def _random(estimates: Estimates) -> Shrinkage:
    missing = "random intercepts. Write one as (1 | g)"
    return _shrinkage(estimates, estimates.encoding.random, missing)


def _confounded(estimates: Estimates) -> list[bool]:
    """Which random factors group the rows as another does, told by the totals of their levels."""
    encoding = estimates.encoding
    totals = [estimates.level_totals[encoding.slots[i]] for i in encoding.random]
    marks = [np.sort(own.events + np.pi * own.exposure) for own in totals]
    found = [
        sum(len(own) == len(other) and np.allclose(own, other, 1e-12, 0) for other in marks) > 1
        for own in marks
    ]
    if any(found):
        names = [encoding.learnt[i].variable.name for i in np.array(encoding.random)[found]]
        warn(f"{listing(names)} group the rows alike, so their own variances are null. Keep one.")
    return found


def variances(estimates: Estimates, conf_level: float) -> pl.DataFrame:
    """The limits are Wald's, on the log scale."""
    shrinkage, encoding = _random(estimates), estimates.encoding
    items = [encoding.learnt[i] for i in encoding.random]
    std_devs = np.where(_confounded(estimates), np.nan, shrinkage.std_devs[: len(items)])
    with np.errstate(over="ignore"):
        spread = np.exp(cutoff(conf_level) * shrinkage.log_errors[: len(items)])
    return output(
        factor=[item.variable.name for item in items],
        levels=np.array([item.size - 1 for item in items]),
        std_dev=std_devs,
        conf_low=std_devs / spread,
        conf_high=std_devs * spread,
    )


def _effect_variances(estimates: Estimates, position: int) -> Array:
    solution, encoding = estimates.solution, estimates.encoding
    if position != encoding.lead:
        at = np.searchsorted(solution.count.free, encoding.places(position))
        return solution.bread[at, at]
    levels = solution.levels
    assert levels is not None
    joint, parts = levels.joint(solution.bread), even_slices(len(levels.noise), levels.block_rows)
    return np.concatenate([levels.of_levels(joint, part)[0] for part in parts])


def random_effects(estimates: Estimates, conf_level: float) -> pl.DataFrame:
    shrinkage, encoding, frames = _random(estimates), estimates.encoding, []
    for position, std_dev in zip(encoding.random, shrinkage.std_devs, strict=False):
        item, totals = encoding.learnt[position], estimates.level_totals[encoding.slots[position]]
        values = estimates.solution.count.coefficients[encoding.places(position)[:-1]]
        errors = np.sqrt(_effect_variances(estimates, position)[:-1] * (std_dev > 0))
        errors *= estimates.statistics.scale
        frame = output(
            factor=pl.repeat(item.variable.name, len(values), eager=True),
            level=item.levels,
            estimate=values,
            std_error=errors,
            conf_low=values - cutoff(conf_level) * errors,
            conf_high=values + cutoff(conf_level) * errors,
            exposure=totals.exposure * (1 if estimates.spec.has_rate else np.nan),
            events=totals.events,
        )
        frames.append(frame)
    return pl.concat(frames)


def path(estimates: Estimates) -> pl.DataFrame:
    rows = _shrinkage(estimates, estimates.spec.penalty, "penalty. Pass penalty=pp.Penalty()").path
    assert rows is not None
    return output(**dict(zip(PATH, rows.T, strict=True)))
