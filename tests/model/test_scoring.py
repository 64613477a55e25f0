"""New rows get an estimate, or a null that is accounted for."""

import pickle
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import cli, same, simulate


@pytest.fixture
def eventless(rows):
    return rows.with_columns(pl.col("y") * (pl.col("a") != "r"))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + x", {}),
        ("y ~ x | a + g", {}),
        ("y ~ a", {"by": "b"}),
        ("y ~ x", {"family": "zip", "zero": "a"}),
    ],
)
def test_a_level_without_events_has_no_prediction(eventless, given, formula, options):
    with pytest.warns(pp.PoissonWarning):
        fit = eventless.poisson.fit(formula, **options)
    lacking, new = eventless["a"] == "r", given(eventless)
    for score in (fit.predict, fit.augment, lambda own: own.select(fit.expr())):
        with pytest.warns(pp.PoissonWarning, match="no estimate exists"):
            assert score(new).lazy().collect()["fitted"].is_null().equals(lacking)
    with pytest.warns(pp.PoissonWarning, match="no estimate exists"):
        assert fit.evaluate(new)["n_dropped"].sum() == lacking.sum()
    assert (fit.augment()["fitted"] < 1e-6).equals(lacking)


def test_several_offsets_give_no_rate(rows):
    fit = rows.poisson.fit("y ~ a + offset(log(t)) + offset(x / 4)")
    for verb in (
        lambda: fit.predict(rows, "rate"),
        lambda: fit.expr("rate"),
        lambda: fit.adjusted_rates("a"),
        lambda: fit.calibration(rows),
        lambda: fit.tidy(per=100),
    ):
        with pytest.raises(pp.UsageError, match="exposure="):
            verb()
    with pytest.warns(pp.PoissonWarning, match="exposure="):
        assert fit.augment()["fitted_rate"].count() == 0
    assert fit.predict(rows)["fitted"].sum() == pytest.approx(rows["y"].sum())


@pytest.mark.parametrize(
    ("exposure", "is_saved"),
    [
        (pl.col("decimal") / 365, True),
        (pl.col("single") / 3 * pl.col("w"), True),
        (pl.col("text").cast(pl.Float64).clip(lower_bound=0.5).sqrt(), True),
        ((pl.col("end") - pl.col("start")).cast(pl.Float64) / 864e8, False),
        (pl.col("stay") / pl.duration(days=1), False),
        (pl.col("t").cast(pl.Int32) + 1, False),
    ],
    ids=str,
)
def test_an_exposure_is_saved_bit_for_bit_or_refused(rows, tmp_path, exposure, is_saved):
    stay = pl.duration(days=pl.col("g") + 1)
    rows = rows.with_columns(
        decimal=(pl.col("g") + 1).cast(pl.Decimal(8, 0)),
        single=pl.col("t").cast(pl.Float32),
        text=pl.col("t").cast(pl.String),
        stay=stay,
        start=date(2020, 1, 1),
        end=pl.lit(date(2020, 1, 1)) + stay + timedelta(0),
    )
    fit = rows.poisson.fit("y ~ a", exposure=exposure)
    assert fit.predict(rows)["fitted"].sum() == pytest.approx(rows["y"].sum())
    if is_saved:
        assert pp.load(fit.save(tmp_path / "model.json")).predict(rows).equals(fit.predict(rows))
    else:
        with pytest.raises(pp.FitError, match="Make it a column"):
            fit.save(tmp_path / "model.json")


def test_evaluate_accounts_for_every_row(rows, given):
    fit, new = rows.poisson.fit("y ~ a + x"), simulate(1, 400_000)
    new = new.with_columns(pl.col("a").replace("r", "z"), pl.when(pl.col("b") == "u").then("x"))
    unseen = new.filter(pl.col("x").is_not_null(), a="z").height
    with pytest.raises(pp.DataError, match=f"in {unseen:,} rows.*unseen='null'"):
        fit.evaluate(given(new))
    known = new.drop_nulls().filter(pl.col("a") != "z")
    found = fit.evaluate(given(new), unseen="null")
    same(found.drop("n_dropped"), fit.evaluate(known).drop("n_dropped"))
    assert found["n_dropped"].item() == new.height - known.height
    assert fit.evaluate(new, by="b", unseen="null")["observed"][1] == 0


def test_an_expression_never_sees_rows_that_were_filtered_out(rows, given):
    fit = rows.filter(pl.col("a") != "r").poisson.fit("y ~ a")
    known = given(rows).lazy().filter(pl.col("a") != "r")
    assert known.filter(fit.expr() > 0).collect().height == fit.glance()["nobs"].item()
    positive = given(rows).lazy().filter(pl.col("x") > 0)
    assert positive.filter(pp.cdf("y", "x") > 0).collect().height == (rows["x"] > 0).sum()


def test_the_command_says_how_many_scores_are_null(rows, tmp_path):
    model, out = rows.poisson.fit("y ~ a").save(tmp_path / "m.json"), tmp_path / "out.parquet"
    for levels, status in ((["z", None], 1), (["z", None, "p"], 0)):
        pl.DataFrame({"a": levels}).write_parquet(new := tmp_path / "new.parquet")
        done = cli("predict", model, new, "--out", out, "--unseen", "null")
        assert (done.returncode, out.exists()) == (status, not status)
        for part in (f"2 of {len(levels)} predictions", "1 with null in a", "1 with an unseen"):
            assert part in done.stderr


@pytest.mark.parametrize("options", [{}, {"by": "b"}, {"cluster": "g"}])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_pickle_carries_only_the_columns_in_use(rows, options, lazy):
    rows = rows.with_columns(name=pl.lit("a secret name"))
    fit = (rows.lazy().filter(pl.col("h") > 0) if lazy else rows).poisson.fit(
        "y ~ a + x", **options
    )
    fit.augment()
    data = pickle.dumps(fit)
    assert b"secret" not in data
    same(pickle.loads(data).anova(), fit.anova())


def test_a_group_scores_as_if_fitted_alone(rows, tmp_path):
    alone = rows.filter(b="u")
    grouped = rows.poisson.fit("y ~ x | g + h", by="b")
    own = alone.poisson.fit("y ~ x | g + h").augment()
    same(grouped.augment().filter(b="u").drop("resid_quantile"), own.drop("resid_quantile"))
    rows = rows.with_columns(z=pl.col("x") * (pl.col("b") == "v"))
    loaded = pp.load(rows.poisson.fit("y ~ t + z", by="b").save(tmp_path / "model.json"))
    with pytest.raises(pp.DataError, match="not estimable"):
        loaded.group("u").predict(pl.DataFrame({"t": 1.0, "z": 1.0}))


def test_a_wide_model_is_saved_compactly(tmp_path):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"y": rng.poisson(3, 10_000), "a": rng.integers(500, size=10_000)})
    for vcov, most in (("model", 100_000), ("HC0", 1_500_000)):
        fit = rows.poisson.fit("y ~ C(a)", vcov=vcov)
        path = fit.save(tmp_path / "model.json")
        assert path.stat().st_size < most
        assert pp.load(path).vcov().equals(fit.vcov())


@pytest.mark.parametrize("formula", ["y ~ a * x", "y ~ x | a"])
def test_a_new_level_can_count_as_the_reference(rows, given, formula):
    fit = pp.fit(rows, formula, reference={"a": "q"})
    new, asked = given(rows.with_columns(pl.col("a").replace("q", "new"))), {"unseen": "reference"}
    same(fit.predict(new, **asked).select("fitted"), fit.predict(rows).select("fitted"))
    same(fit.evaluate(new, **asked), fit.evaluate(rows))
    same(fit.excess(new, "b", **asked), fit.excess(rows, "b"))


def test_each_group_has_its_own_reference(rows):
    fit = pp.fit(rows.filter((pl.col("b") == "u") | (pl.col("a") != "p")), "y ~ a", by="b")
    new = pl.DataFrame({"b": list("uvvw"), "a": ["new", "new", "p", "p"]})
    wanted = fit.predict(new.with_columns(a=pl.Series(list("pqqp"))), unseen="null")["fitted"]
    assert fit.predict(new, unseen="reference")["fitted"].equals(wanted)


def test_an_expression_in_by_leaves_the_models_column_alone(rows, given):
    fit, band = pp.fit(rows, "y ~ x", exposure="t"), pl.col("x").floor()
    wanted = fit.predict(rows).group_by(band, "b").agg(pl.col("fitted", "t").sum()).sort("x", "b")
    found = fit.evaluate(given(rows), by=[band, "b"])
    same(found.select("x", "b", fitted="expected", t="exposure"), wanted)
    same(fit.excess(given(rows), [band, "b"]).select("x", "b", fitted="expected"), wanted.drop("t"))
