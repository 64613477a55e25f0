import polars as pl
import pytest

import polars_poisson as pp
from tests.report.viewers import LABELS


@pytest.fixture(scope="module")
def marked(rows):
    return rows.with_columns(kind=pl.lit(pl.Series(LABELS)).gather(pl.col("g") % len(LABELS)))


@pytest.fixture(scope="module")
def table(marked):
    fits = {"crude_1": pp.fit(marked, "y ~ kind"), "=2+2": pp.fit(marked, "y ~ kind + x")}
    return pp.model_table(**fits, labels={"kind": "@Kind <i>"})
