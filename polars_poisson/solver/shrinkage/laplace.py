"""The Laplace approximation to the likelihood of the precisions, and its derivatives.

With H the penalised information of the coefficients that are integrated out, and S the penalty, the
criterion is the penalised loss at their mode, plus log |H| - log |S|. Its arguments are the columns
that are not integrated out, and then the logs of each term's precision and of any theta.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array, even_slices
from polars_poisson.core.blocks import Block, Resident
from polars_poisson.core.parallel import fold
from polars_poisson.solver.linalg import symmetric
from polars_poisson.solver.newton import Point, Precision, maximise
from polars_poisson.solver.objective import Objective, Ridge
from polars_poisson.solver.products import Form
from polars_poisson.solver.shrinkage.links import TABLE_ENTRIES, LevelCovariance, Links, Places
from polars_poisson.solver.shrinkage.records import Shrinking
from polars_poisson.solver.shrinkage.system import Curvature, Reader, ShrunkSystem, Tables
from polars_poisson.solver.solution import Predictor

if TYPE_CHECKING:
    from polars_poisson.families.base import Family

# A difference over this step is off by about as much, in proportion.
_DIFFERENCE = 1e-5
# Variances that are off by less than this share need no more passes.
_HESSIAN_ERROR = 5e-4
_LEAST_DEVIANCE = 1e-200
# With this much weight behind every column, the determinant moves so little that a sample will do.
_RICH_WEIGHT = 1_000


class Evaluation(NamedTuple):
    """`value` is in units of the loss, and `gradient` is that of half of it.

    `pulls` has a row for each log: how it moves the gradient of half the penalised loss.
    `reply` is H^-1 times the gradient of log |H| / 2 by the coefficients.
    `freedom` is each term's edf.
    """

    logs: Array
    curvature: Curvature
    mode: Array
    value: float
    gradient: Array
    scale: float
    pulls: Array
    reply: Array
    freedom: Array


class _Spread(NamedTuple):
    """Gives x'H^-1 x for the rows of a block."""

    form: Form | None
    levels: LevelCovariance
    joint: Array

    def __call__(self, reader: Reader) -> Array:
        products = reader.products
        if self.form is None:
            return self.levels.noise.take(products.levels[0])
        spread = products.quadratic(self.form)
        if reader.lead:
            spread += self.levels.of_rows(self.joint, reader.places, products)
        return spread


def _determinant_sums(
    family: "Family", spread: _Spread, at: tuple[Predictor, Places, Array], block: Block
) -> tuple[Array, float]:
    reader = Reader(*at, block)
    slopes, halves = family.curvature_slopes(block, reader.eta), spread(reader) / 2
    by_theta = 0.0 if slopes.by_theta is None else float(halves @ slopes.by_theta)
    return reader.transposed(halves * slopes.first), by_theta


def _hessian_sums(
    family: "Family",
    spread: _Spread,
    at: tuple[Predictor, Places, Array],
    reply: Array,
    block: Block,
) -> tuple[Tables, tuple[Links, Array] | None]:
    reader = Reader(*at, block)
    slopes = family.curvature_slopes(block, reader.eta)
    weights = slopes.curvature + slopes.second * spread(reader) / 2
    weights -= slopes.first * reader.products.predict(reply)
    is_own_slope = slopes.first is slopes.curvature
    return reader.tables(weights), None if is_own_slope else reader.by_level(slopes.first)


class Laplace:
    def __init__(
        self,
        system: ShrunkSystem,
        family: "Family",
        shrinking: Shrinking,
        sample: Resident | None = None,
    ) -> None:
        self.system, self.family, self.shrinking = system, family, shrinking
        self.sample = sample
        self.places = [np.searchsorted(system.slots, term.places) for term in shrinking.terms]
        self.columns = np.arange(len(system.predictor.free))
        self.unshrunk = self.columns[self.ridge(np.zeros(len(self.places)))[self.columns] == 0]
        self.outer = self.unshrunk[: 0 if shrinking.is_reml else None]
        self.inner = np.setdiff1d(self.columns, self.outer)
        # With one factor, a Poisson criterion depends on the rows only through each level's sums.
        system.may_shift = family.sums_suffice and system.n_levels > 0 and not len(self.inner)

    def ridge(self, logs: Array) -> Array:
        ridge = np.zeros(len(self.system.slots))
        for places, term, log in zip(self.places, self.shrinking.terms, logs, strict=False):
            ridge[places] = term.weights * np.exp(log)
        return ridge

    def family_at(self, logs: Array) -> "Family":
        return self.family.with_theta(np.exp(logs[-1]))

    def objective(self, logs: Array, inner: Array) -> Objective:
        self.system.inner = inner
        ridge = Ridge(self.system.move(self.ridge(logs)))
        return Objective(self.system, self.family_at(logs).observed(), ridge)

    def scale(self, penalised_loss: float) -> float:
        """What divides the loss. Without a likelihood, the one that minimises the criterion."""
        if self.family.has_likelihood:
            return self.shrinking.mean_weight
        deviance = max(penalised_loss + self.shrinking.within_cells, _LEAST_DEVIANCE)
        return deviance / self._residual_rows

    @property
    def _residual_rows(self) -> float:
        return max(self.shrinking.nobs - len(self.unshrunk), 1.0)

    def at_mode(self, start: Array, logs: Array, precision: Precision) -> Evaluation | None:
        ascent = maximise(self.objective(logs, self.inner), start, precision)
        return self._evaluated(ascent.point, logs) if ascent.converged else None

    def _spread(self, curvature: Curvature) -> tuple[_Spread, int]:
        """And the rows in a block for it."""
        system, levels, covariance = self.system, curvature.levels, curvature.covariance
        if not len(self.inner):
            return _Spread(None, levels, np.zeros(0)), system.block_rows
        form = Form.of(system.predictor.design, system.predictor.free, covariance)
        rows = system.predictor.design.block_rows
        rows = min(rows, levels.block_rows) if system.n_levels else rows
        return _Spread(form, levels, levels.joint(covariance)), rows

    def _at(self, curvature: Curvature) -> tuple[Predictor, Places, Array]:
        system = self.system
        return system.predictor, system.places, system.move(curvature.information.position)

    def _determinant_slopes(self, curvature: Curvature, logs: Array) -> tuple[Array, float]:
        """Of log |H| / 2, by the coefficients and by log theta."""
        if self.system.may_shift:  # A weight is then its own slope.
            halves, found = curvature.noise / 2, curvature.information
            return np.r_[found.links.transposed(halves), found.totals * halves], 0.0
        spread, rows = self._spread(curvature)
        kernel = partial(_determinant_sums, self.family_at(logs), spread, self._at(curvature))
        if self.sample and self._is_rich(curvature):
            slopes, by_theta = self.sample.reduce(kernel, rows)
            stride = self.shrinking.n_cells / self.sample.length
            return slopes * stride, by_theta * stride
        return self.system.source.reduce(kernel, rows)

    def _is_rich(self, curvature: Curvature) -> bool:
        weights = curvature.information.diagonal / np.square(np.asarray(self.system.extents))
        return not self.system.n_levels and bool(weights.min() > _RICH_WEIGHT)

    def _evaluated(self, point: Point, logs: Array) -> Evaluation:
        """At the end of the point's step, which must be short."""
        curvature: Curvature = point.information
        found, step, ridge = curvature.information, point.step, curvature.ridge
        mode, loss = found.position + step, point.loss - point.decrement
        slopes, slope_by_theta = self._determinant_slopes(curvature, logs)
        reply, scale, each = curvature.solve(slopes), self.scale(loss), curvature.freedom()
        pulls, freedom = np.zeros((len(logs), len(mode))), np.zeros(len(logs))
        for k, places in enumerate(self.places):
            pulls[k, places] = ridge[places] * mode[places]
            is_lead = places.max(initial=-1) >= curvature.width
            freedom[k] = each[-1] if is_lead else each[places].sum()
        by_log = (pulls @ mode / scale - freedom) / 2
        if found.theta:
            pulls[-1] = found.theta.shared
            by_log[-1] = (found.theta.shared @ step - found.theta.score) / scale + slope_by_theta
        by_column = (slopes - found.score + found.times(step - reply))[self.outer]
        fit = loss / scale if self.family.has_likelihood else self._residual_rows * np.log(scale)
        value = fit + curvature.log_determinant - np.log(ridge[ridge > 0]).sum() + 2 * slopes @ step
        gradient = np.r_[by_column, by_log - pulls @ reply]
        return Evaluation(logs, curvature, mode, value, gradient, scale, pulls, reply, freedom)

    def tangent(self, at: Evaluation, step: Array) -> Array:
        """How the mode moves with a step of the arguments."""
        move, by_log = np.zeros(len(at.mode)), step[len(self.outer) :]
        move[self.outer] = step[: len(self.outer)]
        return move - at.curvature.solve(at.curvature.information.times(move) + by_log @ at.pulls)

    def column_tangents(self, curvature: Curvature) -> Array:
        """How all columns move with each outer one."""
        tangents = -curvature.covariance @ curvature.reduced[:, self.outer]
        tangents[self.outer] = np.eye(len(self.outer))
        return np.asarray(tangents)

    def rough_hessian(self, at: Evaluation) -> Array:
        """As if the weights were constant, and by the variances in place of their logs.

        For the precisions this is the average information of Gilmour, Thompson and Cullis (1995).
        """
        curvature, size, terms = at.curvature, len(self.outer), len(self.places)
        hessian = np.zeros((len(at.gradient), len(at.gradient)))
        hessian[:size, :size] = curvature.reduced[self.outer] @ self.column_tangents(curvature)
        shared = at.pulls @ np.array([curvature.solve(pull) for pull in at.pulls]).T
        average = np.diag(at.pulls[:terms] @ at.mode) - shared[:terms, :terms]
        hessian[size : size + terms, size : size + terms] = average / (2 * at.scale)
        if theta := curvature.information.theta:
            hessian[-1, -1] = abs(theta.curvature - theta.score - shared[-1, -1]) / at.scale
        return hessian

    def hessian_times(self, at: Evaluation, direction: Array) -> Array:
        """By a difference of gradients along the tangent, where no new mode need be sought."""
        step = _DIFFERENCE * direction
        logs = at.logs + step[len(self.outer) :]
        position = at.curvature.information.position + self.tangent(at, step)
        with np.errstate(all="ignore"):
            moved = self._evaluated(self.objective(logs, self.inner)(position), logs)
        return np.asarray((moved.gradient - at.gradient) / _DIFFERENCE)

    def column_hessian(self, at: Evaluation) -> Array:
        """Over the outer columns. The closed form is exact for a single factor.

        Further factors add a term that is costly, and small unless their levels have few events.
        One random direction shows its size.
        """
        size, closed = len(self.outer), self._closed_hessian(at)
        if not len(self.inner):
            return closed
        roots, vectors = np.linalg.eigh(closed / np.outer(*[np.sqrt(abs(closed.diagonal()))] * 2))
        units = vectors / np.sqrt(np.outer(abs(closed.diagonal()), abs(roots)))

        def times(direction: Array) -> Array:
            return self.hessian_times(at, np.pad(direction, (0, len(at.logs))))[:size]

        probe = units @ np.random.default_rng(0).choice([-1.0, 1.0], size)
        if np.linalg.norm((times(probe) - closed @ probe) @ units) < _HESSIAN_ERROR:
            return closed
        return np.asarray(np.linalg.solve(units.T, [times(unit) for unit in units.T]))

    def _closed_hessian(self, at: Evaluation) -> Array:
        system, curvature, found = self.system, at.curvature, at.curvature.information
        spread, rows = self._spread(curvature)
        reply = system.predictor.design.to_model(system.move(at.reply))
        kernel = partial(_hessian_sums, self.family_at(at.logs), spread, self._at(curvature), reply)
        tables, slopes = system.source.reduce(kernel, rows)
        slope_links, slope_totals = slopes or (found.links, found.totals)
        tangents, ridge = self.column_tangents(curvature), curvature.ridge

        def of_levels(levels: slice) -> Array:
            falls = curvature.levels.regression.of(levels).times(tangents)
            own = (tables.totals[levels] + ridge[-1])[:, None] * falls
            own -= 2 * tables.links.of(levels).times(tangents)
            rises = slope_links.of(levels).times(tangents) - slope_totals[levels, None] * falls
            rises *= curvature.noise[levels, None]
            return np.asarray(np.dot(falls.T, own) - np.dot(rises.T, rises) / 2)

        hessian = tangents.T @ (system.matrix(tables) + np.diag(ridge[self.columns])) @ tangents
        hessian += fold(of_levels, even_slices(system.n_levels, TABLE_ENTRIES // len(self.outer)))
        return symmetric(hessian)
