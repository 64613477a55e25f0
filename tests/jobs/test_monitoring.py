"""Frozen models, thresholds, parameters and contracts in jobs and on the command line."""

import json
import random
from datetime import date

import pandera.polars as pa
import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.data.sql import parse_sql
from polars_poisson.jobs.parameters import in_sql
from tests.helpers import cli, same

TRAINING = """
input.path = "rows.parquet"
columns = { x = "x / 2", years = "t / 12" }
models.m = { formula = "y ~ a + x", exposure = "years" }
"""
NIGHTLY = """
parameters = { day = 2025-01-31, arm = "none", least = -9.5 }
input = { path = "${day:%Y%m}/rows.parquet", filter = "a <> $arm AND x > $least" }
scores.scored.model = "frozen"
[models.frozen]
load = "trained/m.model.json"
by = "b"
one_way = ["x", "a"]
thresholds.ratio = { min = 0.5, max = 2 }
"""


@pytest.fixture
def folder(rows, tmp_path):
    rows.write_parquet(tmp_path / "rows.parquet")
    rows.write_parquet(tmp_path / "202501/rows.parquet", mkdir=True)
    rows.with_columns(pl.col("y") * 3).write_parquet(tmp_path / "202502/rows.parquet", mkdir=True)
    (tmp_path / "training.toml").write_text(TRAINING)
    pp.run_job(tmp_path / "training.toml", tmp_path / "trained")
    return tmp_path


def nightly(folder, text=NIGHTLY, **parameters):
    (folder / "nightly.toml").write_text(text)
    return pp.run_job(folder / "nightly.toml", folder / "out", parameters=parameters)


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}


def test_a_job_checks_and_scores_with_a_frozen_model(folder, rows):
    result, fit = (
        nightly(folder, "report = true" + NIGHTLY, arm="q"),
        pp.load(folder / "trained/m.model.json"),
    )
    kept = rows.filter(pl.col("a") != "q")
    same(result.frames["frozen.evaluate"], fit.evaluate(kept, "b"))
    same(pl.read_parquet(result.out / "scored.parquet"), fit.predict(kept))
    totals = result.frames["frozen.one_way"].group_by("variable").agg(pl.sum("observed"))
    assert totals["observed"].to_list() == [kept["y"].sum()] * 2
    assert "Observed and predicted by x" in (result.out / "report.html").read_text()


def test_no_column_is_made_twice(folder, rows):
    wanted = nightly(folder).frames["frozen.evaluate"]
    same(nightly(folder, 'columns.x = "x / 2"' + NIGHTLY).frames["frozen.evaluate"], wanted)
    with pytest.raises(pp.UsageError, match="The model makes 'x'"):
        nightly(folder, 'columns.x = "x / 3"' + NIGHTLY)


def test_rows_without_counts_are_only_scored(folder, rows):
    rows.drop("y").write_parquet(folder / "202501/rows.parquet")
    assert "frozen.evaluate" not in nightly(folder, NIGHTLY.partition("by =")[0]).frames
    with pytest.raises(pp.DataError, match="lacks the column 'y'"):
        nightly(folder)


def test_a_broken_threshold_is_written_beside_whole_outputs(folder):
    before = contents(out := nightly(folder).out)
    for _ in range(2):
        with pytest.raises(
            pp.FitError, match=r"ratio is .* for 'u', outside .* nightly.failed.json"
        ):
            nightly(folder, day=date(2025, 2, 1))
        after = contents(out)
        failed = json.loads(after.pop("nightly.failed.json"))
        assert after == before
    assert failed["parameters"]["day"] == "2025-02-01"
    assert [(own["keys"], own["max"]) for own in failed["failures"]] == [
        ({"b": "u"}, 2),
        ({"b": "v"}, 2),
    ]
    assert contents(nightly(folder).out).keys() == before.keys()


def test_the_command_line_sets_parameters(folder):
    (job := folder / "nightly.toml").write_text(NIGHTLY)
    settings = "day=2025-01-02", "day=2025-02-02", "day=20250102", "dya=2025-01-02", "least=0 OR 1"
    found = [cli("run", job, "--out", folder / "out", "--set", own) for own in settings]
    assert [own.returncode for own in found] == [0, 1, 2, 2, 2]
    assert "Did you mean 'day'" in found[3].stderr


def test_a_value_is_never_read_as_sql():
    rng, pieces = (
        random.Random(0),
        ["'", '"', "\\", "--", "/*", "*/", " OR 1=1", "$v", "\n", "1.5*", "é"],
    )
    for _ in range(300):
        value = "".join(rng.choices(pieces, k=rng.randint(0, 6)))
        rows = pl.DataFrame({"a": [value, value + "x"]})
        condition = parse_sql(in_sql("a = $v", {"v": value}))
        assert condition.added(rows, "b", condition=True)["b"].to_list() == [True, False]
    assert pl.select(parse_sql(in_sql("5-$n", {"n": -2})).expr).item() == 7


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("$arm", "'$arm'", "without quotes"),
        ("$arm", "$arms", "no parameter 'arms'"),
        ('by = "b"', 'family = "negbin"', "for a model that is loaded"),
        ('by = "b"', 'formula = "y ~ 1"', "either `formula` or `load`"),
        ("thresholds.ratio", "thresholds.aic", "no statistic 'aic'"),
        ("min = 0.5", "min = 5", "No value lies between"),
    ],
)
def test_mistakes_in_the_file_are_named(folder, old, new, message):
    with pytest.raises(pp.UsageError, match=message.replace("$", r"\$")):
        nightly(folder, NIGHTLY.replace(old, new))


@pytest.mark.parametrize("form", ["to_yaml", "to_json"])
@pytest.mark.parametrize("place", ["input = {", "[models.frozen]\n"])
def test_a_job_names_a_contract(folder, form, place):
    text = NIGHTLY.replace(place, place + 'contract = "schema"' + ("," if "{" in place else "\n"))

    def run(most):
        schema = pa.DataFrameSchema({"g": pa.Column(int, pa.Check.le(most))})
        (folder / "schema").write_text(getattr(schema, form)())
        return nightly(folder, text)

    assert run(11).files
    with pytest.raises(pp.DataError, match="'g' breaks the rule"):
        run(10)


@pytest.mark.parametrize("schema", ["", "[1", "columns: {g: {less_then: 3}}", "colums: {g: {}}"])
def test_a_contract_that_would_check_nothing_is_refused(folder, schema):
    (folder / "schema").write_text(schema)
    with pytest.raises(pp.UsageError, match="schema"):
        nightly(folder, NIGHTLY + 'contract = "schema"')


def test_the_evaluate_command(folder, rows):
    model, out = folder / "trained/m.model.json", folder / "checked"
    options = "--by", "b", "--one-way", "x", "--max", "ratio=2", "--out", out, "--report"
    assert cli("evaluate", model, folder / "202501", *options).returncode == 0
    same(pl.read_parquet(out / "evaluate.parquet"), pp.load(model).evaluate(rows, "b"))
    before, failed = contents(out), cli("evaluate", model, folder / "202502", *options)
    assert (failed.returncode, "mean_deviance" in failed.stdout) == (1, True)
    assert contents(out).keys() - before.keys() == {"evaluate.failed.json"}
    assert contents(out).items() > before.items()
    assert cli("evaluate", model, folder / "202501", "--min", "ratoi=1").returncode == 2
