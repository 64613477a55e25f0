"""The summary that a fit prints, as text and as HTML."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.errors import printable
from polars_poisson.data.first_pass import dropped_text
from polars_poisson.data.measures import measure_name
from polars_poisson.data.spec import Spec
from polars_poisson.inference import shrunk
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.messages import notes, sentences

_MOST_ROWS = 80
_MOST_SCORES = 30


@dataclass(frozen=True)
class Summary:
    """A table, whose first row is its header, between lines of text."""

    above: list[str]
    table: list[list[str]]
    below: list[str]

    def text(self) -> str:
        table = [list(map(printable, row)) for row in self.table]
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        rows = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in table
        )
        parts = map(printable, self.above), rows, map(printable, self.below)
        return "\n\n".join(text for lines in parts if (text := "\n".join(lines)))

    def html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = row(self.table[0], "th") + "".join(row(cells, "td") for cells in self.table[1:])
        above, below = ("<br>".join(map(escape, lines)) for lines in (self.above, self.below))
        return f"<div><p>{above}</p><table>{body}</table><p>{below}</p></div>"


def number(value: Any, digits: int = 4) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, int) or 10**digits <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:#,.{digits}g}".rstrip(".") if value else "0"


def p_value(value: float | None) -> str:
    return "" if value is None else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def cells(frame: pl.DataFrame) -> list[list[str]]:
    """A frame's values as people read them. A null number is blank, and a null label says so."""
    numeric = {name for name, dtype in frame.schema.items() if dtype.is_numeric()}

    def cell(name: str, value: Any) -> str:
        if value is None:
            return "" if name in numeric or name == "message" else "null"
        if not isinstance(value, float):
            return str(value)[:400]
        return (
            p_value(value)
            if name == "p_value"
            else number(int(value) if value.is_integer() and abs(value) < 1e12 else value, 5)
        )

    return [[cell(*pair) for pair in row.items()] for row in frame.iter_rows(named=True)]


def heading(spec: Spec) -> list[str]:
    parts = [f"{role}: {measure_name(measure)}" for role, measure in spec.measures.items()]
    parts += [f"zero part: {spec.zero}"] if spec.zero else []
    return [
        f"{spec.family.title}: {' '.join(spec.formula.text.split())}",
        *(["; ".join(parts)] if parts else []),
        *([f"Left out of the input: {spec.left_out}"] if spec.left_out else []),
    ]


def rows_sentence(estimates: Estimates) -> str:
    found = estimates.statistics
    text = f"{found.nobs:,.0f} rows"
    if found.n_cells < found.nobs and "freq" not in estimates.spec.measures:
        text += f", fitted as {found.n_cells:,.0f} cell{'s' if found.n_cells > 1 else ''}"
    return text + (
        f"; dropped {dropped_text(dict(estimates.dropped))}" if estimates.dropped else ""
    )


def errors_phrase(estimates: Estimates) -> str:
    covariance = estimates.covariance
    on_df = f", with t on {estimates.degrees:,.0f} df" * bool(np.isfinite(estimates.degrees))
    return covariance.description + on_df


def score_lines(estimates: Estimates) -> list[str]:
    lines = []
    for item in estimates.encoding.learnt:
        if item.scores is not None:
            pairs = [f"{k} = {v:g}" for k, v in zip(item.labels, item.scores, strict=True)]
            more = f" and {len(pairs) - _MOST_SCORES:,} more" if len(pairs) > _MOST_SCORES else ""
            lines.append(f"{item.variable.name}: {', '.join(pairs[:_MOST_SCORES])}{more}")
    return lines


def _coefficient_row(row: dict[str, Any]) -> list[str]:
    term = f"zero: {row['term']}" if row.get("component") == "zero" else row["term"]
    if row["status"] != "ok":
        return [term, row["status"], *[""] * 5]
    with np.errstate(over="ignore"):
        ratio, low, high = (
            number(np.exp(row[name] if row[name] is not None else np.nan))
            for name in ("estimate", "conf_low", "conf_high")
        )
    statistic = "" if row["statistic"] is None else f"{row['statistic']:.2f}"
    shown = number(row["estimate"]), number(row["std_error"]), statistic, p_value(row["p_value"])
    return [term, *shown, ratio, f"{low} to {high}" if low else ""]


def shrinkage_lines(estimates: Estimates) -> list[str]:
    encoding, lines = estimates.encoding, []
    if penalty := estimates.spec.penalty:
        row = shrunk.path(estimates).filter("chosen").row(0, named=True)
        how = ", chosen by cross-validation," * (row["cv_deviance"] is not None)
        return [
            f"The {penalty.name} at strength {number(row['strength'])}{how} leaves "
            f"{row['n_nonzero']:,} coefficients. A penalised fit has no errors or p-values."
        ]
    for name, edf, _, _, p in (
        shrunk.smooths(estimates).head(_MOST_ROWS).rows() if encoding.curves else ()
    ):
        lines.append(
            f"Curve {name}: {edf:.2f} effective df" + f", p-value {p_value(p)}" * (p is not None)
        )
    for name, levels, *std_devs in (
        shrunk.variances(estimates, 0.95).rows() if encoding.random else ()
    ):
        own, low, high = (number(value, 3) for value in std_devs)
        limits = f" (95% limits {low} to {high})" * bool(low)
        lines.append(
            f"Random intercept for {name}: {levels:,} levels, standard deviation {own}{limits}"
        )
    return lines


def _fit_lines(estimates: Estimates) -> list[str]:
    found, lines = estimates.reported, []
    if not np.isnan(found.deviance):
        lines.append(
            f"Deviance {found.deviance:,.4f} on {round(found.df_residual, 1):,.12g} df; "
            f"null {found.null_deviance:,.4f} on {found.df_null:,.0f} df"
        )
    labels = {
        "dispersion": "Dispersion (Pearson / df)",
        "log_lik": "log-likelihood",
        "aic": "AIC",
        "bic": "BIC",
    }
    parts = [
        f"{label} {value:,.3f}"
        for name, label in labels.items()
        if not np.isnan(value := getattr(found, name))
    ]
    if np.isfinite(found.theta):
        lines.append(
            f"Theta {number(found.theta)}"
            + f" (standard error {number(found.theta_std_error)})" * bool(found.theta_std_error > 0)
        )
    return [*lines, (text := "; ".join(parts))[:1].upper() + text[1:]]


def more_rows(hidden: int, verb: str) -> list[str]:
    return [f"... and {hidden:,} more: see {verb}()."] if hidden > 0 else []


def of_fit(estimates: Estimates, tidy: pl.DataFrame, advice: str | None) -> Summary:
    encoding, robust = estimates.encoding, estimates.covariance.vcov.is_robust
    above = [
        *heading(estimates.spec),
        rows_sentence(estimates) + (f"; {errors_phrase(estimates)}" * robust),
        *score_lines(estimates),
    ]
    if absorbed := [encoding.learnt[i] for i in encoding.parts[0].absorbed]:
        above.append(
            "Absorbed: "
            + ", ".join(f"{item.variable.name} ({item.size:,} levels)" for item in absorbed)
        )
    statistic = "z" if np.isinf(estimates.degrees) else "t"
    header = ["term", "estimate", "std_error", statistic, "p_value", "exp(estimate)", "95% limits"]
    table = [header, *map(_coefficient_row, tidy.head(_MOST_ROWS).iter_rows(named=True))]
    below = [
        *more_rows(tidy.height - _MOST_ROWS, "tidy"),
        *shrinkage_lines(estimates),
        *_fit_lines(estimates),
        *sentences(notes(estimates)),
    ]
    return Summary(above, table, [*below, advice] if advice else below)


def of_groups(
    spec: Spec, keys: tuple[str, ...], glance: pl.DataFrame, advice: str | None
) -> Summary:
    failed = glance.height - int(glance["converged"].sum())
    above = [
        *heading(spec),
        f"{glance.height:,} groups by {', '.join(keys)}" + f"; {failed:,} failed" * bool(failed),
    ]
    names = ["nobs", "deviance", "df_residual", "dispersion", "aic"]
    table = [[*keys, *names, "message"]]
    for row in glance.head(20).iter_rows(named=True):
        table.append(
            [
                *(str(row[key]) for key in keys),
                *(number(row[name]) for name in names),
                (row["message"] or "")[:60],
            ]
        )
    below = more_rows(glance.height - 20, "glance") or ["The coefficients are in tidy()."]
    return Summary(above, table, [*below, advice] if advice else below)
