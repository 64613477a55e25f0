"""Smooths, random intercepts and penalties: their edges, and every way to the same fit."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import scipy

import polars_poisson as pp
from polars_poisson.data import smooth_learning
from tests.against_r.shrunk_models import fitted_case
from tests.helpers import REFERENCE, cli, needs_reference, same, simulate

MODELS = {
    "smooth": ("wide ~ b + s(x, k=6, by=b) + s(h, k=5, period=7)", {}),
    "quasi": ("wide ~ a + s(h)", {"family": "quasipoisson"}),
    "negbin curve": ("wide ~ a + s(x)", {"family": "negbin"}),
    "random": ("wide ~ a + x + (1 | g)", {}),
    "random cells": ("wide ~ b + (1 | a) + (1 | g/h)", {}),
    "negbin random": ("wide ~ x + (1 | a)", {"family": "negbin"}),
    "both": ("wide ~ a + s(x) + (1 | g) + (1 | h)", {}),
    "lasso": ("y ~ a * b + x + C(g)", {"penalty": pp.Penalty([0.3, 0.03, 0.003], folds="h")}),
    "net cells": ("y ~ a + b + C(g)", {"penalty": pp.Penalty([0.1, 0.01], 0.5, "h", exempt="b")}),
    "negbin ridge": ("wide ~ a + x", {"penalty": pp.Penalty(0.05, 0), "family": "negbin"}),
}
every_model = pytest.mark.parametrize("name", MODELS)


def fitted(data, name, **more):
    formula, options = MODELS[name]
    return pp.fit(data, formula, exposure="t", **options, **more)


def tables(fit, rows):
    spec = fit.model.spec
    verbs = [fit.tidy, fit.glance] + [fit.smooths] * spec.formula.has_smooths
    verbs += [fit.path] * bool(spec.penalty) + [
        fit.variances,
        fit.random_effects,
    ] * spec.formula.has_random
    limits = None if spec.penalty else 0.95
    return [verb() for verb in verbs] + [fit.predict(rows, conf_level=limits)]


def assert_alike(first, second, rows, tolerance=2e-4):
    for left, right in zip(tables(first, rows), tables(second, rows), strict=True):
        same(left, right, tolerance)


@every_model
def test_order_budget_and_executor_change_nothing(rows, name, scan, tmp_path):
    fit = fitted(rows, name)
    assert_alike(fit, fitted(scan(rows.reverse()), name, memory_budget=0), rows)
    files = [tmp_path / f"part{k}.parquet" for k in range(2)]
    for file, part in zip(files, (rows[:250], rows[250:]), strict=True):
        part.write_parquet(file)

    class Pickling(ThreadPoolExecutor):
        def submit(self, task):
            return super().submit(pickle.loads(pickle.dumps(task)))

    with Pickling(1) as pool:
        assert_alike(fit, fitted(files, name, executor=pool), rows)


@every_model
def test_freq_is_repeated_rows(rows, name):
    repeated = rows[np.repeat(np.arange(rows.height), rows["w"])]
    assert_alike(fitted(rows, name, freq="w"), fitted(repeated, name), rows)


@every_model
def test_a_saved_or_grouped_fit_is_the_same(rows, name, tmp_path):
    fit = fitted(rows, name)
    loaded = pp.load(fit.save(tmp_path / "model.json"))
    assert_alike(fit, loaded, rows, 1e-12)
    assert loaded.predict(rows).equals(fit.predict(rows))
    assert repr(loaded) == repr(fit) == repr(pickle.loads(pickle.dumps(fit)))
    groups = fitted(
        pl.concat([rows.with_columns(k=1), simulate(1).with_columns(k=2)]), name, by="k"
    )
    assert_alike(fit, groups.group(1), rows, 1e-9)
    same(pp.load(groups.save(tmp_path / "groups.json")).glance(), groups.glance())


@every_model
def test_every_verb_answers(rows, name, tmp_path):
    fit = fitted(rows, name)
    augmented, glance = fit.augment(), fit.glance().row(0, named=True)
    assert (augmented["resid_deviance"] ** 2).sum() == pytest.approx(glance["deviance"])
    if not fit.model.spec.formula.has_random or fit.model.spec.formula.has_smooths:
        assert augmented["hat"].sum() == pytest.approx(glance["edf"], rel=0.02)
    assert fit.evaluate(rows)["expected"].item() == pytest.approx(augmented["fitted"].sum())
    assert fit.vcov().height == fit.tidy().height
    assert fit.goodness_of_fit().height == 2
    fit.relativities(), fit.tidy(include_reference=True), fit.rootogram()
    assert "Shrinkage" in fit.report(tmp_path / "report.html").read_text()


def test_adjusted_rates_carry_the_errors_of_the_random_effects(rows):
    fit = pp.fit(rows, "wide ~ a * x + (1 | g)")
    rates = fit.adjusted_rates("a")
    means = [fit.predict(rows.with_columns(a=pl.lit(a)))["fitted"].mean() for a in "pqr"]
    assert rates["rate"].to_list() == pytest.approx(means)
    one = pp.fit(rows, "wide ~ a + (1 | g)")
    total = one.adjusted_rates("a")
    # The data fix the total of the fitted rows as they would without any random factor.
    plain = pp.fit(rows, "wide ~ a").adjusted_rates("a")
    assert total["std_error"].to_list() == pytest.approx(plain["std_error"].to_list(), rel=0.03)
    assert fit.rate_ratios("a")["estimate"][0] == pytest.approx(means[1] / means[0])


def test_a_variance_of_zero():
    rows = pl.DataFrame({"y": [2, 3, 4] * 20, "g": np.arange(60) // 6, "x": np.arange(60) % 2})
    fit, plain = pp.fit(rows, "y ~ x + (1 | g)"), pp.fit(rows, "y ~ x")
    assert fit.variances().row(0) == ("g", 10, 0.0, None, None)
    assert "is 0, its boundary" in fit.glance()["message"][0]
    assert not fit.random_effects().select("estimate", "std_error").to_numpy().any()
    same(fit.tidy(), plain.tidy(), 1e-5)
    assert pp.anova(plain, fit)["p_value"][1] == pytest.approx(0.5, abs=1e-3)


def test_a_curve_that_is_a_straight_line_and_goes_on_as_one():
    x = np.linspace(0, 2, 50)
    rows = pl.DataFrame({"x": x, "y": np.exp(3 + x).round()})
    fit, far = pp.fit(rows, "y ~ s(x)"), pl.DataFrame({"x": [-30.0, 1, 30]})
    assert fit.smooths()["edf"].item() == pytest.approx(1, abs=1e-9)
    same(*(own.predict(far, conf_level=0.9) for own in (fit, pp.fit(rows, "y ~ x"))), 1e-5)
    bent = pp.fit(rows.with_columns(y=pl.col("y") + 100), "y ~ s(x)")
    links = bent.predict(pl.DataFrame({"x": [2.0, 12, 22]}), "link")["fitted"]
    assert bent.smooths()["edf"].item() > 2
    assert links[2] - links[1] == pytest.approx(links[1] - links[0])


def test_a_level_for_every_row():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(2 + rng.normal(0, 0.5, 3000)))
    row = pp.fit(pl.DataFrame({"y": y}).with_row_index(), "y ~ (1 | index)").variances()
    assert row["conf_low"].item() < 0.5 < row["conf_high"].item() < 0.55


def test_two_curves_that_each_have_a_lower_minimum():
    """With ten events. Bending either curve alone is a minimum too. The edf is mgcv's."""
    assert fitted_case(291)[1].glance()["edf"].item() == pytest.approx(10.3888, abs=1e-2)


def test_fewer_distinct_values_than_knots(rows):
    assert 1 <= pp.fit(rows, "wide ~ s(w)").smooths()["edf"].item() <= 2
    two = rows.with_columns(pl.col("w") % 2)
    same(*(pp.fit(two, f).predict(two, conf_level=0.9) for f in ("y ~ s(w)", "y ~ w")), 1e-6)
    with pytest.raises(pp.DataError, match="at least 5 distinct values of w, but there are 3"):
        pp.fit(rows, "y ~ s(w, k=5)")


def test_knots_from_more_distinct_values_than_a_pass_may_keep(rows, scan, monkeypatch):
    monkeypatch.setattr(smooth_learning, "_FEWEST_KEPT", 100)
    fit = pp.fit(scan(rows), "y ~ s(x)", memory_budget=0)
    knots = np.quantile(rows["x"].unique(), np.linspace(0, 1, 10))
    assert fit.model.estimates.encoding.learnt[0].basis.knots == pytest.approx(knots)


def test_new_levels_have_no_effect_and_empty_ones_have_an_estimate(rows):
    rows = rows.with_columns(pl.when(g=3).then(0).otherwise("wide").alias("wide"))
    fit, new = pp.fit(rows, "wide ~ (1 | g) + (1 | a)"), pl.DataFrame({"g": [99], "a": ["new"]})
    link, intercept = fit.predict(new, "link", conf_level=0.95), fit.tidy().row(0, named=True)
    error = np.linalg.norm([intercept["std_error"], *fit.variances()["std_dev"]])
    assert link["fitted"].item() == pytest.approx(intercept["estimate"])
    assert (link["fitted_high"] - link["fitted"]).item() == pytest.approx(1.959964 * error)
    assert -5 < fit.random_effects().filter(level="3")["estimate"].item() < -1
    lasso = pp.fit(rows, "wide ~ C(g) + a", penalty=pp.Penalty(0.01))
    assert lasso.predict(new, "link")["fitted"].item() == lasso.tidy()["estimate"][0]
    with pytest.warns(pp.PoissonWarning, match=r"random intercept, \(1 \| g\)"):
        pp.fit(rows, "wide ~ C(g)")


def test_a_fixed_level_without_events_is_still_separated(rows):
    rows = rows.with_columns(pl.col("wide") * (pl.col("a") != "r"))
    for terms in ("(1 | g)", "s(h)"):
        with pytest.warns(pp.PoissonWarning, match="Separation"):
            fit = pp.fit(rows, f"wide ~ a + {terms}")
        kept = pp.fit(rows.filter(pl.col("a") != "r"), f"wide ~ a + {terms}")
        assert fit.tidy()["status"].to_list() == ["ok", "ok", "separated"]
        same(fit.tidy()[1], kept.tidy()[1], 1e-4)


def optimality_gap(fit, rows, columns, strength, l1_ratio):
    """By the definition: how far each coefficient's pull is from what its penalty allows."""
    x, theta = rows.select(columns).to_numpy(), fit.glance()["theta"][0] or np.inf
    mean, b = fit.predict(rows)["fitted"].to_numpy(), fit.tidy()["estimate"][1:].to_numpy()
    b, score = b * x.std(axis=0), (rows["y"].to_numpy() - mean) / (1 + mean / theta)
    pull = score @ (x / x.std(axis=0)) / len(x) / strength - (1 - l1_ratio) * b
    return np.where(b == 0, abs(pull) - l1_ratio, abs(pull - l1_ratio * np.sign(b))).max()


@pytest.mark.parametrize("seed", range(6))
def test_a_penalised_fit_is_optimal_also_with_more_columns_than_rows(seed):
    rng = np.random.default_rng(seed)
    n, width = (30, 80) if seed % 2 else (200, 12)
    x, family = (
        rng.normal(size=(n, width)) * 10.0 ** rng.integers(-3, 4, width),
        "negbin" if seed > 3 else "poisson",
    )
    y = rng.poisson(np.exp(1 + x[:, 0] / x[:, 0].std() / 2) * rng.gamma(3, 1 / 3, n))
    rows, l1_ratio = pl.DataFrame(x).with_columns(y=y), [1, 1, 0.4][seed % 3]
    fit = pp.fit(rows, "y ~ .", family=family, penalty=pp.Penalty(None, l1_ratio))
    path = fit.path()
    strength = path.filter("chosen")["strength"].item()
    assert optimality_gap(fit, rows, rows.columns[:-1], strength, l1_ratio) < 1e-4
    assert path["n_nonzero"][0] == 0 < path["n_nonzero"][1]
    assert path["strength"][49] / path["strength"][0] == pytest.approx(1e-3)
    assert fit.tidy()["std_error"].null_count() == width + 1


def test_ties_take_the_least_squares_and_no_reference_matters(rows):
    twins, penalty = rows.with_columns(z=2 * pl.col("x")), pp.Penalty(0.001)
    tidy = pp.fit(twins, "y ~ b + x + z", penalty=penalty).tidy()
    _, u, v, x, z = tidy["estimate"]
    assert (u, x) == pytest.approx((-v, 2 * z), rel=1e-4)
    moved = pp.fit(twins, "y ~ b + x + z", penalty=penalty, reference={"b": "v"}).tidy()
    same(moved.sort("term"), tidy.sort("term"), 1e-4)


def test_folds(rows):
    quiet = rows.with_columns(y=pl.col("y") * (pl.col("h") > 0))
    path = pp.fit(quiet, "y ~ a + x", penalty=pp.Penalty(folds="h")).path()
    assert path["cv_deviance"].is_finite().all()
    with pytest.raises(pp.DataError, match="All events are in one fold"):
        pp.fit(rows.with_columns(y=pl.col("h") == 0), "y ~ x", penalty=pp.Penalty(folds="h"))
    paths = [
        pp.fit(own, "y ~ a", penalty=pp.Penalty([1, 0.01], seed=seed)).path()
        for own, seed in ((rows, 0), (rows.lazy().filter(pl.col("t") > 0), 0), (rows, 1))
    ]
    same(paths[0], paths[1])
    assert paths[0]["cv_deviance"][1] != pytest.approx(paths[2]["cv_deviance"][1], rel=1e-6)


def test_tests_that_are_valid(rows):
    small, large = (pp.fit(rows, f"wide ~ {terms} + (1 | g)") for terms in ("x", "x + a"))
    change = 2 * (large.glance()["log_lik"] - small.glance()["log_lik"]).item()
    assert pp.anova(small, large).select("df", "statistic").row(1) == (2, pytest.approx(change))
    assert large.anova(test="lr")["statistic"][1] == pytest.approx(change)
    assert large.anova()["statistic"][1] == pytest.approx(change, rel=0.1)
    added = pp.anova(pp.fit(rows, "wide ~ x"), small).row(1, named=True)
    assert added["p_value"] == pytest.approx(scipy.stats.chi2.sf(added["statistic"], 1) / 2)
    curved = pp.fit(rows, "wide ~ a + s(x)")
    assert curved.anova()["term"].to_list() == ["a", "s(x)"]
    for call, reason in [
        (lambda: pp.anova(large, pp.fit(rows, "wide ~ x + a + (1 | h)")), "lacks"),
        (lambda: pp.anova(pp.fit(rows, "wide ~ a"), curved), "no valid test"),
        (lambda: curved.anova(test="lr"), "not valid here"),
        (lambda: fitted(rows, "lasso").anova(), "no valid tests"),
        (
            lambda: pp.compare(a=small, b=pp.fit(rows, "wide ~ s(x) + (1 | g)")),
            "cannot be compared",
        ),
    ]:
        with pytest.raises(pp.FitError, match=reason):
            call()


@pytest.mark.parametrize(
    ("formula", "options", "reason"),
    [
        ("y ~ (x | g)", {}, "Random slopes"),
        ("y ~ (1 + x | g)", {}, "Random slopes"),
        ("y ~ s(x):a", {}, "by=g"),
        ("y ~ s(x, t)", {}, "takes one number"),
        ("y ~ s(x, by=t)", {}, r"C\(t\)"),
        ("y ~ s(x) | g", {}, r"Write \(1 \| g\)"),
        ("y ~ s(x)", {"family": "zip"}, "not supported with family='zip'"),
        ("y ~ (1 | g)", {"family": "quasipoisson"}, "has none"),
        ("y ~ (1 | g)", {"cluster": "g"}, "whose own errors"),
        ("y ~ s(x)", {"penalty": pp.Penalty()}, "cannot join"),
        ("y ~ x", {"penalty": pp.Penalty(exempt="z")}, "names no term 'z'"),
        ("y ~ x", {"penalty": pp.Penalty(), "vcov": "HC1"}, "no standard errors"),
        ("y ~ x", {"penalty": 0.1}, "pp.Penalty"),
    ],
)
def test_refusals(rows, formula, options, reason):
    with pytest.raises(pp.PoissonError, match=reason):
        pp.fit(rows, formula, **options)


def test_the_command_line(rows, tmp_path):
    rows.write_parquet(file := tmp_path / "rows.parquet")
    options = "--penalty", "0.1,0.01", "--l1-ratio", "0.5", "--folds", "h", "--exempt", "b"
    done = cli(
        "fit", file, MODELS["net cells"][0], "--exposure", "t", *options, "--out", tmp_path / "o"
    )
    assert done.returncode == 0, done.stderr
    same(pl.read_parquet(tmp_path / "o/path.parquet"), fitted(rows, "net cells").path())


@needs_reference
def test_random_factors_predict_real_claims_better():
    policies = pl.read_parquet(REFERENCE.parent / "inputs/french_motor.parquet")
    held, kept = policies.with_columns(k=pl.int_range(pl.len()) % 5 > 0).partition_by("k")
    curves = "claims ~ s(driver_age) + s(power) + fuel"
    plain, random = (
        pp.fit(kept, formula).evaluate(held)["mean_deviance"].item()
        for formula in (curves, f"{curves} + (1 | commune) + (1 | make/model)")
    )
    assert random < plain


def test_a_curve_with_one_event_is_left_straight_and_an_epidemic_is_not():
    rng, day = np.random.default_rng(0), np.arange(400.0)
    wave = rng.poisson(5000 * np.exp(-(((day - 200) / 15) ** 2)))
    lone = pl.DataFrame({"day": day[::20], "y": (day[::20] == 180) * 1, "site": "lone"})
    rows = pl.concat([pl.DataFrame({"day": day, "y": wave, "site": "wave"}), lone])
    with pytest.warns(pp.PoissonWarning, match=r"too few events.*\[lone\]'\.$"):
        fit = pp.fit(rows, "y ~ site + s(day, by=site)")
    assert fit.glance()["converged"][0]
    assert fit.smooths()["edf"][0] == pytest.approx(1)
    assert fit.predict(rows)["fitted"][200] == pytest.approx(5000, rel=0.02)


def test_theta_and_an_intercept_for_each_row_do_not_share_what_one_explains():
    rng = np.random.default_rng(1)
    rows = pl.DataFrame({"id": range(800), "y": rng.poisson(np.exp(rng.normal(4, 1.8, 800)))})
    poisson, negbin = (
        pp.fit(rows, "y ~ (1 | id)", family=family).glance()["log_lik"][0]
        for family in ("poisson", "negbin")
    )
    assert negbin >= poisson - 1e-6


def test_a_penalty_takes_only_the_combinations_that_occur(rows):
    rows = rows.with_columns(make=pl.col("g") * 7 + pl.col("h"), model=pl.int_range(pl.len()) // 3)
    with pytest.raises(pp.FormulaError, match=r"C\(a:b\)"):
        pp.fit(rows, "y ~ C(make) / C(model)", penalty=pp.Penalty(0.01))
    combined = pp.fit(rows, "y ~ a + C(a:b)", penalty=pp.Penalty(0.01))
    crossed = pp.fit(rows, "y ~ a / b", penalty=pp.Penalty(0.01))
    same(combined.predict(rows), crossed.predict(rows), 1e-5)
