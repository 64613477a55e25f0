"""Groups that are fitted together give what each gives alone."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_poisson as pp

pytestmark = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
GROUPS = 8
CASES = {
    "poisson": ("y ~ a + x", {}),
    "interaction": ("y ~ a * b + x", {"vcov": "HC3"}),
    "no intercept": ("y ~ 0 + a + x", {"family": "quasipoisson", "weights": "w"}),
    "negbin": ("wide ~ a + x", {"family": "negbin"}),
    "negbin at its boundary": ("y ~ a + x", {"family": "negbin", "freq": "w"}),
    "zip": ("holes ~ a + x", {"family": "zip"}),
    "cluster": ("wide ~ a + x", {"cluster": "firm", "vcov": "HC1"}),
    "two ways": ("wide ~ a + x", {"cluster": ["firm", "week"], "family": "negbin"}),
    "bases": ("y ~ a + ns(x, 3) + poly(u, 2)", {}),
    "aliased": ("y ~ a + x + I(2 * x) + scale(u)", {}),
}


def grouped(seed):
    """Group 0 lacks the reference, 1 another level; 2 and 3 have a level without events."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(GROUPS), rng.integers(120, 200, GROUPS))
    a, x, t = rng.integers(0, 4, len(g)), rng.normal(size=len(g)), rng.uniform(1, 3, len(g))
    a[(g == 0) & (a == 0)], a[(g == 1) & (a == 2)] = 1, 3
    mean = t * np.exp(0.5 + 0.2 * a + 0.3 * x) * ~((g == 2) & (a == 1) | (g == 3) & (a == 0))
    columns = {
        "a": np.array(list("pqrs"))[a],
        "b": rng.choice(["m", "n"], len(g)),
        "u": rng.uniform(size=len(g)),
        "w": rng.integers(1, 4, len(g)),
        "firm": rng.integers(0, 25, len(g)) + 1_000 * g,
        "week": rng.integers(0, 30, len(g)),
        "y": rng.poisson(mean),
        "wide": rng.poisson(mean * rng.gamma(2, 0.5, len(g))),
        "holes": rng.poisson(mean) * (rng.random(len(g)) > 0.3),
    }
    return pl.DataFrame({"g": g, "x": x, "t": t, **columns}).sample(
        fraction=1, shuffle=True, seed=seed
    )


VERBS = {
    "tidy": lambda fit: fit.tidy(include_reference=True),
    "glance": lambda fit: fit.glance().drop("iterations", "n_cells"),
    "vcov": lambda fit: (
        fit.vcov().unpivot(index=[*fit.by, "term"]).drop_nulls().sort("term", "variable")
    ),
    "anova": lambda fit: fit.anova(),
    "sequential": lambda fit: fit.anova(1, "wald"),
    "score": lambda fit: fit.anova(test="rao"),
    "ratios": lambda fit: fit.rate_ratios("a"),
    "pairs": lambda fit: fit.rate_ratios("a", pairs="all"),
    "rates": lambda fit: fit.adjusted_rates("a"),
    "relativities": lambda fit: fit.relativities(),
    "augment": lambda fit: fit.augment().drop("resid_quantile"),  # It is drawn by position.
    "other errors": lambda fit: fit.with_vcov(cluster="week").tidy(),
}


@pytest.mark.parametrize("case", CASES)
def test_every_verb_of_a_stack_equals_that_of_each_group_alone(case):
    (formula, options), data = CASES[case], grouped(1)
    together = pp.fit(data, formula, exposure="t", by="g", **options)
    assert (
        sum(len(own.members) for own in together.model.fitted if own.estimates.groups) >= GROUPS - 1
    )
    alone = [pp.fit(data.filter(g=g), formula, exposure="t", **options) for g in range(GROUPS)]
    new = data.with_columns(pl.col("x") * 1.5)
    # A zero part with terms has no table of relativities.
    verbs = [
        verb for name, verb in VERBS.items() if name != "relativities" or "zero" not in options
    ]
    for verb in (*verbs, lambda fit: fit.predict(new, conf_level=0.9, unseen="null")):
        result = verb(together)
        for g, fit in enumerate(alone):
            expected = verb(fit)
            expected = expected.filter(g=g).drop("g") if "g" in expected else expected
            assert_frame_equal(result.filter(g=g).drop("g"), expected, rel_tol=2e-5, abs_tol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_stacks_are_saved_and_pickled_whole(case, tmp_path):
    (formula, options), data = CASES[case], grouped(2)
    fit = pp.fit(data, formula, exposure="t", by="g", **options)
    for copy in (pp.load(fit.save(tmp_path / "m.json")), pickle.loads(pickle.dumps(fit))):
        for verb in (
            lambda own: own.tidy(),
            lambda own: own.glance(),
            lambda own: own.group(2).tidy(),
            lambda own: own.predict(data, conf_level=0.9),
        ):
            assert_frame_equal(verb(copy), verb(fit), check_exact=True)


def test_other_errors_keep_the_estimates_and_retry_groups_that_had_one_cluster():
    data = grouped(3).with_columns(firm=pl.when(g=4).then(0).otherwise("firm"))
    clustered = pp.fit(data, "y ~ a + x", by="g", cluster="firm")
    assert "two or more clusters" in clustered.glance()["message"][4]
    plain = pp.fit(data, "y ~ a + x", by="g")
    assert_frame_equal(clustered.with_vcov().tidy(), plain.tidy())
    assert_frame_equal(plain.with_vcov(cluster="firm").tidy(), clustered.tidy())


@pytest.mark.parametrize("budget", [2_000, 40_000, 10**8])
def test_workers_fit_whole_groups(tmp_path, budget):
    data = grouped(4)
    for k, part in enumerate(data.iter_slices(400)):
        part.write_parquet(tmp_path / f"{k}.parquet")
    call = {"formula": "wide ~ a + ns(x, 2)", "family": "negbin", "by": "g"}
    with ThreadPoolExecutor(2) as pool:
        spread, local = (
            pp.fit(tmp_path, **call, executor=pool, memory_budget=budget),
            pp.fit(data, **call),
        )
    for name in ("tidy", "glance", "anova", "ratios", "other errors"):
        assert_frame_equal(VERBS[name](spread), VERBS[name](local), rel_tol=2e-5, abs_tol=1e-7)
    assert_frame_equal(spread.augment().collect(), local.augment(), rel_tol=2e-5, abs_tol=1e-7)


def test_the_summary_of_groups_doubts_errors_only_where_the_data_do():
    with warnings.catch_warnings(action="ignore"):
        assert "Overdispersion" in repr(pp.fit(grouped(5), "wide ~ a + x", exposure="t", by="g"))
        assert "bear out" not in repr(pp.fit(grouped(5), "y ~ a + x", exposure="t", by="g"))
    many = pl.concat(grouped(5).with_columns(pl.col("g") + GROUPS * k) for k in range(250))
    assert "of the first 1," in repr(pp.fit(many, "wide ~ a + x", exposure="t", by="g"))


@pytest.mark.parametrize("seed", range(4))
def test_sparse_groups_that_are_refitted_on_their_cells(seed):
    rng = np.random.default_rng(seed)
    levels = {name: rng.choice(list("pqr"), 300) for name in "ab"}
    data = pl.DataFrame({"g": np.arange(300) % 15, **levels, "y": rng.poisson(0.5, 300)})
    for formula in ("y ~ a * b", "y ~ a + b"):
        together = pp.fit(data, formula, by="g")
        for verb in (VERBS["anova"], VERBS["rates"], VERBS["ratios"], VERBS["augment"]):
            result = verb(together)
            for g in range(15):
                expected = verb(pp.fit(data.filter(g=g), formula)).drop("g", strict=False)
                assert_frame_equal(result.filter(g=g).drop("g"), expected, abs_tol=1e-6)
    profiles = (
        fit.tidy(conf_method="profile")
        for fit in (together.group(0), pp.fit(data.filter(g=0), formula))
    )
    assert_frame_equal(*profiles, abs_tol=1e-6)


@pytest.mark.parametrize("by", [None, "g"])
def test_a_rate_is_null_if_only_one_of_many_limits_gives_it(by):
    data = pl.DataFrame({"g": 0, "y": [27, 0, 0], "a": list("pss"), "b": list("wwv")})
    assert pp.fit(data, "y ~ a + b", by=by).adjusted_rates("a")["rate"].to_list() == [None, None]
    # Now a row of the data shows that `v` vanishes beside `p`.
    more = pl.concat([data, data[2].with_columns(a=pl.lit("p"))])
    assert pp.fit(more, "y ~ a + b", by=by).adjusted_rates("a")["rate"][0] == pytest.approx(13.5)


def test_a_first_format_group_without_the_shared_reference_keeps_its_limits():
    data = pl.DataFrame({"g": [2], "a": ["q"]})
    loaded = pp.load(Path(__file__).parents[1] / "fixtures/models_v1/group_without_reference.json")
    margin = np.exp(1.959963985 / np.sqrt(210))  # Of 210 events in two rows.
    assert loaded.predict(data, conf_level=0.95).row(0)[2:] == pytest.approx(
        (105, 105 / margin, 105 * margin)
    )
