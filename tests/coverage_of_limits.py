"""How often 95% limits hold the truth. Too slow for the test suite.

python -m tests.coverage_of_limits
"""

import sys

import numpy as np

import polars_poisson as pp
from tests.helpers import simulate

RUNS, TRUE_SLOPE = 2_000, 0.25
WAYS = {
    "Poisson data, Wald": ("y", {}, {}),
    "Poisson data, profile": ("y", {}, {"conf_method": "profile"}),
    "overdispersed, HC3": ("wide", {"vcov": "HC3"}, {}),
    "overdispersed, negbin": ("wide", {"family": "negbin"}, {}),
    "overdispersed, model errors (should fail)": ("wide", {}, {}),
}


def covers(seed, response, fitting, tidying):
    fit = pp.fit(simulate(seed, 1_000), f"{response} ~ a + b + x", exposure="t", **fitting)
    low, high = fit.tidy(**tidying).select("conf_low", "conf_high").row(-1)
    return low < TRUE_SLOPE < high


if __name__ == "__main__":
    margin, as_expected = 3 * np.sqrt(0.95 * 0.05 / RUNS), []
    for name, way in WAYS.items():
        share = np.mean([covers(seed, *way) for seed in range(RUNS)])
        print(f"{share:.1%} {name}")
        as_expected.append((abs(share - 0.95) < margin) != ("should fail" in name))
    sys.exit(not all(as_expected))
