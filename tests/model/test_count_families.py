"""The zero-modified families, limits for counts, and observed against expected totals."""

import numpy as np
import polars as pl
import pytest
import scipy
from polars.testing import assert_frame_equal

import polars_poisson as pp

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
