"""Compare random models with R. It needs Rscript with jsonlite, sandwich, MASS and pscl.

python -m tests.against_r.random_models [COUNT] [FIRST_SEED]

Each seed gives an ordinary model, and one on small data with several maxima.
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

import polars_poisson as pp

NUMBERS = [
    "x",
    "z",
    "u",
    "I(x^2)",
    "log(u)",
    "sqrt(u)",
    "I(x * z)",
    "poly(x, 2)",
    "ns(z, 3)",
    "scale(u)",
    "year",
    "I(year^2)",
    "far",
    "twin",
]
FACTORS = ["a", "b", "c", "flag", "factor(m)", "I(x > 0)"]
TEXT_TYPES = [pl.String, pl.Categorical, None]
WHOLE_TYPES = [
    pl.Int16,
    pl.Int32,
    pl.Int64,
    pl.UInt16,
    pl.UInt64,
    pl.Float32,
    pl.Float64,
    pl.Decimal(12, 2),
]


def random_terms(rng, pool):
    def pick(count):
        return [str(name) for name in rng.choice(pool, count, replace=False)]

    shapes = [
        "{} + {}",
        "{} * {}",
        "{}:{}",
        "{} / {}",
        "{} + {} + {}",
        "{} * {} + {}",
        "({} + {} + {})^2",
        "{0} * {1} - {0}",
        "{}",
    ]
    terms = " + ".join(rng.choice(shapes).format(*pick(3)) for _ in range(rng.integers(1, 3)))
    return terms + rng.choice(["", "", "", "", " - 1"])


def random_case(seed):
    """A frame, the arguments of `fit`, and the same model for R."""
    rng = np.random.default_rng(seed)
    family = str(
        rng.choice(["poisson", "quasipoisson", "negbin", "zip"], p=[0.65, 0.17, 0.12, 0.06])
    )
    is_plain = family in ("poisson", "quasipoisson")
    n = int(rng.choice([25, 60, 200, 700, 3000] if is_plain else [400, 1500]))
    x, z, u = rng.normal(size=(3, n))
    if rng.random() < 0.3:
        x, z, u = x.round(), (2 * z).round(), u.round()
    data = {
        "row": np.arange(n),
        "x": x,
        "z": z * 10.0 ** rng.integers(-6, 7),
        "u": np.exp(u),
        "g": rng.integers(12, size=n),
    }
    data |= {
        "year": rng.integers(1990, 2000, n),
        "far": 1e7 + rng.normal(0, 300, n).round(),
        "twin": 2 * x + 1,
    }
    data |= {"flag": rng.random(n) < 0.4, "m": rng.integers(3, size=n) * 5}
    eta, levels = 0.3 * x - 0.2 * z, {}
    for name in "abc":
        size = rng.integers(2, 7)
        codes = rng.choice(size, n, p=rng.dirichlet(np.full(size, 3)))
        levels[name] = [f"{name}{k}" for k in range(size + 1)]
        data[name] = pl.Series(
            levels[name], dtype=rng.choice(TEXT_TYPES) or pl.Enum(levels[name])
        ).gather(codes)
        eta = eta + rng.normal(0, 0.4, size)[codes]
    used = {
        role: rng.random() < share
        for role, share in {"exposure": 0.5, "weights": 0.25, "freq": 0.2}.items()
    }
    time = rng.uniform(0.2, 2, n) if used["exposure"] else np.ones(n)
    data["t"] = time * (10.0 ** rng.integers(-9, 7) if used["exposure"] else 1)
    data["w"] = rng.uniform(0.3, 3, n) * (rng.random(n) > 0.05) if used["weights"] else np.ones(n)
    data["k"] = rng.integers(0, 4, n) if used["freq"] else np.ones(n, int)
    mean = time * np.exp(eta + rng.choice([-2.5, -1, 0, 1, 3, 12] if is_plain else [0.5, 1.5]))
    mean *= {"negbin": rng.gamma(2, 0.5, n), "zip": rng.random(n) > 0.3}.get(family, 1)
    data["y"] = rng.poisson(mean) * (rng.uniform(0.5, 1.5, n) if family == "quasipoisson" else 1)
    frame = pl.DataFrame(data).with_columns(pl.col("year", "m").cast(rng.choice(WHOLE_TYPES)))
    if rng.random() < 0.3:
        frame = frame.with_columns(
            pl.when(pl.lit(pl.Series(rng.random(n) > 0.03))).then(name).alias(name)
            for name in ("y", "x", "a", "u")
        )
    pool = NUMBERS + 2 * FACTORS if family != "zip" else ["x", "log(u)", "a", "b", "flag"]
    formula = f"y ~ {random_terms(rng, pool)}"
    vcov = (
        str(rng.choice(["model", "model", "HC0", "HC1", "HC2", "HC3", "cluster"]))
        if family != "zip"
        else "model"
    )
    options = {
        role: name
        for role, name in {"exposure": "t", "weights": "w", "freq": "k"}.items()
        if used[role]
    }
    options |= {"family": family} | ({"cluster": "g"} if vcov == "cluster" else {"vcov": vcov})
    case = {
        "id": seed,
        "formula": formula + " | 1" * (family == "zip"),
        "family": family,
        "vcov": vcov,
        "levels": levels,
        "classes": {"flag": "logical", **dict.fromkeys("abc", "character")},
        "used": sorted(set(re.findall(r"\w+", formula)) & set(frame.columns)),
    }
    return frame, formula, options, case


def uneven_case(seed):
    """Small data on which the likelihood has several maxima, as `random_case` gives its own."""
    rng = np.random.default_rng(seed)
    family = str(rng.choice(["negbin", "zip"]))
    n = int(rng.choice([8, 15, 30, 80] if family == "negbin" else [30, 80, 300]))
    x = rng.normal(size=n) if rng.random() < 0.4 else rng.lognormal(0, rng.uniform(0.5, 2), n)
    t = rng.lognormal(0, rng.choice([0.2, 1, 2.5]), n)
    t[: rng.integers(3)] *= 10 ** rng.uniform(1, 3)
    group, z = rng.integers(3, size=n), rng.normal(size=n)
    mean = t * np.exp(rng.uniform(-0.5, 2) + rng.normal(0, 0.6) * x / x.std() + 0.3 * group)
    if family == "negbin":
        theta = 10 ** rng.uniform(-0.5, 1.5)
        # Large regions often lie close to the common rate, while small ones scatter.
        is_steady = (t > np.quantile(t, 0.85)) & (rng.random() < 0.5)
        mean *= np.where(is_steady, 1, rng.gamma(theta, 1 / theta, n))
    else:
        mean *= rng.logistic(size=n) > rng.uniform(-2.5, 0.5) + rng.choice([0, 1]) * z
    y = rng.poisson(mean)
    if rng.random() < 0.4:
        x[-1], y[-1] = x.mean() + x.std() * rng.choice([-1, 1]) * 10 ** rng.uniform(1, 3.5), 0
    ones = np.ones(n, int)
    frame = pl.DataFrame(
        {"row": np.arange(n), "y": y, "x": x, "z": z, "t": t, "w": ones, "k": ones}
    )
    frame = frame.with_columns(a=pl.Series(["a0", "a1", "a2"]).gather(group))
    formula = f"y ~ {rng.choice(['1', 'x', 'x', 'x + a', 'x + z'])}"
    zero = str(rng.choice(["1", "1", "z", "x", "a"]))
    options = {"exposure": "t", "family": family} | ({"zero": zero} if family == "zip" else {})
    case = {
        "id": seed,
        "formula": formula + f" | {zero}" * (family == "zip"),
        "family": family,
        "vcov": "model",
        "levels": {"a": ["a0", "a1", "a2"]},
        "classes": {"a": "character"},
        "used": ["y"],
        "likelihood_only": True,
    }
    return frame, formula, options, case


def differs(got, want, tolerance, floor=0.0):
    got, want = np.array(got, float), np.array(want, float)
    return got.shape != want.shape or not np.allclose(
        got, want, rtol=tolerance, atol=floor, equal_nan=True
    )


def verdict(frame, formula, options, r, lazy, likelihood_only):
    """How the fit relates to R's. A verdict in capitals is a disagreement."""
    try:
        fit = pp.fit(frame.lazy() if lazy else frame, formula, **options)
    except pp.PoissonError as error:
        if "error" in r or re.search(
            "distinct values|no events|knots|no terms|no zeros", str(error)
        ):
            return "refused, as R does or for a stated reason"
        return f"REFUSED: {error}"
    tidy, glance = fit.tidy(), fit.glance().row(0, named=True)
    if not glance["converged"]:
        return "DID NOT CONVERGE"
    if "error" in r:
        return "only R failed"
    if options["family"] == "zip" or likelihood_only:
        gain = glance["log_lik"] - r["log_lik"][0]
        return (
            "agrees"
            if abs(gain) < 1e-4
            else "a higher likelihood than R's"
            if gain > 0
            else "LOWER LIKELIHOOD"
        )
    rows = fit.augment().lazy().collect().drop_nulls("fitted")
    if rows.height != len(r["fitted"]):
        return "NULL FITTED VALUES"
    aliased = [value is None for value in r["estimate"]]
    if (tidy["status"] == "aliased").to_list() != aliased:
        # R decides on weighted columns, so vanishing weights make it drop more.
        return "separated, where R's rank is unreliable" if glance["n_separated"] else "ALIASING"
    if min(r["fitted"]) < 3e-16 and not glance["n_separated"]:
        return "means below 2e-16, which R cuts off"
    if options["family"] == "negbin" and abs(glance["aic"] - r["aic"][0]) > 1e-3:
        return "a higher likelihood than R's" if glance["aic"] < r["aic"][0] else "LOWER LIKELIHOOD"
    tolerance = 1e-4 if options["family"] == "negbin" else 1e-6
    scale = np.mean(r["fitted"])
    if differs(rows["fitted"], r["fitted"], 10 * tolerance, 1e-6 * scale):
        return (
            "a lower deviance than R's"
            if glance["deviance"] < r["deviance"][0] - 1e-7
            else "FITTED"
        )
    for name in ("deviance", "null_deviance", "df_residual", "pearson_chi2", "aic"):
        if differs([glance[name]], r[name], tolerance, 1e-6):
            return name.upper()
    if glance["n_separated"]:
        zero, vanishing = (rows["fitted"] == 0).to_numpy(), np.array(r.get("vanishing", []), bool)
        wrong = (zero & (np.array(r["fitted"]) > 1e-6 * scale)).any() or (
            len(vanishing) and (vanishing & ~zero & (rows["fitted"].to_numpy() > 1e-12)).any()
        )
        return "SEPARATION" if wrong else "agrees, with separated rows"
    tidy = tidy.filter(status="ok")
    errors, estimate = (
        np.array(r["std_error"], float),
        np.array(r["estimate"], float)[~np.array(aliased)],
    )
    known = tidy["std_error"].is_not_null().to_numpy() & np.isfinite(errors)
    if (np.abs(tidy["estimate"].to_numpy() - estimate) > tolerance * (np.abs(estimate) + errors))[
        known
    ].any():
        return "ESTIMATE"
    if differs(rows["hat"], r["hat"], 10 * tolerance, 1e-7):
        return "HAT"
    # R forms its sandwich from the raw columns, which loses digits where they are badly scaled.
    fragile = options.get("vcov") != "model" and re.search(r"year|far", formula)
    if (
        not fragile
        and (rows["hat"] < 1 - 1e-6).all()
        and differs(tidy["std_error"].to_numpy()[known], errors[known], 10 * tolerance)
    ):
        return "STD_ERROR"
    return "agrees"


def answers_of_r(script, cases):
    """From the R script beside this one, for pairs of a frame and its case."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for frame, case in cases:
            frame.write_csv(folder / f"{case['id']}.csv")
        (folder / "cases.json").write_text(json.dumps([case for _, case in cases]))
        subprocess.run(["Rscript", Path(script).with_suffix(".R"), folder], check=True)
        return json.loads((folder / "answers.json").read_text())


def main(count=2_000, first=0):
    warnings.simplefilter("ignore", pp.PoissonWarning)
    seeds = range(first, first + count)
    cases = [*map(random_case, seeds), *(uneven_case(10**6 + seed) for seed in seeds)]
    answers = answers_of_r(__file__, [(frame, case) for frame, _, _, case in cases])
    verdicts = Counter()
    for (frame, formula, options, case), answer in zip(cases, answers, strict=True):
        found = verdict(frame, formula, options, answer, case["id"] % 2, "likelihood_only" in case)
        verdicts[found] += 1
        if found[0].isupper():
            print(case["id"], found, frame.height, formula, options)
    for found, times in verdicts.most_common():
        print(f"{times:6} {found}")
    return any(found[0].isupper() for found in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
