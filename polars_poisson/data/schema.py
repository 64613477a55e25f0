"""The pandera schema of a call."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from polars_poisson.core.arithmetic import with_computed
from polars_poisson.core.columns import require_columns
from polars_poisson.core.errors import PoissonError
from polars_poisson.data import rules
from polars_poisson.data.contract import breach
from polars_poisson.data.dataset import check_events, prepare
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.reader import Reader, needed_columns
from polars_poisson.data.sources import InMemory
from polars_poisson.data.spec import Spec, formula_columns, make_spec
from polars_poisson.families import family_named
from polars_poisson.formula.compiler import holds_numbers, require_numbers
from polars_poisson.formula.syntax import Node, parse_formula

if TYPE_CHECKING:
    import pandera.polars as pa

SpecFor = Callable[[pl.Schema], Spec]
Verdict = Callable[[pl.LazyFrame], pl.LazyFrame | bool]


def _on_rows(verdict: Verdict, data: "pa.PolarsData") -> pl.LazyFrame | bool:
    return verdict(data.lazyframe)


def _check(name: str, verdict: Verdict) -> "pa.Check":
    import pandera.polars as pa

    return pa.Check(partial(_on_rows, verdict), name=name, error=name, ignore_na=False)


def _columns(checks: Mapping[str, Mapping[str, Verdict]]) -> dict[str, "pa.Column"]:
    import pandera.polars as pa

    return {
        name: pa.Column(checks=[_check(*pair) for pair in own.items()], nullable=True)
        for name, own in checks.items()
    }


@lru_cache(maxsize=256)
def _suits(
    names: tuple[str, ...], numeric: tuple[str, ...], types: tuple[pl.DataType | None, ...]
) -> bool:
    import pandera.polars as pa

    def is_numeric(name: str, rows: pl.LazyFrame) -> bool:
        return holds_numbers(rows.collect_schema()[name])

    # By place, because pandera would read a name such as `^x$` as a pattern.
    places = {name: f"c{k}" for k, name in enumerate(names)}
    checks = {
        at: {"numbers": partial(is_numeric, at)} if name in numeric else {}
        for name, at in places.items()
    }
    present = {at: dtype for at, dtype in zip(checks, types, strict=True) if dtype is not None}
    return breach(pa.DataFrameSchema(_columns(checks)), pl.DataFrame(schema=present)) is None


def check_columns(schema: pl.Schema, names: Sequence[str], numeric: Sequence[str]) -> None:
    """Have pandera check names and types. Values are checked as the rows are read."""
    names = tuple(dict.fromkeys([*names, *numeric]))
    if not _suits(names, tuple(numeric), tuple(map(schema.get, names))):
        require_columns(names, schema)
        for name in numeric:
            require_numbers(name, schema[name])


def check_spec(spec: Spec, schema: pl.Schema) -> None:
    amounts = (spec.formula.response, *spec.formula.offsets, *spec.measures.values())
    numeric = [node.value for node in amounts if isinstance(node, Node) and node.kind == "name"]
    check_columns(schema, needed_columns(spec), numeric)


def _rows_that_pass(
    spec_for: SpecFor, name: str, rule: str, rows: pl.LazyFrame
) -> pl.LazyFrame | bool:
    frame = rows.collect()
    try:
        reader = Reader(spec_for(frame.schema), frame.schema)
        columns = reader.model_columns(with_computed(frame, reader.selection.computed))
    except PoissonError:  # `_can_be_fitted` reports it.
        return True
    slots = [slot for slot, column in reader.columns.items() if name in column.origins]
    broken = [r.broken for r in reader.requirements(columns, slots) if r.rule.name == rule]
    breaks = pl.any_horizontal(pl.repeat(False, pl.len()), *broken).fill_null(False)
    dropped = map(pl.lit, reader.reasons_to_drop(columns).values())
    return pl.DataFrame(columns).select(pl.any_horizontal(~breaks, *dropped)).lazy()


def _can_be_fitted(
    spec_for: SpecFor, checks: Mapping[str, Mapping[str, Verdict]], rows: pl.LazyFrame
) -> bool:
    """Read the rows as `fit` does. Its error becomes pandera's, unless a column's check has it."""
    source = InMemory(rows.collect())
    if set(checks) - set(source.schema):
        return True
    try:
        spec = spec_for(source.schema)
        check_events(spec, prepare(source, spec, np.inf)[0].totals)
    except rules.RuleError as error:
        if not all(rule in checks.get(name, ()) for name, rule in error.found.found):
            raise
    return True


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

    It passes just the data that `fit` accepts, with the rows that a fit would drop. On a LazyFrame,
    pandera checks only that the columns exist; `fit` checks the values in its own pass.

    Examples
    --------
    >>> contract = pp.schema("deaths ~ age", exposure="years")
    >>> contract.validate(pl.DataFrame({"deaths": [2], "age": [50], "years": [9.5]})).height
    1
    """
    import pandera.polars as pa

    measures = {"exposure": exposure, "weights": weights, "freq": freq}

    spec_for = partial(make_spec, formula, family=family, measures=measures, zero=zero)
    response = [node.value for node in parse_formula(formula)[0].names()]
    limits = {
        name: [*rules.OFFSET] for name in formula_columns(formula, zero) if name not in (".", "pi")
    }
    for names, own in (
        (response, rules.of_response(family_named(family))),
        (measure_columns(exposure), rules.EXPOSURE),
        (measure_columns(weights), rules.AMOUNT),
        (measure_columns(freq), rules.FREQUENCY),
    ):
        for name in names:
            limits.setdefault(name, []).extend(own)
    checks = {
        name: {rule.name: partial(_rows_that_pass, spec_for, name, rule.name) for rule in own}
        for name, own in limits.items()
    }
    whole = _check("can be fitted", partial(_can_be_fitted, spec_for, checks))
    return pa.DataFrameSchema(_columns(checks), checks=[whole], name=formula)
