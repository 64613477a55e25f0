"""The other tools. Each gets its data in its own form, untimed, and gives seconds and estimates."""

import re
import subprocess
import tempfile
import warnings

import numpy as np
import polars as pl
from measure import median_time

CHECKED_ROWS = 200


def glum(work):
    from glum import GeneralizedLinearRegressor

    columns = work.data.select(work.numerics + work.factors)
    columns = columns.with_columns(
        pl.col(name).cast(str).cast(pl.Enum(columns[name].unique().cast(str).sort()))
        for name in work.factors
    )
    x, y = columns.to_pandas(), work.data["y"].to_numpy()
    offset = np.log(work.data[work.exposure].to_numpy()) if work.exposure else None
    model = GeneralizedLinearRegressor(
        family="poisson", alpha=0, drop_first=True, robust=False, gradient_tol=1e-7
    )
    seconds, _ = median_time(
        lambda: model.fit(x, y, offset=offset, store_covariance_matrix=True), least=2
    )
    return "glum", seconds, np.r_[model.intercept_, model.coef_]


def statsmodels_formula(work):
    import statsmodels.api as sm

    frame = work.data.to_pandas()

    def fit():
        model = sm.GLM.from_formula(work.formula, frame, family=sm.families.Poisson()).fit()
        return model.params, model.conf_int(), model.pvalues, model.aic, model.deviance

    seconds, (estimates, *_) = median_time(fit)
    return "statsmodels", seconds, np.r_[estimates.iloc[0], estimates[work.numerics]]


def statsmodels_counts(work, family):
    import statsmodels.api as sm
    from statsmodels.discrete import truncated_model

    x, y = sm.add_constant(_dummies(work).to_numpy().astype(float)), work.data["y"].to_numpy()
    exposure = work.data[work.exposure].to_numpy() if work.exposure else None
    model, zero_terms = {
        "negbin": (sm.NegativeBinomial, 0),
        "zip": (sm.ZeroInflatedPoisson, 1),
        "zinb": (sm.ZeroInflatedNegativeBinomialP, 1),
        "truncated": (truncated_model.TruncatedLFPoisson, 0),
        "truncated_negbin": (truncated_model.TruncatedLFNegativeBinomialP, 0),
    }[family.replace("hurdle", "truncated")]
    options = {"disp": False, "maxiter": 1_000, "gtol": 1e-7}

    def fit():
        # Its own hurdle takes no exposure and has no logit, so the two parts are fitted in turn.
        rows = y > 0 if "hurdle" in family else slice(None)
        with warnings.catch_warnings(action="ignore"):
            if "hurdle" in family:
                sm.Logit(y == 0, x).fit(disp=False)
            own = None if exposure is None else exposure[rows]
            return model(y[rows], x[rows], exposure=own).fit(**options)

    seconds, fitted = median_time(fit, least=1)
    return "statsmodels", seconds, fitted.params[1 + zero_terms :][: len(work.numerics)]


def polars_statistics(work):
    import polars_statistics as ps

    summary = ps.poisson_summary("y", *work.numerics).alias("fit")
    query = (
        work.data.lazy().group_by(work.by).agg(summary).sort(work.by)
        if work.by
        else work.data.lazy().select(summary)
    )
    seconds, fits = median_time(query.collect)
    return "polars-statistics", seconds, fits["fit"].explode().struct.field("estimate").to_numpy()


def fereg(work):
    import fereg

    frame = work.data.to_pandas()
    with warnings.catch_warnings(action="ignore"):
        seconds, fit = median_time(
            lambda: fereg.fepois(work.formula, frame, vcov={"CRV1": work.cluster})
        )
    return "fereg", seconds, np.asarray(fit.coef())


def r(name, data, call, values, repeats=1, setup=""):
    """Time an R `call` on the data frame `d`; `values` turns its result `m` into numbers."""
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        data.cast({pl.Int64: pl.Int32}).write_parquet(file.name)
        script = f"""
            d <- as.data.frame(nanoparquet::read_parquet("{file.name}"))
            invisible(suppressMessages({{ {setup} }}))
            times <- numeric()
            for (i in 1:{repeats}) times[i] <- system.time(m <- suppressMessages({call}))[[3]]
            cat(format(c(median(times), {values}), digits = 15))
        """
        done = subprocess.run(["Rscript", "-e", script], capture_output=True, text=True, check=True)
    seconds, *numbers = map(float, done.stdout.split())
    return name, seconds, np.array(numbers)


def fixest(work, function="fepois"):
    options = f"cluster = ~{work.cluster}, nthreads = {pl.thread_pool_size()}"
    call = f"fixest::{function}({work.formula}, d, {options})"
    return r("fixest", work.data, call, f"coef(m)[1:{len(work.numerics)}]", repeats=3)


def r_counts(work, family):
    formula = work.formula + (f" + offset(log({work.exposure}))" if work.exposure else "")
    dist = "negbin" if "nb" in family or "negbin" in family else "poisson"
    terms = work.formula.partition("~")[2]
    counts = "truncated_nbinom2" if dist == "negbin" else "truncated_poisson"
    is_sparse = "TRUE" if work.factors else "FALSE"
    call = {
        "negbin": f"MASS::glm.nb({formula}, d)",
        "zip": f"pscl::zeroinfl({formula} | 1, d)",
        "zinb": f"pscl::zeroinfl({formula} | 1, d, dist = 'negbin')",
        "hurdle": f"pscl::hurdle({formula} | {terms}, d, dist = '{dist}')",
        "truncated": f"glmmTMB({formula}, d, {counts}, sparseX = c(cond = {is_sparse}))",
    }[family.removesuffix("_negbin")]
    name = re.match(r"\w+", call)[0]
    estimates = "fixef(m)$cond" if name == "glmmTMB" else "coef(m)"
    slopes = f"{estimates}[1 + 1:{len(work.numerics)}]"
    return r(name, work.data, call, slopes, setup=f"library({name})")


def _dummies(work):
    return work.data.select(work.numerics + work.factors).to_dummies(work.factors, drop_first=True)


def superglm(work):
    from superglm import Categorical, Spline, SuperGLM

    frame = work.data.cast(dict.fromkeys(work.factors, pl.String)).to_pandas()
    features = {name: Spline(kind="cr", k=10, knot_strategy="quantile") for name in work.smooths}
    features |= {name: Categorical(base="first") for name in work.factors}
    model = SuperGLM(family="poisson", selection_penalty=0.0, discrete=True, features=features)
    seconds, _ = median_time(lambda: model.fit_reml(frame, frame["y"].to_numpy()), least=2)
    return "superglm, binned", seconds, np.log(model.predict(frame.head(CHECKED_ROWS)))


def gamrs(work):
    from gamrs import CrTerm, Gam, ParametricTerm

    dummies = _dummies(work).cast(pl.Float64)
    frame = dummies.hstack(work.data.select(work.smooths)).to_pandas()
    terms = [*map(ParametricTerm, dummies.columns), *(CrTerm(x, k=10) for x in work.smooths)]
    model = Gam(terms=terms, family="poisson", method="fREML")
    seconds, _ = median_time(lambda: model.fit(frame, work.data["y"].to_numpy()), least=1)
    return "gamrs", seconds, np.log(model.predict(frame.head(CHECKED_ROWS)))


def bam(work):
    formula = re.sub(r"s\((\w+)\)", r"s(\1, bs = 'cr')", work.formula)
    # Left alone, bam takes its knots from the bins, which is another model.
    setup = (
        f"knots <- lapply(d[c({', '.join(map(repr, work.smooths))})], "
        "function(x) unname(quantile(unique(x), 0:9 / 9)))"
    )
    options = f"knots = knots, discrete = TRUE, nthreads = {pl.thread_pool_size()}"
    call, links = (
        f"mgcv::bam({formula}, poisson, d, {options})",
        f"log(fitted(m)[1:{CHECKED_ROWS}])",
    )
    return r("mgcv's bam, binned", work.data, call, links, setup=setup)


def gpboost(work):
    import gpboost

    x = np.column_stack([np.ones(work.data.height), _dummies(work).to_numpy()])
    y, groups = work.data["y"].to_numpy() * 1.0, work.data.select(work.random).to_numpy()

    def fit():
        model = gpboost.GPModel(group_data=groups, likelihood="poisson")
        return model.fit(y=y, X=x).get_coef(std_err=True)

    seconds, table = median_time(fit, least=1)
    return "gpboost", seconds, np.asarray(table)[0, 1 : 1 + len(work.numerics)]


def glmm(work):
    import glmm

    frame = work.data.cast(dict.fromkeys(work.factors + work.random, pl.String)).to_pandas()
    seconds, fit = median_time(lambda: glmm.fit(frame, work.formula, "poisson"), least=1)
    return "glmm", seconds, np.asarray(fit.beta)[1 : 1 + len(work.numerics)]


def glmnet(work, strengths):
    numbers = " + ".join(f"I(scale({x}) * sqrt(nrow(d) / (nrow(d) - 1)))" for x in work.numerics)
    setup = (
        f"factors <- c({', '.join(map(repr, work.factors))}); library(glmnet); "
        "d[factors] <- lapply(d[factors], factor); "
        f"x <- sparse.model.matrix(~ {numbers} + {' + '.join(work.factors)}, d, "
        "contrasts.arg = lapply(d[factors], contrasts, contrasts = FALSE))[, -1]"
    )
    call = (
        "cv.glmnet(x, d$y, offset = log(d$t), family = 'poisson', standardize = FALSE, "
        f"lambda = c({', '.join(map(repr, strengths))}), foldid = d$fold + 1)"
    )
    return r("cv.glmnet, sparse", work.data, call, "m$cvm", setup=setup)


def svy(work):
    import svy

    design = svy.Design(stratum="stratum", psu="psu", wgt="w")
    terms = [*work.numerics, *map(svy.Cat, work.factors)]
    data = work.data.with_columns(psu=pl.col("stratum") * 4 + pl.col("psu"))
    seconds, fit = median_time(
        lambda: svy.Sample(data, design).glm.fit("y", x=terms, family="poisson"), least=2
    )
    return "svy", seconds, [own.se for own in fit.coefs[1 : 1 + len(work.numerics)]]


def r_survey(work):
    design = "survey::svydesign(~psu, strata = ~stratum, weights = ~w, data = d, nest = TRUE)"
    call = f"survey::svyglm({work.formula}, {design}, family = quasipoisson())"
    return r("R's survey", work.data, call, f"survey::SE(m)[1 + 1:{len(work.numerics)}]")
