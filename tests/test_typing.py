from mypy import api

SCRIPT = """
from typing import assert_type

import polars as pl
import polars_poisson as pp

frame = pl.DataFrame({"y": [1], "g": ["a"]})
fit = pp.fit(frame, "y ~ 1")
fit.augment().write_parquet("rows.parquet")
fit.with_vcov("HC1").predict(frame).write_parquet("rows.parquet")
pp.fit("rows.parquet", "y ~ 1", exposure="t").augment().sink_parquet("rows.parquet")
pp.fit(frame, "y ~ 1", by="g").group("a").augment().write_parquet("rows.parquet")
assert_type(fit.augment(frame.lazy()), pl.LazyFrame)
assert_type(pp.xtab.to_cells(frame, "g"), pl.DataFrame)
assert_type(pp.xtab.to_cells(frame.lazy(), "g", complete=False), pl.LazyFrame)
assert_type(pp.rates(frame, "y", "t"), pl.DataFrame)
assert_type(pp.ppf(0.975, "mean"), pl.Expr)
kept: pp.Fit = fit
fit.augment().sink_parquet("rows.parquet")
"""


def test_a_users_script_is_checked(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    report = api.run([str(script)])[0].splitlines()
    errors = [line for line in report if "error:" in line]
    assert len(errors) == 1, report
    assert '"DataFrame" has no attribute "sink_parquet"' in errors[0]
