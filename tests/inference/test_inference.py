import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2

import polars_poisson as pp
from polars_poisson.inference import joint_profile
from tests.helpers import same, simulate


@pytest.mark.parametrize(
    ("small", "large", "reason"),
    [
        ("y ~ a", "y ~ b + x", "cannot express"),
        ("y ~ a + x", "y ~ a", "smaller model first"),
        ("y ~ a", "wide ~ a + x", "same rows"),
        ("y ~ a + offset(t)", "y ~ a + x", "offsets differ"),
    ],
)
def test_fits_that_are_not_nested_are_refused(rows, given, small, large, reason):
    data = given(rows)
    with pytest.raises(pp.FitError, match=reason):
        pp.anova(data.poisson.fit(small), data.poisson.fit(large))


def test_fits_that_dropped_different_rows_are_refused(rows, given):
    first, second = (rows["y"] == 0).arg_true()[:2]
    data = given(
        rows.with_columns(
            pl.when(pl.row_index() != at).then(name).alias(name)
            for name, at in (("x", first), ("t", second))
        )
    )
    fits = data.poisson.fit("y ~ x"), data.poisson.fit("y ~ t")
    for call in (lambda: pp.anova(*fits), lambda: pp.compare(a=fits[0], b=fits[1])):
        with pytest.raises(pp.FitError, match="not on the same rows.*null in x"):
            call()


def test_nesting_is_by_column_space(rows):
    line, dummies, absorbed = (
        rows.poisson.fit(f"y ~ x + {right}") for right in ("g", "C(g)", "1 | g")
    )
    assert pp.anova(line, dummies)["df"].to_list() == [None, 10]
    for test in ("lr", "rao"):
        same(
            pp.anova(line, absorbed, test=test).drop("model"),
            pp.anova(line, dummies, test=test).drop("model"),
            1e-6,
        )


def test_degenerate_robust_variances_are_null(rows):
    with pytest.warns(pp.PoissonWarning, match="robust variance"):
        on_itself = rows.poisson.fit("y ~ a", cluster="a")
    with pytest.warns(pp.PoissonWarning, match="robust variance"):
        saturated = rows.xtab.to_cells("a").poisson.fit("n ~ a", vcov="HC3")
    for fit in (on_itself, saturated):
        assert fit.tidy().select(
            pl.col("estimate", "std_error", "p_value", "conf_low").count()
        ).row(0) == (3, 0, 0, 0)


def test_chosen_errors_reach_everything_downstream(rows):
    fit = rows.poisson.fit("wide ~ b", cluster="g")
    row = fit.tidy(exponentiate=True).row(1, named=True)
    assert fit.rate_ratios("b")["conf_low"].item() == pytest.approx(row["conf_low"])
    assert fit.relativities()["conf_low"][2] == pytest.approx(row["conf_low"])
    assert fit.anova().select("statistic", "test").row(0) == (
        pytest.approx(row["statistic"] ** 2),
        "wald",
    )
    limit = fit.predict(pl.DataFrame({"b": ["u"]}), conf_level=0.95)["fitted_low"].item()
    assert limit == pytest.approx(fit.tidy(exponentiate=True)["conf_low"][0])
    assert fit.adjusted_rates("b")["conf_low"][0] == pytest.approx(limit)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ a + x", "poisson"), ("y ~ a * x", "poisson"), ("holes ~ a * x", "zip")],
)
def test_adjusted_rates_average_predictions_by_exposure(rows, formula, family):
    fit = rows.poisson.fit(formula, exposure="t", family=family)
    rates = [
        fit.predict(rows.with_columns(a=pl.lit(a)))["fitted"].sum() / rows["t"].sum() for a in "pqr"
    ]
    assert fit.adjusted_rates("a")["rate"].to_list() == pytest.approx(rates)
    ratios = fit.rate_ratios("a", pairs="all")
    assert ratios.select("level", "versus", "estimate").row(2) == (
        "r",
        "q",
        pytest.approx(rates[2] / rates[1]),
    )


def test_goodness_of_fit_withholds_p_values_for_small_counts():
    def p_values(mean):
        counts = pl.DataFrame({"y": np.random.default_rng(0).poisson(mean, 1_000)})
        return counts.poisson.fit("y ~ 1").goodness_of_fit()["p_value"].is_not_null().to_list()

    assert [p_values(mean) for mean in (0.1, 1.5, 50)] == [
        [False, False],
        [False, True],
        [True, True],
    ]


def test_tidy_options(rows):
    fit = rows.poisson.fit("y ~ a + x", exposure="t")
    tidy = fit.tidy(include_reference=True, exponentiate=True, per=100)
    assert tidy.select("term", "estimate", "std_error", "status").row(1) == (
        "a[p]",
        1,
        None,
        "reference",
    )
    assert tidy["estimate"][0] == pytest.approx(100 * fit.tidy(exponentiate=True)["estimate"][0])
    for bad in ({"conf_level": 95}, {"dist": "normal"}, {"per": 0}):
        with pytest.raises(pp.UsageError):
            fit.tidy(**bad)


def test_negbin_at_the_poisson_boundary(rows, given):
    calm = given(rows.with_columns(y=pl.row_index() % 2 + 3))
    fit = calm.poisson.fit("y ~ a", family="negbin")
    same(fit.tidy(), calm.poisson.fit("y ~ a").tidy())
    assert fit.glance()["theta"].item() == np.inf
    assert "no overdispersion" in fit.glance()["message"].item()


def test_negbin_against_poisson_halves_the_p_value(rows):
    fits = {family: rows.poisson.fit("wide ~ a", family=family) for family in ("poisson", "negbin")}
    statistic, p_value = pp.anova(*fits.values()).select("statistic", "p_value").row(1)
    assert p_value == pytest.approx(chi2.sf(statistic, 1) / 2, rel=1e-9, abs=0)
    assert pp.compare(**fits)["delta_aic"].to_list() == pytest.approx([statistic - 2, 0])


def test_zip_at_its_boundary_and_without_zeros(rows):
    few_zeros = rows.with_columns(y=pl.when(pl.row_index() > 3).then(pl.col("y") + 1).otherwise(0))
    with pytest.warns(pp.PoissonWarning, match="boundary"):
        fit = few_zeros.poisson.fit("y ~ a", family="zip")
    assert fit.tidy()["status"].to_list() == ["ok", "ok", "ok", "separated"]
    same(fit.tidy().drop("component")[:3], few_zeros.poisson.fit("y ~ a").tidy(), 1e-6)
    with pytest.raises(pp.DataError, match="no zeros"):
        rows.with_columns(pl.col("y") + 1).poisson.fit("y ~ a", family="zip")


def test_simulations_recover_their_parameters():
    rows = simulate(n=150_000)
    negbin = rows.poisson.fit("wide ~ a + b + x", exposure="t", family="negbin")
    assert negbin.tidy()["estimate"].to_list() == pytest.approx([0.3, 0.4, 0, -0.3, 0.25], abs=0.02)
    assert negbin.glance()["theta"].item() == pytest.approx(2, abs=0.06)
    inflated = rows.poisson.fit("holes ~ a + b + x", exposure="t", family="zip")
    assert inflated.tidy()["estimate"].to_list() == pytest.approx(
        [0.3 + np.log(2), 0.4, 0, -0.3, 0.25, np.log(3 / 7)], abs=0.02
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | g", {"family": "zip"}, "zip"),
        ("holes ~ x", {"family": "zip", "vcov": "HC3"}, "HC3"),
        ("y ~ poly(w, 3)", {}, "at least 4 distinct"),
        ("y ~ ns(w, 4)", {}, "at least 5 distinct"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(rows, formula, options, message):
    with pytest.raises(pp.PoissonError, match=message):
        rows.poisson.fit(formula, **options)


def test_hold_out_checks(given):
    data = pl.DataFrame({"a": list("ppqq"), "y": [0, 1, 3, 6], "t": [1.0, 1, 1, 3]})
    fit = data.poisson.fit("y ~ a", exposure="t")
    # The low third of the exposure holds a tenth of the events.
    assert fit.evaluate(given(data)).select("ratio", "gini").row(0) == pytest.approx(
        (1, 1 / 3 - 1 / 10)
    )
    assert fit.evaluate(given(data), by="a")["observed"].to_list() == [1, 9]
    assert fit.calibration(given(data), bins=3)["observed_rate"].to_list() == pytest.approx(
        [0.5, 2.25, 2.25]
    )
    assert fit.relativities().select("exposure", "events", "relativity").rows() == [
        (None, None, pytest.approx(0.5)),
        (2, 1, 1),
        (4, 9, pytest.approx(4.5)),
    ]


def test_diagnostic_frames(rows):
    fit = rows.poisson.fit("wide ~ 1", family="negbin")
    same(
        fit.rootogram().select(p=pl.col("expected") / 600),
        rows.poisson.distribution("wide").select(p="p_negbin"),
    )
    assert fit.rootogram()["observed"].sum() == 600
    assert fit.mean_variance()["variance"].item() == pytest.approx(rows["wide"].var(ddof=0))


def test_compare_knows_which_rows_it_has(rows, given):
    def compared(other, formula="y ~ b"):
        return pp.compare(
            one=given(rows).poisson.fit("y ~ a"), two=given(other).poisson.fit(formula)
        )

    plain = compared(rows)
    same(compared(rows.sample(fraction=1, shuffle=True, seed=0)), plain)
    same(compared(rows.with_columns(pl.col("x") * 2, pl.col("a").str.to_uppercase())), plain)
    with pytest.raises(pp.FitError, match="other values of 'a', 'b'"):
        compared(rows.with_columns(pl.col("y").shuffle(0)))
    first, second = (rows["y"] == 0).arg_true()[:2]
    fits = [
        given(rows.with_columns(pl.when(pl.row_index() != k).then("x"))).poisson.fit("y ~ x")
        for k in (first, second)
    ]
    with pytest.raises(pp.FitError, match="not on the same rows"):
        pp.compare(one=fits[0], two=fits[1])


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negbin"])
@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
def test_profile_limits_found_together_are_those_found_one_by_one(rows, family, monkeypatch):
    rare = rows.with_columns(wide=pl.col("wide") * (pl.col("g") != 5) * (pl.row_index() % 5 == 0))
    fit = pp.fit(rare, "wide ~ C(g) + a * x", exposure="t", weights="w", family=family)
    together = fit.tidy(conf_method="profile")
    monkeypatch.setattr(joint_profile, "can_serve", lambda _: False)
    same(together, fit.tidy(conf_method="profile"), 1e-6)
