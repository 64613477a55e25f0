"""Groups, absorbed factors and clusters of workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster

import polars_poisson as pp
from tests.helpers import cli, same, simulate

quiet = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")


def troubled_groups():
    """Group 0 has no events, 1 one level, 2 no reference, 3 an eventless level, 4 an empty cell."""
    g, a = pl.col("g"), pl.col("a")
    rows = simulate(n=1_500).filter(
        (g != 1) | (a == "q"), (g != 2) | (a != "p"), (g != 4) | (a != "r") | (pl.col("b") == "u")
    )
    return rows.with_columns(
        pl.col("y", "wide") * ((g != 0) & ((g != 3) | (a != "r"))), g=pl.when(g != 5).then(g)
    )


@quiet
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a * b + x", {"exposure": "t"}),
        ("y ~ 0 + a + x", {"weights": "w", "vcov": "HC3"}),
        ("wide ~ a + x", {"family": "quasipoisson", "freq": "w", "reference": {"a": "q"}}),
        ("wide ~ a + scale(x)", {"family": "negbin"}),
        ("y ~ a + x", {"memory_budget": 30_000}),
        ("y ~ a + x", {"memory_budget": 0, "cluster": "h"}),
    ],
)
def test_each_group_equals_its_own_fit(given, formula, options):
    rows = troubled_groups()
    grouped = given(rows).poisson.fit(formula, by="g", **options)
    glance, augmented = grouped.glance(), grouped.augment().lazy().collect()
    assert glance["g"].to_list() == [0, 1, 2, 3, 4, *range(6, 12), None]
    assert "no events" in glance["message"][0]
    assert "only one level" in glance["message"][1]
    verbs = [pp.Fit.tidy, pp.Fit.glance, pp.Fit.anova, pp.Fit.relativities]
    results = [getattr(grouped, verb.__name__)() for verb in verbs]
    for key in glance["g"][2:]:
        inside = pl.col("g").eq_missing(key)
        own = rows.filter(inside)
        alone = own.poisson.fit(formula, **options)
        for verb, result in zip(verbs, results, strict=True):
            same(result.filter(inside).drop("g"), verb(alone), 1e-6)
        by_position = "resid_quantile"
        same(augmented.filter(inside).drop(by_position), alone.augment().drop(by_position), 1e-6)
        same(grouped.predict(own, conf_level=0.9), alone.predict(own, conf_level=0.9), 1e-6)


def test_groups_without_a_model_are_unseen():
    rows = troubled_groups()
    with pytest.warns(pp.PoissonWarning, match="groups failed"):
        fit = rows.poisson.fit("y ~ a", by="g")
    new = pl.DataFrame({"g": [99, 0, 2, 6], "a": "p"})
    for row in range(3):
        with pytest.raises(pp.DataError):
            fit.predict(new[row])
    assert fit.predict(new, unseen="null")["fitted"].is_null().to_list() == [
        True,
        True,
        True,
        False,
    ]
    same(fit.group(6).tidy(), rows.filter(g=6).poisson.fit("y ~ a").tidy())


@quiet
@pytest.mark.parametrize(("firms", "local"), [(300, True), (1_500, False)])
def test_weakly_connected_factors_converge(firms, local):
    rng = np.random.default_rng(0)
    worker = np.repeat(np.arange(8 * firms), 5)
    jump = rng.integers(1, 3 if local else firms, len(worker)) * (rng.random(len(worker)) < 0.06)
    firm, x = (worker // 8 + jump) % firms, rng.normal(size=len(worker))
    rows = pl.DataFrame(
        {
            "worker": worker,
            "firm": firm,
            "x": x,
            "y": rng.poisson(np.exp(1 + 0.3 * x + rng.normal(0, 0.4, firms)[firm])),
        }
    )
    fit = rows.poisson.fit("y ~ x | worker + firm", cluster="firm")
    residual = pl.col("y") - fit.expr()
    for key in ("worker", "firm"):
        assert rows.group_by(key).agg(r=residual.sum())["r"].abs().max() < 1e-6
    assert rows.select((residual * pl.col("x")).sum()).item() == pytest.approx(0, abs=1e-5)
    assert fit.tidy()["estimate"].item() == pytest.approx(0.3, abs=0.02)


def test_absorbed_factors_alias_columns_and_limit_predictions(rows):
    split = rows.with_columns(h=pl.col("h") + 10 * (pl.col("g") > 5), size=pl.col("g") ** 2)
    fit = split.poisson.fit("y ~ size + x | g + h")
    assert fit.tidy()["status"].to_list() == ["aliased", "ok"]
    assert fit.glance()["rank"].item() == 12 + 14 - 2 + 1
    new = pl.DataFrame({"g": 0, "h": [1, 11, 1], "x": 0.0, "size": [0, 0, 5]})
    assert fit.predict(new, unseen="null")["fitted"].is_null().to_list() == [False, True, True]


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def files(rows, tmp_path):
    """Each file holds one level of `a`."""
    for (level,), part in rows.group_by("a"):
        part.write_parquet(tmp_path / f"{level}.parquet")
    return tmp_path


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a * b", {"vcov": "HC3"}),
        ("y ~ a + ns(x, 3)", {"cluster": "g"}),
        ("wide ~ a + x", {"family": "negbin"}),
    ],
)
def test_a_cluster_gives_the_local_result(rows, files, client, formula, options):
    remote = pp.fit(files, formula, exposure="t", executor=client.get_executor(), **options)
    local = rows.poisson.fit(formula, exposure="t", **options)
    for verb in (pp.Fit.tidy, pp.Fit.glance, pp.Fit.anova):
        same(verb(remote), verb(local), 1e-6)


def test_cells_and_the_command_line_on_a_cluster(rows, files, client):
    same(
        pp.xtab.to_cells(files, "a", "b", sum="t", executor=client.get_executor()),
        rows.xtab.to_cells("a", "b", sum="t"),
    )
    done = cli("fit", files, "y ~ a + x", "--scheduler", client.scheduler.address)
    assert done.stdout.strip() == repr(rows.poisson.fit("y ~ a + x"))


def test_any_executor_serves_and_checks_values(rows, files):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for formula, options in [
            ("y ~ a + x", {"cluster": "g"}),
            ("y ~ x | a + g", {"vcov": "HC3"}),
        ]:
            same(
                pp.fit(files, formula, executor=pool, **options).tidy(),
                pp.fit(rows, formula, **options).tidy(),
            )
        same(pp.xtab.to_cells(files, "a", sum="t", executor=pool), rows.xtab.to_cells("a", sum="t"))
        with pytest.raises(pp.DataError, match="positive where there are events"):
            pp.fit(files, "y ~ x", exposure="g", executor=pool)


class Interfering:
    """An executor that does something just before its fifth task."""

    def __init__(self, executor, action):
        self.executor, self.action, self.tasks = executor, action, 0

    def submit(self, *task):
        self.tasks += 1
        if self.tasks == 5:
            self.action()
        return self.executor.submit(*task)


def test_a_worker_may_be_killed_mid_fit(rows, files, client):
    victim = next(iter(client.run(os.getpid).values()))
    executor = Interfering(client.get_executor(), partial(os.kill, victim, signal.SIGKILL))
    same(pp.fit(files, "y ~ a + x", executor=executor).tidy(), rows.poisson.fit("y ~ a + x").tidy())
    assert executor.tasks > 5


def test_a_file_that_changes_between_passes(rows, files, client):
    rewrite = partial(
        rows.filter(a="r").with_columns(pl.col("y") + 1).write_parquet, files / "r.parquet"
    )
    with pytest.raises(pp.DataError, match="r.parquet.*changed|changed.*r.parquet"):
        pp.fit(files, "y ~ a + x", executor=Interfering(client.get_executor(), rewrite))


@pytest.mark.parametrize("fault", ["schema", "truncated", "garbled"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_bad_file_is_named(rows, files, client, fault, remote):
    bad = files / "q.parquet"
    content = bad.read_bytes()
    if fault == "schema":
        rows.cast({"x": str}).write_parquet(bad)
    else:
        bad.write_bytes(
            content[:-40]
            if fault == "truncated"
            else content[:4] + b"\xff" * 2_000 + content[2_004:]
        )
    with pytest.raises(pp.DataError, match="q.parquet"):
        pp.fit(files, "y ~ a + x", executor=client.get_executor() if remote else None)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_are_refused_at_once(files):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor,
        pytest.raises(pp.UsageError, match="spawn"),
    ):
        pp.fit(files, "y ~ a", executor=executor)


def test_a_scheduler_without_workers_is_refused(rows, tmp_path):
    rows.write_parquet(path := tmp_path / "rows.parquet")
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as empty:
        done = cli("fit", path, "y ~ a", "--scheduler", empty.scheduler_address)
    assert done.returncode == 1
    assert "has no workers" in done.stderr


def test_a_fit_may_outlive_the_main_thread(tmp_path):
    simulate(n=300_000).write_parquet(path := tmp_path / "rows.parquet")
    script = (
        "import sys, threading, polars_poisson as pp\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    print(pp.fit(sys.argv[1], 'y ~ a + x').glance()['converged'].item())\n"
        "threading.Thread(target=late).start()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "True\n", done.stderr


def test_many_absorbed_factors_give_the_model_with_dummies():
    rng, names = np.random.default_rng(0), list("abcdefgh")
    levels = {name: rng.integers(4 + 3 * k, size=2_000).astype(str) for k, name in enumerate(names)}
    rows = pl.DataFrame(levels).with_columns(x=rng.normal(size=2_000), y=rng.poisson(2, 2_000))
    absorbed, dummies = (
        pp.fit(rows, f"y ~ x {sign} {' + '.join(names)}", vcov="HC3") for sign in "|+"
    )
    same(absorbed.tidy(), dummies.tidy().filter(term="x"), 1e-6)
    same(absorbed.glance(), dummies.glance(), 1e-6)


def test_many_factors_give_the_fit_of_their_dummies():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(rng.integers(3, size=(4_000, 260)).astype(str))
    dummies, y = rows.to_dummies().drop("^.*_0$"), rng.poisson(2, 4_000)
    coded, plain = (pp.fit(own.with_columns(y=y), "y ~ .").tidy() for own in (rows, dummies))
    same(coded.select("estimate", "std_error"), plain.select("estimate", "std_error"))
