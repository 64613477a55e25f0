import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
REFERENCE = ROOT.parent / "shared/reference"
needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="needs ../shared/reference")


def simulate(seed=0, n=600):
    """Counts `y`, overdispersed `wide` and zero-inflated `holes`, with exposure `t`."""
    rng = np.random.default_rng(seed)
    a, b, x, t = (
        rng.integers(3, size=n),
        rng.integers(2, size=n),
        rng.normal(size=n),
        rng.uniform(0.5, 2, n),
    )
    mean = t * np.exp(0.3 + 0.4 * (a == 1) - 0.3 * b + 0.25 * x)
    return pl.DataFrame(
        {
            "y": rng.poisson(mean),
            "wide": rng.poisson(mean * rng.gamma(2, 0.5, n)),
            "holes": rng.poisson(2 * mean) * (rng.random(n) > 0.3),
            "a": np.array(list("pqr"))[a],
            "b": np.array(list("uv"))[b],
            "x": x,
            "t": t,
            "w": rng.integers(1, 4, n),
            "g": rng.integers(12, size=n),
            "h": rng.integers(7, size=n),
        }
    )


def same(left, right, tolerance=1e-7, ignore=("iterations", "n_cells")):
    left, right = (frame.lazy().drop(ignore, strict=False).collect() for frame in (left, right))
    assert_frame_equal(left, right, rel_tol=tolerance, abs_tol=tolerance / 100)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "polars_poisson", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
