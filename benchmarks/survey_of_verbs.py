"""Time every verb on inputs unlike the benchmarks, to find what grows faster than its job.

python benchmarks/survey_of_verbs.py [ROWS ...]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import numpy as np
import polars as pl

import polars_poisson as pp

MODELS = {
    "strings, nulls": ("y ~ a + b + c + x + z", {}),
    "three-way": ("y ~ a * b * c", {}),
    "factor by number": ("y ~ a * (x + z) + b * ns(x, 3)", {}),
    "rare events": ("rare ~ a * b + c + x", {}),
    "2,000 levels": ("y ~ many + a + x", {}),
    "2,000 levels, rare": ("rare ~ many + x", {}),
    "year squared": ("y ~ year + I(year^2) + a + x", {}),
    "aliased": ("y ~ x + z + I(x + z) + a", {}),
    "negbin": ("y ~ a + b + x", {"family": "negbin"}),
    "zip": ("y ~ a + b + x", {"family": "zip", "zero": "~ x"}),
    "absorbed": ("y ~ x + a | many + c", {"cluster": "many"}),
    "by": ("y ~ x + b", {"by": "many", "vcov": "HC1"}),
}


def awkward(n):
    """String factors, nulls, 50 chunks and 200 unused columns."""
    rng = np.random.default_rng(0)
    sizes = {"a": 8, "b": 4, "c": 10, "many": min(2_000, n // 40)}
    columns = {
        name: pl.Series([f"{name} level {k}" for k in range(size)]).gather(
            rng.integers(size, size=n)
        )
        for name, size in sizes.items()
    }
    x, t = rng.normal(size=n), rng.uniform(0.1, 2, n)
    mean = t * np.exp(0.3 * x) * rng.gamma(2, 0.5, n) * (rng.random(n) > 0.2)
    columns |= {"x": x, "z": rng.normal(size=n), "t": t, "year": rng.integers(1990, 2025, n)}
    frame = pl.DataFrame(
        columns | {"y": rng.poisson(mean), "rare": rng.poisson(mean * max(0.001, 20 / n))}
    )
    frame = frame.with_columns(pl.when(pl.row_index() % 97 > 0).then("x"))
    frame = frame.with_columns(**{f"unused{k}": pl.lit(k, pl.UInt8) for k in range(200)})
    return pl.concat((frame[rows] for rows in np.array_split(np.arange(n), 50)), rechunk=False)


def calls(data):
    for name, (formula, options) in MODELS.items():
        yield name, lambda f=formula, o=options: pp.fit(data, f, exposure="t", **o).tidy()
    fit, smaller = (pp.fit(data, f"y ~ {terms} + x", exposure="t") for terms in ("a * b", "b"))
    yield "augment", lambda: fit.augment().lazy().select(pl.sum("hat")).collect()
    yield (
        "predict with limits",
        lambda: fit.predict(data, conf_level=0.9).lazy().select(pl.sum("fitted")).collect(),
    )
    yield "HC3", partial(fit.with_vcov, "HC3")
    yield "two-way clusters", partial(fit.with_vcov, cluster=["many", "year"])
    yield "type 3", partial(fit.anova, 3)
    yield "nested", partial(pp.anova, smaller, fit)
    yield "profile", partial(smaller.tidy, conf_method="profile")
    yield "adjusted rates", partial(fit.adjusted_rates, "a")
    yield "goodness of fit", fit.goodness_of_fit
    yield "evaluate", partial(fit.evaluate, data)
    yield "rootogram", fit.rootogram
    yield "table", partial(pp.xtab.table, data, "many", "a")
    yield "loglinear", partial(pp.xtab.loglinear, data, "(a + b + c)^2")
    yield (
        "standardize",
        lambda: pp.standardize(data, "y", "t", strata="a", by="many").lazy().collect(),
    )
    yield "describe", lambda: pp.describe(data, "y", by="many").lazy().collect()


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore", pp.PoissonWarning)
    for _, call in calls(awkward(200)):
        call()  # Imports.
    for n in map(int, sys.argv[1:] or (200, 1_000_000, 10_000_000)):
        print(f"{f'{n:,} rows':24}DataFrame       scan")
        with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
            (frame := awkward(n)).write_parquet(file.name)
            for (name, eager), (_, lazy) in zip(
                calls(frame), calls(pl.scan_parquet(file.name)), strict=True
            ):
                print(f"{name:22}{seconds(eager):10.3f}s{seconds(lazy):10.3f}s", flush=True)
            command = [sys.executable, "-m", "polars_poisson", "fit", file.name, "y ~ a + b + x"]
            whole = seconds(partial(subprocess.run, command, check=True, capture_output=True))
            print(f"{'command line':33}{whole:10.3f}s")
