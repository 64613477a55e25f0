"""A job's expressions have their plain meaning, and its models keep them."""

from decimal import Decimal

import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import cli, same

ROWS = pl.DataFrame(
    {
        "age": pl.Series([20, 35, 38, 100], dtype=pl.Int8),
        "secs": [1, 2, 3, 4],
        "id": [Decimal(10**17 + k) for k in range(4)],
        "net": Decimal("0.10"),
        "gross": Decimal("0.30"),
        "t": [1.0, 2.0, float("nan"), 0.5],
        "single": pl.Series([0.1, 0.7, 0.7, 0.9], dtype=pl.Float32),
    }
)


@pytest.fixture
def run(tmp_path):
    def run_with(text, rows=ROWS):
        rows.write_parquet(tmp_path / "rows.parquet")
        (tmp_path / "job.toml").write_text(f'[input]\npath = "rows.parquet"\n{text}')
        return pp.run_job(tmp_path / "job.toml", tmp_path / "out")

    return run_with


def cells(key):
    return f'\n[tables.t]\nkind = "cells"\nkeys = "{key}"'


@pytest.mark.parametrize(
    ("condition", "ages"),
    [
        ("age >= 30 AND age < 40", [35, 38]),
        ("(age >= 30) & (age < 40)", [35, 38]),
        ("age BETWEEN 30 AND 40 AND 'a < b < c' <> ''", [35, 38]),
        ("age * age > 2000", [100]),
        ("t > 0", [20, 35, 100]),
        ("t > 1 OR age = 38", [35, 38]),
        ("single >= 0.7", [35, 38, 100]),
        ("single IN (0.1, 0.9)", [20, 100]),
        ("COALESCE(single, 0) >= 0.7", [35, 38, 100]),
        ("ABS(t) > 0 AND secs >= MIN(secs)", [20, 35, 100]),
        ("LN(secs - 2) > -1", [38, 100]),
        ("id % 2 = 0", [20, 38]),
        ("net + net + net = gross", [20, 35, 38, 100]),
    ],
)
def test_filters(run, condition, ages):
    assert run(f'filter = "{condition}"' + cells("age")).frames["t"]["age"].to_list() == ages


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("age >= 30 & age < 40", "AND"),
        ("age < 30 | age > 40", "AND"),
        ("30 <= age < 40", "does not chain"),
        (" + ".join(["age"] * 400) + " > 0", "at most 200 operators"),
    ],
)
def test_what_sql_would_misread_is_refused(run, condition, message):
    for text in (f'filter = "{condition}"', f'[rules]\nr = "{condition}"'):
        with pytest.raises(pp.UsageError, match=message):
            run(text + cells("age"))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("age * age", [400, 1225, 1444, 10000]),
        ("POWER(age, 2)", [400, 1225, 1444, 10000]),
        ("secs / 31557600.0", [pytest.approx(k / 31557600, rel=1e-14) for k in (1, 2, 3, 4)]),
        ("CASE WHEN t > 1 THEN 1 ELSE 0 END", [0, 1, None]),
    ],
)
def test_columns(run, text, values):
    assert run(f'[columns]\nv = "{text}"' + cells("v")).frames["t"]["v"].to_list() == values


def test_nan_breaks_a_rule(run):
    with pytest.raises(pp.DataError, match="'t' breaks the rule 'positive' in 1 row"):
        run('[rules]\npositive = "t > 0"' + cells("age"))


MODEL = """
[columns]
g = "g / 2"
years = "t * 2"
[rules]
sane = "x < 9"
counted = "y >= 0"
[models.m]
formula = "y ~ g + x"
exposure = "years"
[scores.s]
model = "m"
"""


def test_a_saved_model_takes_the_input_of_its_job(run, rows, tmp_path):
    out = run(MODEL, rows).out
    expected = pl.read_parquet(out / "s.parquet").select("fitted")
    done = cli(
        "predict", out / "m.model.json", tmp_path / "rows.parquet", "--out", tmp_path / "p.parquet"
    )
    assert done.returncode == 0, done.stderr
    same(pl.read_parquet(tmp_path / "p.parquet"), rows.hstack(expected))
    loaded = pp.load(out / "m.model.json")
    same(rows.select(loaded.expr()), expected)
    same(loaded.augment(rows).select("fitted"), expected)
    same(loaded.predict(rows.select("g", "x", years=2 * pl.col("t"))).select("fitted"), expected)
    same(rows.select("g", "x", years=2 * pl.col("t")).select(loaded.expr()), expected)
    assert loaded.evaluate(rows)["ratio"].item() == pytest.approx(1)


def test_a_column_that_depends_on_other_rows_is_not_made_for_new_ones(run, rows):
    result = run(MODEL.replace("g / 2", "g - AVG(g)"), rows)
    with pytest.raises(pp.UsageError, match="depends on other rows"):
        result.fits["m"].predict(rows.head(5))


def test_rules_hold_for_the_input_of_a_score(run, rows, tmp_path):
    own_input = MODEL + 'input = { path = "new.parquet" }'
    rows.drop("y").write_parquet(tmp_path / "new.parquet")
    assert pl.read_parquet(run(own_input, rows).out / "s.parquet").height == rows.height
    rows.drop("y").with_columns(x=10.0).write_parquet(tmp_path / "new.parquet")
    with pytest.raises(pp.DataError, match="scores.s.*'sane'"):
        run(own_input, rows)


def test_a_hold_out_may_have_unseen_levels(run, rows):
    text = '[models.m]\nformula = "y ~ a"\n[holdout]\nwhere = "a = \'r\' OR h = 0"\n'
    with pytest.raises(pp.DataError, match="unseen='null'"):
        run(text, rows)
    with pytest.warns(pp.PoissonWarning, match="not evaluated"):
        result = run(text + 'unseen = "null"', rows)
    assert result.frames["m.evaluate"]["n_dropped"].item() == (rows["a"] == "r").sum()
