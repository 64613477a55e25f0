"""Values compare, add up and are labelled as what they are, whatever type holds them."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import same

TIMES = pl.DataFrame(
    {
        "y": [1, 2, 4, 8],
        "stay": [timedelta(days=d) for d in (2, 10, 9, 30)],
        "limit": pl.Series([timedelta(days=9)] * 4, dtype=pl.Duration("ms")),
        "day": [date(2021, 1, 2), date(2021, 1, 15), date(2021, 1, 20), date(2021, 11, 1)],
        "moment": [datetime(2021, 1, 15)] * 4,
        "clock": [time(8), time(9, 30), time(10), time(23)],
        "single": pl.Series([0.1, 0.7, 0.7, 0.9], dtype=pl.Float32),
        "id": [2**53, 2**53 + 1, 2**53 + 2, 5],
    }
).with_columns(local=pl.col("moment").dt.replace_time_zone("Asia/Tokyo"))


@pytest.mark.parametrize(
    ("term", "events"),
    [
        ("I(stay > limit)", 10),
        ("I(day >= moment)", 14),
        ("I(day == moment)", 2),
        ("I(day == local)", 2),
        ('I(day > "2021-1-15")', 12),
        ('I("2021/01/15 09:30" < day)', 12),
        ('I(clock >= "9:30")', 14),
        ("I(single >= 0.7)", 14),
        ("I(-single == -0.7)", 6),
        ("cut(single, [0.7])", 14),
        ("I(id == 9007199254740993)", 2),
    ],
)
def test_comparisons(given, tmp_path, term, events):
    fit = given(TIMES).poisson.fit(f"y ~ {term}")
    assert fit.relativities()["events"][-1] == events
    assert pp.load(fit.save(tmp_path / "model.json")).predict(TIMES).equals(fit.predict(TIMES))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ('day > "01/02/2021"', "not a clear date"),
        ('day > "2021-13-01"', "not a clear date"),
        ("day > stay", "a date, and cannot be compared with a duration"),
        ('stay > "9d"', "a duration"),
        ("stay > 9", "a duration"),
        ("moment < local", "no time zone"),
    ],
)
def test_unclear_comparisons_are_refused(condition, message):
    with pytest.raises(pp.FormulaError, match=message):
        TIMES.poisson.fit(f"y ~ I({condition})")


@pytest.mark.parametrize("dtype", [pl.Decimal(10, 0), pl.Int8, pl.UInt8, pl.Float32])
@pytest.mark.parametrize(
    "days", [pl.col("days"), pl.col("days").fill_null(1)], ids=["plain", "opaque"]
)
def test_arithmetic_is_wide(rows, given, dtype, days):
    wide = rows.with_columns(days=pl.col("g") * 10.0 + 1)
    narrow, years = given(wide.with_columns(pl.col("days").cast(dtype))), days * days / 365
    tolerance = 1e-6 if dtype == pl.Float32 else 1e-12
    for verb in (
        lambda own: own.poisson.fit("y ~ a", exposure=years).tidy(),
        lambda own: own.select(own.poisson.fit("y ~ a", exposure=years).expr()),
        lambda own: own.poisson.rates("y", years, by="a"),
        lambda own: own.xtab.to_cells("a", sum=years),
    ):
        same(verb(narrow), verb(wide), tolerance)
    assert narrow.poisson.fit("y ~ a", exposure=years).augment().collect_schema()["days"] == dtype


def test_long_decimals_keep_their_labels(given):
    ids = [Decimal(123456789012345678 + k) for k in (0, 1, 0, 1)]
    rows = pl.DataFrame(
        {"id": ids, "y": [1, 2, 3, 4], "d": [Decimal("1.50"), Decimal("20.00")] * 2}
    )
    assert given(rows).poisson.fit("y ~ C(id)").tidy()["level"][1] == "123456789012345679"
    levels = given(rows).poisson.fit("y ~ C(d)").relativities()["level"]
    assert levels.to_list() == [None, "1.5", "20"]


@pytest.mark.parametrize("options", [{"sum": "v"}, {"freq": "v"}, {"sum": "w", "freq": "w"}])
def test_totals_past_64_bits_are_refused(given, options):
    rows = given(pl.DataFrame({"k": "a", "v": [2**62] * 3, "w": 2**32}))
    with pytest.raises(pp.DataError, match="limit of Int64"):
        rows.xtab.to_cells("k", **options).lazy().collect()


@pytest.mark.parametrize(
    ("values", "options", "scores"),
    [
        (pl.Series(["low", "mid", "high"], dtype=pl.Enum(["low", "mid", "high"])), {}, [1, 2, 3]),
        (pl.Series(["low", "mid", "high"]), {"levels": {"s": ["low", "mid", "high"]}}, [1, 2, 3]),
        (pl.Series(["<5", "5-9", "10-14"]), {}, [1, 2, 3]),
        (pl.Series([0, 5, 20]), {}, [0, 5, 20]),
    ],
)
def test_scores(rows, tmp_path, values, options, scores):
    at = rows["g"] % 3
    rows = rows.with_columns(s=values.gather(at), number=pl.Series(scores).gather(at))
    fit = rows.poisson.fit("y ~ score(s)", **options)
    same(fit.glance(), rows.poisson.fit("y ~ number").glance())
    assert f"{values[2]} = {scores[2]}" in repr(pp.load(fit.save(tmp_path / "model.json")))


def test_scores_of_plain_text_need_an_order(rows):
    with pytest.raises(pp.DataError, match="needs an order.*levels="):
        rows.poisson.fit("y ~ score(a)")


def test_square_tables_refuse_labels_that_do_not_match(given):
    rows = given(pl.DataFrame({"a": ["yes", "no", "yes"], "b": ["Yes", "no", "no"]}))
    for call in (
        lambda: rows.xtab.test("a", "b", "mcnemar"),
        lambda: rows.xtab.loglinear("symm(a, b)"),
    ):
        with pytest.raises(pp.DataError, match="only 'a' has 'yes' and only 'b' has 'Yes'"):
            call()
    one_sided = pl.DataFrame({"a": ["yes", "no", "maybe"], "b": ["no", "yes", "no"]})
    assert one_sided.xtab.test("a", "b", "mcnemar")["df"].item() == 2


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("mean", [pl.lit(50.0), pl.col("m"), pl.col("m").mean()], ids=str)
def test_a_constant_mean_gets_a_draw_for_each_row(given, mean, seed):
    rows = given(pl.DataFrame({"g": np.arange(400) % 2})).with_columns(m=50.0)
    for draw in (own := mean.poisson.sample(seed=seed), own.over("g")):
        draws = rows.with_columns(k=draw).lazy().collect()["k"]
        assert draws.var() == pytest.approx(50, rel=0.4)
        assert (draws[::2] != draws[1::2]).mean() > 0.8


def test_a_seed_is_refused_inside_group_by():
    rows = pl.DataFrame({"g": np.arange(40) % 2, "m": 50.0})
    with pytest.raises(pp.UsageError, match="Draw first"):
        rows.group_by("g").agg(pl.col("m").poisson.sample(seed=1))
