"""Inputs that other tools get wrong. Each runs on a DataFrame and on a scan."""

import math

import numpy as np
import pandera.errors
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import same


def changed(frame, name, value, at=(3,)):
    return frame.with_columns(
        frame[name]
        .cast(pl.Float64 if isinstance(value, float) else frame[name].dtype)
        .clone()
        .scatter(list(at), value)
    )


@pytest.mark.parametrize(
    ("value", "rule"),
    [(-1.0, "not negative"), (math.inf, "finite"), (math.nan, "finite"), (2.5, "a whole number")],
)
def test_bad_counts(rows, given, value, rule):
    with pytest.raises(pp.DataError) as caught:
        given(changed(rows, "y", value, (3, 9))).poisson.fit("y ~ a")
    ((column, broken, count, examples),) = caught.value.failures.rows()
    assert (column, broken, count) == ("y", rule, 2)
    assert float(examples[0]) == pytest.approx(value, nan_ok=True)


def test_fractional_counts_point_to_the_remedies(rows, given):
    with pytest.raises(pp.DataError, match="exposure=.*quasipoisson"):
        given(rows).poisson.fit("t ~ a")
    same(
        given(rows.cast({"y": float})).poisson.fit("y ~ a").tidy(), rows.poisson.fit("y ~ a").tidy()
    )


def test_nulls_drop_whole_rows_and_only_in_used_columns(rows, given):
    holed = changed(
        changed(changed(changed(rows, "y", None, [0]), "t", None, [1]), "a", None, [2]),
        "x",
        None,
        [5],
    )
    fit = given(holed).poisson.fit("y ~ a", exposure="t")
    same(fit.tidy(), rows[3:].poisson.fit("y ~ a", exposure="t").tidy())
    assert fit.glance()["n_dropped"].item() == 3
    assert "1 with null in t" in repr(fit)
    augmented = fit.augment().lazy().collect()
    assert augmented["fitted"].is_null().arg_true().to_list() == [0, 1, 2]
    same(augmented.select(rows.columns), holed)


@pytest.mark.parametrize("term", ["x", "log(x)", "cut(x, [0])", "I(x > 0)", "C(x)"])
def test_non_finite_predictors_name_the_term(rows, given, term):
    bad = changed(rows.with_columns(pl.col("x").abs()), "x", 0.0 if "log" in term else math.nan)
    with pytest.raises(pp.DataError, match="finite") as caught:
        given(bad).poisson.fit(f"y ~ {term}")
    assert caught.value.failures["column"][0] in (term, "x")


def test_zero_exposure(rows, given):
    idle = changed(changed(rows, "t", 0.0), "y", 0)
    assert given(idle).poisson.fit("y ~ a", exposure="t").glance()["n_dropped"].item() == 1
    for bad in (changed(idle, "y", 2), changed(idle, "t", -1.0)):
        with pytest.raises(pp.DataError, match="'t'"):
            given(bad).poisson.fit("y ~ a", exposure="t")


def test_nothing_to_fit(rows, given):
    with pytest.raises(pp.DataError, match="no rows"):
        given(rows.clear()).poisson.fit("y ~ a")
    with pytest.raises(pp.DataError, match="No rows are left"):
        given(rows.with_columns(x=pl.lit(None, float))).poisson.fit("y ~ x")
    with pytest.raises(pp.FitError, match="no events"):
        given(rows.with_columns(y=0)).poisson.fit("y ~ a")


def test_saturated_model_is_quiet(given):
    fit = given(pl.DataFrame({"a": ["p", "q"], "y": [3, 9]})).poisson.fit("y ~ a")
    assert fit.glance()["dispersion"].item() is None
    assert fit.goodness_of_fit()["p_value"].null_count() == 2
    assert (
        fit.augment().lazy().collect().select("hat", "resid_std", "cooks_d").rows()
        == [(1, None, None)] * 2
    )


def test_later_collinear_columns_are_aliased(rows, given):
    data = rows.filter(~((pl.col("a") == "r") & (pl.col("b") == "v"))).with_columns(
        x2=2 * pl.col("x") + 1
    )
    fit = given(data).poisson.fit("y ~ x + x2 + a * b")
    assert fit.tidy().filter(status="aliased")["term"].to_list() == ["x2", "a[r]:b[v]"]
    same(
        fit.tidy().filter(status="ok"), data.poisson.fit("y ~ x + a * b").tidy().filter(status="ok")
    )
    new = given(pl.DataFrame({"a": ["p", "r"], "b": "v", "x": 0.0, "x2": 1.0}))
    with pytest.raises(pp.DataError, match="a='r', b='v'.*not estimable"):
        fit.predict(new).lazy().collect()
    assert fit.predict(new, unseen="null").lazy().collect()["fitted"].is_null().to_list() == [
        False,
        True,
    ]


@pytest.mark.parametrize("dtype", [pl.Enum(["o", "p", "q", "r", "s"]), pl.Categorical])
def test_unused_levels_have_no_coefficient(rows, given, dtype):
    typed = rows.cast({"b": pl.Categorical, "a": dtype})
    same(given(typed).poisson.fit("y ~ a + b").tidy(), rows.poisson.fit("y ~ a + b").tidy())


def test_factors_that_cannot_be_meant(rows, given):
    data = given(rows.with_columns(one=pl.lit("k"), id=pl.row_index().cast(str)))
    with pytest.raises(pp.DataError, match="'one' has only one level"):
        data.poisson.fit("y ~ one")
    with pytest.raises(pp.DataError, match=r"'id' has 600 levels.*\| id"):
        data.poisson.fit("y ~ id")


def test_badly_scaled_columns(rows, given):
    base = rows.poisson.fit("y ~ a * g + I(g^2) + I(g^3)", exposure="t")
    moved = rows.with_columns(pl.col("g") + 1990, pl.col("t") * 1e-9)
    fit = given(moved).poisson.fit("y ~ a * g + I(g^2) + I(g^3)", exposure="t")
    same(fit.tidy().filter(term="I(g^3)"), base.tidy().filter(term="I(g^3)"), 1e-6)
    far = given(rows.with_columns(pl.col("g") + 10**9)).poisson.fit("y ~ a * g", vcov="HC3")
    same(far.tidy()[3:], rows.poisson.fit("y ~ a * g", vcov="HC3").tidy()[3:], 1e-6)


def test_aliasing_beside_far_columns_leaves_own_rows_estimable(rows):
    moved = rows.with_columns(pl.col("g") + 1990, pl.col("x") * 300 + 1e7)
    fits = [data.poisson.fit("y ~ g * x + a:b") for data in (moved, rows)]
    same(fits[0].predict(moved).select("fitted"), fits[1].predict(rows).select("fitted"), 1e-6)


def test_huge_counts_beside_small_ones(given):
    y = np.array([1, 3, 10**12 + 10**6, 10**12 - 10**6])
    fit = given(pl.DataFrame({"y": y, "a": list("ppqq")})).poisson.fit("y ~ a")
    assert fit.tidy()["estimate"].to_list() == pytest.approx(
        [math.log(2), math.log(5e11)], rel=1e-10
    )
    assert fit.tidy()["std_error"].to_list() == pytest.approx([0.5, 0.5], rel=1e-7)
    small = 2 * (math.log(1 / 2) + 3 * math.log(3 / 2))
    assert fit.glance().select("deviance", "pearson_chi2").row(0) == pytest.approx(
        (small + 2, 3), rel=1e-7
    )


@pytest.mark.parametrize(
    "dtype", [pl.Int8, pl.UInt8, pl.Int32, pl.UInt64, pl.Int128, pl.Float32, pl.Decimal(9, 2)]
)
def test_narrow_types_do_not_wrap(rows, given, dtype):
    wide = rows.select(
        "a", y=pl.col("y") + 100, g=pl.col("g") * 10, w=pl.col("w") * 40, h=pl.col("h") + 99
    )
    narrow = given(wide.cast(dict.fromkeys("ygwh", dtype)))
    options = {"weights": "w", "exposure": "h", "vcov": "HC1"}
    for verb in (pp.Fit.tidy, pp.Fit.glance):
        same(
            verb(narrow.poisson.fit("y ~ a + g + g:w", **options)),
            verb(wide.poisson.fit("y ~ a + g + g:w", **options)),
        )


def test_totals_past_32_bits(given):
    data = given(pl.DataFrame({"y": [2**31 - 1] * 4}, {"y": pl.Int32}))
    assert data.poisson.fit("y ~ 1", freq="y").glance()["nobs"].item() == 4 * (2**31 - 1)
    assert data.xtab.to_cells(sum="y").lazy().collect()["y"].item() == 4 * (2**31 - 1)


def test_offset_and_exposure_reach_predictions_and_the_null_model(rows, given):
    fit, offset = (
        given(rows).poisson.fit("y ~ a", exposure="t"),
        given(rows).poisson.fit("y ~ a + offset(log(t))"),
    )
    same(fit.glance(), offset.glance())
    assert fit.glance()["null_deviance"].item() == pytest.approx(
        rows.poisson.fit("y ~ 1", exposure="t").glance()["deviance"].item()
    )
    for model in (fit, offset):
        assert model.predict(rows)["fitted"].sum() == pytest.approx(rows["y"].sum())
        same(
            model.predict(rows, "rate"),
            fit.predict(rows).with_columns(pl.col("fitted") / pl.col("t")),
        )
        with pytest.raises(pp.DataError, match="'t'"):
            model.predict(given(rows.drop("t")))


def test_unseen_levels(rows, given):
    fit, new = rows.poisson.fit("y ~ a"), given(pl.DataFrame({"a": ["p", "z", None]}))
    for query in (lambda: fit.predict(new), lambda: new.select(fit.expr())):
        with pytest.raises(pp.DataError, match="'a'.* z"):
            query().lazy().collect()
    assert fit.predict(new, unseen="null").lazy().collect()["fitted"].is_null().to_list() == [
        False,
        True,
        True,
    ]


def test_zero_weights_are_dropped_first(rows, given):
    data = changed(changed(rows, "w", 0, range(50)), "y", -1)
    fit = given(data).poisson.fit("y ~ a + x", weights="w", vcov="HC1")
    same(fit.tidy(), rows[50:].poisson.fit("y ~ a + x", weights="w", vcov="HC1").tidy())


@pytest.mark.parametrize("name", ["n", "len", "a:b", "^x.*$", "*", "âge", "term", "y y"])
@pytest.mark.parametrize("old", ["a", "x", "t", "y"])
def test_awkward_names(rows, given, name, old):
    quoted = {own: f"`{name}`" if own == old else own for own in "axy"}
    data = given(pl.DataFrame([s.alias(name) if s.name == old else s for s in rows]))
    fit = data.poisson.fit(
        "{y} ~ {a} + {x} + I({x}^2)".format(**quoted), exposure=name if old == "t" else "t"
    )
    plain = rows.poisson.fit("y ~ a + x + I(x^2)", exposure="t")
    same(fit.tidy()[:, 3:], plain.tidy()[:, 3:])
    same(fit.augment().select("hat"), plain.augment().select("hat"))
    same(data.select(fit.expr()), rows.select(plain.expr()))
    assert fit.vcov().shape == (5, 6)


def test_outputs_never_overwrite(rows, given):
    data = given(rows.with_columns(fitted=1, n=2))
    fit = data.poisson.fit("y ~ a")
    for call, fix in (
        (fit.augment, "prefix="),
        (lambda: fit.predict(data), "name="),
        (lambda: data.xtab.to_cells("n"), "name="),
    ):
        with pytest.raises(pp.DataError, match=fix):
            call()
    assert "m_fitted" in fit.augment(prefix="m_").collect_schema()


def test_labels_cannot_drive_the_terminal_or_a_notebook():
    fit = pl.DataFrame({"a": ["a", "b\x1b[2J<script>"], "y": 2}).poisson.fit("y ~ a")
    assert "\x1b" not in repr(fit)
    assert "&lt;script&gt;" in fit._repr_html_()


@pytest.mark.parametrize(
    "change", [pl.col("y").reverse(), pl.col("x") * 1.0001, pl.col("a").replace("p", "z")]
)
def test_a_changed_source_is_refused(rows, tmp_path, change):
    rows.write_parquet(path := tmp_path / "rows.parquet")
    fit = pp.fit(path, "y ~ a + x")
    augmented = fit.augment()
    rows.with_columns(change).write_parquet(path)
    for later in (augmented.collect, lambda: fit.with_vcov("HC0"), fit.anova):
        with pytest.raises(pp.DataError, match="rows.parquet.* has changed"):
            later()


@pytest.mark.parametrize("role", ["by", "cluster"])
def test_changed_keys_are_refused(rows, tmp_path, role):
    rows.write_parquet(path := tmp_path / "rows.parquet")
    fit = pl.scan_parquet(path).poisson.fit("y ~ x", **{role: "g"})
    rows.with_columns(pl.col("g").reverse()).write_parquet(path)
    with pytest.raises(pp.DataError, match="rows.parquet.* has changed"):
        fit.with_vcov("HC0")


def test_an_exact_quasi_poisson_fit_has_no_errors():
    with pytest.warns(pp.PoissonWarning, match="exactly"):
        fit = pl.DataFrame({"a": list("ppqq"), "y": [3, 3, 7, 7]}).poisson.fit(
            "y ~ a", family="quasipoisson"
        )
    assert fit.tidy()["std_error"].null_count() == 2
    assert fit.anova()["p_value"].item() is None


def test_a_model_of_only_an_offset(rows):
    fit = rows.poisson.fit("y ~ 0 + offset(log(t))")
    assert fit.glance()["deviance"].item() == pytest.approx(fit.glance()["null_deviance"].item())
    assert pp.anova(fit, rows.poisson.fit("y ~ 1 + offset(log(t))"))["df"][1] == 1


def test_a_prediction_never_depends_on_other_rows(rows):
    fit = rows.poisson.fit("y ~ a", exposure=pl.col("t") / pl.col("t").mean())
    assert fit.augment()["fitted"].sum() == pytest.approx(rows["y"].sum())
    with pytest.raises(pp.UsageError, match="other rows"):
        fit.predict(rows)


def test_a_binary_response_gets_no_overdispersion_advice(rows):
    fit = rows.poisson.fit("I(y > 0) ~ a", exposure=pl.col("t") ** 6)
    assert fit.glance()["dispersion"].item() > 2
    assert "Overdispersion" not in repr(fit)
    assert "Overdispersion" in repr(rows.poisson.fit("wide ~ a"))


def test_a_status_of_one_or_two_is_flagged(rows):
    with pytest.warns(pp.PoissonWarning, match="only 1 or 2"):
        rows.xtab.person_time(pl.lit(0), "t", pl.col("y") % 2 + 1, breaks={})


def test_the_contract_is_a_pandera_schema(rows):
    contract = pp.schema("y ~ a + log(w)", exposure="t")
    assert contract.validate(changed(changed(rows, "y", -1), "a", None)).height == rows.height
    for name, value, rule in (
        ("y", -1, "not negative"),
        ("w", 0, "finite"),
        ("t", -1.0, "not negative"),
    ):
        with pytest.raises(pandera.errors.SchemaError, match=f"(?s)'{name}'.*{rule}"):
            contract.validate(changed(rows, name, value))
    with pytest.raises(pandera.errors.SchemaError, match="'t'"):
        contract.validate(rows.drop("t"))


def test_validation_cannot_be_switched_off(rows):
    with pandera.config.config_context(validation_enabled=False), pytest.raises(pp.DataError):
        changed(rows, "y", -1).poisson.fit("y ~ a")
