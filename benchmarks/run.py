"""Print the benchmark table. Each case runs in a process of its own.

It needs the extra `benchmark`, and Rscript with fixest, glmmTMB, glmnet, MASS, mgcv, nanoparquet,
pscl, survey and survival.
"""

import argparse
import os
import platform
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import in_memory
import on_disk
import psutil

import polars_poisson as pp

CASES = in_memory.CASES | on_disk.CASES
PACKAGES = ["polars", "numpy", "scipy", "glum", "statsmodels", "polars-statistics", "fereg"]
PACKAGES += ["superglm", "gamrs", "gpboost", "glmm", "svy"]


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def machine():
    cpu = Path("/proc/cpuinfo")
    model = (
        cpu.read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        if cpu.exists()
        else platform.processor()
    )
    r = 'cat(R.version.string, "and fixest", format(packageVersion("fixest")))'
    versions = [
        f"Python {platform.python_version()}",
        *(f"{name} {version(name)}" for name in PACKAGES),
    ]
    versions.append(subprocess.check_output(["Rscript", "-e", r], text=True))
    return (
        f"{model}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB. "
        f"{', '.join(versions)}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {' '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument("--shape", type=float, default=1.0, help="stretches levels and columns")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--here", action="store_true", help="print only rows, from this process")
    where.add_argument("--avx2", action="store_true", help="hold OpenBLAS and NumPy to AVX2")
    options = vars(parser.parse_args())
    if options.pop("avx2"):  # They read these as they load, so only new processes heed them.
        os.environ["OPENBLAS_CORETYPE"] = "Haswell"
        os.environ["NPY_DISABLE_CPU_FEATURES"] = "X86_V4 AVX512_ICL AVX512_SPR"
    names, here = options.pop("cases") or CASES, options.pop("here")
    if here:
        warnings.simplefilter("ignore", pp.PoissonWarning)
        for r in (result for name in names for result in CASES[name](**options)):
            cells = (
                r.work,
                duration(r.seconds),
                f"{r.megabytes:,.0f}",
                r.peer,
                duration(r.peer_seconds),
            )
            print(f"| {' | '.join(cells)} | {r.peer_seconds / r.seconds:.3g} |", flush=True)
        return
    print(
        (
            f"{machine()}\n\n| work | time | MB | beside | its time | its time / ours "
            "|\n|---|--:|--:|---|--:|--:|"
        ),
        flush=True,
    )
    for name in names:
        subprocess.run(
            [sys.executable, __file__, name, "--here", *(f"--{k}={v}" for k, v in options.items())],
            check=True,
        )


if __name__ == "__main__":
    main()
