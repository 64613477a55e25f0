"""A checked call: the formula, and which columns play which part."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from polars_poisson.core.columns import require_columns
from polars_poisson.core.errors import DataError, FormulaError, UsageError, suggestion
from polars_poisson.core.levels import is_text, label
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.sampling import Sampling
from polars_poisson.data.survey import Survey
from polars_poisson.families import FAMILIES, family_named
from polars_poisson.families.base import Family
from polars_poisson.formula.compiler import Schema, is_date
from polars_poisson.formula.from_polars import as_arithmetic
from polars_poisson.formula.syntax import Node, parse_expression, parse_formula
from polars_poisson.formula.terms import Formula, Part, Variable, read_formula

# In a spec, a measure is a piece of formula wherever it can be, so that it can be saved.
ModelMeasure = Node | pl.Expr
Reference = Mapping[str, Any] | str | None

LARGEST = "largest"
NO_RATE = (
    "A rate needs to know the exposure, and the model has several offsets. Fit it with the time "
    "at risk as exposure=, in place of its offset()."
)


def _for_model(measure: Measure, schema: pl.Schema) -> ModelMeasure:
    if isinstance(measure, str):
        return Node("name", measure)
    # A formula reads a date as years, and Polars does not.
    has_dates = any(schema[name].is_temporal() for name in measure.meta.root_names())
    return measure if has_dates else as_arithmetic(measure, schema) or measure


def cluster_columns(ways: Sequence[str], known: Collection[str] = ()) -> tuple[str, ...]:
    """The columns behind `cluster=`, where `a:b` is a combination unless it is a `known` name."""
    names = ([way] if way in known else map(str.strip, way.split(":")) for way in ways)
    return tuple(dict.fromkeys(name for own in names for name in own))


def formula_columns(formula: str, zero: str | None = None) -> list[str]:
    """The names in a formula, before any data is seen. They may include `.` and `pi`."""
    nodes = [*parse_formula(formula), *([parse_expression(zero)] if zero else [])]
    return list(dict.fromkeys(name.value for node in nodes for name in node.names()))


@dataclass(frozen=True, eq=False)
class Spec:
    """`measures` may hold `exposure`, `weights` and `freq`. A null in `required` drops its row."""

    formula: Formula
    family: Family
    measures: Mapping[str, ModelMeasure] = field(default_factory=dict)
    zero: str | None = None
    required: tuple[str, ...] = ()
    reference: Mapping[str, str] = field(default_factory=dict)
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_table: bool = False
    by: tuple[str, ...] = ()
    left_out: str = ""  # What the files held beside the table.
    penalty: Penalty | None = None
    survey: Survey | None = None
    surveyed: Mapping[str, pl.Expr] = field(default_factory=dict)  # The design's own columns.
    sampling: Sampling | None = None
    mean_weight: float = 1.0  # Of a survey, whose statistics are given for weights that average 1.
    derived: Mapping[str, pl.Expr] = field(default_factory=dict)  # Columns for variables to read.
    types: Schema = field(default_factory=dict)  # Of the formula's columns. Format 1 has none.

    def require_same_time_scale(self, schema: Schema) -> None:
        """A count of days in place of a date, or the reverse, would be scored as years."""
        for node in (v.source for v in self.formula.variables if not v.reads_levels):
            for name in (own.value for own in node.names()):
                dtype, was_date = (
                    schema.get(name, pl.Null()),
                    is_date(self.types.get(name, pl.Null())),
                )
                if dtype.is_numeric() if was_date else is_date(dtype) and node.kind == "name":
                    raise DataError(
                        f"The model was fitted with {'dates' if was_date else 'numbers'} in "
                        f"{name!r}, but it now holds {dtype}. Convert it as it was for the fit."
                    )

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns of clusters, groups, strata and PSUs."""
        return *self.required, *self.by, *(self.survey.keys if self.survey else ())

    @property
    def is_shrunk(self) -> bool:
        return bool(self.formula.parts[0].shrunk)

    @property
    def has_exposure(self) -> bool:
        return "exposure" in self.measures or bool(self.formula.offsets)

    @property
    def has_rate(self) -> bool:
        """A lone offset is the exposure. Of several, only the user knows which is."""
        return "exposure" in self.measures or len(self.formula.offsets) < 2

    def require_rate(self) -> None:
        if not self.has_rate:
            raise UsageError(NO_RATE)

    def check_applies_to_new_rows(self) -> None:
        exposure = self.measures.get("exposure")
        if isinstance(exposure, pl.Expr) and not exposure.meta.is_row_separable():
            raise UsageError(
                "The exposure of a row depends on other rows, so it would mean something else in "
                "new data. Make it a column with with_columns, and fit with that column's name."
            )

    def with_variables(self, variables: Sequence[Variable]) -> "Spec":
        return replace(self, formula=replace(self.formula, variables=tuple(variables)))


def check_zero(family: Family, zero: str | None) -> None:
    if zero is not None and "zero" not in family.parts:
        raise UsageError(
            f"zero= is the formula of the zero part, and needs {families_with_zero()}."
        )


def families_with_zero() -> str:
    return "family=" + " or ".join(
        repr(name) for name, own in FAMILIES.items() if own.has_components
    )


def _check_shrinkage(formula: Formula, family: Family) -> None:
    if not any(part.shrunk for part in formula.parts):
        return
    if not family.takes_shrinkage:
        raise UsageError(
            f"s(), (1 | g) and penalty= are not supported with family={family.name!r}. "
            "Use family='negbin', or write curves with ns()."
        )
    if absorbed := [formula.variables[i].source.text for i in formula.parts[0].absorbed]:
        raise UsageError(
            "s() and (1 | g) cannot join absorbed factors. "
            f"Write (1 | {absorbed[0]}) in place of '| {absorbed[0]}', or curves with ns()."
        )
    if formula.has_random and not (formula.has_smooths or family.has_likelihood):
        raise UsageError(
            f"Random intercepts are fitted by their likelihood, and family={family.name!r} has "
            "none. For overdispersion use family='negbin', or a random intercept for every row."
        )


def make_spec(
    formula: str,
    schema: pl.Schema,
    *,
    family: str = "poisson",
    measures: Mapping[str, Measure | None],
    zero: str | None = None,
    required: tuple[str, ...] = (),
    by: tuple[str, ...] = (),
    reference: Reference = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    is_table: bool = False,
    left_out: str = "",
    penalty: Penalty | None = None,
    survey: Survey | None = None,
) -> Spec:
    kind = family_named(family)
    check_zero(kind, zero)
    if not isinstance(reference, Mapping | None) and reference != LARGEST:
        raise UsageError("reference= is a mapping such as {'sex': 'F'}, or 'largest'.")
    if not isinstance(levels, Mapping | None) or any(
        isinstance(v, str) for v in (levels or {}).values()
    ):
        raise UsageError("levels= is a mapping such as {'size': ['small', 'large']}.")
    given = {role: measure for role, measure in measures.items() if measure is not None}
    required = cluster_columns(required, schema)
    reserved = [*measure_columns(*given.values()), *required, *by]
    if survey:  # The columns of a subset may well be terms too.
        reserved += [*survey.keys, *measure_columns(survey.fpc)]
    require_columns(reserved, schema)
    named = {**(levels or {}), **(reference if isinstance(reference, Mapping) else {})}
    zero = zero or kind.default_zero
    parsed = read_formula(
        formula, schema, zero=zero, factors=schema if is_table else named, reserved=reserved
    )
    parts = list(parsed.parts)
    if kind.has_components and not zero:  # The zero part then has the terms of the counts.
        parts.append(parts[0])
    if "theta" in kind.parts:
        parts.append(Part((), True))
    parsed = replace(parsed, parts=tuple(parts))
    parsed = penalty.applied_to(parsed) if penalty else parsed
    _check_shrinkage(parsed, kind)
    if parsed.parts[0].absorbed and not kind.takes_absorbed:
        others = " + ".join(parsed.variables[i].source.text for i in parsed.parts[0].absorbed)
        fix = (
            f"For the zero part, which R's pscl puts there, pass zero={'~ ' + others!r}."
            if kind.has_components
            else "Make them terms, or use family='poisson' with vcov='HC1'."
        )
        raise UsageError(
            f"Absorbed factors (after '|') are not supported with family={family!r}. {fix}"
        )
    coded = [variable for variable in parsed.variables if variable.reads_levels]

    def keys(name: str) -> list[str]:
        found = [v.source.text for v in coded if name in (v.name, v.source.value, v.source.text)]
        if not found:
            hint = suggestion(name, [variable.name for variable in coded])
            raise FormulaError(f"{name!r} is not a factor of the model. {hint}")
        return found

    if isinstance(reference, str):
        first = {variable.source.text: LARGEST for variable in coded}
    else:
        first = {key: label(v) for name, v in (reference or {}).items() for key in keys(name)}
    order = {key: list(map(label, v)) for name, v in (levels or {}).items() for key in keys(name)}
    own = {role: _for_model(measure, schema) for role, measure in given.items()}
    read = measure_columns(*(v.source for v in parsed.variables), *parsed.offsets, *own.values())
    return Spec(
        parsed,
        kind,
        own,
        zero,
        required,
        first,
        order,
        is_table,
        by,
        left_out,
        penalty,
        survey,
        survey.computed(schema) if survey else {},
        types={name: pl.String() if is_text(schema[name]) else schema[name] for name in read},
    )
