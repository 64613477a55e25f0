import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pandera.polars as pa
import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.data.contract import Contract

pytestmark = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
ROWS = 1_200_000  # More than one batch of a scan.


def random_call(rng):
    oddities = [-1.0, 0.0, 0.5, 1e3, np.nan, np.inf, None]
    columns = {name: list(rng.integers(1, 5, 12) * 1.0) for name in "yxtw"}
    columns["y"][0] = 0.0
    for _ in range(rng.integers(3)):
        columns[rng.choice(list(columns))][rng.integers(12)] = oddities[rng.integers(len(oddities))]
    data = pl.DataFrame(columns).with_columns(
        a=pl.Series(rng.choice(list("pq"[: 1 + (rng.random() < 0.9)]), 12))
    )
    changes = [data.drop("x"), data.cast({"t": pl.String}), data.with_columns(y=0), data.clear()]
    formulas = ["y ~ .", "y ~ a + log(x)", "y ~ x + offset(w)", "y ~ nonsense(x)", "I(y - 1) ~ x"]
    options = {
        role: name for role, name in (("exposure", "t"), ("freq", "w")) if rng.random() < 0.5
    }
    options["family"] = str(rng.choice(["poisson", "quasipoisson"]))
    return [*changes, *[data] * 12][rng.integers(16)], str(rng.choice(formulas)), options


def test_the_schema_and_fit_agree():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(150):
        data, formula, options = random_call(rng)
        try:
            verdicts.append(bool(pp.fit(data, formula, **options)))
        except pp.PoissonError:
            verdicts.append(False)
            with pytest.raises((pa.errors.SchemaError, pa.errors.SchemaErrors)):
                pp.schema(formula, **options).validate(data)
        else:
            pp.schema(formula, **options).validate(data)
    assert 30 < sum(verdicts) < 120


class Policy(pa.DataFrameModel):
    id: int = pa.Field(unique=True)
    age: int = pa.Field(ge=18)
    paid: int

    @pa.check("paid")
    def is_even(cls, data):
        return data.lazyframe.select(pl.col(data.key) % 2 == 0)

    @pa.dataframe_check
    def is_in_order(cls, data):
        return data.lazyframe.select(pl.col("id").diff().fill_null(1) >= 0)


def policies(rows=ROWS):
    at = pl.int_range(rows)
    return pl.select(id=at, age=18 + at % 50, paid=at * 2, y=at % 3, k=at % 2)


CALLS = {
    "fit": lambda data, contract: pp.fit(data, "y ~ k", contract=contract).tidy(),
    "by": lambda data, contract: pp.fit(data, "y ~ 1", by="k", contract=contract).tidy(),
    "cells": lambda data, contract: pp.xtab.to_cells(data, "k", contract=contract).lazy().collect(),
}


@pytest.mark.parametrize("form", [pl.DataFrame.clone, pl.DataFrame.lazy])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_contract_counts_every_bad_row(call, form):
    data, ends = policies(), pl.col("id").is_in([3, ROWS - 1])
    assert call(form(data), Policy).equals(call(form(data), None))
    bad = data.with_columns(
        age=pl.when(ends).then(7).otherwise("age"),
        paid=pl.when(id=5).then(None).otherwise(pl.col("paid") + ends),
    )
    with pytest.raises(pp.DataError) as caught:
        call(form(bad), Policy)
    found = {row[:3] for row in caught.value.failures.rows()}
    assert found == {
        ("age", "greater_than_or_equal_to(18)", 2),
        ("paid", "is_even", 2),
        ("paid", "not null", 1),
    }
    with pytest.raises(pp.DataError, match=r"(?s)unique.*is_in_order"):
        call(form(data.with_columns(pl.col("id") % (ROWS - 1))), Policy)


def test_rules_of_single_rows_need_no_pass_of_their_own():
    reads = []
    rows = policies(1_000).lazy().map_batches(lambda batch: reads.append(1) or batch)
    even = pa.Check(lambda data: data.lazyframe.select(pl.col("paid") % 2 == 0))
    pp.fit(
        rows,
        "y ~ k",
        contract=pa.DataFrameSchema({"age": pa.Column(int, pa.Check.ge(18))}, checks=[even]),
    )
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("contract", "error", "match"),
    [
        (pa.DataFrameSchema({"sex": pa.Column(str)}), pp.DataError, "sex"),
        (pa.DataFrameSchema({"age": pa.Column(str)}), pp.DataError, "age"),
        (pa.DataFrameSchema({"age": pa.Column(int)}, strict=True), pp.DataError, "id"),
        (
            pa.DataFrameSchema({"^a.e$": pa.Column(int, pa.Check.lt(20), regex=True)}),
            pp.DataError,
            "less_than",
        ),
        (pa.DataFrameSchema({"paid": pa.Column(pl.Int8, coerce=True)}), pp.DataError, "its type"),
        (pa.DataFrameSchema(drop_invalid_rows=True), pp.UsageError, "would change"),
        ({"age": int}, pp.UsageError, "pandera"),
    ],
)
def test_refusals(contract, error, match, tmp_path):
    policies(100).write_parquet(tmp_path / "p.parquet")
    with pytest.raises(error, match=match):
        pp.fit(tmp_path / "p.parquet", "y ~ k", contract=contract)


@pytest.mark.parametrize(
    "setting", ["PANDERA_USE_NARWHALS_BACKEND=True", "PANDERA_VALIDATION_ENABLED=False"]
)
def test_the_environment_does_not_change_the_verdict(setting):
    script = """
import sys, polars as pl, polars_poisson as pp
data = pl.DataFrame({"y": [1, 2, 9, 9], "x": [1, 2, 3, None]})
pp.fit(data, "y ~ x")
assert "pandera" in sys.modules
import pandera.polars as pa
contract = pa.DataFrameSchema({"y": pa.Column(int, pa.Check.lt(5)), "x": pa.Column(int)})
pp.schema("y ~ x").validate(data)
for verb, argument in ((data.lazy().poisson.fit, "y ~ x"), (data.xtab.to_cells, "y")):
    try:
        verb(argument, contract=contract)
    except pp.DataError as error:
        print(error.failures.rows())
"""
    environment = os.environ | dict([setting.split("=")])
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    expected = "[('y', 'less_than(5)', 2, ['9']), ('x', 'not null', 1, ['null'])]\n"
    assert done.stdout == expected * 2, done.stderr


@pytest.mark.parametrize(
    ("rule", "holds"),
    [(pl.len() <= 150, False), (pl.len() >= 150, True), (pl.col("id").first() == 0, True)],
)
def test_summaries_are_checked_on_the_whole_table(rule, holds):
    contract = pa.DataFrameSchema(checks=[pa.Check(lambda data: data.lazyframe.select(rule))])
    with ThreadPoolExecutor(2) as pool, nullcontext() if holds else pytest.raises(pp.DataError):
        pp.fit(list(policies(200).iter_slices(100)), "y ~ k", contract=contract, executor=pool)


def test_coercion_reaches_rules_on_several_columns():
    data = pl.DataFrame({"y": [1, 2], "id": ["1", "01"]})
    above = pa.Check(lambda rows: rows.lazyframe.select(pl.col("y") >= pl.col("id")))
    columns = {"id": pa.Column(int, coerce=True), "y": pa.Column(int, above)}
    assert pp.fit(data, "y ~ 1", contract=pa.DataFrameSchema(columns)).glance()["nobs"][0] == 2
    with pytest.raises(pp.DataError, match="unique"):
        pp.fit(data, "y ~ 1", contract=pa.DataFrameSchema(columns, unique=["id"]))


@pytest.mark.parametrize(
    "user", [Policy, pp.schema("y ~ k", exposure="age")], ids=["model", "ours"]
)
def test_contracts_pickle_for_workers(user):
    data = policies(20).with_columns(-pl.col("age"))
    assert pickle.loads(pickle.dumps(Contract.of(user, data.schema))).whole_failures(
        data.with_columns(pl.col("id") * 0).lazy()
    )
