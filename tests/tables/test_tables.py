from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polars_poisson as pp
from tests.helpers import same, simulate


def test_cells_are_complete_ordered_and_keep_nulls(given):
    size = pl.Enum(["small", "medium", "large"])
    frame = pl.DataFrame(
        {"size": pl.Series(["large", "small", None], dtype=size), "k": [2, 1, 1], "t": [1.5, 2, 4]}
    )
    cells = given(frame).xtab.to_cells("size", "k", sum="t").lazy().collect()
    assert cells.schema == {"size": size, "k": pl.Int64, "n": pl.Int64, "t": pl.Float64}
    assert cells["size"].to_list()[::2] == ["small", "medium", "large", None]
    assert cells["t"].to_list() == [2, 0, 0, 0, 0, 1.5, 4, 0]


@pytest.mark.parametrize("seed", range(5))
def test_totals_are_kept_and_rao_equals_pearson(seed, given):
    rows = simulate(seed)
    cells = given(rows).xtab.to_cells("a", "g", "h", sum=["y", "t"], freq="w").lazy().collect()
    assert cells.select(pl.sum("n", "y", "t")).row(0) == pytest.approx(
        (rows["w"].sum(), rows["w"].dot(rows["y"]), rows["w"].dot(rows["t"]))
    )
    rao = pp.anova(*(given(rows).xtab.loglinear(terms) for terms in ("a + h", "a * h")), test="rao")
    assert rao["statistic"][1] == pytest.approx(rows.xtab.test("a", "h")["statistic"].item())


@pytest.mark.parametrize(
    "verb",
    [
        lambda data: data.xtab.to_cells("a", freq="y"),
        lambda data: data.poisson.rates("y", "t", by="a"),
        lambda data: data.poisson.describe("y"),
        lambda data: data.poisson.standardize("y", "t", strata="a"),
        lambda data: data.xtab.person_time(pl.lit(0), "t", "y", breaks={"age": [1]}),
    ],
)
def test_lazy_verbs_raise_only_when_collected(rows, scan, verb):
    query = verb(scan(rows.with_columns(pl.col("y") - (pl.row_index() == 4) * 99)))
    with pytest.raises(pp.DataError) as caught:
        query.collect()
    assert caught.value.failures.select("column", "rule", "count").rows() == [
        ("y", "not negative", 1)
    ]


def test_half_a_row_is_never_counted(given):
    data = given(pl.DataFrame({"y": [2, None, 5], "t": [4.0, 9, None]}))
    assert data.poisson.rates("y", "t").lazy().collect().select(
        "events", "exposure", "n_dropped"
    ).row(0) == (2, 4, 2)
    with pytest.raises(pp.DataError, match="not null"):
        data.xtab.to_cells(sum=["y", "t"]).lazy().collect()


def test_tables_show_nulls_and_overwrite_nothing(given):
    data = given(pl.DataFrame({"a": ["Total", "x", None, "x"], "b": ["a", "Total", "null", None]}))
    table = data.xtab.table("a", "b", totals=True)
    assert table.columns == ["a", "b=a", "null", "Total", "null_", "Total_"]
    assert table["a"].to_list() == ["Total", "x", None, "Total_"]
    assert table["Total_"].to_list() == [1, 2, 1, 4]
    assert data.xtab.table("a", "b", normalize="row").row(1) == ("x", 0, 0, 0.5, 0.5)
    assert data.xtab.table("a")["percent"].to_list() == [0.25, 0.5, 0.25]
    assert data.xtab.test("a", "b").select("nobs", "n_dropped").row(0) == (2, 2)


def test_empty_rows_do_not_enter_df_and_weights_are_refused(rows, given):
    data = given(rows.cast({"a": pl.Enum(list("opqr"))}))
    same(data.xtab.test("a", "b"), rows.xtab.test("a", "b"))
    assert data.xtab.table("a", "b", freq="t").height == 4
    with pytest.raises(pp.DataError, match="counts of people"):
        data.xtab.test("a", "b", freq="t")


def test_a_table_past_the_limit_is_refused(given):
    with pytest.raises(pp.DataError, match="27,000,000,000 cells"):
        given(pl.DataFrame(dict.fromkeys("abc", range(3_000)))).xtab.to_cells(
            "a", "b", "c"
        ).lazy().collect()


def test_margins_past_32_bits():
    counts = [5 * 10**9 + 10**5, 5 * 10**9, 5 * 10**9, 5 * 10**9 + 10**5]
    table = pl.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "n": counts})
    for method in ("pearson", "lr", "fisher"):
        assert table.xtab.test("a", "b", method, freq="n")["p_value"].item() == pytest.approx(
            stats.chi2.sf(2, 1), rel=1e-4
        )


def test_fisher_simulates_what_it_cannot_enumerate(rows):
    first, again = (rows.xtab.test("g", "h", "fisher") for _ in range(2))
    assert first.equals(again)
    assert first["method"].item() == "fisher_monte_carlo"
    assert first["p_value"].item() == pytest.approx(
        rows.xtab.test("g", "h")["p_value"].item(), abs=0.08
    )


def test_square_tables_match_their_margins_by_label(rows):
    square = rows.select(a=pl.col("g") % 3, b=pl.col("h") % 3).cast(str)
    flipped = square.cast({"b": pl.Enum(["2", "0", "1"])})
    same(flipped.xtab.test("a", "b", "mcnemar"), square.xtab.test("a", "b", "mcnemar"))
    off_diagonal = square.xtab.loglinear(
        "a + b", structural_zeros=pl.col("a") == pl.col("b")
    ).glance()
    same(
        flipped.xtab.loglinear("a + b + diag(a, b)").glance()["deviance", "df_residual"],
        off_diagonal["deviance", "df_residual"],
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("closed", ["left", "right"])
def test_splitting_keeps_time_and_events(seed, closed, given):
    rng = np.random.default_rng(seed)
    entry = rng.integers(1990, 2000, 300)
    people = pl.DataFrame(
        {
            "id": range(300),
            "born": entry - rng.integers(30, 60, 300),
            "entry": entry,
            "exit": entry + rng.integers(0, 25, 300),
            "died": rng.random(300) < 0.5,
        }
    )
    options = {
        "breaks": {"age": [40, 50, 60], "period": [1995, 2005]},
        "origin": {"age": "born"},
        "closed": closed,
    }
    pieces = (
        given(people)
        .xtab.person_time("entry", "exit", "died", by="id", aggregate=False, **options)
        .lazy()
        .collect()
    )
    totals = pieces.group_by("id").agg(pl.sum("events", "time"))
    same(
        people.join(totals, "id", "left", maintain_order="left")
        .select("events", "time")
        .fill_null(0),
        people.select(
            events=pl.col("died").cast(int), time=(pl.col("exit") - pl.col("entry")).cast(float)
        ),
    )
    cells = given(people).xtab.person_time("entry", "exit", "died", **options)
    same(
        cells.drop("^.*_(low|mid)$"),
        pieces.group_by("age", "period").agg(pl.sum("events", "time")).sort("age", "period"),
    )


def test_events_on_a_break():
    person = pl.DataFrame({"born": [1950.1], "entry": [1980.0], "exit": [1990.1], "died": [1]})

    def band_of_event(closed):
        cells = person.xtab.person_time(
            "entry", "exit", "died", breaks={"age": [40]}, origin={"age": "born"}, closed=closed
        )
        return cells.filter(events=1)["age"].item()

    assert (band_of_event("right"), band_of_event("left")) == ("<40", "40+")


def test_dates_and_bad_follow_up():
    person = pl.DataFrame({"a": [date(1999, 12, 22)], "b": [date(2000, 1, 31)], "e": [0]})
    cells = person.xtab.person_time(
        "a", "b", "e", breaks={"period": [date(2000, 1, 1)]}, unit="days"
    )
    assert cells.select("period", "period_low", "time").rows() == [
        ("<2000", -np.inf, 10),
        ("2000+", 2000, 30),
    ]
    for bad, rule in (
        (person.rename({"a": "b", "b": "a"}), "after entry"),
        (person.with_columns(b=pl.lit(None, pl.Date)), "not null"),
    ):
        with pytest.raises(pp.DataError, match=rule):
            bad.xtab.person_time("a", "b", "e", breaks={})


def test_a_standard_must_cover_the_strata(rows):
    with pytest.raises(pp.DataError, match="lacks the stratum 'r'"):
        rows.poisson.standardize(
            "y", "t", strata="a", standard=pl.DataFrame({"a": ["p", "q"], "weight": 1})
        )


def test_distribution_expressions(given):
    data = given(pl.DataFrame({"k": [0, 3, None, -1], "mean": [0.0, 2.5, 1, 1]}))
    k = pl.col("k").poisson
    found = (
        data.select(
            pmf=k.pmf(pl.col("mean")), both=k.cdf(2) + k.sf(2), back=k.cdf(2).poisson.ppf(2)
        )
        .lazy()
        .collect()
    )
    assert found["pmf"].to_list() == [1, pytest.approx(stats.poisson.pmf(3, 2.5)), None, 0]
    assert found["both"].to_list() == pytest.approx([1, 1, None, 1])
    assert found["back"].to_list() == [0, 3, None, 0]
    means = pl.DataFrame({"m": [4.0] * 300_000})
    draws = [
        frame.select(pl.col("m").poisson.sample(seed=1)).lazy().collect()
        for frame in (means, given(means))
    ]
    assert draws[0].equals(draws[1])
    assert (draws[0]["m"].mean(), draws[0]["m"].var()) == pytest.approx((4, 4), rel=0.02)


def test_tails_of_large_means():
    """The values are R's ppois(k, 1e9, lower.tail = FALSE) and qpois(0.025, 1e11)."""
    found = pl.select(sf=pp.sf(pl.lit(1_000_158_113), 1e9), ppf=pp.ppf(pl.lit(0.025), 1e11))
    assert found.row(0) == (pytest.approx(2.8685769327e-07, rel=1e-8), 99_999_380_205)


@pytest.mark.parametrize("name", ["^x.*$", "*", "len", "index"])
def test_awkward_keys(rows, given, name):
    data = given(pl.DataFrame([s.alias(name) if s.name == "a" else s for s in rows]))
    for verb in (
        lambda frame, key: frame.xtab.to_cells(key, "g"),
        lambda frame, key: frame.xtab.table(key, "b", totals=True),
        lambda frame, key: frame.xtab.table(key),
        lambda frame, key: frame.xtab.expected(key, "b"),
        lambda frame, key: frame.xtab.test("g", "b", "cmh", strata=key),
        lambda frame, key: frame.xtab.loglinear(f"`{key}` + b").glance(),
        lambda frame, key: frame.xtab.person_time(pl.lit(0), "t", "y", breaks={"s": [1]}, by=key),
        lambda frame, key: frame.poisson.describe("y", by=key),
        lambda frame, key: frame.poisson.rate_ratios("y", "t", key),
        lambda frame, key: frame.poisson.standardize("y", "t", strata="b", by=key),
        lambda frame, key: frame.poisson.fit("y ~ x", by=key).evaluate(frame),
        lambda frame, key: frame.poisson.fit(f"y ~ `{key}`").adjusted_rates(key),
    ):
        found, expected = (own.lazy().collect() for own in (verb(data, name), verb(rows, "a")))
        found.columns = expected.columns
        same(found, expected)


def test_many_bad_rows_do_not_stall_a_stream(given):
    people = given(pl.DataFrame({"entry": [1.0] * 400_000, "exit": 0.0, "died": 1}))
    with pytest.raises(pp.DataError, match="400,000 rows"):
        people.xtab.person_time("entry", "exit", "died", breaks={"age": [1]}).lazy().collect()


def test_a_true_poisson_beats_the_rounded_normal():
    counts = pl.DataFrame({"y": np.random.default_rng(0).poisson(0.3, 5_000)})
    poisson, _, normal = counts.poisson.compare_distributions("y")["aic"]
    assert poisson < normal
    assert counts.poisson.distribution("y", support=range(-9, 20)).select(
        pl.col("^p_.*$").sum()
    ).row(0) == pytest.approx([1] * 4)


def test_strata_without_their_count_are_named(given):
    deaths = pl.DataFrame(
        {"age": ["young", "mid", "old"], "n": [30, None, None], "pop": [1000, 800, 500]}
    )
    standard = deaths.select("age", rate=pl.Series([0.001, 0.01, 0.04]))

    def smr(rows):
        found = given(rows).poisson.standardize(
            "n", "pop", strata="age", standard=standard, method="indirect"
        )
        return found.lazy().collect()["smr"].item()

    with pytest.raises(pp.DataError, match="'mid', 'old'.*fill in 0"):
        smr(deaths)
    assert smr(deaths.fill_null(0)) == pytest.approx(30 / 29)


def test_bands_must_be_those_of_the_standard(given):
    people = given(pl.DataFrame({"a": [41.0, 48.0], "b": [63.0, 66.0], "d": 1}))
    standard = pl.DataFrame({"age_low": np.arange(100.0), "rate": 0.01})

    def smr(breaks, *dropped):
        cells = people.xtab.person_time("a", "b", "d", breaks={"age": breaks}).drop(dropped)
        found = cells.poisson.standardize(
            "events", "time", strata="age_low", standard=standard, method="indirect"
        )
        return found.lazy().collect()["smr"].item()

    for coarse in ([[40, 50, 60, 70]], [[40, 50, 60, 70], "age"], [range(40, 61)]):
        with pytest.raises(pp.DataError, match="standard is finer"):
            smr(*coarse)
    assert smr(range(100)) == pytest.approx(2 / 0.4)


@pytest.mark.parametrize("aggregate", [True, False])
def test_a_forgotten_origin_is_refused(given, aggregate):
    people = given(pl.DataFrame({"a": [1990.0, 1992.0], "b": 2000.0, "d": 1}))
    options = {"breaks": {"age": [40, 50]}, "aggregate": aggregate}
    with pytest.raises(pp.DataError, match="one open band of 'age'.*origin="):
        people.xtab.person_time("a", "b", "d", **options).lazy().collect()
    meant = people.xtab.person_time("a", "b", "d", origin={"age": pl.lit(0)}, **options)
    assert meant.lazy().collect()["time"].sum() == 18


def test_closed_bands_have_midpoints():
    people = pl.DataFrame({"start": [38.0], "stop": [62.0], "died": [1]})
    split = people.xtab.person_time("start", "stop", "died", breaks={"age": [40, 45, 60]})
    assert split["age_mid"].to_list() == [None, 42.5, 52.5, None]
