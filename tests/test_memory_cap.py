import os
import subprocess
import sys

from tests.helpers import ROOT


def test_hostile_formulas_and_files_are_refused_within_a_memory_cap():
    """Runs the fuzz tests, and those of size limits, again with 2 GB to allocate."""
    chosen = "random_text or random_edits or show_the_place or past_the_limit or damaged_files"
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))"
    code = f"{cap}; import pytest; raise SystemExit(pytest.main(['-q', 'tests', '-k', {chosen!r}]))"
    threads = {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | threads,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
