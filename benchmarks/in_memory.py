"""Benchmarks on DataFrames. Each takes the options of `workloads.make` and yields results."""

import os
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import peers
import polars as pl
import workloads
from measure import Result, against, count_passes, median_time, peak_megabytes

import polars_poisson as pp
from polars_poisson.families import FAMILIES


def fit(work, data=None, **options):
    """What is timed: the fit, with validation, and its two tables."""
    options = {"exposure": work.exposure, "by": work.by, "cluster": work.cluster} | options
    model = pp.fit(work.data if data is None else data, work.formula, **options)
    model.tidy(), model.glance()
    return model


def race(name, work, *rivals, rows=slice(None), values=None, tolerance=1e-4, **options):
    """Against the fastest rival. Each rival's estimates, or `values`, must agree with ours."""
    fit(replace(work, data=work.data.head(20_000)), **options)  # Imports.
    call = partial(fit, work, **options)
    megabytes, (seconds, model) = peak_megabytes(call), median_time(call)
    times, own = [], values(model) if values else model.tidy()["estimate"][rows]
    for rival in rivals:
        peer, peer_seconds, estimates = rival(work)
        np.testing.assert_allclose(own, estimates, atol=tolerance, err_msg=peer)
        times.append((peer_seconds, peer))
    return Result(name, seconds, megabytes, min(times)[1], min(times)[0])


def small(**options):
    work = workloads.make("small", **options)
    yield race("small", work, peers.statsmodels_formula, rows=slice(1 + len(work.numerics)))
    yield race("small, numbers only", replace(work, factors=[]), peers.polars_statistics)


def _plain(name, strings, **options):
    work = workloads.make(name, **options)
    if strings:
        work = replace(work, data=work.data.cast(dict.fromkeys(work.factors, pl.String)))
    passes = count_passes(partial(fit, work), work.data.height)
    yield race(name + ", string factors" * strings + passes, work, peers.glum)


def _motor_data(seed, scale, shape):
    """Real policies, which are not part of the project. FRENCH_MOTOR can name their file."""
    data = pl.read_parquet(os.environ.get("FRENCH_MOTOR", "../shared/inputs/french_motor.parquet"))
    numbers = ["bonus", "driver_age", "vehicle_age", "power"]
    common = pl.when(pl.len().over("make") >= 200).then("make").otherwise(pl.lit("other"))
    data = (
        data.drop_nulls(numbers)
        .rename({"claims": "y"})
        .with_columns(make=common.str.to_lowercase().str.replace_all(" ", ""))
    )
    return workloads.Workload(data, ["coverage", "usage", "fuel", "make"], numbers)


def motor(**options):
    yield race("French motor policies", _motor_data(**options), peers.glum)


def _gravity_data(seed, scale, shape):
    """Trade between 70 countries in 8 years, with effects for each end and year, and each pair."""
    rng, countries = np.random.default_rng(seed), int(70 * shape * scale**0.5)
    i, j, year = np.indices((countries, countries, 8)).reshape(3, -1)
    pair, size = i * countries + j, rng.normal(0, 1.2, countries)
    deal = (year >= rng.integers(0, 30, countries**2)[pair]) * 1.0
    eta = 3 + size[i] + size[j] + rng.normal(0, 1, countries**2)[pair] + 0.3 * deal
    eta += rng.normal(0, 0.2, (countries, 8))[i, year] + rng.normal(0, 0.2, (countries, 8))[j, year]
    columns = {"deal": deal, "seller": i * 8 + year, "buyer": j * 8 + year, "pair": pair}
    data = pl.DataFrame(columns | {"y": rng.poisson(np.exp(eta) * rng.gamma(4, 1 / 4, len(i)))})
    absorbed = ["seller", "buyer", "pair"]
    return workloads.Workload(
        data.filter(i != j), numerics=["deal"], absorbed=absorbed, cluster="pair"
    )


def gravity(**options):
    yield race("three-way gravity", _gravity_data(**options), peers.fixest)


def groups(**options):
    yield race("groups", workloads.make("groups", **options), peers.polars_statistics)


def group_verbs(seed, scale, shape):
    """Each kind of grouped work, with the plain grouped fit as its peer."""
    rng, groups = np.random.default_rng(seed), int(2_000 * scale)
    n = 200 * groups
    x, a, firm = rng.normal(size=n), rng.integers(0, 3, n), rng.integers(0, 20, n)
    mean = np.exp(0.5 + 0.3 * x + 0.2 * a) * rng.gamma(2, 0.5, n)
    columns = {"g": np.arange(n) % groups, "x": x, "a": a.astype(str), "firm": firm}
    data = pl.DataFrame({**columns, "z": rng.normal(size=n), "y": rng.poisson(mean)})
    plain = partial(pp.fit, data, formula="y ~ a + x + z", by="g")
    fit, empty = (
        plain(),
        pl.when((pl.col("a") != "2") | (pl.col("g") % 2 == 0)).then("y").otherwise(0),
    )
    for name, call in {
        "negbin": partial(plain, family="negbin"),
        "cluster=": partial(plain, cluster="firm"),
        "ns": partial(plain, formula="y ~ a + ns(x, 3) + z"),
        "half separated": partial(pp.fit, data.with_columns(empty), "y ~ a + x + z", by="g"),
        "zip": partial(plain, family="zip"),
        "anova": fit.anova,
        "rate_ratios": partial(fit.rate_ratios, "a"),
        "with_vcov": partial(fit.with_vcov, "HC1"),
    }.items():
        yield against(f"{groups:,} groups, {name}", call, "the plain fit", plain)


def absorbed(**options):
    yield race(
        "absorbed, clustered", workloads.make("absorbed", **options), peers.fereg, peers.fixest
    )


def weakly_connected(seed, scale, shape):
    """Ten years of workers, one in fifty of whom moves each year, mostly to a nearby firm."""
    rng, workers, firms = (
        np.random.default_rng(seed),
        int(100_000 * scale),
        int(5_000 * shape * scale),
    )
    moves = (rng.random((workers, 10)) < 0.02) * np.rint(
        rng.standard_t(2, (workers, 10)) * 3
    ).astype(int)
    firm = ((rng.integers(firms, size=(workers, 1)) + moves.cumsum(axis=1)) % firms).ravel()
    worker, x = np.repeat(np.arange(workers), 10), rng.normal(size=10 * workers)
    y = rng.poisson(
        np.exp(1 + 0.3 * x + rng.normal(0, 0.3, workers)[worker] + rng.normal(0, 0.3, firms)[firm])
    )
    data = pl.DataFrame({"y": y, "x": x, "worker": worker, "firm": firm})
    work = workloads.Workload(data, numerics=["x"], absorbed=["worker", "firm"], cluster="firm")
    yield race("absorbed, weakly connected", work, peers.fereg, peers.fixest)


def smooth(**options):
    work = workloads.make("smooth", **options)

    def links(model):
        return model.predict(work.data.head(peers.CHECKED_ROWS), "link")["fitted"]

    # The peers bin the rows.
    yield race("smooth", work, peers.superglm, peers.bam, peers.gamrs, values=links, tolerance=0.05)


def _random(name, **options):
    work = workloads.make(name, **options)
    slopes = slice(1, 1 + len(work.numerics))
    yield race(name, work, peers.gpboost, peers.glmm, rows=slopes, tolerance=1e-3)


def lasso(**options):
    work, penalty = workloads.make("lasso", **options), pp.Penalty(folds="fold")
    strengths = fit(work, penalty=penalty).path()["strength"].head(50).to_list()
    yield race(
        "lasso, 50 strengths and 5 folds",
        work,
        partial(peers.glmnet, strengths=strengths),
        values=lambda model: model.path()["cv_deviance"],
        penalty=replace(penalty, strength=strengths),
    )


def survey(**options):
    work = workloads.make("survey", **options)
    yield race(
        "survey",
        work,
        peers.svy,
        peers.r_survey,
        values=lambda model: model.tidy()["std_error"][1 : 1 + len(work.numerics)],
        tolerance=1e-6,
        survey=pp.Survey("w", "stratum", "psu"),
    )


def _of_family(family, name, rows, seed, shape):
    """A workload with so many rows, whose counts follow the family."""
    work = workloads.make(name, seed=seed, scale=rows / 1e6, shape=shape)
    rng, mean = (
        np.random.default_rng(seed),
        3 * fit(work).predict(work.data)["fitted"].fill_null(0).to_numpy(),
    )
    if "nb" in family or "negbin" in family:
        mean *= rng.gamma(2, 0.5, len(mean))
    y = rng.poisson(mean)
    if family.startswith("truncated"):
        y = np.maximum(y, 1 + rng.poisson(mean / 2))
    elif family != "negbin":
        y *= rng.random(len(y)) > 0.3
    return replace(work, data=work.data.with_columns(y=y))


def _family(family, name, seed, scale, shape):
    """On 50,000 rows, so that the peers finish. Then 20 times as many, beside those."""
    few, many = (_of_family(family, name, n * scale, seed, shape) for n in (50_000, 1_000_000))
    rivals = [partial(peer, family=family) for peer in (peers.r_counts, peers.statsmodels_counts)]
    if few.exposure and family.startswith(("hurdle", "truncated")):
        rivals.pop()  # With an exposure, statsmodels' truncated estimates are not R's.
    slopes, title = slice(1, 1 + len(few.numerics)), f"{family}, {name}"
    yield race(title, few, *rivals, rows=slopes, tolerance=1e-3, family=family)
    calls = [partial(fit, work, family=family) for work in (many, few)]
    yield against(f"{title}, 20 times the rows", calls[0], "the fewer rows", calls[1])


def absorbed_negbin(seed, scale, shape):
    work = _of_family("negbin", "absorbed", 1e6 * scale, seed, shape)
    yield race("absorbed negbin", work, partial(peers.fixest, function="fenegbin"), family="negbin")


def count_limits(seed, scale, shape):
    for family in ("poisson", "negbin", "zinb"):
        work = _of_family(family, "mixed", 1e6 * scale, seed, shape)
        predict = partial(fit(work, family=family).predict, work.data)
        limits = partial(predict, conf_level=0.95, interval="count")
        yield against(f"limits for counts, {family}", limits, "predict", predict)


def inference(**options):
    work = workloads.make("cells", **options)
    model, own = fit(work), partial(fit, work)
    yield against("cells: HC3 errors", lambda: model.with_vcov("HC3"), "the fit", own)
    yield against("cells: type 2 tests", model.anova, "the fit", own)
    work = workloads.make("mixed", **options)
    model = fit(
        work,
        work.data.with_columns(
            id=np.random.default_rng(0).integers(100_000, size=work.data.height)
        ),
    )
    yield against(
        "mixed: 100,000 clusters",
        lambda: model.with_vcov(cluster="id"),
        "the fit",
        partial(fit, work),
    )


def effects(**options):
    work = workloads.make("mixed", **options)
    for terms in ("ns(x0, 4)", "ns(x0, 4) * f0", "x0 * x1"):
        own = replace(work, numerics=[terms, *work.numerics[2:]])
        curve = partial(fit(own).adjusted_rates, "x0")
        yield against(f"a 100-point curve of {terms}", curve, "the fit", partial(fit, own))
    rng, levels = np.random.default_rng(0), work.data.head(100_000)
    for count, verb, name in (
        (1_000, lambda model: model.rate_ratios("g", pairs="all"), "all pairs"),
        (200, lambda model: model.tidy(conf_method="profile"), "profile limits"),
    ):
        data = levels.with_columns(g=rng.integers(count, size=levels.height).astype(str))
        own = replace(work, data=data, factors=["g"])
        yield against(
            f"{name} of {count:,} levels", partial(verb, fit(own)), "the fit", partial(fit, own)
        )


def spline(**options):
    work = workloads.make("dense", **options)
    curved, plain = replace(work, numerics=["ns(x0, 5)"]), replace(work, numerics=work.numerics[:5])
    yield against("ns(x, 5)", partial(fit, curved), "5 plain columns", partial(fit, plain))


def report(seed, scale, shape):
    for name, times in (("cells", 2), ("mixed", 10)):
        work = workloads.make(name, seed=seed, scale=times * scale, shape=shape)
        with tempfile.NamedTemporaryFile(suffix=".html") as file:
            model = fit(work)
            size = model.report(file.name).stat().st_size / 1e6
            title = f"report on {work.data.height:,} rows of {name} ({size:.2f} MB)"
            yield against(title, partial(model.report, file.name), "the fit", partial(fit, work))


def person_time(seed, scale, shape):
    rng, n = np.random.default_rng(seed), int(5_000_000 * scale)
    entry = rng.uniform(1990, 2010, n)
    people = pl.DataFrame(
        {
            "birth": entry - rng.uniform(20, 70, n),
            "entry": entry,
            "exit": entry + rng.uniform(0, 20, n),
            "died": rng.random(n) < 0.2,
        }
    )
    breaks = {"age": range(25, 90, 5), "period": range(1995, 2030, 5)}
    call = partial(
        pp.xtab.person_time, people, "entry", "exit", "died", breaks=breaks, origin={"age": "birth"}
    )
    megabytes, (seconds, cells) = peak_megabytes(call), median_time(call)
    scales = (
        "tcut(entry, c(0, seq(1995, 2025, 5), 9999)) + tcut(entry - birth, c(0, seq(25, 85, 5), "
        "999))"
    )
    pyears = f"{{library(survival); pyears(Surv(exit - entry, died) ~ {scales}, d, scale = 1)}}"
    peer, peer_seconds, times = peers.r(
        "pyears", people, pyears, "m$pyears[m$pyears > 0]", repeats=3
    )
    np.testing.assert_allclose(cells["time"], times, rtol=1e-8)
    yield Result(f"person_time, {n:,} people", seconds, megabytes, peer, peer_seconds)


CASES = {
    "small": small,
    **{name: partial(_plain, name, False) for name in ("cells", "mixed", "dense")},
    **{f"{name}-strings": partial(_plain, name, True) for name in ("cells", "mixed")},
    "groups": groups,
    "group-verbs": group_verbs,
    "absorbed": absorbed,
    "weakly-connected": weakly_connected,
    "gravity": gravity,
    "motor": motor,
    **{
        f"{f}-{name}": partial(_family, f, name)
        for f in list(FAMILIES)[2:]
        for name in ("mixed", "dense")
    },
    "absorbed-negbin": absorbed_negbin,
    "count-limits": count_limits,
    "smooth": smooth,
    **{name: partial(_random, name) for name in ("random", "crossed")},
    "lasso": lasso,
    "survey": survey,
    "inference": inference,
    "effects": effects,
    "spline": spline,
    "report": report,
    "person-time": person_time,
}
