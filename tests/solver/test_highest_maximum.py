"""Likelihoods with several maxima, and data on which rounding can hide the one there is."""

import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats

import polars_poisson as pp
from tests.against_r.random_models import random_case, uneven_case
from tests.helpers import same

pytestmark = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
UNEVEN = pl.DataFrame({"y": [1000, 0, 1, 2, 3, 17, 22, 25], "t": [100, *[1] * 7]})


@pytest.mark.parametrize("copies", [1, 1_000])
def test_one_dominant_exposure_does_not_hide_overdispersion(given, copies):
    rows = pl.concat([UNEVEN] * copies)
    rows = rows.with_columns(t=pl.col("t") * (1 + 1e-10 * pl.row_index()))  # No rows merge.
    fit = given(rows).poisson.fit("y ~ 1", exposure="t", family="negbin")
    glance = fit.glance().row(0, named=True)
    assert glance["theta"] == pytest.approx(0.767, abs=1e-3)
    assert glance["log_lik"] / copies == pytest.approx(-31.24, abs=1e-2)
    assert fit.tidy()["std_error"].item() * copies**0.5 == pytest.approx(0.417, abs=1e-3)


@pytest.mark.parametrize("seed", range(25))
def test_no_theta_on_a_grid_beats_the_fit(seed):
    rng = np.random.default_rng(seed)
    t = np.r_[10 ** rng.uniform(1, 3, 2), np.ones(8)]
    y = rng.poisson(8 * t * np.r_[1, 1, rng.gamma(1, 1, 8)])
    fit = pl.DataFrame({"y": y, "t": t}).poisson.fit("y ~ 1", exposure="t", family="negbin")

    def loss(log_rate, theta):
        return -stats.nbinom.logpmf(y, theta, theta / (theta + t * np.exp(log_rate))).sum()

    grid = (optimize.minimize_scalar(loss, (1, 3), args=(k,)).fun for k in np.logspace(-1, 5, 19))
    assert fit.glance()["log_lik"].item() >= -min(grid) - 1e-6


@pytest.mark.parametrize(("n", "far"), [(300, 9999), (20_000, 1e7)])
def test_a_far_zero_is_written_off_as_structural(n, far):
    rng = np.random.default_rng(0)
    x = rng.normal(40, 8, n)
    rows = pl.DataFrame({"x": x, "y": rng.poisson(np.exp(0.05 * x - 1)) * (rng.random(n) > 0.3)})
    clean = rows.poisson.fit("y ~ x", family="zip")
    fit = pl.concat([rows, pl.DataFrame({"x": [float(far)], "y": [0]})]).poisson.fit(
        "y ~ x", family="zip"
    )
    assert fit.glance()["converged"].item()
    assert fit.glance()["log_lik"].item() > clean.glance()["log_lik"].item() - 1.5


@pytest.mark.parametrize(
    ("seed", "pscl"),
    [(2, -72.81402), (19, -44.17688), (35, -196.3999), (359, -53.50915), (710, -65.07738)],
)
def test_zip_reaches_the_likelihood_of_pscl(seed, pscl):
    frame, formula, options, _ = uneven_case(10**6 + seed)
    glance = pp.fit(frame, formula, **options).glance().row(0, named=True)
    assert glance["converged"]
    assert glance["log_lik"] > pscl - 1e-4


@pytest.mark.parametrize("seed", [2526, 7470, 20298])
def test_sparse_fits_do_not_depend_on_row_order(seed):
    frame, formula, options, _ = random_case(seed)
    first = pp.fit(frame, formula, **options)
    for order in range(3):
        fit = pp.fit(frame.sample(fraction=1, shuffle=True, seed=order), formula, **options)
        same(fit.glance().drop("message"), first.glance().drop("message"), 1e-6)
        assert fit.glance()["converged"].item()
        assert fit.augment()["fitted"].null_count() == fit.glance()["n_dropped"].item()


@pytest.mark.parametrize(
    "terms", ["(day + a + b)^2", "a / day + x", "day * far * b", "a + a:day - 1"]
)
@pytest.mark.parametrize("seed", range(6))
def test_far_values_give_the_centred_model(terms, seed):
    rng = np.random.default_rng(seed)
    near = pl.DataFrame(
        {
            "y": rng.poisson(0.4, 60),
            "a": rng.choice(list("pqrst"), 60),
            "b": rng.choice(list("uvw"), 60),
            "day": rng.integers(28, size=60),
            "far": rng.normal(0, 300, 60).round(),
            "x": rng.normal(size=60),
        }
    )
    far = near.with_columns(pl.col("day") + 20240301, pl.col("far") + 1e7)
    centred, fit = near.poisson.fit(f"y ~ {terms}"), far.reverse().poisson.fit(f"y ~ {terms}")
    same(fit.glance().drop("message"), centred.glance().drop("message"), 1e-6)
    same(fit.augment().reverse().select("fitted"), centred.augment().select("fitted"), 1e-5)
    same(fit.tidy().tail(1), centred.tidy().tail(1), 1e-5)


@pytest.mark.parametrize(
    "formula", ["y ~ a * year + x", "y ~ year + x | g", "y ~ a + b + a:year + I(2 * year)"]
)
def test_centring_changes_no_verb(rows, tmp_path, monkeypatch, formula):
    rows = rows.with_columns(year=2000 + pl.col("h"))
    fit = rows.poisson.fit(formula)
    monkeypatch.setattr("polars_poisson.data.totals._FAR", np.inf)
    plain = rows.poisson.fit(formula)
    verbs = [
        lambda own: own.tidy(conf_method="profile"),
        lambda own: own.vcov(),
        lambda own: own.relativities(),
        lambda own: own.anova(1),
        lambda own: own.anova(2, "wald"),
        lambda own: own.contrast({"x" if "x" in formula else "a[q]": 2}),
        lambda own: own.augment(),
        lambda own: pp.load(own.save(tmp_path / "model.json")).tidy(),
    ]
    if "|" in formula:
        verbs.append(lambda own: own.absorbed())
    elif "*" in formula.replace("2 *", ""):
        verbs += [lambda own: own.anova(3), lambda own: own.anova(3, "wald")]
    for verb in verbs:
        same(verb(fit), verb(plain), 1e-5)


@pytest.mark.parametrize("seed", [2, 10, 29, 33])
def test_absorbed_profile_limits_under_separation_are_those_of_dummies(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([20, 40])
    codes = {k: rng.integers(rng.integers(4, n // 3 + 1), size=n) for k in "abc"[: 2 + seed % 2]}
    x, y = rng.normal(size=n).round(2), rng.poisson(0.4, n)
    rows = pl.DataFrame({"x": x, "z": (rng.random(n) < 0.3) * 1.0, "y": y, **codes})
    dummies = rows.poisson.fit(f"y ~ {' + '.join(f'C({name})' for name in codes)} + x + z")
    absorbed = rows.poisson.fit(f"y ~ x + z | {' + '.join(codes)}")
    assert absorbed.glance()["n_separated"].item()
    same(absorbed.tidy(conf_method="profile"), dummies.tidy(conf_method="profile").tail(2), 1e-4)
