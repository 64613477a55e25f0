"""Large fits that a sample guides end where plain Newton steps do, with less curvature."""

import warnings

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.core.blocks import Block
from polars_poisson.core.parallel import merge_all
from polars_poisson.data.pile import Thinned
from polars_poisson.data.reader import Batch, join_batches
from polars_poisson.solver import climbing, solve
from polars_poisson.solver.systems import dense
from tests.helpers import same

ROWS = 300_000


def large(kind):
    rng = np.random.default_rng(4)
    x, a = rng.normal(size=ROWS), rng.integers(12, size=ROWS)
    if kind == "heavy tail":
        x = np.clip(rng.standard_cauchy(ROWS), -1e4, 1e4) / 2_000
    exposure = rng.pareto(0.8, ROWS) + 0.1 if kind == "uneven" else np.ones(ROWS)
    noise = rng.gamma(3, 1 / 3, ROWS) * (rng.random(ROWS) > 0.2)
    y = rng.poisson(exposure * noise * np.exp(0.3 * x + 0.05 * a))
    return pl.DataFrame({"x": x, "a": a.astype(str), "t": exposure, "y": y})


@pytest.mark.parametrize("family", ["quasipoisson", "negbin", "zinb"])
@pytest.mark.parametrize("kind", ["plain", "heavy tail", "uneven"])
def test_the_guide_changes_no_number(kind, family, monkeypatch):
    rows = large(kind)
    guided = pp.fit(rows, "y ~ x + a", exposure="t", family=family)
    monkeypatch.setattr(solve.Pilot, "of", lambda *_: None)
    plain = pp.fit(rows, "y ~ x + a", exposure="t", family=family)
    same(guided.tidy().drop("p_value"), plain.tidy().drop("p_value"), 1e-5)
    same(guided.glance().drop("iterations"), plain.glance().drop("iterations"), 1e-6)


def test_two_passes_have_curvature(monkeypatch):
    curved, cross_tables = [], dense.cross_tables

    def counted(products, weights, **options):
        curved.append(len(weights[0]))
        return cross_tables(products, weights, **options)

    monkeypatch.setattr(dense, "cross_tables", counted)
    pp.fit(large("plain"), "y ~ x + a")
    sample = curved[0]
    assert sum(size for size in curved if size != sample) <= 2 * ROWS


@pytest.mark.parametrize(("shared", "unit"), [(0.5, 1), (30, 1), (0.5, 1e25), (0.5, 1e-25)])
def test_wide_products_lose_nothing_to_single_precision(shared, unit, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 14)) + shared * rng.normal(size=(ROWS, 1))
    rows = pl.DataFrame(x * unit).with_columns(y=rng.poisson(np.exp(0.3 * (x[:, 0] - x[:, 1]))))
    guided = pp.fit(rows, "y ~ .").tidy()
    monkeypatch.setattr(solve.Pilot, "of", lambda *_: None)
    plain = pp.fit(rows, "y ~ .").tidy()
    np.testing.assert_allclose(guided["std_error"], plain["std_error"], rtol=2e-6)
    np.testing.assert_allclose(
        guided["estimate"] / plain["std_error"], plain["statistic"], atol=1e-4
    )


@pytest.mark.parametrize("theta", [0.3, 8, 300, 1e9])
def test_a_rough_poisson_start_ends_where_the_search_over_theta_does(theta, monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.normal(size=6_000)
    rows = pl.DataFrame(
        {"x": x, "y": rng.poisson(np.exp(1 + x / 2) * rng.gamma(theta, 1 / theta, 6_000))}
    )
    with warnings.catch_warnings(action="ignore"):
        quick = pp.fit(rows, "y ~ x", family="negbin")
        monkeypatch.setattr(climbing, "_SMALL_ROWS", rows.height)
        searched = pp.fit(rows, "y ~ x", family="negbin")
    same(quick.tidy().drop("p_value"), searched.tidy().drop("p_value"), 1e-7)
    same(quick.glance().drop("iterations"), searched.glance().drop("iterations"), 1e-5)


def test_a_scans_sample_takes_other_rows_from_each_file():
    units = np.arange(4_096.0)
    day = Batch(Block((), (units,), np.ones(len(units))), {}, ("unit",))
    sample = merge_all([Thinned((day,), 1, 3 * day.block.nbytes)] * 32)
    assert sample.stride == 16
    assert set(join_batches(sample.batches).block.values[0]) == set(units)
