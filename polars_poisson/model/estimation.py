"""The stages of one fit, joined: first pass, encode, solve, infer."""

from dataclasses import dataclass, replace

import numpy as np

from polars_poisson.core.errors import DataError, FitError, listing
from polars_poisson.data.dataset import Dataset, prepare
from polars_poisson.data.first_pass import FirstPass
from polars_poisson.data.sources import Input
from polars_poisson.data.spec import Spec
from polars_poisson.formula.centring import uncentring
from polars_poisson.inference.covariance.sandwich import covariance
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.refit import problem_of
from polars_poisson.inference.statistics import statistics
from polars_poisson.inference.wald import term_labels, why_undefined
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.solve import solve


@dataclass(frozen=True)
class Settings:
    """What is asked of a fit beyond its spec."""

    vcov: str
    cluster: tuple[str, ...]
    budget: float


def estimate(
    source: Input, spec: Spec, settings: Settings, first: FirstPass | None = None
) -> tuple[Estimates, Dataset]:
    dataset, blocks = prepare(source, spec, settings.budget, first)
    if dataset.first_pass.totals.events <= 0:
        raise FitError(
            f"There are no events: {spec.formula.response.text} is 0 in every row, so no rate "
            "can "
            "be estimated."
        )
    if spec.family == "zip" and not dataset.first_pass.totals.zeros:
        raise DataError(
            f"{spec.formula.response.text} has no zeros, so there are none to inflate. Use "
            "family='poisson'."
        )
    problem = problem_of(dataset, blocks)
    solution = solve(problem)
    if _centring_moves_aliased(dataset, solution):
        dataset = dataset.uncentred()
        solution = solve(problem := problem_of(dataset, dataset.source()))
    if solution.information is None or not np.isfinite(solution.loss):
        raise FitError(
            "The likelihood overflows at every start. Check the scale of the counts, exposure "
            "and "
            "offset."
        )
    found = statistics(dataset, problem, solution)
    errors = covariance(solution, dataset, found, settings.vcov, settings.cluster)
    dropped = dict(dataset.first_pass.dropped)
    return Estimates(
        spec, dataset.encoding, solution, errors, found, dataset.level_totals, dropped
    ), dataset


def _centring_moves_aliased(dataset: Dataset, solution: Solution) -> bool:
    """An aliased column's coefficient is zero, which it must also be about the centres."""
    if not any(len(predictor.aliased) for predictor in solution.predictors):
        return False
    matrix, aliased = uncentring(dataset.encoding), solution.is_aliased
    return matrix is not None and bool(matrix[aliased][:, ~aliased].count_nonzero())


def with_errors(
    estimates: Estimates, dataset: Dataset, vcov: str, cluster: tuple[str, ...]
) -> Estimates:
    return replace(
        estimates,
        covariance=covariance(estimates.solution, dataset, estimates.statistics, vcov, cluster),
    )


def _named(estimates: Estimates, chosen: np.ndarray) -> str:
    labels = term_labels(estimates)
    return listing(labels[k] for k in np.flatnonzero(chosen))


def _separation(estimates: Estimates) -> str:
    count, separated = estimates.statistics["n_separated"], estimates.status == "separated"
    text = (
        f"Separation: {count:,.0f} row{'s have' if count > 1 else ' has'} no events and a fitted "
        "mean of exactly 0."
    )
    if separated.any():
        text += f" The other rows do not determine {_named(estimates, separated)}."
    absorbed = {estimates.encoding.slots[i] for i in estimates.encoding.parts[0].absorbed}
    for slot, (item, totals) in enumerate(
        zip(estimates.encoding.factors, estimates.level_totals, strict=True)
    ):
        if totals.events[0] == 0 and slot not in absorbed:
            name, best = item.variable.name, item.labels[int(totals.events.argmax())]
            text += (
                f" The reference level {item.labels[0]!r} of {name!r} has no events: pass "
                f"reference={ {name: best}!r}."
            )
    return text


def variance_warning(estimates: Estimates) -> list[str]:
    if not estimates.covariance.is_robust:
        return []
    undefined = np.isnan(estimates.std_errors) & (estimates.status == "ok")
    return [
        f"{why_undefined(estimates.covariance)} for {_named(estimates, undefined)}, whose errors "
        "are null."
    ] * bool(undefined.any())


def cautions(estimates: Estimates) -> list[str]:
    """What a user must not miss. Each is a warning at the fit, and part of its message."""
    solution, found = estimates.solution, []
    if not solution.converged:
        found.append(
            f"The fit did not converge in {solution.iterations} iterations, so its numbers are "
            "not reliable."
        )
    if np.isnan(estimates.statistics["scale"]) and estimates.statistics["df_residual"] > 0:
        found.append("The model fits every row exactly, so the scale and the errors are null.")
    if solution.count.directions:
        found.append(_separation(estimates))
    drifting = estimates.status == "separated"
    if solution.count.directions:
        drifting[: solution.count.design.layout.width] = False
    if drifting.any():
        found.append(
            "The zero part is at its boundary: the probability of a structural zero runs to 0 or "
            "1 for some or all "
            f"rows, so {_named(estimates, drifting)} cannot be estimated. Simplify zero=, or use "
            "family='poisson'."
        )
    return found + variance_warning(estimates)


def aliasing_note(names: list[str]) -> str:
    return f"Aliased with earlier terms, and left out: {listing(names)}."


def notes(estimates: Estimates) -> list[str]:
    found, solution = cautions(estimates), estimates.solution
    if len(aliased := np.flatnonzero(estimates.status == "aliased")):
        labels = term_labels(estimates)
        found.append(aliasing_note([labels[k] for k in aliased]))
    if np.isinf(solution.theta):
        found.append(
            "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
        )
    if solution.rank_is_bound:
        found.append(
            "With three or more absorbed factors, rank is an upper bound and df_residual a "
            "lower "
            "one."
        )
    return found
