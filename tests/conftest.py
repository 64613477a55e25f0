from itertools import count

import polars as pl
import pytest

from tests.helpers import simulate


@pytest.fixture(scope="session")
def rows():
    return simulate()


@pytest.fixture
def scan(tmp_path):
    """Turns a DataFrame into a scan of a Parquet file."""
    names = count()

    def write(frame):
        frame.write_parquet(path := tmp_path / f"scan{next(names)}.parquet")
        return pl.scan_parquet(path)

    return write


@pytest.fixture(params=["DataFrame", "LazyFrame"])
def given(request, scan):
    """Hands a DataFrame over as it is, and again as a scan."""
    return scan if request.param == "LazyFrame" else lambda frame: frame
