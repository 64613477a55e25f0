"""Problems for the solver: the model itself, and models on some of its columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block, Source
from polars_poisson.core.errors import FitError
from polars_poisson.data.dataset import Dataset
from polars_poisson.inference.estimates import design_of
from polars_poisson.solver.climbing import Problem
from polars_poisson.solver.likelihood import cross_tables, free_part, free_slices, joint_matrix
from polars_poisson.solver.linalg import independent, solve_symmetric
from polars_poisson.solver.newton import Precision
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.solve import resume, solve
from polars_poisson.solver.systems.absorbed import gather
from polars_poisson.solver.systems.level_system import Effort, LevelSystem

_CHEAP_PASS_ROWS = 100_000


def block_count(dataset: Dataset) -> int:
    return len(dataset.cells.block) if dataset.cells else dataset.first_pass.kept


def problem_of(dataset: Dataset, source: Source, *, sum_coded: bool = False) -> Problem:
    encoding, totals, rows = dataset.encoding, dataset.first_pass.totals, block_count(dataset)
    designs = (
        design_of(encoding, k, rows, sum_coded=sum_coded) for k in range(len(encoding.parts))
    )
    # The last step is still taken, so the coefficients are far closer than this. It bounds the
    # relative error of the information matrix, which is from the start of that step.
    precision = Precision(1e-9 if rows <= _CHEAP_PASS_ROWS else 1e-6)
    rate, mean = totals.events / totals.exposure, totals.events / rows
    return Problem(source, dataset.spec.family, tuple(designs), rate, mean, precision)


def for_loss(problem: Problem) -> Problem:
    return replace(problem, precision=replace(problem.precision, loss_only=True))


def require_converged(solution: Solution) -> Solution:
    if not solution.converged:
        raise FitError("A model that this needs did not converge.")
    return solution


def restricted(solution: Solution, keep: Array, moves: Array) -> list[Predictor]:
    """Move the free columns outside `keep` by `moves`, and the others to their best reply."""
    information, move = solution.information, np.where(keep, 0.0, moves)
    pull = -information[keep] @ move
    move[keep] = solve_symmetric(information[np.ix_(keep, keep)], pull[:, None]).values[:, 0]
    pairs = zip(solution.predictors, free_slices(solution.predictors), strict=True)
    return [
        replace(p.moved(move[part]), free=p.free[keep[part]], rank=int(keep[part].sum()))
        for p, part in pairs
    ]


def submodel(problem: Problem, full: Solution, columns: Sequence[Array]) -> Solution:
    """The fit on some columns of each part, from a warm start where the full fit allows one."""
    regular = all(p.is_regular and not len(p.separated) for p in full.predictors)
    if regular and not problem.designs[0].layout.absorbed:
        keep = np.concatenate(
            [np.isin(p.free, own) for p, own in zip(full.predictors, columns, strict=True)]
        )
        dropped = -np.concatenate([p.coefficients for p in full.predictors])
        solution = resume(problem, full, restricted(full, keep, dropped))
        if solution.converged:
            return solution
    return require_converged(solve(problem, columns))


def _score_sums(null: Solution, wider: Sequence[Predictor], block: Block) -> tuple[Any, ...]:
    terms = null.family.terms(block, null.evaluate(block)[1])
    products = [Products(predictor.design, block) for predictor in wider]
    scores = tuple(x.transposed(score) for x, score in zip(products, terms.scores, strict=True))
    return scores, cross_tables(products, terms.curvatures)


def score_statistic(source: Source, null: Solution, wider: Sequence[Predictor]) -> float:
    """Rao's U'I^-1 U for the columns of `wider`, at the fitted means of `null`."""
    wider = [replace(p, free=np.union1d(p.free, p.separated)) for p in wider]
    if wider[0].design.layout.absorbed:

        def weigh(products: Products) -> tuple[Array, Array, None]:
            terms = null.family.terms(products.block, null.evaluate(products.block)[1])
            counted = terms.curvatures[0] > 1e-200  # Separated rows must weigh exactly nothing.
            return terms.curvatures[0] * counted, terms.scores[0] * counted, None

        system = LevelSystem(gather(source), wider[0].design, wider[0].free, weigh, Effort())
        return float(system.right @ system.with_columns.solve(system.right, 1e-8)[0])
    scores, tables = source.reduce(partial(_score_sums, null, wider), wider[0].design.block_rows)
    score, information = free_part(wider, scores), joint_matrix(wider, tables)
    keep = independent(information, 1e-12 * information.diagonal() + 1e-200)
    step = solve_symmetric(information[np.ix_(keep, keep)], score[keep, None]).values[:, 0]
    return float(score[keep] @ step)
