"""Surveys, series and the jackknife: what must change nothing, and what is refused."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta

import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.data.steps import steps_of
from polars_poisson.inference.covariance import jackknife, keyed_scores
from tests.helpers import cli, same, simulate

DESIGN = {"strata": "a", "psu": "g", "subset": pl.col("x") > -1}
ERRORS = {
    "design": {"survey": pp.Survey("w", **DESIGN)},
    "single rows": {"survey": pp.Survey("w", "a", fpc=pl.lit(900)), "family": "negbin"},
    "HAC": {"vcov": pp.HAC("g", 2)},
    "jackknife": {"vcov": "HC3", "cluster": "g:b", "freq": "w"},
}


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("seed", range(3))
def test_order_and_files_change_no_error(name, seed, tmp_path, monkeypatch):
    rows, formula = simulate(seed), "wide ~ b + " + ["x", "C(h)", "s(x)"][seed]
    fit, shuffled = (
        pp.fit(rows, formula, **ERRORS[name]),
        rows.sample(fraction=1, shuffle=True, seed=seed),
    )
    files = [tmp_path / f"{k}.parquet" for k in range(3)]
    for file, part in zip(files, shuffled.iter_slices(200), strict=True):
        part.write_parquet(file)
    monkeypatch.setattr(keyed_scores, "TABLE", 0)
    monkeypatch.setattr(jackknife, "_MANY_ROWS", 0)
    with ThreadPoolExecutor(1) as pool:
        for options in ({"memory_budget": 0}, {"executor": pool}):
            other = pp.fit(files, formula, **ERRORS[name], **options)
            same(fit.tidy(), other.tidy(), 1e-4)
            same(fit.glance(), other.glance(), 1e-4)
    for kept in (pp.load(fit.save(tmp_path / "m.json")), pickle.loads(pickle.dumps(fit))):
        assert repr(kept) == repr(fit)
        same(kept.glance(), fit.glance(), 1e-12)
        same(kept.predict(rows, conf_level=0.9), fit.predict(rows, conf_level=0.9), 1e-12)
    assert fit.model.estimates.covariance.description in fit.report(tmp_path / "r.html").read_text()


@pytest.mark.parametrize("scale", [1e-6, 3.7, 1e8])
def test_scaling_the_weights_changes_only_totals(rows, given, scale):
    def results(weights):
        survey, data = pp.Survey(weights, **DESIGN), given(rows)
        fit = data.poisson.fit("wide ~ b * x", exposure="t", survey=survey)
        return [
            *(fit.tidy(), fit.glance(), fit.anova(), fit.augment(), fit.adjusted_rates("b")),
            pp.anova(data.poisson.fit("wide ~ b", exposure="t", survey=survey), fit),
            data.xtab.test("b", "h", survey=survey),
            data.xtab.shares("b", "a", survey=survey).drop("total"),
            data.xtab.table("b", "a", normalize="row", survey=survey),
            data.poisson.describe("wide", "b", survey=survey),
            data.poisson.rates("wide", "t", "a", survey=survey).drop("events", "exposure"),
        ]

    for left, right in zip(results("w"), results(pl.col("w") * scale), strict=True):
        same(left, right, 1e-6)


def test_groups_subsets_and_nulls_keep_the_whole_design(rows):
    """Only some PSUs hold rows of the part, and the others still count."""
    rows = rows.with_columns(part=(pl.col("g") < 3) & (pl.col("b") == "u"))
    inside = pp.fit(rows, "wide ~ x", survey=pp.Survey("w", "a", "g", subset="part")).tidy()
    survey = pp.Survey("w", "a", "g")
    same(pp.fit(rows, "wide ~ x", survey=survey, by="part").group(True).tidy(), inside)
    same(
        pp.fit(
            rows.with_columns(pl.when("part").then("x").alias("x")), "wide ~ x", survey=survey
        ).tidy(),
        inside,
    )
    filtered = pp.fit(rows.filter("part"), "wide ~ x", survey=survey).tidy()
    assert filtered["std_error"][1] != pytest.approx(inside["std_error"][1], rel=1e-3)


def test_a_subset_says_nothing_of_new_rows(rows):
    fit = pp.fit(rows, "y ~ b", **ERRORS["design"])
    assert (
        fit.augment()["fitted"].null_count()
        == (rows["x"] <= -1).sum()
        == fit.glance()["n_dropped"][0]
    )
    assert (
        fit.augment(rows)["fitted"].null_count()
        == fit.predict(rows.select("b"))["fitted"].null_count()
        == 0
    )
    assert fit.glance().select("aic", "log_lik", "vcov", "n_clusters", "df_errors").row(0) == (
        None,
        None,
        "survey",
        36,
        32,
    )


def test_a_design_without_degrees_of_freedom(rows):
    with pytest.warns(pp.PoissonWarning, match="no degrees of freedom"):
        fit = pp.fit(rows, "y ~ x + C(h)", survey=pp.Survey("w", "a", "b"))
    assert fit.tidy()["p_value"].count() == fit.tidy()["conf_low"].count() == 0


def spoilt(name, value):
    return pl.when(pl.int_range(pl.len()) == 5).then(value).otherwise(name).alias(name)


@pytest.mark.parametrize(
    ("change", "design", "reason"),
    [
        (spoilt("w", None), {}, "'w' breaks the rule 'not null' in 1 row"),
        (spoilt("w", -1), {}, "'w' breaks the rule 'not negative'"),
        (spoilt("a", None), {}, "'a' breaks the rule 'not null'"),
        (spoilt("g", None), {}, "'g' breaks the rule 'not null'"),
        (spoilt("a", pl.lit("z")), {}, "one PSU in the stratum 'z' of 'a'.*'adjust'.*'certainty'"),
        (pl.lit(11).alias("N"), {"fpc": "N"}, "'N' is below the number of PSUs"),
        (pl.col("h").add(50).alias("N"), {"fpc": "N"}, "'N' varies within the stratum 'p'"),
        ("w", {"subset": pl.col("x")}, "true or false"),
    ],
)
def test_bad_designs(rows, given, change, design, reason):
    data, survey = given(rows.with_columns(change)), pp.Survey("w", "a", "g", **design)
    with pytest.raises(pp.DataError, match=reason):
        data.poisson.fit("y ~ x", survey=survey)
    with pytest.raises(pp.DataError, match=reason):
        data.poisson.describe("y", survey=survey).lazy().collect()


@pytest.mark.parametrize(
    "option", [{"weights": "w"}, {"freq": "w"}, {"cluster": "g"}, {"vcov": "HC1"}]
)
def test_a_design_takes_the_place_of_other_options(rows, option):
    with pytest.raises(pp.UsageError, match=f"survey= cannot join {min(option)}="):
        pp.fit(rows, "y ~ x", survey=pp.Survey("w"), **option)


@pytest.mark.parametrize(
    "times",
    [
        pl.Series([10, 15, 25, 30]),
        pl.Series([2001.0, 2001.08, 2001.25, 2001.33]),
        pl.Series([date(2024, 1, 31), date(2024, 2, 29), date(2024, 4, 30), date(2024, 5, 31)]),
        pl.Series([date(2023, 10, 1), date(2024, 1, 1), date(2024, 7, 1), date(2024, 10, 1)]),
        pl.Series([date(2024, 1, 1) + timedelta(weeks=k) for k in (0, 1, 3, 4)]),
        pl.Series(
            [datetime(2024, 3, 30) + timedelta(k) for k in (0, 1, 3, 4)]
        ).dt.replace_time_zone("Europe/Paris"),
        pl.Series([datetime(2024, 3, 30, k) for k in (0, 1, 3, 4)]),
    ],
)
def test_a_lag_is_one_step_and_a_missing_time_is_a_gap(times):
    assert steps_of(times, "time").tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("time", "reason"),
    [
        (pl.col("x"), "follow no step"),
        (pl.col("h") ** 2 + 2 * pl.col("h"), "follow no step"),
        (202401 + pl.col("g") + 100 * pl.col("h"), "written as digits"),
        (19601 + pl.col("g") % 4 + 10 * pl.col("h"), "written as digits"),
        (1969.01 + pl.col("g") / 100 + pl.col("h"), "written as digits"),
        (pl.col("a"), "numbers or dates"),
        (pl.col("h") * 0, "two or more times"),
    ],
)
def test_times_that_follow_no_step(rows, time, reason):
    with pytest.raises(pp.DataError, match=reason):
        pp.fit(rows.with_columns(time=time), "y ~ b", vcov=pp.HAC("time"))


@pytest.mark.parametrize("name", ["HAC", "jackknife"])
def test_each_group_has_the_errors_that_it_would_have_alone(rows, name):
    groups = pp.fit(rows, "wide ~ x", by="a", **ERRORS[name])
    alone = pp.fit(rows.filter(a="q"), "wide ~ x", **ERRORS[name])
    same(groups.tidy().filter(a="q").drop("a"), alone.tidy())
    same(groups.autocorrelation("g").filter(a="q").drop("a"), alone.autocorrelation("g"))


def test_a_date_counts_years_and_pi_yields_to_a_column(rows, tmp_path):
    days = rows.with_columns(day=(pl.col("t") * 4000).cast(pl.Int32))
    dated = pp.fit(days.cast({"day": pl.Date}), "y ~ day + cos(2 * pi * day)")
    years = pp.fit(
        days.with_columns(day=1970 + pl.col("day") / 365.25), "y ~ day + cos(2 * pi * day)"
    )
    same(dated.tidy(), years.tidy())
    assert dated.tidy()["term"][2] == "cos(2 * pi * day)"
    new = days.cast({"day": pl.Date}).with_columns(pi=0)
    same(
        pp.load(dated.save(tmp_path / "m.json")).predict(new).drop("pi"),
        dated.predict(new.drop("pi")),
    )
    same(pp.fit(rows.rename({"x": "pi"}), "y ~ pi").glance(), pp.fit(rows, "y ~ x").glance())
    span = days.cast({"day": pl.Date}).with_columns(start=pl.date(1960, 1, 1))
    with pytest.raises(pp.DataError, match="must hold numbers"):
        pp.fit(span, "y ~ x", exposure=pl.col("day") - pl.col("start"))


def test_the_command_line_and_jobs_take_a_design(rows, tmp_path):
    rows.write_parquet(file := tmp_path / "rows.parquet")
    design = "--survey", "w", "--strata", "a", "--psu", "g", "--subset", "x > -1"
    fit, survey = pp.fit(rows, "y ~ b", **ERRORS["design"]), ERRORS["design"]["survey"]
    assert cli("fit", file, "y ~ b", *design, "--out", tmp_path / "fit").returncode == 0
    same(pl.read_parquet(tmp_path / "fit/tidy.parquet"), fit.tidy())
    assert cli("xtab", file, "b", "h", *design, "--out", tmp_path / "xtab").returncode == 0
    same(pl.read_parquet(tmp_path / "xtab/test.parquet"), rows.xtab.test("b", "h", survey=survey))
    assert "with 3 lags" in cli("fit", file, "y ~ b", "--hac", "g", "--lags", "3").stdout
    assert "--psu needs --survey" in cli("fit", file, "y ~ b", "--psu", "g").stderr
    design = 'survey = { weights = "w", strata = "a", psu = "g", subset = "x > -1" }'
    (job := tmp_path / "job.toml").write_text(
        f"""
        report = true
        input.path = "rows.parquet"
        [tables.b]
        kind = "shares"
        column = "b"
        {design}
        [models.inside]
        formula = "y ~ b"
        {design}
        [models.other]
        formula = "y ~ b"
        survey = {{ weights = "t", subset = "x < 0" }}
        [models.series]
        formula = "y ~ b"
        vcov = {{ time = "g" }}
        """
    )
    frames = pp.run_job(job, tmp_path / "job").frames
    same(frames["inside.tidy"], fit.tidy())
    same(frames["other.tidy"], pp.fit(rows, "y ~ b", survey=pp.Survey("t", subset="x < 0")).tidy())
    same(frames["b"], rows.xtab.shares("b", survey=survey))
    same(frames["series.tidy"], pp.fit(rows, "y ~ b", vcov=pp.HAC("g")).tidy())
