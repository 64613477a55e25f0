import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog

import polars_poisson as pp
from tests.helpers import same


def separable_rows(matrix, y):
    """By one linear program over the whole model matrix."""
    zeros, events, width = matrix[y == 0], matrix[y > 0], matrix.shape[1]
    slack = np.eye(len(zeros))
    found = linprog(
        np.r_[np.zeros(width), -np.ones(len(zeros))],
        A_ub=np.c_[zeros, slack],
        b_ub=np.zeros(len(zeros)),
        A_eq=np.c_[events, np.zeros((len(events), len(zeros)))],
        b_eq=np.zeros(len(events)),
        bounds=[(None, None)] * width + [(0, 1)] * len(zeros),
    )
    return np.flatnonzero(y == 0)[found.x[width:] > 0.5].tolist()


@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
@pytest.mark.parametrize("seed", range(40))
def test_random_sparse_data_with_dummies_and_absorbed(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([30, 60, 150])
    codes = {name: rng.integers(rng.integers(3, n // 4), size=n) for name in "abc"[: 1 + seed % 3]}
    x, y = rng.integers(-1, 3, n) * (rng.random(n) < 0.4), rng.poisson(0.5, n)
    matrix = np.column_stack([x, *(np.eye(n)[own] for own in codes.values())])
    data = pl.DataFrame({"x": x, "y": y, **codes})
    dummies = data.poisson.fit(f"y ~ {' + '.join(f'C({name})' for name in codes)} + x")
    absorbed = data.poisson.fit(f"y ~ x | {' + '.join(codes)}")
    for fit in (dummies, absorbed):
        assert (fit.augment()["fitted"] == 0).arg_true().to_list() == separable_rows(matrix, y)
        assert fit.glance()["rank"].item() == np.linalg.matrix_rank(matrix)
    same(dummies.tidy().tail(1), absorbed.tidy(), 1e-6)
    same(dummies.anova(test="rao").tail(1), absorbed.anova(test="rao"), 1e-6)
    same(dummies.goodness_of_fit(), absorbed.goodness_of_fit(), 1e-6)


def without_events(rows, level):
    return rows.with_columns(pl.col("y") * (pl.col("a") != level))


def test_a_level_without_events(rows, given):
    with pytest.warns(pp.PoissonWarning, match=r"a\[r\]") as caught:
        fit = given(without_events(rows, "r")).poisson.fit("y ~ a + x")
    assert caught[0].filename == __file__
    same(
        fit.tidy().filter(status="ok"),
        rows.filter(pl.col("a") != "r").poisson.fit("y ~ a + x").tidy(),
    )
    assert fit.glance().select("nobs", "rank", "n_separated").row(0) == (
        600,
        4,
        (rows["a"] == "r").sum(),
    )
    with pytest.warns(pp.PoissonWarning, match="no estimate exists"):
        assert fit.predict(pl.DataFrame({"a": "r", "x": 9.0}))["fitted"].item() is None
    low, high = (
        fit.tidy(conf_method="profile", exponentiate=True)
        .filter(status="separated")
        .select("conf_low", "conf_high")
        .row(0)
    )
    assert low == 0 < high < 0.05


def test_an_eventless_reference_suggests_another(rows):
    with pytest.warns(pp.PoissonWarning, match="reference={'a': 'q'}"):
        fit = without_events(rows, "p").poisson.fit("y ~ a")
    assert fit.tidy()["status"].to_list() == ["separated"] * 3
    direct = rows.filter(pl.col("a") != "p").poisson.fit("y ~ a").tidy()[1:, 3:9]
    same(fit.contrast({"a[r]": 1, "a[q]": -1}), direct)


@pytest.mark.parametrize("formula", ["y ~ x + a", "y ~ x | a"])
def test_one_huge_value_on_a_zero_row_is_not_separation(rows, formula):
    data = rows.with_columns(x=-pl.col("x"))
    outlier = data.head(1).with_columns(x=1e9, y=pl.lit(0, pl.Int64))
    same(
        pl.concat([data, outlier]).poisson.fit(formula).tidy(),
        data.poisson.fit(formula).tidy(),
        1e-6,
    )
