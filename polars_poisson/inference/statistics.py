"""The numbers of `glance`, always for the rows, also where the solver saw cells."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import Block
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.totals import Totals
from polars_poisson.inference.refit import block_count, for_loss
from polars_poisson.solver.climbing import CONSTANT, Problem, climb
from polars_poisson.solver.families import POISSON, NegativeBinomial
from polars_poisson.solver.products import Products
from polars_poisson.solver.solution import Predictor, Solution

# Differences of sums are trusted while rounding stays below about 1e-9 of the result.
_MOST_CANCELLATION = 1e6


def null_log_rate(totals: Totals, intercept: bool) -> Any:
    return np.log(totals.events / totals.exposure) if intercept else 0.0 * totals.events


def null_deviance(totals: Totals, intercept: bool) -> Any:
    log_rate = null_log_rate(totals, intercept)
    fitted = totals.events * (1 + log_rate) - totals.exposure * np.exp(log_rate)
    return 2 * (totals.y_log_y - totals.y_log_exposure - fitted)


def cancels(totals: Totals, result: Any) -> Any:
    size = abs(totals.y_log_y) + abs(totals.y_log_exposure) + totals.events
    return size > _MOST_CANCELLATION * result


def summarise(
    totals: Totals,
    family: str,
    intercept: bool,
    *,
    rank: Any,
    loss: Any,
    deviance: Any,
    pearson: Any,
) -> dict[str, Any]:
    """What follows by arithmetic, for one fit or, with arrays, for many."""
    residual = np.asarray(totals.nobs - rank, float)
    dispersion = pearson / np.where(residual > 0, residual, np.nan)
    quasi = family == "quasipoisson"
    # What is left of an exact fit is rounding error, which is no estimate of scale.
    estimated = np.where(pearson > 1e-20 * totals.events, dispersion, np.nan)
    variance = estimated if quasi else np.ones_like(residual)
    log_lik = (np.nan if quasi else totals.saturated) - loss / 2
    parameters = rank + (family == "negbin")
    with np.errstate(all="ignore"):
        scaled = np.array([deviance, totals.y_log_y - totals.events - loss / 2]) / variance
    return {
        "nobs": totals.nobs,
        "rank": rank,
        "df_residual": residual,
        "df_null": totals.nobs - intercept,
        "deviance": deviance,
        "pearson_chi2": pearson,
        "dispersion": dispersion,
        "scale": np.sqrt(variance),
        "scaled_deviance": scaled[0],
        "log_lik": log_lik,
        "log_lik_kernel": scaled[1],
        "aic": 2 * parameters - 2 * log_lik,
        "bic": np.log(totals.nobs) * parameters - 2 * log_lik,
    }


def _row_statistics(solution: Solution, log_rate: float, block: Block) -> Array:
    terms = POISSON.terms(block, solution.evaluate(block)[1][:1])
    null = POISSON.terms(block, [np.full(len(block), log_rate)])
    return np.array([terms.loss, terms.pearson, null.loss])


def separated_rows(predictor: Predictor, block: Block) -> float:
    signs = Products(predictor.design, block).limit_signs(predictor.directions)
    return float(block.multiplicity @ (signs < 0))


def _within_cells(totals: Totals, cells: Block) -> float:
    """The deviance of the rows about their cells' rates, which no model can reduce."""
    between = scipy.special.xlogy(cells.y, cells.y / cells.exposure).sum()
    return float(2 * (totals.y_log_y - totals.y_log_exposure - between))


def _constant(log_rate: float, free: Sequence[int]) -> Predictor:
    return replace(
        Predictor.of(CONSTANT, np.array(free, np.intp)), coefficients=np.array([log_rate])
    )


def statistics(dataset: Dataset, problem: Problem, solution: Solution) -> dict[str, Any]:
    totals, family = dataset.first_pass.totals, dataset.spec.family
    intercept = dataset.encoding.parts[0].intercept
    loss, deviance, pearson = solution.loss, solution.deviance, solution.pearson
    null, log_rate = null_deviance(totals, intercept), null_log_rate(totals, intercept)
    if merged := dataset.cells if dataset.has_totals else None:
        loss = deviance = loss + _within_cells(totals, merged.block)
    if family == "zip":
        null = np.nan
    elif np.isfinite(solution.theta):
        start = _constant(log_rate, [0] * intercept)
        null = climb(
            for_loss(problem), NegativeBinomial(solution.theta, expected=False), [start]
        ).loss
    elif cancels(totals, deviance if merged else null):
        rows = dataset.rows() if merged else problem.source
        loss, pearson, null = rows.reduce(
            partial(_row_statistics, solution, log_rate), solution.block_rows
        )
        loss = deviance = max(loss, 0.0)
    count = solution.count
    found = summarise(
        totals, family, intercept, rank=solution.rank, loss=loss, deviance=deviance, pearson=pearson
    )
    found |= {
        "n_dropped": dataset.first_pass.dropped.total(),
        "n_separated": problem.source.reduce(partial(separated_rows, count))
        if count.directions
        else 0,
        "n_cells": block_count(dataset),
        "null_deviance": np.maximum(null, 0),
        "theta": solution.theta,
        "theta_std_error": solution.theta_std_error,
        "iterations": solution.iterations,
    }
    return {name: float(value) for name, value in found.items()} | {"converged": solution.converged}
