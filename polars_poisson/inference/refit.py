"""Problems for the solver: the model itself, and models on some of its columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from polars_poisson.core.arrays import Array, times_vector
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.errors import FitError
from polars_poisson.core.group_axis import refuse
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.base import Vcov
from polars_poisson.inference.estimates import Estimates, design_of, owned_columns
from polars_poisson.inference.statistics import within_cells
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.linalg import independent, solve_symmetric
from polars_poisson.solver.newton import Precision
from polars_poisson.solver.products import Products
from polars_poisson.solver.shrinkage.records import Shrinking, ShrunkTerm
from polars_poisson.solver.solution import Predictor, Solution, free_part, free_slices
from polars_poisson.solver.solve import solve
from polars_poisson.solver.systems.absorbed import gather
from polars_poisson.solver.systems.dense import WIDE, Tables, cross_tables, joint_matrix
from polars_poisson.solver.systems.level_system import Effort, LevelSystem, Weighed

_CHEAP_PASS_ROWS = 100_000
# The last step is still taken, so the coefficients are far closer than these. They bound the
# relative error of the information matrix, which is from the start of that step.
_OF_CHEAP, _OF_STACK, _OF_COSTLY = Precision(1e-9), Precision(1e-7), Precision(1e-6)
# For a score test: a weight that stands for zero, a column's least own share, the solve's error.
_NO_WEIGHT, _DEPENDENT, _SOLVED = 1e-200, 1e-12, 1e-8


def _shrinking(data: FitData, n_cells: int) -> Shrinking | None:
    """The terms are the random factors, and then the curves."""
    encoding = data.encoding
    terms = [
        ShrunkTerm(-1 - k, places, np.ones(len(places)), is_random=True)
        for k, places in enumerate(map(encoding.places, encoding.random))
    ]
    for curve in encoding.curves:
        bends = curve.roughness > 0
        places, weights = curve.columns[bends], curve.roughness[bends]
        terms.append(ShrunkTerm(curve.term, places, weights, is_random=False))
    if not terms:
        return None
    nobs, mean_weight = data.totals.nobs, data.spec.mean_weight
    return Shrinking(terms, encoding.has_smooths, nobs, n_cells, within_cells(data), mean_weight)


def problem_of(data: FitData, source: Source, *, sum_coded: bool = False) -> Problem:
    encoding, totals, rows, parts = data.encoding, data.totals, data.n_cells, data.encoding.parts
    rate, mean = totals.events / totals.exposure, totals.events / rows
    if isinstance(rows, int):
        designs = tuple(
            design_of(encoding, k, rows, sum_coded=sum_coded) for k in range(len(parts))
        )
        precision = _OF_CHEAP if rows <= _CHEAP_PASS_ROWS else _OF_COSTLY
        if precision is _OF_CHEAP and len(designs[0].dense_slots) > WIDE:
            precision = _OF_STACK
        problem = Problem(source, data.spec.family, designs, rate, mean, precision)
        return replace(problem, shrinking=_shrinking(data, rows))
    designs = tuple(design_of(encoding, k, stacked=True) for k in range(len(parts)))
    owned = tuple(owned_columns(design, data.level_totals, len(rows)) for design in designs)
    return Problem(source, data.spec.family, designs, rate, mean, _OF_STACK, owned=owned)


def require_converged(solution: Solution) -> Solution:
    refuse(
        np.logical_not(solution.converged), FitError, "A model that this needs did not converge."
    )
    return solution


def recoded(estimates: Estimates, dataset: Dataset, problem: Problem, vcov: Vcov) -> Estimates:
    """The same model, fitted again in other columns."""
    solution = require_converged(solve(problem))
    errors = vcov.estimate(solution, dataset, estimates.statistics)
    return replace(estimates, encoding=dataset.encoding, solution=solution, covariance=errors)


def _loss_and_tables(solution: Solution, block: Block) -> tuple[float, Tables]:
    products, etas = solution.evaluate(block)
    terms = solution.family.terms(block, etas)
    return terms.loss, cross_tables(products, terms.curvatures)


def rebased(solution: Solution, dataset: Dataset) -> Solution:
    """With the loss that refits on this dataset have, as that of cells is less than that of rows.

    The information is then that of the final coefficients, too.
    """
    if not solution.family.sums_suffice:
        return solution
    with np.errstate(all="ignore"):
        loss, tables = dataset.source().reduce(
            partial(_loss_and_tables, solution), solution.block_rows
        )
    if not (solution.count.design.layout.absorbed or solution.shrinkage):
        solution = replace(solution, information=joint_matrix(solution.predictors, tables))
    return replace(solution, loss=max(loss, 0.0), deviance=max(loss, 0.0))


def _keeping(predictor: Predictor, keep: Array) -> Predictor:
    active = None if predictor.active is None else predictor.active[..., keep]
    rank = (keep if active is None else active).sum(axis=-1)
    return replace(predictor, free=predictor.free[keep], active=active, rank=rank)


def restricted(solution: Solution, keep: Array, moves: Array) -> list[Predictor]:
    """Move the free columns outside `keep` by `moves`, and the others to their best reply."""
    information, move = solution.information[..., keep, :], np.where(keep, 0.0, moves)
    pull = -times_vector(information, move)
    move[..., keep] = solve_symmetric(information[..., keep], pull[..., None]).values[..., 0]
    pairs = zip(solution.predictors, free_slices(solution.predictors), strict=True)
    return [_keeping(p.moved(move[..., part]), keep[part]) for p, part in pairs]


def submodel(problem: Problem, full: Solution, columns: Sequence[Array]) -> Solution:
    """The fit on some columns of each part, from a warm start where the full fit allows one."""
    regular = all(p.is_regular and not p.separated.any() for p in full.predictors)
    if regular and not (problem.designs[0].layout.absorbed or problem.shrinking):
        keep = np.concatenate(
            [np.isin(p.free, own) for p, own in zip(full.predictors, columns, strict=True)]
        )
        dropped = -np.concatenate([p.coefficients for p in full.predictors], axis=-1)
        solution = full.family.from_start(problem, restricted(full, keep, dropped))
        if np.all(solution.converged):
            return solution
    return require_converged(solve(problem, columns))


def _score_sums(
    null: Solution, wider: Sequence[Predictor], block: Block
) -> tuple[tuple[Array, ...], Tables]:
    terms = null.family.terms(block, null.evaluate(block).etas)
    products = [Products(predictor.design, block) for predictor in wider]
    scores = tuple(x.transposed(score) for x, score in zip(products, terms.scores, strict=True))
    return scores, cross_tables(products, terms.curvatures)


def score_statistic(source: Source, null: Solution, wider: Sequence[Predictor]) -> float:
    """Rao's U'I^-1 U for the columns of `wider`, at the fitted means of `null`."""
    wider = [replace(p, free=np.union1d(p.free, np.flatnonzero(p.separated))) for p in wider]
    if wider[0].design.layout.absorbed:

        def weigh(products: Products) -> Weighed:
            terms = null.family.terms(products.block, null.evaluate(products.block).etas)
            counted = terms.curvatures[0] > _NO_WEIGHT  # Separated rows must weigh exactly nothing.
            return Weighed(terms.curvatures[0] * counted, terms.scores[0] * counted)

        system = LevelSystem(gather(source), wider[0].design, wider[0].free, weigh, Effort())
        return float(system.right @ system.with_columns.solve(system.right, _SOLVED)[0])
    scores, tables = source.reduce(partial(_score_sums, null, wider), wider[0].design.block_rows)
    score, information = free_part(wider, scores), joint_matrix(wider, tables)
    keep = independent(information, _DEPENDENT * information.diagonal() + _NO_WEIGHT)
    step = solve_symmetric(information[np.ix_(keep, keep)], score[keep, None]).values[:, 0]
    return float(score[keep] @ step)
