import contextlib
import os
import pty
import signal
import subprocess
import sys
import threading

import duckdb
import polars as pl
import pyarrow.parquet
import pytest

import polars_poisson as pp
from polars_poisson.jobs.cli import main
from tests.helpers import ROOT, cli, same

VALVE = ROOT / "pipelines/data/valve.csv"


def test_fit_then_predict(rows, tmp_path):
    rows.write_parquet(source := tmp_path / "rows.parquet")
    options = ["--exposure", "t", "--reference", "a=q", "--vcov", "HC1", "--augment"]
    done = cli("fit", source, "y ~ a + x", *options, "--out", out := tmp_path / "out")
    fit = rows.poisson.fit("y ~ a + x", exposure="t", reference={"a": "q"}, vcov="HC1")
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{fit!r}\n", "")
    for name in ("tidy", "glance", "augment"):
        path, expected = out / f"{name}.parquet", getattr(fit, name)()
        same(pl.DataFrame(pyarrow.parquet.read_table(path)), expected)
        same(duckdb.read_parquet(str(path)).pl(), expected)
        facts = pl.read_parquet_metadata(path)
        assert (facts["polars_poisson.formula"], facts["polars_poisson.input"]) == (
            "y ~ a + x",
            str(source),
        )
        assert facts["polars_poisson.version"]
    cli(
        "predict",
        out / "model.json",
        source,
        "--type",
        "rate",
        "--per",
        100,
        "--out",
        tmp_path / "scores.parquet",
    )
    same(pl.read_parquet(tmp_path / "scores.parquet"), fit.predict(rows, "rate", per=100))


def test_predict_keeps_text_as_text_and_old_output_whole(tmp_path):
    fit = pl.DataFrame({"a": ["=SUM(A1)", "b"], "y": [1, 2]}).poisson.fit("y ~ a")
    model, source, out = (
        fit.save(tmp_path / "model.json"),
        tmp_path / "new.csv",
        tmp_path / "out.csv",
    )
    source.write_text("a,@code\n=SUM(A1),250.10\nb,-3\n")
    assert cli("predict", model, source, "--out", out).returncode == 0
    written = out.read_text()
    assert [line.rpartition(",")[0] for line in written.splitlines()] == [
        "a,'@code",
        "'=SUM(A1),250.10",
        "b,-3",
    ]
    source.write_text("a,code\nunseen,1\n")
    assert cli("predict", model, source, "--out", out).returncode == 1
    assert out.read_text() == written


def test_xtab_shares_a_folder_with_fit(tmp_path):
    cli("fit", VALVE, "Deaths ~ Age", "--out", tmp_path)
    done = cli("xtab", VALVE, "Age", "ValveType", "--freq", "Deaths", "--out", tmp_path)
    assert "Total      11      10     21" in done.stdout
    assert sorted(path.stem for path in tmp_path.glob("*.parquet")) == [
        "cells",
        "glance",
        "table",
        "test",
        "tidy",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("fit", "nowhere.parquet", "y ~ x"), 1, "nowhere.parquet"),
        (("fit", VALVE, "I(-Deaths) ~ Age"), 1, "not negative"),
        (("fit", VALVE, "Deaths ~ Ages"), 2, "Did you mean 'Age'"),
        (("fit", VALVE, "Deaths ~ Age", "--family", "gamma"), 2, "poisson"),
        (("fit", VALVE, "Deaths ~ Age", "--exposur", "t"), 2, "--exposure"),
        (("run", "nowhere.toml"), 2, "nowhere.toml"),
    ],
)
def test_failures_are_messages(arguments, status, message):
    done = cli(*arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (
        status,
        True,
        False,
    )


def test_import_and_help_load_nothing_heavy():
    code = (
        "import sys, polars_poisson.jobs.cli; print({'numpy', 'scipy', 'pandera', 'pydantic'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_terminal_shows_progress_and_ctrl_c_stops_the_fit(tmp_path):
    pl.select(y=pl.int_range(1_000_000) % 3, x=pl.int_range(1_000_000).sin()).write_parquet(
        tmp_path / "rows.parquet"
    )
    code = (
        "import polars as pl, polars_poisson as pp; "
        f"pp.fit(pl.scan_parquet([{str(tmp_path / 'rows.parquet')!r}] * 2000), 'y ~ x')"
    )
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        watchdog, shown = threading.Timer(40, process.kill), b""
        watchdog.start()
        with contextlib.suppress(OSError):  # Reading fails once the process has gone.
            while b"Reading rows" not in shown:
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            while more := os.read(screen, 4096):
                shown += more
        watchdog.cancel()
    assert (process.returncode, b"KeyboardInterrupt" in shown) == (-signal.SIGINT, True), shown
    os.close(screen)


def test_every_public_name_resolves():
    assert all(getattr(pp, name) for name in pp.__all__)
    for frame in (pl.DataFrame(), pl.LazyFrame()):
        for space in (frame.poisson, frame.xtab, frame.poisson.plot, frame.xtab.plot):
            assert all(getattr(space, verb).__doc__ for verb in dir(space) if verb != "plot")


def test_arguments_arrive_as_typed_on_windows(monkeypatch):
    calls = []
    monkeypatch.setattr("polars_poisson.jobs.cli.app", lambda **options: calls.append(options))
    monkeypatch.setattr("sys.stdout", open(os.devnull, "w"))  # noqa: PTH123, SIM115
    main()
    assert calls[0]["windows_expand_args"] is False
