"""Models side by side, as a frame of text: a row for each level, and below them the fit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.errors import UsageError, check_conf_level, suggestion
from polars_poisson.data.learning import MAX_COLUMNS
from polars_poisson.formula.compiler import Schema, arguments, is_date
from polars_poisson.formula.terms import Variable
from polars_poisson.inference import shrunk
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.model import Model
from polars_poisson.model.summary import errors_phrase
from polars_poisson.model.tidy import TidyOptions, tidy
from polars_poisson.report.effects import base_term, is_curve

KEYS = ("variable", "level")
FOOTER = ("Rows", "Events", "Family", "Errors", "AIC")
_WORDS = {"reference": "1 (reference)", "aliased": "aliased", "separated": "no estimate"}
# A row's part of the model, its term and its level.
_Key = tuple[str, str, str]


@dataclass(frozen=True)
class Style:
    labels: Mapping[str, str]
    terms: Sequence[str] = ()
    conf_level: float = 0.95
    digits: int = 2

    def __post_init__(self) -> None:
        check_conf_level(self.conf_level)
        if not (isinstance(self.digits, int) and 0 <= self.digits <= 12):
            raise UsageError(f"digits={self.digits!r} must be a whole number from 0 to 12.")
        texts = [*self.labels, *self.labels.values()] if isinstance(self.labels, Mapping) else [0]
        if not all(isinstance(own, str) for own in texts):
            raise UsageError("labels= maps text to text, as in {'trt': 'Arm', 'trt[a]': 'Active'}.")

    def ratio(self, row: Mapping[str, Any]) -> str:
        """With more digits, where the estimate and its limits would else read alike."""
        values = [
            row[name] for name in ("estimate", "conf_low", "conf_high") if row[name] is not None
        ]
        for digits in range(self.digits, self.digits + 5):
            shown = [self._number(value, digits) for value in values]
            if len(set(shown)) == len(shown):
                break
        return f"{shown[0]} ({shown[1]}–{shown[2]})" if len(shown) == 3 else "".join(shown[:1])

    def _number(self, value: float, digits: int) -> str:
        return (
            f"{value:,.{digits}f}"
            if 10.0**-digits <= value < 1e6
            else f"{value:.{max(digits, 2)}g}"
        )


def _other_terms(estimates: Estimates) -> dict[tuple[str, str], str]:
    """Those that have no rate ratios, each in a few words."""
    encoding, found = estimates.encoding, {}
    for k, (name, part) in enumerate(zip(estimates.spec.family.parts, encoding.parts, strict=True)):
        for index, term in enumerate(part.terms):
            if is_curve(encoding, term):
                found[name, encoding.term_name(k, index)] = (
                    f"curve, {np.prod(encoding.shape(k, index))} df"
                )
        for item in (encoding.learnt[i] for i in part.absorbed):
            found[name, item.variable.name] = f"absorbed, {item.size:,} levels"
    if encoding.curves:
        terms = [encoding.term_name(0, curve.term) for curve in encoding.curves]
        sizes = shrunk.smooths(estimates).group_by(pl.Series("name", terms)).agg(pl.sum("edf"))
        found |= {("count", name): f"curve, {edf:.1f} df" for name, edf in sizes.rows()}
    for name, levels, spread, *_ in (
        shrunk.variances(estimates, 0.95).rows() if encoding.random else ()
    ):
        size = "" if spread is None else f", SD {spread:.2f}"
        found["count", f"(1 | {name})"] = f"random, {levels:,} levels{size}"
    return found


def _cells(model: Model, style: Style) -> Iterator[tuple[_Key, str]]:
    encoding, others = model.estimates.encoding, _other_terms(model.estimates)
    table = tidy(model, TidyOptions(style.conf_level, exponentiate=True, include_reference=True))
    rows: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in table.iter_rows(named=True):
        rows.setdefault((row.get("component", "count"), row["variable"]), []).append(row)
    for k, (name, part) in enumerate(zip(model.spec.family.parts, encoding.parts, strict=True)):
        terms = [encoding.term_name(k, index) for index in range(len(part.terms))]
        base = None if k else base_term(encoding)
        for term in terms + [encoding.variables[i].name for i in part.absorbed]:
            if (name, term) in others:
                yield (name, term, ""), others[name, term]
                continue
            for row in rows.get((name, term), ()):
                text = _WORDS.get(row["status"]) or style.ratio(row) + ", rate" * (term == base)
                yield (name, term, row["level"] or ""), text


def _footer(estimates: Estimates) -> list[str]:
    found, spec = estimates.reported, estimates.spec
    events = "" if np.isnan(found.events) else f"{found.events:,.0f}"
    errors = errors_phrase(estimates) if estimates.covariance.vcov.is_robust else "model-based"
    return [
        f"{found.nobs:,.0f}",
        events + " (weighted)" * bool(events and "weights" in spec.measures),
        spec.family.title.removesuffix(" regression"),
        f"none ({spec.penalty.name})" if spec.penalty else errors,
        "" if np.isnan(found.aic) else f"{found.aic:,.1f}",
    ]


def _rows(columns: Sequence[Mapping[_Key, str]], models: Sequence[Model]) -> list[_Key]:
    """Terms as they first appear, each with its levels together and in their own order."""
    levels: dict[tuple[str, str], dict[str, None]] = {}
    for part, term, level in (key for column in columns for key in column):
        levels.setdefault((part, term), {})[level] = None
    places = {
        (item.variable.name, item.labels[code]): place
        for model in reversed(models)
        for item in model.estimates.encoding.factors
        if item.size <= MAX_COLUMNS
        for place, code in enumerate(item.own_order)
    }
    return [
        (part, term, level)
        for part, term in sorted(levels, key=lambda key: key[0] != "count")
        for level in sorted(levels[part, term], key=lambda own: places.get((term, own), np.inf))
    ]


def _term_labels(
    models: Sequence[Model], labels: Mapping[str, str]
) -> dict[str, tuple[str, set[str]]]:
    """For each term its readable name, and the names by which it can be asked for."""
    found = {}
    for encoding, types in ((model.estimates.encoding, model.spec.types) for model in models):
        for k, part in enumerate(encoding.parts):
            named = {encoding.term_name(k, index): own for index, own in enumerate(part.terms)}
            named |= {encoding.variables[i].name: (i,) for i in part.absorbed}
            for name, term in named.items():
                variables = [encoding.variables[i] for i in term]
                readable = " × ".join(_readable(own, labels, types) for own in variables)
                aliases = {
                    name,
                    *(own.name for own in variables),
                    *(c for own in variables for c in own.columns),
                }
                found[name] = labels.get(name, readable), aliases
    return found


def _readable(variable: Variable, labels: Mapping[str, str], types: Schema) -> str:
    """The column's own name or label, where the function around it changes no unit."""
    source = variable.source
    if source.kind == "call" and source.value == "cut":
        source = arguments(source, "x", "breaks")["x"]
    if variable.name in labels or source.kind != "name":
        return labels.get(variable.name, variable.name)
    unit = {"scale": ", per standard deviation", "score": ", per step"}.get(variable.kind, "")
    is_trend = variable.kind == "number" and is_date(types.get(source.value, pl.Null()))
    return labels.get(source.value, source.value) + unit + ", per year" * is_trend


def side_by_side(models: Mapping[str, Model], style: Style) -> pl.DataFrame:
    if clash := set(models) & set(KEYS):
        raise UsageError(f"A model cannot be named {min(clash)!r}, as a column of the table is.")
    fits, labels = list(models.values()), style.labels
    columns, terms = [dict(_cells(model, style)) for model in fits], _term_labels(fits, labels)
    keys = _rows(columns, fits)
    names = {name for _, aliases in terms.values() for name in aliases}
    levels = {own for _, term, level in keys for own in _level_names(terms[term][1], level)}
    for name in (*style.terms, *labels):
        if name not in names and (name in style.terms or name not in levels):
            raise UsageError(
                f"No model has a term or level {name!r}. {suggestion(name, names | levels)}"
            )
    rows = []
    for key in keys:
        part, (readable, aliases), level = key[0], terms[key[1]], key[2]
        if not style.terms or aliases & set(style.terms):
            shown = next(
                (labels[own] for own in _level_names(aliases, level) if own in labels), level
            )
            readable = readable if part == "count" else f"Odds of a zero: {readable}"
            rows.append([readable, shown, *(column.get(key, "") for column in columns)])
    footers = zip(FOOTER, *(_footer(model.estimates) for model in fits), strict=True)
    rows += [[name, "", *values] for name, *values in footers]
    return pl.DataFrame(rows, dict.fromkeys([*KEYS, *models], pl.String), orient="row")


def _level_names(aliases: set[str], level: str) -> list[str]:
    """`trt[a]`, or just `a` where that is no term's name."""
    return [*(f"{name}[{level}]" for name in sorted(aliases)), *{level} - aliases] if level else []
