"""Compare random shrunk models with R. It needs Rscript with jsonlite, mgcv, glmmTMB and glmnet.

python -m tests.against_r.shrunk_models [COUNT] [FIRST_SEED]
"""

import re
import sys
import warnings
from collections import Counter

import numpy as np
import polars as pl

import polars_poisson as pp
from polars_poisson.inference.wald import cutoff
from tests.against_r.random_models import answers_of_r, differs

FIXED = ["1", "x", "a", "x + a", "x * a"]
CURVES = ["s(u)", "s(z, k=6)", "s(u, k=5, by=a)", "s(month, k=6, period=12)", "s(few, k=4)"]
RANDOM = ["(1 | g)", "(1 | g) + (1 | h)", "(1 | h/g)", "(1 | id)", "(1 | g) + (1 | id)"]


def simulated(rng, family):
    n = int(rng.choice([60, 150, 400, 1200]))
    x, z, u = rng.normal(size=n), rng.normal(size=n), rng.lognormal(0, rng.choice([0.3, 1]), n)
    columns = {
        "x": x,
        "z": z,
        "u": u,
        "month": rng.integers(1, 13, n),
        "few": rng.integers(5, size=n),
    }
    eta = rng.choice([-1.5, 0, 1, 4]) + 0.3 * x + rng.choice([0, 0.2, 1]) * np.sin(2 * np.log(u))
    eta += rng.choice([0, 0.1, 0.5]) * (np.tanh(z) + np.cos(columns["month"] * np.pi / 6))
    for name, size in {"a": 3, "g": rng.choice([5, 20, n // 3]), "h": rng.choice([4, 25])}.items():
        codes = rng.integers(size, size=n)
        columns[name] = [f"{name}{code:03}" for code in codes]
        eta += rng.normal(0, rng.choice([0, 0.1, 0.5, 1.2]), size)[codes]
    t = rng.uniform(0.3, 2, n)
    noise = rng.gamma(3, 1 / 3, n) if family != "poisson" or rng.random() < 0.2 else 1
    columns |= {"y": rng.poisson(t * np.exp(eta) * noise), "t": t, "fold": np.arange(n) % 4}
    weights = rng.integers(1, 4, n) if rng.random() < 0.2 else np.ones(n, int)
    return pl.DataFrame(columns | {"w": weights, "id": [f"i{k}" for k in range(n)]})


def for_mgcv(formula):
    formula = re.sub(r"s\(([^)]*), period=12\)", r"S(\1, bs='cc')", formula)
    formula = re.sub(r"s\((.*?)\)", r"s(\1, bs='cr')", formula).replace("S(", "s(")
    return re.sub(r"\(1 \| (\w+)\)", r"s(\1, bs='re')", formula)


def our_precisions(fit, frame):
    """In mgcv's order of terms: their logs, and for each curve one whose penalty is 1."""
    estimates = fit.model.estimates
    encoding, shrinkage, curves = estimates.encoding, estimates.solution.shrinkage, []
    for curve in encoding.curves:
        (item,) = (v for v in encoding.learnt if v.variable.name == curve.name.split("[")[0])
        curves.append(
            item.basis(frame[item.variable.source.text].to_numpy())[
                len(curve.roughness[curve.roughness > 0]) - 1
            ].tolist()
        )
    free, logs = estimates.solution.count.free, []
    for curve in encoding.curves:
        logs.append(
            np.log(shrinkage.ridge[np.searchsorted(free, curve.columns[curve.roughness > 0][-1])])
        )
    if encoding.random:
        logs.append(-np.log(shrinkage.levels.noise[-1]))
    theta = float(np.clip(np.nan_to_num(estimates.statistics.theta), 1e-9, 1e7))
    return {"logs": logs, "curves": curves + [[0]] * len(encoding.random), "theta": theta}


def fitted_case(seed):
    rng = np.random.default_rng(seed)
    kind = ["smooth", "random", "penalty"][seed % 3]
    families = {"smooth": ["quasipoisson", "negbin"], "random": ["negbin"], "penalty": []}[kind]
    family = str(rng.choice(["poisson", "poisson", *families]))
    frame, case = simulated(rng, family), {"id": seed, "kind": kind, "family": family}
    options = {"exposure": "t", "weights": "w", "family": family}
    if kind == "penalty":
        case |= {"l1_ratio": rng.choice([1, 1, 0.5, 0]), "strengths": [1, 0.3, 0.1, 0.03, 0.01]}
        options["penalty"] = pp.Penalty(case["strengths"], case["l1_ratio"], "fold")
        terms = ["x + z + a + g + h"]
    elif kind == "random":
        terms = [rng.choice(FIXED), rng.choice(RANDOM)]
    else:
        curves = rng.choice(CURVES, rng.integers(1, 4), replace=False).tolist()
        curves = [own for own in curves if "by=" not in own or "s(u)" not in curves]
        terms = [rng.choice(FIXED[2:]), *curves, *["(1 | h)"] * int(rng.random() < 0.3)]
    formula = "y ~ " + " + ".join(terms)
    fit = pp.fit(frame.lazy() if seed % 2 else frame, formula, **options)
    case["formula"] = (for_mgcv(formula) if kind == "smooth" else formula) + " + offset(log(t))"
    return frame, fit, case | (our_precisions(fit, frame) if kind == "smooth" else {})


def penalty_verdict(frame, fit, case, r):
    path = fit.path()
    chosen = path["chosen"].arg_max()
    tidy, weights = fit.tidy().tail(-1), frame["w"].to_numpy()
    sizes = [np.sqrt(np.cov(frame[x].to_numpy(), aweights=weights, ddof=0)) for x in "xz"]
    b = tidy["estimate"].to_numpy() * np.pad(sizes, (0, tidy.height - 2), constant_values=1)
    cost = case["l1_ratio"] * abs(b).sum() + (1 - case["l1_ratio"]) / 2 * b @ b
    ours = fit.glance()["deviance"][0] / 2 / weights.sum() + path["strength"][chosen] * cost
    if ours > r["criterion"][chosen] * (1 + 1e-9):
        return "WORSE CRITERION"
    if differs(path["cv_deviance"], r["cv"], 1e-3) or differs(
        path["cv_std_error"], r["error"], 1e-2
    ):
        # Among tied solutions, glmnet takes any. They differ for levels that a fold lacks.
        return "the same criterion, but another of its ties" if case["l1_ratio"] == 1 else "CV"
    return "agrees"


def verdict(frame, fit, case, r):
    """How the fit relates to R's. A verdict in capitals is a disagreement."""
    glance = fit.glance().row(0, named=True)
    if not glance["converged"]:
        return "DID NOT CONVERGE"
    if "failure" in r or glance["n_separated"]:
        return "only R failed" if "failure" in r else "separated"
    if case["kind"] == "penalty":
        return penalty_verdict(frame, fit, case, r)
    if case["kind"] == "smooth":
        gain = r["criterion"][0] - r["at_ours"][0]
    else:
        gain = 2 * (glance["log_lik"] - r["log_lik"][0])
    if abs(gain) > 1e-3:
        return "a better criterion than R's" if gain > 0 else "WORSE CRITERION"
    rows = fit.predict(frame, "link", conf_level=0.95)
    errors = (rows["fitted_high"] - rows["fitted"]) / cutoff(0.95, fit.model.estimates.degrees)
    if (abs(rows["fitted"] - np.array(r["link"])) > 0.05 * errors).any():
        return "FITTED"
    is_at_boundary = "boundary" in (glance["message"] or "") or glance["theta"] == np.inf
    if case["kind"] == "random" and (not r["sound"][0] or is_at_boundary):
        return "agrees, at a boundary"
    if case["kind"] == "random" and differs(fit.tidy()["std_error"], r["std_error"], 5e-3):
        return "STD_ERROR"
    return "LIMITS" if differs(errors, r["error"], 2e-2) else "agrees"


def main(count=300, first=0):
    warnings.simplefilter("ignore", pp.PoissonWarning)
    cases = [fitted_case(seed) for seed in range(first, first + count)]
    answers = answers_of_r(__file__, [(frame, case) for frame, _, case in cases])
    verdicts = Counter()
    for (frame, fit, case), answer in zip(cases, answers, strict=True):
        verdicts[case["kind"], found := verdict(frame, fit, case, answer)] += 1
        if found[0].isupper():
            print(case["id"], found, frame.height, case["family"], fit.formula)
    for (kind, found), times in sorted(verdicts.items()):
        print(f"{times:6} {kind}: {found}")
    return any(found[0].isupper() for _, found in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
