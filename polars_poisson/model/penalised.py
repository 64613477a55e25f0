"""A fit with `penalty=`: standardise, cross-validate a path, and fit the chosen strength."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, or_ones, scaled
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.errors import DataError
from polars_poisson.data.dataset import Dataset, prepare
from polars_poisson.data.penalty import MAX_FOLDS, Penalty
from polars_poisson.families.base import Family
from polars_poisson.families.poisson import POISSON
from polars_poisson.families.special import poisson_deviance
from polars_poisson.formula.terms import factor_of
from polars_poisson.inference.statistics import within_cells
from polars_poisson.solver.climbing import Problem, Regression
from polars_poisson.solver.design import Design
from polars_poisson.solver.products import Products, assemble
from polars_poisson.solver.shrinkage.lasso import Costs, Path
from polars_poisson.solver.shrinkage.start import unshrunk_fit
from polars_poisson.solver.solution import Solution

_FOLD = "<fold>"
# The default path: its length and span, how it goes on, and the least l1_ratio that sets its top.
_STRENGTHS, _SPAN, _FURTHER, _MOST_STRENGTHS, _LEAST_L1 = 50, 1e-3, 10, 150, 1e-3
# The precision along the path for small and for large data, and that of the final fit.
_OF_SMALL, _OF_LARGE, _FINAL = 1e-5, 5e-3, 1e-7
_FEW_CELLS = 10_000
# A column whose variance is below this share of its squared mean is constant.
_CONSTANT = 1e-13
_THETA_ROUNDS, _SAME_THETA = 50, 1e-7


def _moments(design: Design, block: Block) -> tuple[float, Regression]:
    mass = or_ones(block.mass, block.y)
    return mass.sum(), Regression.of(Products(design, block), 1.0, mass)


def _standardised(dataset: Dataset, design: Design) -> tuple[Array, float]:
    """Each column's size, which is 0 if it is constant, and the total weight."""
    weight, sums = dataset.rows().reduce(partial(_moments, design), design.block_rows)
    means, squares = sums.right / weight, assemble(sums.tables[0], design).diagonal() / weight
    variances = np.where(squares - means**2 > _CONSTANT * squares, squares - means**2, 0)
    return np.where(design.layout.is_numeric, np.sqrt(variances), 1.0), weight


def _fold_sums(count: int, rate: float, block: Block) -> Array:
    """By fold: the weight, the events, and the deviance at one rate."""
    mean = np.broadcast_to(scaled(np.array(rate), block.exposure), block.y.shape)
    amounts = np.ones(len(block)), block.y, poisson_deviance(block.y, mean)
    return np.array([Scatter(block.codes[-1], count)(scaled(a, block.mass)) for a in amounts])


class _Folds(NamedTuple):
    """The data with each row's fold as its last code. `within` is the deviance within its cells."""

    source: Source
    weights: Array
    within: Array

    @classmethod
    def of(cls, dataset: Dataset, penalty: Penalty, rate: float) -> "_Folds":
        spec, name = dataset.spec, penalty.folds if isinstance(penalty.folds, str) else _FOLD
        if not isinstance(penalty.folds, str):
            spec = replace(spec, derived={_FOLD: _random_folds(penalty.folds, penalty.seed)})
        spec = spec.with_variables([*spec.formula.variables, replace(factor_of(name), name=_FOLD)])
        data, source = prepare(dataset.passes.input, spec, dataset.budget, known=dataset.encoding)
        if data.first_pass.kept != dataset.first_pass.kept:
            raise DataError(f"{dataset.passes.input.suspects()} changed while it was read.")
        if not 2 <= (count := data.encoding.sizes[-1]) <= MAX_FOLDS:
            raise DataError(
                f"Cross-validation needs 2 to {MAX_FOLDS} folds, but there are {count:,}."
            )
        kernel = partial(_fold_sums, count, rate)
        weights, events, deviances = (data.rows() if data.has_totals else source).reduce(kernel)
        if np.count_nonzero(events) < 2:
            raise DataError(
                "All events are in one fold, so there is nothing to cross-validate with. "
                "Give Penalty a strength, or other folds."
            )
        within = deviances - source.reduce(kernel)[2] if data.has_totals else np.zeros(count)
        return cls(source, weights, within)


def _random_folds(count: int, seed: int) -> pl.Expr:
    """Each run of `count` rows takes every fold once, from a random first one."""
    row = pl.int_range(pl.len(), dtype=pl.UInt64)
    mixed = row // count + (seed * 0x9E3779B97F4A7C15 + 1) % 2**62
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = mixed * pl.lit(multiplier, pl.UInt64)
        mixed = mixed.xor(mixed // 2**31)
    return ((row + mixed // 2**8) % count).cast(pl.Int64)


class _Fitting:
    def __init__(self, dataset: Dataset, problem: Problem, penalty: Penalty) -> None:
        self.dataset, self.problem, self.penalty = dataset, problem, penalty
        design, encoding = problem.designs[0], dataset.encoding
        sizes, self.weight = _standardised(dataset, design)
        is_penalised = design.marks(
            np.concatenate(list(map(encoding.columns, encoding.parts[0].shrunk)))
        )
        exempt, shrunk = np.flatnonzero(~is_penalised), np.flatnonzero(is_penalised & (sizes > 0))
        poisson = replace(problem, family=POISSON)
        predictor, _ = unshrunk_fit(poisson, problem.sample(), exempt, shrunk)
        aliased = predictor.aliased | (is_penalised & (sizes == 0))
        self.predictor = replace(predictor, aliased=aliased, rank=len(predictor.free))
        self.costs = Costs(sizes[predictor.free], is_penalised[predictor.free], penalty.l1_ratio)
        self.folds = _Folds.of(dataset, penalty, problem.rate) if penalty.is_validated else None

    def _strengths(self, path: Path) -> Iterator[Sequence[float]]:
        """In runs, of which the later ones are wanted only while the best is the last."""
        if isinstance(given := self.penalty.strength, Sequence):
            yield sorted(set(given), reverse=True)
            return
        top = path.strongest() / max(self.penalty.l1_ratio, _LEAST_L1)
        strengths = (top * _SPAN ** (np.arange(_MOST_STRENGTHS) / (_STRENGTHS - 1))).tolist()
        yield strengths[:_STRENGTHS]
        for start in range(_STRENGTHS, _MOST_STRENGTHS, _FURTHER):
            yield strengths[start : start + _FURTHER]

    def _row(self, path: Path, strength: float, position: Array) -> list[float]:
        nonzero = self.predictor.moved(position).coefficients != 0
        return [
            strength,
            nonzero[int(self.dataset.encoding.parts[0].intercept) :].sum(),
            path.loss(position),
        ]

    def validated(self, family: Family) -> tuple[Array, Array]:
        """The rows of the path, and the position at the chosen strength."""
        folds = self.folds
        assert folds is not None
        weights = self.weight - np.r_[0, folds.weights]
        path = Path(folds.source, family.for_profile(), self.predictor, self.costs, weights)
        tolerance = _OF_SMALL if self.dataset.n_cells <= _FEW_CELLS else _OF_LARGE
        rows, positions, losses = [], [], np.zeros((0, len(folds.weights)))
        for run in self._strengths(path):
            for strength in run:
                positions.append(path.fit(strength, tolerance, exact=False))
                rows.append(self._row(path, strength, positions[-1][0]))
            losses = np.vstack([losses, path.held_out(np.array(positions[-len(run) :]))])
            means = (losses + folds.within) / folds.weights
            cv = np.nan_to_num(means @ folds.weights / self.weight, nan=np.inf, posinf=np.inf)
            if (best := int(cv.argmin())) < len(cv) - 1:
                break
        spread = (means - cv[:, None]) ** 2 @ folds.weights / self.weight / (len(folds.weights) - 1)
        table = np.column_stack([rows, cv, np.sqrt(spread), np.arange(len(cv)) == best])
        table[:, 2] += folds.within.sum()
        return table, positions[best][0]

    def at(self, family: Family, strength: float, start: Array) -> tuple[Solution, Array]:
        source, weights = self.problem.source, np.array([self.weight])
        path = Path(source, family.for_profile(), self.predictor, self.costs, weights, start)
        (position,) = path.fit(strength, _FINAL, exact=True)
        predictor, information, shrinkage = path.active(position, strength)
        loss, pearson = path.loss(position), path.models[0].pearson
        strength, count, _ = self._row(path, strength, position)
        row = [strength, count, loss + within_cells(self.dataset), np.nan, np.nan, 1]
        solution = Solution(
            family,
            (replace(predictor, rank=len(predictor.free)),),
            information,
            loss,
            loss,
            pearson,
            np.bool_(path.converged),
            path.iterations,
            shrinkage=replace(shrinkage, path=np.array([row])),
        )
        return solution, position

    def with_best_theta(self, solution: Solution) -> Solution:
        """By maximum likelihood, with the means as they are."""
        held = replace(solution.count, free=solution.count.free[:0])
        own = self.problem.family.from_start(self.problem, [held])
        return replace(
            own,
            predictors=solution.predictors,
            information=solution.information,
            shrinkage=solution.shrinkage,
            converged=solution.converged & own.converged,
        )

    def chosen(self, family: Family) -> tuple[Array | None, float, Array]:
        """The path if there is one, the strength, and a start for it."""
        if isinstance(strength := self.penalty.strength, Sequence | None):
            table, position = self.validated(family)
            return table, table[table[:, -1].argmax(), 0], position
        return None, strength, np.zeros(len(self.predictor.free))


@np.errstate(all="ignore")
def solve_penalised(dataset: Dataset, problem: Problem, penalty: Penalty) -> Solution:
    """A path holds any theta at that of the best Poisson fit. The final fit has its own."""
    fitting, has_theta = _Fitting(dataset, problem, penalty), problem.family.extra_parameters
    table, strength, position = fitting.chosen(POISSON)
    solution, position = fitting.at(POISSON if has_theta else problem.family, strength, position)
    if has_theta:
        solution = fitting.with_best_theta(solution)
        if table is not None and np.isfinite(solution.family.theta):
            table, strength, position = fitting.chosen(solution.family)
        for _ in range(_THETA_ROUNDS):
            theta = solution.family.theta
            solution, position = fitting.at(solution.family, strength, position)
            solution = fitting.with_best_theta(solution)
            if np.isclose(solution.family.theta, theta, rtol=_SAME_THETA, atol=0):
                break
        else:
            solution = replace(solution, converged=np.False_)
    assert solution.shrinkage
    return (
        solution
        if table is None
        else replace(solution, shrinkage=replace(solution.shrinkage, path=table))
    )
