"""Which effects a model has to show, and the rows of each one's chart."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import altair as alt
import numpy as np
import polars as pl

from polars_poisson.core.errors import FitError, suggestion
from polars_poisson.core.levels import label
from polars_poisson.formula.bases import NaturalSpline, Smooth
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.inference import margins
from polars_poisson.inference.settings import GRID, Values, factor_named
from polars_poisson.model.model import Model
from polars_poisson.report import effect_charts
from polars_poisson.report.theme import PALETTE


def is_curve(encoding: Encoding, term: Sequence[int]) -> bool:
    """Whether a term has a basis, whose coefficients mean nothing one by one."""
    return any(encoding.variables[i].kind in ("ns", "poly", "s") for i in term)


def base_term(encoding: Encoding) -> str | None:
    """Without an intercept, the term whose coefficients are rates, and no ratios."""
    part = encoding.parts[0]
    for k, (term, codings) in enumerate(zip(part.terms, encoding.codings[0], strict=True)):
        is_full = all(encoding.learnt[i].is_factor for i in term) and set(codings) == {"full"}
        if is_full and not (part.intercept or k in part.shrunk):
            return encoding.term_name(0, k)
    return None


def forest_rows(
    encoding: Encoding, ratios: pl.DataFrame, terms: Sequence[str] = ()
) -> pl.DataFrame:
    """The rows of an exponentiated `tidy` that are rate ratios, and that a log axis can show."""
    part = encoding.parts[0]
    names = [
        encoding.term_name(0, k) for k, own in enumerate(part.terms) if not is_curve(encoding, own)
    ]
    rows = ratios.filter(component="count") if "component" in ratios else ratios
    rows = rows.filter(
        pl.col("variable").is_in(names), pl.col("variable").ne_missing(base_term(encoding))
    )
    if terms:
        rows = pl.concat(_of_term(encoding, rows, name) for name in terms).unique(
            maintain_order=True
        )
    drawable = pl.col("estimate", "conf_low", "conf_high").is_between(1e-100, 1e100).fill_null(True)
    return rows.filter(pl.all_horizontal(drawable), status="ok")


def _of_term(encoding: Encoding, rows: pl.DataFrame, name: str) -> pl.DataFrame:
    """By the name of a term, of a coefficient, or of the column that a main effect is made of."""
    made = [own.name for own in encoding.variables if set(own.columns) == {name}]
    found = rows.filter(pl.col("variable").is_in([name, *made]) | (pl.col("term") == name))
    if found.height:
        return found
    if made or name in (own.name for own in encoding.variables):
        raise FitError(f"{name!r} has no rate ratios of its own. Draw it with plot.rate_ratios.")
    raise FitError(f"The model has no term {name!r}. {suggestion(name, rows['variable'])}")


def rates(model: Model, factor: str, per: float, at: Values | None) -> alt.LayerChart:
    model.rows_for("adjusted_rates")
    table = margins.adjusted_rates(model.estimates, model.dataset, factor, per, 0.95, at)
    x, rows = table[:, 0], table[:, 1:].rename({"rate": "value"})
    title = f"Adjusted rates by {x.name}"
    return effect_charts.of_settings(rows, x, title, effect_charts.rate_axis(per))


def ratios(model: Model, comparison: margins.Comparison) -> alt.LayerChart:
    table = comparison.ratios(model.estimates, model.dataset)
    if table.is_empty():
        raise FitError(f"There is no other value of {comparison.factor!r} to compare.")
    versus, is_within = table["versus"][0], comparison.within is not None
    table = table.rename({table.columns[0]: "<stratum>"} if is_within else {})
    position = factor_named(model.estimates, comparison.factor)
    if position is not None and table["level"].dtype == pl.String:
        table = _with_reference(table, model.estimates.encoding.learnt[position])
    shown = f"{versus:.6g}" if isinstance(versus, float) else label(versus)
    return effect_charts.of_settings(
        table.rename({"estimate": "value"}),
        table["level"].alias(comparison.factor),
        f"Rate ratios by {comparison.factor}, against {shown}",
        effect_charts.RATIO,
        table["<stratum>"].alias(comparison.within) if comparison.within else None,
    )


def _with_reference(table: pl.DataFrame, item: Learnt) -> pl.DataFrame:
    """A row for the level that the others are measured against, in its own place among them."""
    strata = table.columns[: table.columns.index("level")]
    own = table.select(*strata, level="versus", estimate=1.0).unique(maintain_order=True)
    place = pl.col("level").cast(pl.Enum([item.labels[k] for k in item.own_order]))
    firsts = [pl.row_index().min().over(name) for name in strata]
    return pl.concat([table, own], how="diagonal").sort(*firsts, place)


def comparisons(encoding: Encoding, *, has_rows: bool) -> Iterator[margins.Comparison]:
    """One for each column behind the terms, by the levels of a small factor that it meets."""
    terms = [
        term for part in encoding.parts for term in part.terms if term[0] not in encoding.random
    ]
    done: set[str] = set()
    for position in dict.fromkeys(i for term in terms for i in term):
        item = encoding.learnt[position]
        is_level = item.is_factor and len(set(item.variable.columns)) > 1
        name = item.variable.name if is_level else item.variable.columns[0]
        met = (
            encoding.learnt[i] for term in terms if position in term for i in term if i != position
        )
        small = [own.variable.name for own in met if own.is_factor and own.size <= len(PALETTE)]
        comparison = margins.Comparison(name, small[0] if small else None)
        is_bare = item.variable.source.kind == "name"
        if isinstance(item.basis, NaturalSpline | Smooth) and is_bare and not has_rows:
            knots = item.basis.knots
            at, middle = np.linspace(knots[0], knots[-1], GRID).tolist(), float(np.median(knots))
            comparison = replace(comparison, at=at, versus=middle)
        if name not in done:
            yield comparison
        done.add(name)
