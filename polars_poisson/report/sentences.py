"""Plain sentences on what a fit's tables show."""

import polars as pl

from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.summary import dispersion_advice, number

_LEVEL = 0.05
_TESTS = {"lr": "likelihood-ratio", "rao": "score", "wald": "Wald", "f": "F"}


def _joined(names: list[str]) -> str:
    names = [*names[:8], f"{len(names) - 8} more"] if len(names) > 9 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def strongest_effect(estimates: Estimates, ratios: pl.DataFrame) -> list[str]:
    """Only a main effect outside every interaction can be put in one sentence."""
    encoding, part = estimates.encoding, estimates.encoding.parts[0]
    inside = {i for term in part.terms if len(term) > 1 for i in term}
    items = [
        encoding.learnt[term[0]] for term in part.terms if len(term) == 1 and term[0] not in inside
    ]
    columns = [name for variable in encoding.variables for name in variable.columns]
    plain = {
        item.variable.name: item
        for item in items
        if part.intercept
        and item.variable.kind in ("factor", "number")
        and columns.count(item.variable.columns[0]) == 1
    }
    found = [
        (
            "With interactions, the ratio of a main effect holds where the other variable is at "
            "its "
            "reference, or 0."
        )
    ] * bool(inside)
    clear = ratios.filter(pl.col("variable").is_in(list(plain)), pl.col("p_value") < _LEVEL)
    for row in clear.sort(pl.col("statistic").abs()).tail(1).iter_rows(named=True):
        item, ratio = plain[row["variable"]], number(row["estimate"], 3)
        limits = f"95% limits {number(row['conf_low'], 3)} to {number(row['conf_high'], 3)}"
        if item.is_factor:
            effect = (
                f"the rate where {row['variable']} is {row['level']} is {ratio} times that where "
                f"it is {item.labels[0]}"
            )
        else:
            effect = f"each unit of {row['variable']} multiplies the rate by {ratio}"
        found.insert(
            0, f"The clearest effect: {effect} ({limits}), with the other terms held fixed."
        )
    return found


def term_tests(tests: pl.DataFrame) -> list[str]:
    tests, found = tests.drop_nulls("p_value"), []
    if "component" in tests:
        tests = tests.with_columns(term=pl.col("term") + " (" + pl.col("component") + " part)")
    if clear := tests.filter(pl.col("p_value") < _LEVEL)["term"].to_list():
        found.append(
            f"By {_TESTS[tests['test'][0]]} tests at the 5% level, the data show an effect of "
            f"{_joined(clear)}."
        )
    if unclear := tests.filter(pl.col("p_value") >= _LEVEL)["term"].to_list():
        found.append(
            f"The data show no clear effect of {_joined(unclear)}, which does not prove that "
            "there is none."
        )
    return found


def adequacy(estimates: Estimates, goodness: pl.DataFrame | None) -> list[str]:
    dispersion, found = estimates.statistics["dispersion"], []
    if advice := dispersion_advice(estimates):
        found.append(advice)
    elif estimates.spec.family == "quasipoisson" and dispersion == dispersion:
        found.append(f"The errors allow for a dispersion of {dispersion:.2f}.")
    elif dispersion == dispersion:
        found.append(
            f"The dispersion is {dispersion:.2f}. With counts that are not small, it is near 1 "
            "when they vary as the model assumes."
        )
    if goodness is not None:
        if (p_value := goodness["p_value"].drop_nulls().first()) is None:
            found.append(f"No goodness-of-fit test is shown. {goodness['message'][0]}")
        else:
            verdict = "shows lack of fit" if p_value < _LEVEL else "does not reject the model"  # type: ignore[operator]
            found.append(f"The goodness-of-fit test {verdict} (p = {number(p_value, 2)}).")
    return found


def holdout(evaluation: pl.DataFrame) -> list[str]:
    row = evaluation.row(0, named=True)
    text = (
        f"On the held-out rows there were {number(row['observed'])} events where the model "
        f"expected {number(row['expected'])}."
    )
    return [
        text + (f" It explains {row['d2']:.1%} of their deviance." if row["d2"] is not None else "")
    ]
