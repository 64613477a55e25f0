"""Adjusted rates along a number, differences of rates, and the rating table."""

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import same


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


def numeric_errors(fit, rates):
    """By the delta method, with differences of `rates` as a function of the coefficients."""
    estimates, covariance = fit.tidy()["estimate"].to_numpy(), fit.vcov()[:, 1:].to_numpy()
    steps = 1e-6 * np.eye(len(estimates))
    gradients = np.array([rates(estimates + own) - rates(estimates - own) for own in steps]) / 2e-6
    return np.sqrt(np.einsum("ik,ij,jk->k", gradients, covariance, gradients))


def test_a_curve_that_another_number_modifies(policies):
    fit, at = policies.poisson.fit("claims ~ age * power + area", exposure="years"), [20, 45, 70]
    power, area, years = (policies[name].to_numpy() for name in ("power", "area", "years"))

    def rates(b):
        rest = b[0] + b[2] * power + b[3] * (area == "b") + b[4] * (area == "c")
        return np.array(
            [np.average(np.exp(rest + (b[1] + b[5] * power) * age), weights=years) for age in at]
        )

    found = fit.adjusted_rates("age", at=at)
    np.testing.assert_allclose(found["rate"], rates(fit.tidy()["estimate"].to_numpy()))
    np.testing.assert_allclose(found["std_error"], numeric_errors(fit, rates), rtol=1e-5)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("ns(age, 3) * power + area * power + I(age^2):years", {"weights": "years"}),
        ("age * power | area", {}),
        ("age * power + C(years > 0.21 | claims > 0)", {}),
        ("ns(age, 2) + power + I(2 * power) + C(years > 0.21 | claims > 0)", {}),
        ("age * power + (1 | area)", {}),
        ("age + area", {"family": "hurdle_negbin"}),
        ("age + area", {"family": "zip", "zero": "~ power"}),
        ("age + area", {"family": "zip", "zero": "~ age"}),
    ],
)
@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
def test_a_curve_is_its_points_one_by_one(policies, terms, options):
    rows = policies.with_columns(
        claims=pl.col("claims") * (pl.row_index() % 4 > 0) * (1 + pl.row_index() % 3)
    )
    fit, at = rows.poisson.fit(f"claims ~ {terms}", exposure="years", **options), [20, 45, 70]
    same(
        fit.adjusted_rates("age", at=at), pl.concat(fit.adjusted_rates("age", at=own) for own in at)
    )


def multiplied_out(table, rows):
    rate = np.ones(rows.height)
    for (factor, unit), own in table.partition_by("factor", "unit", as_dict=True).items():
        relativity = own["relativity"][0]
        if own["level"].count():
            parts = [rows[name].cast(pl.String) for name in factor.split(":")]
            levels = pl.select(pl.concat_str(parts, separator=":")).to_series()
            relativity = levels.replace_strict(own["level"], own["relativity"]).to_numpy()
        rate *= relativity ** (rows.select(pl.sql_expr(unit)).to_series().to_numpy() if unit else 1)
    return rate


@pytest.mark.parametrize(
    "terms",
    [
        "area + ns(age, 3) + power",
        "area * zone + area:power + scale(years) + power:years",
        "0 + zone + poly(age, 2) * area + ns(half, 2)",
        "s(age, by=area) + area + (1 | zone)",
        "power | zone + area",
    ],
)
def test_the_rating_table_multiplies_out_to_the_predictions(policies, terms, tmp_path):
    rows = policies.with_columns(
        zone=pl.format("z{}", pl.row_index() % 7), half=pl.row_index() % 9 + 0.5
    )
    fit = rows.poisson.fit(f"claims ~ {terms}", exposure="years", reference="largest")
    wanted = fit.predict(rows, "rate", 100)["fitted"]
    for own in (fit, pp.load(fit.save(tmp_path / "model.json"))):
        np.testing.assert_allclose(
            multiplied_out(own.relativities(per=100), rows), wanted, rtol=1e-9
        )


def test_a_saved_model_does_not_give_single_values_away(policies, tmp_path):
    loaded = pp.load(policies.poisson.fit("claims ~ ns(power, 2)").save(tmp_path / "model.json"))
    with pytest.raises(pp.FitError, match="before saving"):
        loaded.relativities()


@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
@pytest.mark.parametrize("reference", ["a", "b"])
def test_beside_a_level_without_events_the_others_have_their_rates(policies, reference):
    rows = policies.with_columns(claims=pl.col("claims") * (pl.col("area") != "a"))
    fit = rows.poisson.fit("claims ~ area + age", reference={"area": reference})
    wanted = [fit.predict(rows.with_columns(area=pl.lit(own)))["fitted"].mean() for own in "abc"]
    assert fit.adjusted_rates("area").sort("area")["rate"].to_list() == pytest.approx(wanted)
    without = rows.filter(pl.col("area") != "a").poisson.fit("claims ~ area + age")
    same(fit.rate_ratios("area", at="c", versus="b"), without.rate_ratios("area"))
