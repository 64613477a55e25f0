"""Compare random models of the other families with R. It needs Rscript with pscl and glmmTMB.

python -m tests.against_r.count_models [COUNT] [FIRST_SEED]
"""

import sys
import warnings
from collections import Counter

import numpy as np
import polars as pl

import polars_poisson as pp
from tests.against_r.random_models import answers_of_r, differs

FAMILIES = ["zinb", "hurdle", "hurdle_negbin", "truncated", "truncated_negbin", "negbin"]
TERMS = ["x", "x + a", "x + z + a", "x * a"]
# Beyond this theta, R's own likelihoods lose more digits than the comparison allows.
LARGE_THETA = 1e6


def simulated(rng, family):
    n = int(rng.choice([40, 100, 300, 1500]))
    x, z = rng.normal(size=n), rng.lognormal(0, rng.choice([0.3, 1]), n)
    a, g, t = rng.integers(3, size=n), rng.integers(n // 10, size=n), rng.lognormal(0, 0.5, n)
    eta = rng.choice([-0.5, 0.5, 2, 4]) + 0.4 * x + 0.2 * np.log(z) + rng.normal(0, 0.5, 3)[a]
    theta = rng.choice([0.4, 2, 15, 1e9])
    y = rng.poisson(t * np.exp(eta) * rng.gamma(theta, 1 / theta, n))
    if family != "negbin":
        y *= rng.logistic(size=n) > rng.choice([-9, -2, 0]) + rng.choice([0, 1]) * x
    weights = rng.integers(1, 4, n) if rng.random() < 0.2 else np.ones(n, int)
    labels = {"a": [f"a{k}" for k in a], "g": [f"g{k:03}" for k in g]}
    frame = pl.DataFrame({"y": y, "x": x, "z": z, "t": t, "w": weights, **labels})
    return frame.filter(pl.col("y") > 0) if family.startswith("truncated") else frame


def random_case(seed):
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    formula, zero = f"y ~ {rng.choice(TERMS)}", str(rng.choice(["1", "x", "x + a"]))
    return simulated(rng, family), {"id": seed, "family": family, "formula": formula, "zero": zero}


def fitted(frame, case):
    family = case["family"]
    options = {"zero": f"~ {case['zero']}"} if family.startswith(("zi", "hurdle")) else {}
    formula = case["formula"] + " | g" * (family == "negbin")
    return pp.fit(frame, formula, exposure="t", weights="w", family=family, **options)


def verdict(frame, case, r):
    """How the fit relates to R's. A verdict in capitals is a disagreement."""
    try:
        fit = fitted(frame, case)
    except pp.PoissonError as error:
        is_stated = "failure" in r or "no zeros" in str(error)
        return "refused, as R does or for a stated reason" if is_stated else f"REFUSED: {error}"
    glance, tidy = fit.glance().row(0, named=True), fit.tidy()
    if not glance["converged"]:
        return "DID NOT CONVERGE"
    if "failure" in r or r["log_lik"][0] is None:
        return "only R failed"
    gain = glance["log_lik"] - r["log_lik"][0]
    if gain < -1e-4:
        return "not comparable" if r["theta"][0] > LARGE_THETA else "LOWER LIKELIHOOD"
    if gain > 1e-3:
        return "a higher likelihood than R reaches"
    if glance["message"] or (tidy["status"] != "ok").any():
        return "agrees, at a boundary"
    if differs(fit.predict(frame)["fitted"], r["fitted"], 1e-2):
        return "FITTED"
    errors = tidy.filter(term="x")["std_error"][:1]
    return "STD_ERROR" if differs(errors, r["std_error"], 1e-2) else "agrees"


def main(count=600, first=0):
    warnings.simplefilter("ignore", pp.PoissonWarning)
    cases, verdicts = list(map(random_case, range(first, first + count))), Counter()
    for (frame, case), answer in zip(cases, answers_of_r(__file__, cases), strict=True):
        verdicts[found := verdict(frame, case, answer)] += 1
        if found[0].isupper():
            print(found, frame.height, case)
    for found, times in verdicts.most_common():
        print(f"{times:6} {found}")
    return any(found[0].isupper() for found in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
