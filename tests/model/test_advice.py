"""Advice is given where it is due, and every hint works when it is followed."""

import re

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import same, simulate


def is_advised(fit):
    return "times too" in repr(fit)


def test_finely_split_person_time_gets_no_advice():
    advised = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        entry, group = rng.uniform(40, 60, 300), rng.integers(2, size=300)
        wait = rng.exponential(30 / (1 + group))
        people = pl.DataFrame(
            {"id": range(300), "g": group, "a": entry, "b": entry + wait.clip(max=5), "d": wait < 5}
        )
        split = people.xtab.person_time(
            "a", "b", "d", breaks={"age": range(40, 66)}, by=["id", "g"]
        )
        advised += is_advised(split.poisson.fit("events ~ g", exposure="time"))
    assert advised <= 2


@pytest.mark.parametrize(
    ("response", "family"),
    [("y", "poisson"), ("y", "quasipoisson"), ("wide", "negbin"), ("holes", "zip")],
)
def test_true_models_seldom_get_advice(response, family):
    samples = (simulate(seed, 80) for seed in range(40))
    fits = (
        rows.poisson.fit(f"{response} ~ a + b + x", exposure="t", family=family) for rows in samples
    )
    assert sum(map(is_advised, fits)) <= 2


@pytest.mark.parametrize(
    ("formula", "options", "says"),
    [
        ("I(wide * 5) ~ x", {}, "too small"),
        ("I(wide * 5) ~ x | g", {}, "too small"),
        ("I(holes * wide) ~ x", {"family": "zip"}, "too small"),
        ("I(y > 0) ~ x", {}, "0 or 1.*too large"),
        ("y ~ x", {"weights": 1000 * pl.col("w")}, "freq=.*survey"),
    ],
)
def test_advice_names_remedies_that_work(rows, given, tmp_path, formula, options, says):
    fit = given(rows).poisson.fit(formula, **options)
    advice = repr(fit).splitlines()[-1]
    assert re.search(says, advice)
    assert repr(pp.load(fit.save(tmp_path / "model.json"))) == repr(fit)
    robust = fit.with_vcov(re.search(r"vcov='(\w+)'", advice)[1])
    ratio = robust.tidy()["std_error"][0] / fit.tidy()["std_error"][0]
    assert float(re.search(r"about ([\d.]+)", advice)[1]) == pytest.approx(
        max(ratio, 1 / ratio), rel=0.25
    )
    assert not is_advised(robust)
    for family in re.findall(r"'(quasipoisson|negbin)'", advice):
        assert rows.poisson.fit(formula, family=family).glance()["converged"].item()


def test_a_table_is_told_to_add_terms_and_a_survey_not_to_use_weights(rows):
    fit = rows.with_columns(c=pl.col("a") == "p").xtab.loglinear("a + b + c")
    assert "add interactions" in repr(fit)
    assert "negbin" not in repr(fit)
    with pytest.raises(pp.DataError) as caught:
        rows.poisson.fit("y ~ x", freq="t")
    assert "weights=" not in str(caught.value)


def test_few_clusters(rows, given):
    rows = given(rows.with_columns(psu=pl.col("h") % 2, stratum="g"))
    with pytest.warns(pp.PoissonWarning, match="only 2 clusters.*pp.Survey"):
        assert rows.poisson.fit("y ~ x", cluster="psu").tidy()["std_error"].count() == 0
    fit = rows.poisson.fit("y ~ x", cluster="stratum:psu")
    joined = rows.with_columns(both=2 * pl.col("g") + pl.col("psu"))
    same(fit.tidy(), joined.poisson.fit("y ~ x", cluster="both").tidy())
    assert "(24 clusters), with t on 23 df" in repr(fit)
    assert fit.glance()["n_clusters"].item() == 24
    t, z = (fit.tidy(dist=dist).row(1, named=True) for dist in (None, "z"))
    assert (t["conf_high"] - t["estimate"]) / t["std_error"] == pytest.approx(2.068658)
    assert (z["conf_high"] - z["estimate"]) / z["std_error"] == pytest.approx(1.959964)
    assert fit.anova()["p_value"].item() == pytest.approx(t["p_value"])


@pytest.mark.parametrize(
    ("formula", "options", "hint", "followed"),
    [
        (
            "holes ~ x | b",
            {"family": "zip"},
            "zero='~ b'",
            ("holes ~ x", {"family": "zip", "zero": "~ b"}),
        ),
        ("y ~ bs(x)", {}, "ns(x, 4)", ("y ~ ns(x, 4)", {})),
        ("y ~ lag(x)", {}, "earlier=pl.col('x').shift(1)", ("y ~ earlier", {})),
        (
            "y ~ x",
            {"exposure": "short"},
            "replace(0, ...)",
            ("y ~ x", {"exposure": pl.col("short").replace(0, 0.01)}),
        ),
    ],
)
def test_hints(rows, formula, options, hint, followed):
    rows = rows.with_columns(earlier=pl.col("x").shift(1), short=pl.col("t").floor())
    with pytest.raises(pp.PoissonError, match=re.escape(hint)):
        rows.poisson.fit(formula, **options)
    assert rows.poisson.fit(followed[0], **followed[1]).glance()["converged"].item()


def test_people_never_exposed_are_kept():
    people = pl.DataFrame({"a": 0.0, "b": [4.0, 6.0], "d": 1, "start": [1.0, None]})

    def split(start):
        return people.xtab.person_time(
            "a", "b", "d", breaks={"since": [0]}, origin={"since": start}
        )

    with pytest.raises(pp.DataError, match="never exposed, keep them.*after their exit"):
        split("start")
    filled = split(pl.col("start").fill_null(pl.col("b") + 1))
    assert filled.select("since", "events", "time").rows() == [("<0", 1, 7.0), ("0+", 1, 3.0)]
