"""Curves and designs whose tests would be rounding noise, or depend on an arbitrary scale."""

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp


@pytest.fixture(scope="module")
def noise():
    random = np.random.default_rng(2)
    age, year = random.uniform(20, 90, 2000), random.uniform(2000, 2020, 2000)
    data = pl.DataFrame({"age": age, "year": year, "y": random.poisson(3, 2000)})
    return data.with_columns(born=year - age).with_columns(
        pl.col("age", "year", "born").round(1),
        psu=random.integers(0, 40, 2000),
        arm=random.integers(0, 3, 2000),
        w=random.uniform(1, 2, 2000),
    )


@pytest.mark.parametrize("terms", ["s(age) + s(year) + s(born)", "s(year) + log(year)"])
def test_a_curve_that_a_later_term_nearly_repeats_finds_nothing_in_noise(noise, terms):
    assert noise.poisson.fit(f"y ~ {terms}").smooths()["p_value"].min() > 0.05


def test_a_curve_with_more_degrees_than_the_clusters_has_no_test(noise):
    wavy = noise.with_columns(
        y=pl.col("y") + (10 + 10 * (pl.col("age") / 4).sin()).cast(int), g=pl.col("psu") % 5
    )
    with pytest.warns(Warning, match="more degrees of freedom"):
        found = wavy.poisson.fit("y ~ s(age)", cluster="g").smooths()
    assert found["p_value"][0] is None


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_a_surveys_curve_is_that_of_weights_that_average_one(noise, family):
    rng = np.random.default_rng(3)
    mean = np.exp(np.sin(noise["age"].to_numpy() / 8)) * rng.gamma(2, 1, noise.height)
    rows = noise.with_columns(y=rng.poisson(mean), unit=pl.col("w") / pl.col("w").mean())
    surveyed = rows.poisson.fit(
        "y ~ s(age)", family=family, survey=pp.Survey(pl.col("w") * 1000, psu="psu")
    )
    plain = {"poisson": "quasipoisson"}.get(family, family)
    weighted = rows.poisson.fit("y ~ s(age)", family=plain, weights="unit")
    np.testing.assert_allclose(
        surveyed.predict(rows)["fitted"], weighted.predict(rows)["fitted"], rtol=1e-5
    )
    assert surveyed.smooths()["edf"][0] > 3


def test_a_design_without_variance_has_no_test_of_independence(noise):
    data = noise.with_columns(
        half=pl.col("psu") % 2, stratum=pl.col("psu") % 2, sex=pl.col("y") > 2
    )
    design = pp.Survey("w", strata="stratum", psu="psu", fpc=pl.col("psu") * 0 + 20)
    with pytest.warns(Warning, match="no variance"):
        found = data.xtab.test("arm", "sex", survey=design)
    assert found["statistic", "df", "p_value"].row(0) == (None, None, None)


def test_more_lags_than_steps_are_refused(noise):
    with pytest.raises(pp.UsageError, match="more than the 39 steps"):
        noise.poisson.fit("y ~ age", vcov=pp.HAC("psu", lags=500))


def test_a_harmonic_that_is_zero_at_every_time_is_aliased(noise):
    fit = noise.poisson.fit("y ~ sin(2 * pi * 6 * psu / 12)")
    assert fit.tidy()["status"][1] == "aliased"


def test_random_factors_that_group_the_rows_alike_have_no_variances_of_their_own(noise):
    data = noise.with_columns(y=pl.col("y") + pl.col("psu") % 7, ward=pl.col("psu") + 100)
    with pytest.warns(Warning, match="group the rows alike"):
        found = data.poisson.fit("y ~ (1 | psu / ward)").variances()
    assert found["std_dev"].to_list() == [None, None]


def test_fits_whose_random_factor_holds_other_values_are_not_nested(noise):
    data = noise.with_columns(y=pl.col("y") + pl.col("psu") % 7)
    shuffled = data.with_columns(pl.col("psu").reverse())
    with pytest.raises(pp.FitError, match="not nested"):
        pp.anova(data.poisson.fit("y ~ (1 | psu)"), shuffled.poisson.fit("y ~ age + (1 | psu)"))


def test_dates_and_counts_of_days_are_not_scored_as_each_other(noise, tmp_path):
    days = noise.with_columns(day=pl.col("psu").cast(pl.Int32) * 30)
    dates = days.with_columns(pl.col("day").cast(pl.Date))
    dates.poisson.fit("y ~ day").save(tmp_path / "model.json")
    with pytest.raises(pp.DataError, match="fitted with dates in 'day'"):
        pp.load(tmp_path / "model.json").predict(days)
    with pytest.raises(pp.DataError, match="fitted with numbers in 'day'"):
        days.poisson.fit("y ~ day").predict(dates)
