"""The same model must give the same numbers by every route."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from threadpoolctl import threadpool_info

import polars_poisson as pp
from tests.helpers import same, simulate

BLAS_AT_START = threadpool_info()
MODELS = [
    ("y ~ a * b", {}),
    ("y ~ a * x + b", {"weights": "w"}),
    ("wide ~ a + ns(g, 3) + poly(h, 2)", {"family": "quasipoisson"}),
    ("wide ~ a + b", {"family": "negbin"}),
    ("holes ~ a + x", {"family": "zip", "zero": "~ b"}),
    ("y ~ a + x | g + h", {}),
]


def answers(data, formula, options, **more):
    fit = pp.fit(data, formula, exposure="t", **options, **more)
    found = [
        fit.tidy(),
        fit.glance(),
        fit.anova(),
        fit.anova(3, "rao"),
        fit.rate_ratios("a"),
    ]
    found += [] if "zero" in options else [fit.relativities()]
    kinds = ["HC1"] if options.get("family") == "zip" else ["HC1", "HC3"]
    found += [fit.with_vcov(kind).tidy() for kind in kinds]
    return [*found, fit.with_vcov(cluster=["g", "h"]).vcov(), fit.goodness_of_fit()]


@pytest.mark.filterwarnings("ignore:The robust variance")
@pytest.mark.parametrize(("formula", "options"), MODELS)
@pytest.mark.parametrize("seed", range(2))
def test_rows_counts_scans_streams_and_shuffles_agree(seed, formula, options, scan):
    counted = simulate(seed).with_columns(k=pl.row_index() % 3 + 1)
    rows = counted[np.repeat(np.arange(counted.height), counted["k"])]
    expected = answers(rows, formula, options)
    for other in (
        answers(counted, formula, options, freq="k"),
        answers(scan(rows), formula, options),
        answers(scan(rows), formula, options, memory_budget=0),
        answers(rows.sample(fraction=1, shuffle=True, seed=seed), formula, options),
    ):
        for pair in zip(expected, other, strict=True):
            same(*pair, 1e-6)


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_the_reference_level_changes_no_answer(rows, formula, options):
    first, second = (
        rows.poisson.fit(formula, exposure="t", reference={"a": a}, **options) for a in "pr"
    )
    for verb in (
        pp.Fit.glance,
        pp.Fit.augment,
        pp.Fit.anova,
        lambda fit: fit.anova(3),
        lambda fit: fit.anova(3, "wald"),
    ):
        same(verb(first), verb(second), 1e-6)


def newton(matrix, y, exposure):
    beta = np.zeros(matrix.shape[1])
    for _ in range(12):
        mean = exposure * np.exp(matrix @ beta)
        bread = np.linalg.inv((matrix.T * mean) @ matrix)
        beta += bread @ (matrix.T @ (y - mean))
    return beta, bread, matrix * (y - mean)[:, None]


@pytest.mark.parametrize("budget", [0, 10**9])
def test_many_blocks_equal_the_plain_computation(scan, budget):
    """Large enough for samples, sheets, threads, reused curvature and bucketed clusters."""
    rows = simulate(n=200_000).with_columns(id=pl.row_index() * 7_919 % 50_021)
    fit = scan(rows).poisson.fit("y ~ C(g) + a * x", exposure="t", memory_budget=budget)
    a = np.column_stack([rows["a"] == level for level in "qr"])
    x = rows["x"].to_numpy()[:, None]
    matrix = np.hstack([np.ones_like(x), np.eye(12)[rows["g"]][:, 1:], a, x, a * x])
    beta, bread, scores = newton(matrix, rows["y"].to_numpy(), rows["t"].to_numpy())
    assert fit.tidy()["estimate"].to_numpy() == pytest.approx(beta, abs=1e-10)
    assert fit.tidy()["std_error"].to_numpy() == pytest.approx(np.sqrt(bread.diagonal()), rel=1e-6)
    sums = np.zeros((50_021, len(beta)))
    np.add.at(sums, rows["id"].to_numpy(), scores)
    clustered = np.sqrt(((sums @ bread) ** 2).sum(axis=0) * 50_021 / 50_020)
    assert fit.with_vcov(cluster="id").tidy()["std_error"].to_numpy() == pytest.approx(
        clustered, rel=2e-6
    )


def test_cells_merge_across_batches_with_levels_that_come_late(scan):
    rows = pl.concat([simulate(n=1_000).select("y", "t", "a", "g")] * 1_300).sort("a")
    fit = scan(rows).poisson.fit("y ~ a + g", exposure="t")
    assert fit.glance()["n_cells"].item() == 36
    same(
        fit.glance(),
        simulate(n=1_000).poisson.fit("y ~ a + g", exposure="t", freq=pl.lit(1_300)).glance(),
    )


@pytest.mark.parametrize("values", [pl.col("x"), pl.col("x") / 1e3 + 1e6, pl.col("x").round(1)])
def test_knots_of_a_large_stream_are_exact_quantiles(scan, values):
    rows = simulate(n=150_000).with_columns(v=values, w=pl.col("w") * 40)
    knots = np.quantile(np.repeat(rows["v"].to_numpy(), rows["w"]), [1 / 3, 2 / 3]).tolist()
    learnt = scan(rows).poisson.fit("y ~ ns(v, 3)", freq="w", memory_budget=0)
    same(
        learnt.tidy()[:, 3:], rows.poisson.fit(f"y ~ ns(v, knots={knots})", freq="w").tidy()[:, 3:]
    )


def test_arrow_and_paths(rows, tmp_path):
    rows[:200].write_parquet(tmp_path / "1.parquet")
    rows[200:].write_parquet(tmp_path / "2.parquet")
    for data in (
        rows.to_arrow(),
        tmp_path,
        str(tmp_path / "*.parquet"),
        [rows[:9], rows[9:].lazy()],
    ):
        same(pp.fit(data, "y ~ a + x").tidy(), rows.poisson.fit("y ~ a + x").tidy())


def test_threads_agree_and_leave_no_setting_changed():
    rows = simulate(n=140_000)
    formulas = ["y ~ a + x", "y ~ a * b", "y ~ x | g + h", "y ~ poly(x, 2)"] * 2

    def table(formula):
        return rows.poisson.fit(formula, cluster="h").tidy()

    def settings():
        own = [library for library in threadpool_info() if library in BLAS_AT_START]
        return own, pl.Config.state(), list(warnings.filters), np.geterr()

    expected, before = list(map(table, formulas)), settings()
    with ThreadPoolExecutor(8) as pool:
        for pair in zip(pool.map(table, formulas), expected, strict=True):
            same(*pair)
    assert settings() == before
    assert before[0] == BLAS_AT_START
