import random
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.data.sources import Scan
from polars_poisson.io import publishing as folder
from polars_poisson.jobs.job_file import read_job
from tests.helpers import ROOT, cli, same

JOB = """
out = "out"
[input]
path = "rows.parquet"
filter = "g < 11"
[columns]
years = "t / 2"
[rules]
sane = "x < 9"
[holdout]
where = "h = 0"
[tables.counts]
kind = "cells"
keys = ["a", "b"]
[models.small]
formula = "y ~ a"
exposure = "years"
[models.large]
formula = "y ~ a + b"
exposure = "years"
thresholds = { ratio = { min = 0.5 } }
[comparisons.both]
models = ["small", "large"]
[scores.scored]
model = "large"
"""


@pytest.fixture
def job(rows, tmp_path):
    rows.write_parquet(tmp_path / "rows.parquet")

    def write(text=JOB):
        (path := tmp_path / "job.toml").write_text(text)
        return path

    return write


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}


@pytest.mark.parametrize("budget", ["", "memory_budget = 20_000"])
def test_a_job_equals_the_same_calls(rows, job, budget):
    result = pp.run_job(job(budget + JOB))
    rows = rows.filter(pl.col("g") < 11).with_columns(years=pl.col("t") / 2)
    fit = rows.filter(pl.col("h") != 0).poisson.fit("y ~ a + b", exposure="years")
    expected = {
        "counts": rows.xtab.to_cells("a", "b"),
        "large.tidy": fit.tidy(),
        "large.evaluate": fit.evaluate(rows.filter(h=0)),
        "scored": fit.predict(rows),
    }
    for name, frame in expected.items():
        same(pl.read_parquet(result.out / f"{name}.parquet"), frame)


def test_models_share_one_pass_over_a_large_input(job, monkeypatch):
    passes, batches = [], Scan.batches
    monkeypatch.setattr(Scan, "batches", lambda *own: passes.append(1) or batches(*own))
    assert len(pp.run_job(job("memory_budget = 20_000" + JOB)).fits) == 2
    assert len(passes) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exposure", "exposur", "models.small: There is no key 'exposur'. Did you mean 'exposure'"),
        ('"y ~ a"', '"y ~ a +"', "models.small.formula"),
        ("t / 2", "t / / 2", "columns.years"),
        ('model = "large"', 'model = "larg"', "Did you mean 'large'"),
        ("keys =", "by =", "no key, for kind 'cells', 'by'"),
        ("tables.counts", 'tables."../counts"', "pattern"),
        ("ratio =", "ration =", "Did you mean 'ratio'"),
        ('out = "out"', "version = 2", "newer release"),
    ],
)
def test_the_file_is_checked_before_any_data_is_read(job, tmp_path, old, new, message):
    (tmp_path / "rows.parquet").unlink()
    with pytest.raises(pp.UsageError, match=message):
        pp.run_job(job(JOB.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x < 9", "x < 1", "'x' breaks the rule 'sane'"),
        ("g < 11", "g < 0", "no rows"),
    ],
)
def test_a_failing_job_changes_nothing(job, old, new, message):
    before = contents(out := pp.run_job(job()).out)
    with pytest.raises(pp.PoissonError, match=message):
        pp.run_job(job(JOB.replace(old, new)))
    assert contents(out) == before


@pytest.mark.parametrize("links", [True, False])
def test_a_rerun_leaves_nothing_stale_and_spares_other_files(job, monkeypatch, links):
    def unsupported(*_, **__):
        raise PermissionError

    if not links:
        monkeypatch.setattr(Path, "symlink_to", unsupported)
    out = pp.run_job(job()).out
    (out / "mine.parquet").write_text("mine")
    result = pp.run_job(job(JOB.replace("counts", "cells")))
    assert set(contents(out)) == {"mine.parquet", *(path.name for path in result.files)}
    assert not any(path.is_symlink() for path in out.iterdir())
    with pytest.raises(pp.DataError, match="mine.parquet"):
        pp.run_job(job(JOB.replace("counts", "mine")))
    assert (out / "mine.parquet").read_text() == "mine"


# Kills its own process just before the nth change to the file system, for n = 1, 2, ...
DYING = """
import os, signal, sys
left = int(sys.argv[1])
def hook(event, arguments):
    global left
    if event in ("os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_publishing_can_be_killed_at_every_step(tmp_path):
    old, new = {"a": b"old", "b": b"old"}, {"b": b"new", "c": b"new"}
    script = DYING + (
        "from pathlib import Path\nfrom polars_poisson.io.publishing import "
        "Owner, publishing\nsys.addaudithook(hook)\n"
        "with publishing(Path(sys.argv[2]), Owner('job')) as draft: "
        f"[(draft / k).write_bytes(v) for k, v in {new}.items()]"
    )
    seen = []
    for step in range(1, 100):
        with folder.publishing(tmp_path, folder.Owner("job")) as draft:
            for name, content in old.items():
                (draft / name).write_bytes(content)
        assert sorted(path.name for path in tmp_path.iterdir()) == [folder.STATE, *old]
        status = subprocess.run([sys.executable, "-c", script, str(step), tmp_path]).returncode
        seen.append(contents(tmp_path))
        if status == 0:
            break
    assert all(state in (old, new) for state in seen)
    assert min(seen.count(old), seen.count(new)) > 3


@pytest.mark.parametrize("step", [4, 30, 40, 50, 60, 70])
def test_a_killed_run_leaves_one_whole_set(job, step):
    before = contents(out := pp.run_job(job()).out)
    script = (
        DYING
        + "import polars_poisson as pp\nrun = pp.run_job\nsys.addaudithook(hook)\nrun(sys.argv[2])"
    )
    changed = job(JOB.replace("g < 11", "g < 10"))
    assert subprocess.run([sys.executable, "-c", script, str(step), changed]).returncode == -9
    after = contents(out)
    assert after.keys() == before.keys()
    assert len({after[name] == before[name] for name in before}) == 1


def test_random_edits_of_job_files_raise_only_our_own_errors(tmp_path):
    rng, texts = (
        random.Random(0),
        [path.read_text() for path in sorted((ROOT / "pipelines").glob("*.toml"))],
    )
    values = [
        "[]",
        "{}",
        "-1",
        "nan",
        "true",
        '""',
        '"(("',
        "[[1]]",
        "2020-01-01",
        '"' + "1+" * 1_900 + '1"',
        "[" * 5_000,
    ]
    refused = 0
    for _ in range(600):
        lines = rng.choice(texts).splitlines()
        at = rng.randrange(len(lines))
        lines[at] = (
            f"{lines[at].partition('=')[0]}= {rng.choice(values)}"
            if "=" in lines[at]
            else rng.choice(lines)
        )
        (path := tmp_path / "job.toml").write_text("\n".join(lines))
        try:
            read_job(path, {})
        except pp.UsageError:
            refused += 1
    assert refused > 400


def test_two_jobs_of_one_name_lose_nothing(job, tmp_path):
    before = contents(out := pp.run_job(job()).out)
    (other := tmp_path / "other/job.toml").parent.mkdir()
    table = '[input]\npath = "../rows.parquet"\n[tables.{}]\nkind = "cells"\nkeys = "a"'
    other.write_text(table.format("own"))
    pp.run_job(other, out)
    other.write_text(table.format("counts"))
    with pytest.raises(pp.DataError, match="counts.parquet"):
        pp.run_job(other, out)
    assert contents(out).items() > before.items()


def test_outputs_keep_their_modes(job, rows):
    out = pp.run_job(job()).out
    fit, private = rows.poisson.fit("y ~ a"), [out / "counts.parquet", out / "mine.json"]
    fit.save(private[1])
    for path in private:
        path.chmod(0o600)
    pp.run_job(job())
    fit.save(private[1])
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600] * 2


def test_publishing_where_links_cannot_be_replaced(job, monkeypatch):
    def replace(source, target, replace=Path.replace):
        if Path(target).is_symlink() and Path(target).is_dir():  # As on Windows.
            raise PermissionError
        return replace(source, target)

    out = pp.run_job(job()).out
    monkeypatch.setattr(Path, "replace", replace)
    result = pp.run_job(job(JOB.replace("counts", "cells")))
    assert set(contents(out)) == {path.name for path in result.files}
    assert not any(path.is_symlink() for path in out.iterdir())


def test_a_full_disk_names_the_output(job, tmp_path):
    resource = pytest.importorskip("resource")
    model = pp.run_job(job()).out / "small.model.json"
    for call in (
        ["run", job()],
        ["predict", model, tmp_path / "rows.parquet", "--out", tmp_path / "out/p.csv"],
    ):
        done = cli(
            *call, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        )
        assert done.returncode == 1
        assert f"Cannot write '{tmp_path / 'out'}" in done.stderr


EXCESS = """interval = "count"
conf_level = 0.9
[excess.alerts]
model = "small"
by = "b"
thresholds = { ratio = { max = 50 } }
"""


def test_a_job_writes_limits_for_counts_and_totals(job):
    result = pp.run_job(job(JOB + EXCESS))
    scored = pl.read_parquet(result.out / "scored.parquet")
    assert (scored[scored.columns[-1]] % 1 == 0).all()
    found = pl.read_parquet(result.out / "alerts.parquet")
    totals = scored.group_by("b").agg(pl.col("y").sum()).sort("b")
    assert found.sort("b")["b", "observed"].rows() == totals.rows()


def test_an_excess_past_its_threshold_stops_the_job_and_names_the_row(job):
    with pytest.raises(pp.FitError, match=r"excess.alerts: ratio is .* for '\w', outside"):
        pp.run_job(job(JOB + EXCESS.replace("max = 50", "max = 0.1")))
