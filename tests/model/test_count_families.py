"""The zero-modified families, limits for counts, and observed against expected totals."""

import warnings

import numpy as np
import polars as pl
import pytest
import scipy
from polars.testing import assert_frame_equal

import polars_poisson as pp
from tests.helpers import cli, same

MODIFIED = ["zinb", "hurdle", "hurdle_negbin", "truncated", "truncated_negbin"]


def visits(family="zinb", rows=1500, seed=0):
    random = np.random.default_rng(seed)
    x, site = random.normal(size=rows), random.integers(0, 30, rows)
    mean = np.exp(1 + 0.4 * x + 0.02 * site)
    y = random.negative_binomial(2, 2 / (2 + mean)) if "b" in family else random.poisson(mean)
    if family.startswith(("zi", "hurdle")):
        y *= random.random(rows) > 0.3
    data = pl.DataFrame({"y": y, "x": x, "site": site, "arm": np.where(site % 2, "a", "b")})
    return data.filter(pl.col("y") > 0) if family.startswith("truncated") else data


@pytest.mark.parametrize("family", MODIFIED)
def test_a_scan_a_group_and_a_saved_model_give_the_same_fit(family, tmp_path):
    data = visits(family)
    own = data.filter(arm="a")
    fit = own.poisson.fit("y ~ x", family=family, cluster="site")
    close = {"rel_tol": 1e-5, "abs_tol": 1e-7}
    own.write_parquet(tmp_path / "own.parquet")
    scanned = pl.scan_parquet(tmp_path / "own.parquet")
    assert_frame_equal(
        scanned.poisson.fit("y ~ x", family=family, cluster="site").tidy(), fit.tidy(), **close
    )
    groups = data.poisson.fit("y ~ x", family=family, cluster="site", by="arm")
    assert_frame_equal(groups.tidy().filter(arm="a").drop("arm"), fit.tidy(), **close)
    fit.save(tmp_path / "model.json")
    loaded = pp.load(tmp_path / "model.json")
    assert_frame_equal(loaded.tidy(), fit.tidy())
    asked = {"conf_level": 0.9, "interval": "count"}
    assert_frame_equal(loaded.predict(own, **asked), fit.predict(own, **asked))


@pytest.mark.parametrize("family", ["truncated", "truncated_negbin"])
def test_a_truncated_family_refuses_a_zero(family):
    with pytest.raises(pp.DataError, match="'y'"):
        visits().poisson.fit("y ~ x", family=family)


@pytest.mark.parametrize("family", ["poisson", "negbin", "zip", *MODIFIED])
def test_limits_for_counts_cover_new_counts(family):
    fit = visits(family).poisson.fit("y ~ x + site", family=family)
    new = fit.predict(visits(family, 6000, seed=1), conf_level=0.95, interval="count")
    low, high = new.columns[-2:]
    assert 0.94 <= new.select(pl.col("y").is_between(low, high).mean()).item() < 0.999


@pytest.mark.parametrize("family", ["poisson", "negbin", "zinb"])
def test_quantile_residuals_of_a_true_model_are_normal(family):
    fit = visits(family, 4000).poisson.fit("y ~ x + site", family=family)
    assert scipy.stats.kstest(fit.augment()["resid_quantile"], "norm").pvalue > 0.01


def test_excess_totals_the_counts_and_the_predictions():
    fit, new = visits("negbin").poisson.fit("y ~ x", family="negbin"), visits("negbin", seed=1)
    totals = fit.predict(new).group_by("arm").agg(pl.col("y", "fitted").sum()).sort("arm")
    found = fit.excess(new, by="arm").sort("arm")
    np.testing.assert_allclose(found["observed"], totals["y"])
    np.testing.assert_allclose(found["expected"], totals["fitted"])


def test_an_absorbed_negbin_is_the_model_with_dummies():
    data = visits("negbin")
    absorbed = data.poisson.fit("y ~ x | site", family="negbin")
    dummies = data.poisson.fit("y ~ x + C(site)", family="negbin")
    assert absorbed.glance()["theta"][0] == pytest.approx(dummies.glance()["theta"][0], rel=1e-5)
    found, wanted = (fit.tidy().filter(term="x")["estimate"][0] for fit in (absorbed, dummies))
    assert found == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("family", MODIFIED)
def test_rows_past_the_budget_give_the_same_fit(family, scan):
    data, options = visits(family), {"family": family, "vcov": "HC0"}
    streamed = pp.fit(scan(data), "y ~ x + arm", memory_budget=0, **options)
    same(streamed.tidy(), pp.fit(data, "y ~ x + arm", **options).tidy(), 1e-5)


@pytest.mark.parametrize(
    ("family", "simpler"),
    [("zinb", "zip"), ("hurdle_negbin", "hurdle"), ("truncated_negbin", "truncated")],
)
def test_counts_that_vary_too_little_give_the_poisson_twin(family, simpler):
    data = visits(simpler).with_columns(pl.col("y").clip(0, 5))
    fit, twin = (data.poisson.fit("y ~ x", family=name) for name in (family, simpler))
    assert fit.glance()["theta"][0] == np.inf
    assert f"this is the {simpler} fit" in fit.glance()["message"][0]
    same(fit.tidy(), twin.tidy(), 1e-5)


def test_without_extra_zeros_zinb_is_negbin():
    data = visits("negbin").filter((pl.col("y") > 0) | (pl.row_index() % 2 == 0))
    with pytest.warns(pp.PoissonWarning):
        fit = data.poisson.fit("y ~ x", family="zinb")
    plain = data.poisson.fit("y ~ x", family="negbin")
    assert fit.tidy().filter(component="zero")["status"].to_list() == ["separated"]
    assert fit.glance()["log_lik"][0] == pytest.approx(plain.glance()["log_lik"][0], abs=1e-4)


@pytest.mark.parametrize(("low", "high", "parts"), [(0, 0, {"count", "zero"}), (1, 99, {"zero"})])
def test_a_level_with_only_zeros_or_none_is_separated_under_a_hurdle(low, high, parts):
    counts = pl.when(arm="b").then(pl.col("y").clip(low, high)).otherwise("y")
    with pytest.warns(pp.PoissonWarning):
        fit = visits("hurdle").with_columns(y=counts).poisson.fit("y ~ arm + x", family="hurdle")
    separated = fit.tidy().filter(status="separated")
    assert set(separated["term"]) == {"arm[b]"}
    assert set(separated["component"]) == parts


def test_the_summary_names_the_family_that_compare_prefers():
    data = visits("zinb", 4000)
    names = "poisson", "negbin", "zip", "zinb", "hurdle_negbin"
    fits = {name: data.poisson.fit("y ~ x", family=name) for name in names}
    assert f"family={pp.compare(**fits).sort('aic')['model'][0]!r}" in repr(fits["zip"])


@pytest.mark.parametrize("family", ["truncated", "truncated_negbin", "hurdle"])
def test_a_likelihood_may_exceed_that_of_the_saturated_poisson(family):
    y = np.repeat([0, 1, 2, 3, 4], [2 * (family == "hurdle"), 160, 30, 6, 1])
    fit = pl.DataFrame({"y": y}).poisson.fit("y ~ 1", family=family)
    mean, theta = np.exp(fit.tidy()["estimate"][0]), fit.glance()["theta"][0]
    counts = (
        scipy.stats.nbinom(theta, theta / (theta + mean)) if theta else scipy.stats.poisson(mean)
    )
    wanted = (counts.logpmf(y[y > 0]) - counts.logsf(0)).sum()
    wanted += scipy.stats.bernoulli.logpmf(y == 0, np.mean(y == 0)).sum()
    assert wanted > scipy.stats.poisson.logpmf(y, y).sum()
    assert fit.glance()["log_lik"][0] == pytest.approx(wanted, abs=1e-5)
    assert theta != np.inf


@pytest.mark.parametrize("family", ["zinb", "hurdle"])
def test_a_two_part_profile_limit_lowers_the_likelihood_by_its_cutoff(family):
    data, options = visits(family, 400), {"family": family, "zero": "~ 1"}
    fit = data.poisson.fit("y ~ x", **options)
    low = fit.tidy(conf_method="profile").filter(term="x")["conf_low"].item()
    held = data.with_columns(known=low * pl.col("x")).poisson.fit("y ~ offset(known)", **options)
    drop = 2 * (fit.glance()["log_lik"][0] - held.glance()["log_lik"][0])
    assert drop == pytest.approx(scipy.stats.chi2.ppf(0.95, 1), abs=0.01)


def test_absorbed_limits_and_rates_are_those_of_the_dummies():
    data = visits("poisson").with_columns(band=pl.col("x") > 0)
    absorbed, dummies = (data.poisson.fit(f"y ~ x + band {s}") for s in ("| site", "+ C(site)"))
    for verb in (
        lambda fit: fit.predict(data, conf_level=0.9),
        lambda fit: fit.adjusted_rates("band"),
        lambda fit: fit.excess(data, by="band"),
    ):
        with warnings.catch_warnings(action="ignore"):
            same(verb(absorbed), verb(dummies), 1e-5)


def test_a_unit_is_not_measured_against_its_own_effect():
    data = visits("poisson")
    fit = data.poisson.fit("y ~ x + (1 | site)")
    average = fit.predict(data.with_columns(site=-1)).group_by(data["site"]).agg(pl.sum("fitted"))
    np.testing.assert_allclose(
        fit.excess(data, by="site")["expected"], average.sort("site")["fitted"]
    )
    with pytest.warns(pp.PoissonWarning, match="by construction"):
        data.poisson.fit("y ~ x + C(site)").excess(data, by="site")


def test_a_totals_limits_allow_for_the_error_of_the_estimate():
    fit, new = pl.DataFrame({"y": [4, 6]}).poisson.fit("y ~ 1"), pl.DataFrame({"y": [5] * 20})
    # The mean is 100, and the log of the rate has a variance of 1 / 10.
    limits = scipy.stats.nbinom.ppf([0.025, 0.975], 10, 10 / 110)
    assert fit.excess(new).select("expected_low", "expected_high").row(0) == tuple(limits)


def test_the_command_line_gives_limits_for_counts(tmp_path):
    (data := visits("hurdle")).write_parquet(source := tmp_path / "visits.parquet")
    assert (
        cli("fit", source, "y ~ x", "--family", "hurdle", "--out", tmp_path / "o").returncode == 0
    )
    asked = "--conf-level", 0.9, "--interval", "count", "--out", tmp_path / "scores.parquet"
    assert cli("predict", tmp_path / "o", source, *asked).returncode == 0
    wanted = pp.fit(data, "y ~ x", family="hurdle").predict(data, conf_level=0.9, interval="count")
    same(pl.read_parquet(tmp_path / "scores.parquet"), wanted)
