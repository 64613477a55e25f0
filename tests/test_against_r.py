"""R's values: the project's own fixtures, and the reference cases on real data."""

import json
import runpy

import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import FIXTURES, REFERENCE, needs_reference

pytestmark = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
OWN = json.loads((FIXTURES / "r_answers.json").read_text())
CHECK, CASES = {}, []
if REFERENCE.exists():
    CHECK = runpy.run_path(str(REFERENCE / "check.py"))
    extended = CHECK["load_cases"](REFERENCE / "extended")
    CASES = CHECK["load_cases"]() + extended


@pytest.mark.parametrize("case", OWN, ids=lambda case: case["call"])
def test_fixture(case, given):
    df = given(pl.read_csv(FIXTURES / "simulated.csv"))
    result = eval(case["call"], {"df": df, "pl": pl, "pp": pp}).lazy().collect()
    for name, expected in case["expect"].items():
        limits = {"rel": case["tolerance"], "abs": case["tolerance"] / 100}
        close = [pytest.approx(v, **limits) if isinstance(v, int | float) else v for v in expected]
        assert result[name].to_list() == close


@needs_reference
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['data']} {case['call']}")
@pytest.mark.parametrize("lazy", [False, True])
def test_reference(case, lazy):
    CHECK["check"](case, lazy=lazy)


def test_evaluate_equals_scikit_learn():
    rows = pl.read_csv(FIXTURES / "simulated.csv")
    scores = rows[:160].poisson.fit("y ~ x + z", weights="w").evaluate(rows[160:])
    expected = json.loads((FIXTURES / "sklearn_scores.json").read_text())
    assert scores.select(*expected).row(0, named=True) == pytest.approx(expected, rel=1e-8)
