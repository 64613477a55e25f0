"""The contract of a fit as a pandera schema, for use earlier in a pipeline."""

from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.errors import PoissonError, check_choice
from polars_poisson.data import rules
from polars_poisson.data.reader import Reader
from polars_poisson.data.spec import FAMILIES, Measure, formula_columns, make_spec, measure_columns
from polars_poisson.formula.syntax import parse_formula

if TYPE_CHECKING:
    import pandera.polars as pa

_USABLE_TYPE = "a usable type"


def schema(
    formula: str,
    *,
    exposure: Measure | None = None,
    weights: Measure | None = None,
    freq: Measure | None = None,
    family: str = "poisson",
    zero: str | None = None,
) -> "pa.DataFrameSchema":
    """The pandera schema of the rules that `fit` enforces for this call.

    Rows that a fit would drop pass. On a LazyFrame, pandera checks only that the columns exist;
    `fit` checks the values in its own pass.

    Examples
    --------
    >>> contract = pp.schema("deaths ~ age", exposure="years")
    >>> contract.validate(pl.DataFrame({"deaths": [2], "age": [50], "years": [9.5]})).height
    1
    """
    import pandera.polars as pa

    check_choice("family", family, FAMILIES)
    measures = {"exposure": exposure, "weights": weights, "freq": freq}

    def passing(name: str, rule: str, rows: pl.LazyFrame) -> pl.LazyFrame:
        frame = rows.collect()
        try:
            spec = make_spec(formula, frame.schema, family=family, measures=measures, zero=zero)
            reader = Reader(spec, frame.schema)
            columns = reader.model_columns(with_computed(frame, reader.selection.computed))
        except PoissonError as error:
            # A missing column is pandera's to report, and a wrong type belongs to one column.
            fine = rule != _USABLE_TYPE or repr(name) not in str(error)
            return rows.select(pl.repeat(fine, pl.len()))
        slots = [slot for slot, column in reader.columns.items() if name in column.origins]
        broken = [r.broken for r in reader.requirements(columns, slots) if r.rule.name == rule]
        breaks = pl.any_horizontal(pl.repeat(False, pl.len()), *broken).fill_null(False)
        dropped = map(pl.lit, reader.reasons_to_drop(columns).values())
        return pl.DataFrame(columns).select(pl.any_horizontal(~breaks, *dropped)).lazy()

    response = [node.value for node in parse_formula(formula)[0].names()]
    limits = {name: [*rules.OFFSET] for name in formula_columns(formula, zero) if name != "."}
    for names, own in (
        (response, rules.AMOUNT if family == "quasipoisson" else rules.COUNT),
        (measure_columns(exposure), rules.EXPOSURE),
        (measure_columns(weights), rules.AMOUNT),
        (measure_columns(freq), rules.FREQUENCY),
    ):
        for name in names:
            limits.setdefault(name, []).extend(own)

    def checked(name: str) -> "pa.Column":
        names = dict.fromkeys([_USABLE_TYPE, *(rule.name for rule in limits[name])])
        return pa.Column(
            checks=[rules.as_check(n, partial(passing, name, n)) for n in names], nullable=True
        )

    return pa.DataFrameSchema({name: checked(name) for name in limits}, name=formula)
