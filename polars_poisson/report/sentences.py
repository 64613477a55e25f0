"""Plain sentences on what a fit's tables show."""

import polars as pl

from polars_poisson.inference.estimates import Estimates, Status
from polars_poisson.model.summary import errors_phrase, number

INTERACTIONS = (
    "With interactions, "
    "the ratio of a main effect holds where the other variable is at its reference, or 0."
)
COUNT_PART = "Under a hurdle or truncation, the ratios are those of the counts before it."
_LEVEL = 0.05
_TESTS = {"lr": "likelihood-ratio", "rao": "score", "wald": "Wald", "f": "F"}


def _joined(names: list[str]) -> str:
    names = [*names[:8], f"{len(names) - 8} more"] if len(names) > 9 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def strongest_effect(estimates: Estimates, ratios: pl.DataFrame) -> list[str]:
    """Only a main effect outside every interaction can be put in one sentence."""
    encoding, part = estimates.encoding, estimates.encoding.parts[0]
    inside = {i for term in part.terms if len(term) > 1 for i in term}
    # What is also in a zero part moves the rate by more, or less, than its ratio.
    shared = inside | {i for other in encoding.parts[1:] for term in other.terms for i in term}
    items = [
        encoding.learnt[term[0]] for term in part.terms if len(term) == 1 and term[0] not in shared
    ]
    rate = "rate" if estimates.spec.has_exposure and estimates.spec.has_rate else "mean count"
    columns = [name for variable in encoding.variables for name in variable.columns]
    plain = {
        item.variable.name: item
        for item in items
        if part.intercept
        and estimates.spec.family.is_proportional
        and item.variable.kind in ("factor", "number")
        and all(columns.count(name) == 1 for name in item.variable.columns)
    }
    found = [INTERACTIONS] * bool(inside)
    clear = ratios.filter(pl.col("variable").is_in(list(plain)), pl.col("p_value") < _LEVEL)
    for row in clear.sort(pl.col("statistic").abs()).tail(1).iter_rows(named=True):
        item, ratio = plain[row["variable"]], number(row["estimate"], 3)
        limits = f"95% limits {number(row['conf_low'], 3)} to {number(row['conf_high'], 3)}"
        if item.is_factor:
            effect = (
                f"the {rate} where {row['variable']} is {row['level']} is "
                f"{ratio} times that where it is {item.labels[0]}"
            )
        else:
            effect = f"each unit of {row['variable']} multiplies the {rate} by {ratio}"
        found.insert(
            0, f"The clearest effect: {effect} ({limits}), with the other terms held fixed."
        )
    return found


def intercept(estimates: Estimates, per: float) -> list[str]:
    """Nothing, where the intercept is no rate that anyone would ask for."""
    spec, encoding = estimates.spec, estimates.encoding
    kinds = {encoding.variables[i].kind for term in encoding.parts[0].terms for i in term}
    if not encoding.parts[0].intercept or estimates.status[0] != Status.OK or not spec.has_rate:
        return []
    if not kinds <= {"factor", "number"}:
        return []
    unit = "unit" if spec.has_exposure else "cell" if spec.is_table else "row"
    amount = f"the rate per {unit}" if per == 1 else f"the rate per {per:,g} {unit}s"
    amount += " of exposure" * spec.has_exposure
    where = " at the reference levels" * ("factor" in kinds)
    where += ", with each numeric term at 0" * ("number" in kinds)
    where += ", with the offsets at 0" * bool(spec.formula.offsets and "exposure" in spec.measures)
    among = ", before zeros are added or taken away" * spec.family.modifies_zero
    return [f"The intercept is {amount}{where}{among}."]


def _within_interactions(estimates: Estimates, tests: pl.DataFrame) -> list[bool]:
    """For each tested term, whether another term is also made from all its columns."""
    encoding, within = estimates.encoding, set[tuple[str, str]]()
    for k, (name, part) in enumerate(zip(estimates.spec.family.parts, encoding.parts, strict=True)):
        fixed = (
            [encoding.variables[i] for i in term if i not in encoding.random] for term in part.terms
        )
        columns = [{name for variable in own for name in variable.columns} for own in fixed]
        for index, own in enumerate(columns):
            if sum(own <= other for other in columns) > 1:
                within.add((name, encoding.term_name(k, index)))
    return [(row.get("component", "count"), row["term"]) in within for row in tests.to_dicts()]


def term_tests(estimates: Estimates, tests: pl.DataFrame) -> list[str]:
    """A test of a term inside an interaction is no verdict on its variable."""
    tests, found = tests.with_columns(within=pl.Series(_within_interactions(estimates, tests))), []
    if "component" in tests:
        tests = tests.with_columns(term=pl.col("term") + " (" + pl.col("component") + " part)")
    within = tests.filter("within")["term"].to_list()
    tests = tests.filter(~pl.col("within")).drop_nulls("p_value")
    if clear := tests.filter(pl.col("p_value") < _LEVEL)["term"].to_list():
        found.append(
            f"By {_TESTS[tests['test'][0]]} tests at the 5% level, "
            f"the data show an effect of {_joined(clear)}."
        )
    if unclear := tests.filter(pl.col("p_value") >= _LEVEL)["term"].to_list():
        found.append(
            f"With the other terms in the model, the data show no clear effect of "
            f"{_joined(unclear)}, which does not prove that there is none."
        )
    if within:
        found.append(
            f"The effect of {_joined(within)} is also part of an interaction or a curve, so its "
            "own row below does not say whether it matters."
        )
    return found


def errors(estimates: Estimates) -> list[str]:
    robust = estimates.covariance.vcov.is_robust
    return [f"Tests and limits use {errors_phrase(estimates)}."] * robust


def adequacy(estimates: Estimates, advice: str | None, goodness: pl.DataFrame | None) -> list[str]:
    dispersion, found = estimates.statistics.dispersion, []
    if estimates.covariance.vcov.is_robust:
        return [
            "The errors are robust, so they do not rest on the variance that the family assumes."
        ]
    if advice:
        found.append(advice)
    elif not estimates.spec.family.has_likelihood and dispersion == dispersion:
        found.append(f"The errors allow for a dispersion of {dispersion:.2f}.")
    if goodness is not None:
        if (p_value := goodness["p_value"].drop_nulls().first()) is None:
            found.append(f"No goodness-of-fit test is shown. {goodness['message'][0]}")
        else:
            verdict = "shows lack of fit" if p_value < _LEVEL else "does not reject the model"  # type: ignore[operator]
            found.append(f"The goodness-of-fit test {verdict} (p = {number(p_value, 2)}).")
    return found


def excess(table: pl.DataFrame, conf_level: float) -> str:
    observed = pl.col("observed")
    above, below = table.select(
        above=(observed > pl.col("expected_high")).sum(),
        below=(observed < pl.col("expected_low")).sum(),
    ).row(0)
    return (
        f"Of {table.height:,} totals, {above:,} lie above their {100 * conf_level:g}% limits and "
        f"{below:,} below. Chance alone puts up to {100 * (1 - conf_level):.3g}% outside."
    )


def holdout(evaluation: pl.DataFrame, rows: str) -> list[str]:
    row = evaluation.row(0, named=True)
    text = (
        f"On {rows} there were {number(row['observed'])} events where the model "
        f"expected {number(row['expected'])}."
    )
    if row["d2"] is not None and row["d2"] >= 0:
        text += f" It explains {row['d2']:.1%} of their deviance."
    elif row["d2"] is not None:
        text += " It predicts them worse than their own overall rate would."
    if row["n_dropped"]:
        text += f" That leaves out {row['n_dropped']:,} rows with a null or without a prediction."
    return [text]
