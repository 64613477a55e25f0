"""One objective serves every system, and a family is one class."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
import scipy

import polars_poisson as pp
from polars_poisson.data.shards import Shard
from polars_poisson.data.stacks import ShardRows
from polars_poisson.families import FAMILIES
from polars_poisson.families.negbin import NegativeBinomial
from polars_poisson.families.poisson import Poisson
from polars_poisson.inference.refit import problem_of
from polars_poisson.solver.climbing import climb_cold
from polars_poisson.solver.objective import Ridge
from polars_poisson.solver.solve import solve

RIDGE = 40.0


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=600), np.arange(600) % 3
    y = rng.poisson(np.exp(1 + 0.5 * x + g / 3) * rng.gamma(3, 1 / 3, 600)) * (
        rng.random(600) > 0.2
    )
    return pl.DataFrame({"y": y, "x": x, "g": g})


def log_likelihood(family, y, eta, other):
    if family == "negbin":
        return scipy.stats.nbinom.logpmf(y, np.exp(other), scipy.special.expit(other - eta))
    zero = scipy.special.expit(other) * (family == "zip")
    return np.log(zero * (y == 0) + (1 - zero) * scipy.stats.poisson.pmf(y, np.exp(eta)) + 1e-300)


def ridge_slope(data, family, *, effects=False):
    """By a general optimiser, from the definition."""
    y, x, g = (data[name].to_numpy() for name in "yxg")

    def loss(b):
        return (
            -2 * log_likelihood(family, y, b[0] * x + b[2:][g * effects], b[1]).sum()
            + RIDGE * b[0] ** 2
        )

    return scipy.optimize.minimize(loss, [0.3, 0, 1, 1, 1], jac="3-point", tol=1e-7).x[0]


def penalised(rows):
    problem = problem_of(rows, rows.source())
    is_slope = np.arange(problem.designs[0].layout.length) == 1
    return replace(problem, penalty=Ridge(RIDGE * is_slope))


@pytest.mark.parametrize("family", ["poisson", "negbin", "zip"])
def test_a_penalty_in_dense_and_stacked_systems(data, family):
    dense = solve(penalised(pp.fit(data, "y ~ x", family=family).model.dataset))
    assert dense.count.coefficients[1] == pytest.approx(ridge_slope(data, family), abs=1e-6)
    spec = pp.fit(data, "y ~ x", family=family, by="g").model.spec
    rows = ShardRows.of(Shard(data, ("g",), 0), spec)
    stack = solve(penalised(rows.stacked(np.arange(3), rows.shared_encoding())))
    expected = [ridge_slope(data.filter(g=g), family) for g in range(3)]
    assert stack.count.coefficients[:, 1] == pytest.approx(expected, abs=1e-6)


def test_a_penalty_and_another_family_with_absorbed_factors(data):
    problem = penalised(pp.fit(data, "y ~ x | g").model.dataset)
    expected = ridge_slope(data, "poisson", effects=True)
    assert solve(problem).count.coefficients[1] == pytest.approx(expected, abs=1e-6)
    dummies = pp.fit(data, "y ~ x + C(g)", family="negbin")
    held = NegativeBinomial(dummies.glance()["theta"][0], expected=False)
    absorbed = solve(replace(problem, family=held, penalty=None))
    assert absorbed.count.coefficients[1] == pytest.approx(dummies.tidy()["estimate"][1], abs=1e-7)


@dataclass(frozen=True, eq=False)
class Geometric(NegativeBinomial):
    size: float = 1.0
    name, title = "geometric", "Geometric regression"
    extra_parameters, at_boundary = 0, None

    def with_theta(self, theta):
        return self

    def from_scratch(self, problem, predictors):
        return climb_cold(problem, self, predictors[0])

    from_start = Poisson.from_start


def test_a_family_is_a_class_and_a_line_of_the_registry(data, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, Geometric.name, Geometric())
    fit = pp.fit(data, "y ~ x", family="geometric", by="g", vcov="HC1")
    y, eta = data["y"].to_numpy(), fit.predict(data, "link")["fitted"].to_numpy()
    assert fit.anova(test="lr").height == 3
    assert np.sum((y - np.exp(eta)) / (1 + np.exp(eta))) == pytest.approx(0, abs=1e-6)
    assert repr(pp.load(fit.save(tmp_path / "m.json")).group(0)).startswith("Geometric")
