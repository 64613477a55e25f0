"""Adjusted rates along a number, differences of rates, and the rating table."""

import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="module")
def policies():
    random = np.random.default_rng(0)
    age, years = random.integers(18, 80, 3000), random.uniform(0.2, 1, 3000)
    area, power = random.choice(list("abc"), 3000), random.normal(size=3000)
    claims = random.poisson(years * np.exp(((age - 50) / 30) ** 2 + 0.2 * power - (area == "b")))
    return pl.DataFrame(
        {"claims": claims, "age": age, "area": area, "power": power, "years": years}
    )


@pytest.mark.parametrize("terms", ["ns(age, 3) + area", "age * area + power", "s(age) + area"])
def test_an_adjusted_rate_is_the_mean_prediction_at_that_value(policies, terms):
    fit = policies.poisson.fit(f"claims ~ {terms}", exposure="years")
    wanted = [
        fit.predict(policies.with_columns(age=age))["fitted"].sum() / policies["years"].sum()
        for age in (25, 60)
    ]
    np.testing.assert_allclose(fit.adjusted_rates("age", at=[25, 60])["rate"], wanted, rtol=1e-8)


def test_differences_are_those_of_the_adjusted_rates(policies):
    fit = policies.poisson.fit("claims ~ area * age", exposure="years")
    rates = fit.adjusted_rates("area")["rate"].to_numpy()
    found = fit.rate_differences("area").filter(pl.col("level") != "a")
    np.testing.assert_allclose(found["estimate"], rates[1:] - rates[0])


def test_the_rating_table_gives_the_models_predictions(policies):
    fit = policies.poisson.fit("claims ~ area + ns(age, 3) + power", exposure="years")
    table = fit.relativities()
    lookup = {(row[0], row[1]): row[2] for row in table["factor", "level", "relativity"].rows()}
    slope = table.filter(pl.col("unit").is_not_null())["relativity"].item()
    for row in fit.predict(policies.head(50), type="rate").iter_rows(named=True):
        rate = table["relativity"][0] * slope ** row["power"]
        rate *= lookup["area", row["area"]] * lookup["age", str(row["age"])]
        assert rate == pytest.approx(row["fitted"])
