"""`fit.sql()` gives what `predict` gives, in three databases."""

import sqlite3
import warnings
from datetime import date, datetime
from functools import partial

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import simulate
from tests.model import databases

AWKWARD = ["O'Brien", 'say "hi"', "a\\", "x:y", "50%s; DROP TABLE t --", "é\n?"]
NAME = 'it\'s "odd"'
MODELS = {
    "y ~ 1": {},
    "y ~ a * b + x + offset(log(w))": {},
    "y ~ 0 + a:x + log1p(t) + sqrt(t) + exp(x) + log10(w) + floor(x) + abs(x)": {},
    "y ~ ns(x, 4) * b + poly(t, 5) + scale(h)": {},
    "y ~ ns(x, 2):ns(t, 2) + I(-x^2) + I(g %% 5 - h %/% 2) + clip(x, -1, 1)": {},
    "wide ~ s(x, by=b) + b + s(g, k=5, period=12) + (1 | h)": {},
    "wide ~ x + (1 | odd/b) + (1 | g)": {"family": "negbin"},
    "y ~ x | g + odd:b": {},
    "y ~ cut(x, [-1, 0, 1, 9]) + C(g) + C(half) + flag + score(h) + I(x > 0 & !(a == 'p'))": {},
    "y ~ cut(single, [0.7]) + I(single <= 0.3) + I(2 * flag):x": {},
    "y ~ C(single) + diag(a, other) + C(start)": {},
    "y ~ symm(a, other) + I(g == 3 | flag)": {},
    "y ~ day + sin(2 * pi * day) + I(day >= '2021-06-01') + ns(moment, 2) + I(moment > start)": {},
    "y ~ a * far": {},
    f"y ~ odd + `{NAME}`": {"exposure": pl.col("t") / 365},
    "y ~ odd * b + x": {"penalty": pp.Penalty(0.01)},
    "gone ~ a * b + x + I(2 * x)": {},
    "gone ~ x | a + h": {},
    "y ~ C(h) + ns(x, 2)": {"by": ["odd", "flag"]},
    "some ~ a + x": {"family": "truncated"},
    "some ~ a + x + offset(log(t))": {"family": "truncated_negbin", "exposure": None},
}


def policies(seed, n):
    rng, rows = np.random.default_rng(seed), simulate(seed, n)
    return rows.with_columns(
        pl.Series(NAME, rng.normal(size=n)),
        odd=rng.choice(AWKWARD, n),
        other=rng.choice(list("pqr"), n),
        flag=rng.random(n) < 0.5,
        half=rng.integers(-1, 3, n) / 2,
        single=pl.Series(rng.choice([0.1, 0.3, 0.7, 0.9], n), dtype=pl.Float32),
        far=20240300 + rng.integers(30, size=n),
        day=pl.lit(date(2020, 1, 1)) + pl.duration(days=pl.Series(rng.integers(900, size=n))),
        start=pl.Series([date(2020, 1, 1), date(2020, 1, 9)]).gather(rng.integers(2, size=n)),
        moment=pl.lit(datetime(2020, 1, 1))
        + pl.duration(seconds=pl.Series(rng.integers(10**6, size=n))),
        gone=pl.col("y") * (pl.col("a") != "r"),
        some=pl.col("wide") + 1,
    )


@pytest.fixture(scope="module")
def rows():
    return policies(0, 900)


@pytest.fixture(scope="module")
def new():
    """With values beyond the data, new levels and nulls."""
    rows, row = policies(1, 120), pl.int_range(pl.len())
    rows = rows.with_columns(
        pl.col("x") * 2, pl.col("g", "h") + 1, pl.col("a", "odd").replace("q", "new")
    )
    rows = rows.with_columns(odd=pl.when(row < 5).then(pl.lit("new")).otherwise("odd"))
    return rows.select(
        pl.when(row != 10 + k).then(own).alias(own.name) for k, own in enumerate(rows)
    )


@pytest.fixture(scope="module", params=["duckdb", "sqlite", "postgres"])
def database(request):
    if request.param != "postgres":
        yield request.param, getattr(databases, f"in_{request.param}")
        return
    with databases.postgres() as connection:
        yield "postgres", partial(databases.in_postgres, connection)


def check(database, fit, rows, kind="count", per=1):
    dialect, run = database
    with warnings.catch_warnings(action="ignore"):
        wanted = fit.predict(rows, kind, per, unseen="null")["fitted"]
    found = pl.Series(
        [value for (value,) in run(rows, fit.sql(dialect, kind, per))], dtype=pl.Float64
    )
    assert wanted.count() > 0
    np.testing.assert_allclose(found.to_numpy(), wanted.to_numpy(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("formula", MODELS)
def test_sql_equals_predict(database, rows, new, formula, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        fit = pp.fit(rows, formula, **{"exposure": "t"} | MODELS[formula])
    check(database, fit, new)
    check(database, fit, new, "link")
    check(database, pp.load(fit.save(tmp_path / "model.json")), new, "rate", 1000)


@pytest.mark.parametrize(
    ("terms", "bad"),
    [
        ("cut(x, [0])", {"x": np.nan}),
        ("ns(x, 3)", {"x": np.inf}),
        ("x", {"t": -1.0}),
        ("x", {"t": np.nan}),
        ("log(w)", {"w": 0}),
        ("sqrt(w)", {"w": -1}),
        ("I(x / w)", {"w": 0}),
    ],
)
def test_a_row_that_predict_refuses_is_null(database, rows, terms, bad):
    fit, (dialect, run) = pp.fit(rows, f"y ~ {terms}", exposure="t"), database
    assert run(pl.DataFrame({"x": 1.0, "t": 1.0, "w": 1} | bad), fit.sql(dialect)) == [(None,)]


def nested_number(rng, depth):
    if depth == 0:
        return rng.choice(["x", "t", "w", "2", "0.5"])
    a, b = nested_number(rng, depth - 1), nested_number(rng, rng.integers(depth))
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"({a} / (1 + abs({b})))"]
    return rng.choice([*forms, f"(-{a})", f"({a}^2)", f"(1 * {nested_condition(rng, depth - 1)})"])


def nested_condition(rng, depth):
    if depth == 0:
        return rng.choice(["flag", "(x > 0)", "(b != 'u')", "(g %% 2 == 0)", "(t <= 1.1)"])
    a, b = nested_condition(rng, depth - 1), nested_condition(rng, rng.integers(depth))
    compared = f"({nested_number(rng, depth - 1)} < x)"
    return rng.choice([f"({a} & {b})", f"({a} | {b})", f"({b} & {a})", f"(!{a})", compared])


@pytest.mark.parametrize("seed", range(12))
def test_nested_expressions_keep_their_brackets(database, rows, seed):
    rng = np.random.default_rng(seed)
    terms = [f"I(x + sin({nested_number(rng, 3)}))"]
    terms += [f"I(t * {nested_condition(rng, 3)})" for _ in range(4)]
    terms += ["I((x > 0 | flag) & t > 1)", "I(!(x > 0 & flag))"]
    with warnings.catch_warnings(action="ignore"):
        fit = pp.fit(rows, "y ~ " + " + ".join(terms))
    check(database, fit, rows[:200])


def test_thousands_of_levels_and_of_terms(database):
    rng = np.random.default_rng(0)
    wide = pl.DataFrame(rng.normal(size=(1_500, 1_100)).astype("f")).with_columns(
        y=rng.poisson(3, 1_500)
    )
    check(database, pp.fit(wide, "y ~ .", penalty=pp.Penalty(1.0, 0)), wide[:3])
    long = pl.DataFrame({"g": np.arange(9_000) // 3, "y": rng.poisson(9, 9_000)})
    check(database, pp.fit(long, "y ~ 1 | g"), long[::500])


def run_job(folder, rows, columns):
    rows.write_parquet(folder / "rows.parquet")
    text = f"input.path = 'rows.parquet'\n[columns]\n{columns}\n[models.m]\nformula = 'y ~ x + z'"
    (folder / "job.toml").write_text(text)
    return pp.run_job(folder / "job.toml", folder / "out").fits["m"]


def test_a_jobs_model_makes_its_columns(database, rows, new, tmp_path):
    band = "WHEN x > 1.5 OR a IN ('p', 'it''s') THEN 'high' WHEN day < DATE '2021-01-01' THEN 'old'"
    columns = f'x = "x / 2 + LEAST(g, 5) / 3"\nz = "CASE {band} END"'
    check(database, run_job(tmp_path, rows, columns), new)


@pytest.mark.parametrize(
    ("made", "bad"),
    [
        ("CASE WHEN t / w > 1 THEN 1 ELSE 0 END", {"t": 0.0, "w": 0}),
        ("COALESCE(t / w, 0)", {"w": 0}),
        ("GREATEST(LN(t), 0.1)", {"t": -1.0}),
    ],
)
def test_no_step_of_a_job_hides_a_failed_one(database, rows, tmp_path, made, bad):
    fit, (dialect, run) = run_job(tmp_path, rows, f"z = '{made}'"), database
    assert run(pl.DataFrame({"x": 1.0, "t": 1.0, "w": 1} | bad), fit.sql(dialect)) == [(None,)]
    check(database, fit, rows[:20])


def test_a_case_may_step_around_a_zero(database, rows, tmp_path):
    fit = run_job(tmp_path, rows, "z = 'CASE WHEN g > 0 THEN t / g ELSE 0 END'")
    check(database, fit, rows[:50])


@pytest.mark.parametrize("made", ["g % 5", "EXTRACT(DAY FROM day)", "single >= 0.7"])
def test_a_column_that_databases_would_make_otherwise_is_refused(rows, tmp_path, made):
    with pytest.raises(pp.FitError, match="makes the column 'z'"):
        run_job(tmp_path, rows, f"z = '{made}'").sql()


def test_a_missing_column_is_an_error_in_sqlite(rows):
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        databases.in_sqlite(rows.drop("x"), pp.fit(rows, "y ~ x").sql("sqlite"))


def test_refusals(rows):
    with pytest.raises(pp.FitError, match="two parts"):
        pp.fit(rows, "holes ~ x", family="zip").sql()
    with pytest.raises(pp.FitError, match="Make it a column"):
        pp.fit(rows, "y ~ x", exposure=pl.col("t").fill_null(1)).sql()
    with pytest.raises(pp.UsageError, match="dialect"):
        pp.fit(rows, "y ~ x").sql("excel")
