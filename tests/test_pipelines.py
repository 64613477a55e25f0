"""The published figures, to the digits that were published."""

import runpy
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import FIXTURES, REFERENCE, ROOT, needs_reference


def script(name):
    return runpy.run_path(str(ROOT / f"pipelines/{name}.py"))


def check(values, published):
    figures = published.split()
    assert [
        f"{value:.{len(figure.partition('.')[2])}f}"
        for value, figure in zip(values, figures, strict=True)
    ] == figures


def glanced(fit, *names):
    return fit.glance().select(names).row(0)


def test_valve():
    own = script("valve")
    check(own["saturated"].tidy()["estimate"], "-5.7518 0.4414 -1.8893 1.9902")
    check(glanced(own["saturated"], "deviance", "aic"), "0.0000 21.127")
    check(own["additive"].tidy()["estimate"], "-6.3121 1.2209 -0.3299")
    check(
        glanced(own["additive"], "deviance", "df_residual", "null_deviance", "aic"),
        "3.2225 1 10.8405 22.349",
    )
    check(own["lack_of_fit"]["p_value"][:1], "0.07263213")
    check(own["expected"]["fitted"], "2.284108 2.715892 8.715892 7.284108")
    check(own["expected"]["fitted_rate"], "0.001814224 0.001304463 0.006150947 0.004422652")
    check(own["drop_in_deviance"]["deviance"][:1], "3.7897")
    check(
        own["drop_in_deviance"].select("deviance_change", "df", "p_value").row(1),
        "0.56721 1 0.4514",
    )


def test_seizures():
    own = script("seizures")
    tidy, scaled, curved = (
        own["poisson"].tidy(),
        own["scaled"].tidy(dist="z"),
        own["curved"].tidy(dist="z"),
    )
    check(tidy["estimate"], "0.5050 0.2693 0.0221 0.0140")
    check(
        glanced(own["poisson"], "deviance", "pearson_chi2", "df_residual", "log_lik_kernel"),
        "147.0210 136.6080 54 392.6703",
    )
    check(
        tidy.select("conf_low", "conf_high", pl.col("statistic") ** 2).row(1), "0.0470 0.4916 5.64"
    )
    check(own["spread"].select("mean", "std").to_numpy().ravel(), "7.9643 7.6278 4.8333 4.2838")
    check(scaled["std_error"], "0.4195 0.1804 0.0028 0.0137")
    check(
        glanced(own["scaled"], "scaled_deviance", "log_lik_kernel", "scale"),
        "58.1162 155.2193 1.5905",
    )
    check(curved["estimate"], "-3.8873 0.2964 0.0623 0.2623 -0.0004 -0.0041")
    check(
        [scaled["p_value"][1], curved["p_value"][1], *glanced(own["curved"], "scale")],
        "0.1355 0.0538 1.3423",
    )


def test_melanoma():
    own = script("melanoma")
    tests = own["saturated"].anova(type=3)
    check(
        [*tests["statistic"], tests["p_value"][2], *glanced(own["saturated"], "log_lik_kernel")],
        "715.99 108.19 6.21 0.2859 2698.0337",
    )
    check(
        glanced(own["additive"], "deviance", "pearson_chi2", "log_lik_kernel"),
        "6.2149 6.1151 2694.9262",
    )
    check(own["additive"].anova(type=3)["statistic"], "796.74 124.22")
    check(own["additive"].tidy(per=10_000)["estimate"][[0, 3, 6]], "2.3162 -1.0316 -0.8195")
    check(own["rates"].filter(age=">75", region="south")["fitted"].log(), "2.3162")


def test_degrees():
    own = script("degrees")
    check(own["chi_square"].select("statistic", "df", "p_value").row(0), "16.893 4 0.002027")
    check(
        own["side_by_side"][[0, 1, 5], "null":].to_numpy().ravel(),
        "214.4 189.0 80.7 66 214.4 189.0 435.0 471 214.4 239.8 102.3 117",
    )
    check(own["fits"]["both"].tidy()["estimate"], "4.39024 0.23806 1.68518 0.01626 0.94749 0.54626")
    check(
        [
            *glanced(own["fits"]["both"], "deviance", "null_deviance", "aic"),
            own["rao"]["statistic"][1],
        ],
        "17.065 968.245 98.797 16.893",
    )


@needs_reference
def test_television(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", str(REFERENCE / "data/gss2024.parquet"), str(tmp_path)])
    own = script("television")
    check(
        [*own["five"].row(0), *own["moments"].select("mean", "variance").row(0)],
        "0.1321686 0.1423864 3.3 10.9",
    )
    check(own["shapes"]["log_lik"][[0, 2]], "-5589.428 -5603.863")
    poisson = own["fits"]["poisson"]
    check(
        poisson.tidy().select("estimate", "std_error").to_numpy().ravel(),
        "1.16678 0.01815 0.04995 0.02401",
    )
    check(
        [*poisson.rate_ratios("sex")["estimate"], *glanced(poisson, "deviance", "df_residual")],
        "1.051 5468.4 2142",
    )
    check(own["robust"].tidy()["std_error"], "0.032851 0.043608")
    assert own["ranking"].sort("aic")["model"].to_list() == ["negbin", "zip", "poisson"]
    assert len(list(tmp_path.glob("*.png"))) == 5


@needs_reference
def test_television_with_its_design(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(REFERENCE / "extended/data/gss2024_design.parquet")])
    own = script("television")
    assert own["population"].tidy()["std_error"][1] > own["robust"].tidy()["std_error"][1]


def test_the_simulated_examples_recover_their_truth():
    low, high = script("cohort")["ratios"].select("conf_low", "conf_high").row(0)
    assert low < 2 < high
    assert script("claims")["holdout"]["ratio"].item() == pytest.approx(1, abs=0.1)
    deviances = dict(script("pricing")["holdout"].select("model", "mean_deviance").rows())
    assert deviances["random"] < deviances["lasso"] < deviances["curves"]
    low, high = script("hospitals")["unlike"].variances().select("conf_low", "conf_high").row(0)
    assert low < 0.2 < high
    low, high = script("law")["effect"].select("conf_low", "conf_high").row(0)
    assert low < 0.8 < high < 1


JOBS = sorted([*(ROOT / "pipelines").glob("*.toml"), *FIXTURES.glob("jobs_v1/*.toml")])


@pytest.mark.parametrize("job", JOBS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_job_files_run(job, tmp_path_factory, tmp_path):
    """The fixtures are the jobs of release 0.1, which every later release must run unchanged."""
    if job.parent.name == "jobs_v1":
        job = Path(shutil.copy(job, tmp_path_factory.mktemp("job")))
        (job.parent / "data").symlink_to(ROOT / "pipelines/data")
    result = pp.run_job(job, tmp_path)
    assert all(
        fit.formula in (tmp_path / "report.html").read_text() for fit in result.fits.values()
    )
    assert sorted(path for path in tmp_path.iterdir() if path.is_file()) == result.files
