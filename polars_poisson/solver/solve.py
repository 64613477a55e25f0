"""From a design and a family to a `Solution`: identify, start, maximise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polars_poisson.core.blocks import Array, Block, Resident, Source, Term, floats, scaled, total
from polars_poisson.solver.absorbed import solve_absorbed
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.families import (
    POISSON,
    Family,
    FreeTheta,
    NegativeBinomial,
    ZeroInflated,
    count_mean,
)
from polars_poisson.solver.likelihood import Likelihood, cross_tables, joint_matrix
from polars_poisson.solver.linalg import inverse, solve_symmetric
from polars_poisson.solver.newton import Ascent, Precision, maximise
from polars_poisson.solver.products import Products
from polars_poisson.solver.rank import Rows, reconditioned, span
from polars_poisson.solver.separation import identify, of_span
from polars_poisson.solver.solution import Predictor, Solution

CONSTANT = Design(Layout([Term((), (), (), np.zeros(1, np.intp))], ()))
ROUGH = Precision(3e-2)
_RECONDITIONINGS = 3


@dataclass(frozen=True, eq=False)
class Problem:
    """A model to fit. `rate` and `mean` are the pooled events per exposure and per block row."""

    source: Source
    family: str
    designs: tuple[Design, ...]
    rate: float
    mean: float
    precision: Precision

    def sample(self) -> Resident | None:
        return self.source.sample(max(32_768, 300 * self.designs[0].layout.width))


def solve(problem: Problem, columns: Sequence[Array] | None = None) -> Solution:
    """Fit the given columns of each design, by default all of them."""
    columns = columns or [np.arange(design.layout.width) for design in problem.designs]
    source, design = problem.source, problem.designs[0]
    sample = problem.sample()
    if design.layout.absorbed:
        start = _without_effects(replace(problem, source=sample), columns[0]) if sample else None
        return solve_absorbed(source, design, columns[0], problem.precision, start)
    # Full rank on a sample's event rows rules out aliasing and separation for all rows.
    found = span(sample, design, columns[0], Rows(events=True)) if sample else None
    if sample and found and not len(found.dependent):
        pilot = replace(problem, source=sample, precision=ROUGH)
        rough = _from_poisson(pilot, climb_cold(pilot, of_span(found)), columns)
        if rough.converged and not any(len(p.aliased) + len(p.separated) for p in rough.predictors):
            solution = resume(problem, rough, rough.predictors)
            if solution.converged:
                return solution
    return _from_poisson(
        problem, climb_cold(problem, identify(source, design, columns[0])), columns
    )


def _without_effects(pilot: Problem, columns: Array) -> Array | None:
    """A start for an absorbed fit: the columns' coefficients with the factors ignored."""
    layout = pilot.designs[0].layout
    found = span(
        pilot.source,
        Design(Layout(layout.terms, layout.sizes)),
        np.union1d([0], columns),
        Rows(events=True),
    )
    if len(found.dependent) or found.design.derived:
        return None
    rough = climb_cold(replace(pilot, precision=ROUGH), of_span(found))
    return (
        np.pad(rough.count.coefficients, (0, layout.length - layout.width))
        if rough.converged
        else None
    )


def resume(problem: Problem, like: Solution, predictors: Sequence[Predictor]) -> Solution:
    """Fit from identified predictors that are near the answer, and from `like`'s theta."""
    if problem.family == "zip":
        return _zero_inflated(problem, predictors)
    if np.isfinite(like.theta):
        solution = _negative_binomial(problem, predictors[0], like.theta, limit=12)
        if solution.converged and solution.theta < 1e6:
            return solution
    poisson = climb(problem, POISSON, predictors)
    return _from_poisson(
        problem, poisson if poisson.converged else climb_cold(problem, predictors[0]), ()
    )


def climb(
    problem: Problem, family: Family, predictors: Sequence[Predictor], limit: int = 100
) -> Solution:
    return _climb(problem, family, predictors, limit)[0]


def _climb(
    problem: Problem, family: Family, predictors: Sequence[Predictor], limit: int
) -> tuple[Solution, Likelihood, Ascent]:
    precision = replace(problem.precision, accept_boundary=not family.has_maximum)
    # Reusing curvature takes more passes, which pays only where curvature dominates a pass.
    costly = isinstance(problem.source, Resident) and problem.source.length > 100_000
    layout = predictors[0].design.layout
    costly &= bool(layout.sheets) or layout.width > 64 or precision.loss_only
    iterations, reuse = 0, precision.change if costly else None
    for attempt in range(_RECONDITIONINGS + 1):
        may_halt = len(predictors) == 1 and attempt < _RECONDITIONINGS
        likelihood = Likelihood(
            problem.source, family, predictors, may_halt=may_halt, reuse_above=reuse
        )
        ascent = maximise(likelihood, likelihood.origin, precision, limit)
        point, predictors = ascent.point, likelihood.moved(ascent.position)
        iterations += int(ascent.iterations)
        if not point.halt:
            break
        design = reconditioned(predictors[0].design, predictors[0].free, point.information)
        predictors = (replace(predictors[0], design=design),)
    loss = max(float(point.loss - (point.decrement if ascent.converged else 0)), 0.0)
    solution = Solution(
        family=family,
        predictors=tuple(predictors),
        information=point.information,
        loss=loss,
        deviance=loss,
        pearson=float(point.pearson),
        converged=bool(ascent.converged),
        iterations=iterations,
    )
    return solution, likelihood, ascent


def working_sums(
    predictor: Predictor, floor: Any, block: Block, products: Products | None = None
) -> tuple[Any, ...]:
    """The weighted regression of log rates on the columns: R's first step."""
    products = products or Products(predictor.design, block)
    mean = floats(block.y) + floor
    response = np.log(mean if block.exposure is None else mean / block.exposure) - floor / mean
    eta = predictor.fitted(products)
    weights = scaled(mean * np.isfinite(eta), block.mass)
    response -= np.nan_to_num(eta, neginf=0)
    return products.transposed(weights * response), cross_tables([products], [weights])


def regression_start(predictor: Predictor, sums: tuple[Any, ...]) -> Predictor:
    score, tables = sums
    solved = solve_symmetric(joint_matrix([predictor], tables), score[..., predictor.free, None])
    return predictor.moved(solved.values[..., 0])


def climb_cold(problem: Problem, predictor: Predictor, family: Family = POISSON) -> Solution:
    """The fit from scratch. Columns that are not free keep their coefficients."""
    coefficients = predictor.coefficients.copy()
    coefficients[predictor.free] = 0
    predictor = replace(predictor, coefficients=coefficients)
    if problem.mean < 2 and not coefficients.any() and _has_intercept(predictor):
        # Small counts say little about their own log rate, so start from the pooled one.
        coefficients[0] = np.log(problem.rate)
    else:
        kernel = partial(working_sums, predictor, min(0.1, problem.mean / 2))
        sums = problem.source.reduce(kernel, predictor.design.block_rows)
        predictor = regression_start(predictor, sums)
    return climb(problem, family, [predictor])


def _has_intercept(predictor: Predictor) -> bool:
    return predictor.design.layout.has_constant and 0 in predictor.free[:1]


def _excess_sums(poisson: Solution, block: Block) -> Array:
    """How far the variance and the number of zeros exceed a Poisson fit's."""
    y, mean = floats(block.y), count_mean(poisson.evaluate(block)[1][0], block.exposure)
    none = np.exp(-mean)
    parts = (y - mean) ** 2 - y, mean**2, (y == 0) - none, 1 - none
    return np.array([total(part, block.mass) for part in parts])


def _from_poisson(problem: Problem, poisson: Solution, columns: Sequence[Array]) -> Solution:
    if problem.family not in ("negbin", "zip"):
        return poisson
    sums = problem.source.reduce(partial(_excess_sums, poisson), poisson.block_rows)
    excess, squares, extra_zeros, nonzeros = sums
    if problem.family == "negbin":
        # `excess` is the slope of the likelihood in 1 / theta at the Poisson boundary.
        if excess <= 1e-9 * squares / max(1.0, problem.mean):
            return replace(poisson, theta=np.inf)
        solution = _negative_binomial(problem, poisson.count, max(squares / excess, 0.02), limit=30)
        if solution.converged:
            return solution
        # A few huge counts can drag the Poisson fit far from the answer.
        geometric = climb_cold(problem, poisson.count, NegativeBinomial(1.0, expected=False))
        return _negative_binomial(problem, geometric.count, 1.0)
    share = np.clip(1.5 * extra_zeros / nonzeros, 0.05, 0.9)
    zero = of_span(span(problem.source, problem.designs[1], columns[1], Rows()))
    start = [
        _shifted(problem.source, poisson.count, -np.log1p(-share)),
        _shifted(problem.source, zero, np.log(share / (1 - share))),
    ]
    return _zero_inflated(problem, start)


def _constant_sums(predictor: Predictor, shift: float, block: Block) -> tuple[Any, ...]:
    products, ones = Products(predictor.design, block), np.ones(len(block))
    return products.transposed(shift * ones), cross_tables([products], [ones])


def _shifted(source: Source, predictor: Predictor, shift: float) -> Predictor:
    """The predictor moved by a constant, as nearly as its columns allow."""
    if _has_intercept(predictor):
        return predictor.moved(shift * (predictor.free == 0))
    return regression_start(predictor, source.reduce(partial(_constant_sums, predictor, shift)))


def _negative_binomial(
    problem: Problem, count: Predictor, theta: float, limit: int = 100
) -> Solution:
    start = Predictor.of(CONSTANT, np.arange(1)).moved(np.log([theta]))
    joint = climb(problem, FreeTheta(), [count, start], limit)
    theta = float(np.exp(joint.predictors[1].coefficients[0]))
    found = replace(joint, family=NegativeBinomial(theta), predictors=(joint.count,), theta=theta)
    if problem.precision is ROUGH or problem.precision.loss_only or joint.information is None:
        return found
    likelihood = Likelihood(problem.source, found.family, found.predictors)
    point = likelihood(likelihood.origin)
    return replace(
        found,
        information=point.information,
        deviance=float(point.loss),
        pearson=float(point.pearson),
        theta_std_error=theta / np.sqrt(joint.information[-1, -1]),
    )


def _zero_inflated(problem: Problem, start: Sequence[Predictor]) -> Solution:
    """Coefficients that are still drifting when the likelihood has settled are at a boundary."""
    solution, likelihood, ascent = _climb(problem, ZeroInflated(), start, limit=200)
    predictors = list(solution.predictors)
    if solution.converged:
        spread = np.sqrt(np.abs(inverse(solution.information).diagonal()))
        loose = np.maximum(np.abs(ascent.point.step) / 0.1, spread / 1e5) * likelihood.extents > 1
        for k, (predictor, part) in enumerate(zip(predictors, likelihood.slices, strict=True)):
            drifting = predictor.free[loose[part]]
            units = predictor.design.spread(np.eye(len(drifting)), drifting)
            touched = np.flatnonzero(predictor.design.to_model(units).any(axis=0))
            predictors[k] = replace(predictor, separated=np.union1d(predictor.separated, touched))
    return replace(solution, predictors=tuple(predictors), deviance=np.nan)
