"""The names that the examples in docstrings use."""

from pathlib import Path

import polars as pl
import pytest

import polars_poisson as pp


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    valve = pl.read_csv(Path(__file__).parent / "pipelines/data/valve.csv")
    doctest_namespace.update(pl=pl, pp=pp, valve=valve)
