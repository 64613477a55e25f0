"""`Survey`: how a sample was drawn, as the user describes it."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from polars_poisson.core.columns import Names, as_names, column, require_columns
from polars_poisson.core.errors import DataError, PoissonError, UsageError, check_choice
from polars_poisson.data import rules
from polars_poisson.data.measures import (
    Measure,
    computed_type,
    measure_columns,
    measure_expr,
    measure_name,
)
from polars_poisson.data.sql import parse_sql
from polars_poisson.formula.compiler import require_numbers

# The names under which a pass holds these parts of a design.
WEIGHT, FPC, SUBSET = "<survey weight>", "<fpc>", "<in subset>"
_KNOWN = rules.Rule(
    "not null",
    rules.NOT_NULL.broken,
    "A design covers every sampled row. To leave rows out, use Survey(subset=).",
)


@dataclass(frozen=True, eq=False)
class Survey:
    """A sampling design, as R's `svydesign(nest=TRUE)`.

    Parameters
    ----------
    weights
        How many members of the population each row stands for.
    strata, psu
        The columns that name each row's stratum and primary sampling unit. PSUs nest in strata.
        Without `psu`, each row is one.
    fpc
        The number of PSUs that the row's stratum has in the population.
    subset
        The subpopulation, as an expression or a condition in SQL. Other rows still count their
        PSUs, so use this and not `filter`.
    lonely
        For a stratum with one PSU: `"adjust"` measures it against the overall mean, and
        `"certainty"` gives it no variance.

    Examples
    --------
    >>> people = pl.DataFrame({"visits": [0, 2, 1, 5], "w": [10, 30, 20, 20]})
    >>> people.poisson.describe("visits", survey=pp.Survey("w"))["mean"].item()
    2.25
    """

    weights: Measure
    strata: Names = None
    psu: Names = None
    fpc: Measure | None = None
    subset: pl.Expr | str | None = None
    lonely: Literal["raise", "adjust", "certainty"] = "raise"

    def __post_init__(self) -> None:
        check_choice("lonely", self.lonely, ("raise", "adjust", "certainty"))
        if self.weights is None:
            raise UsageError("A Survey needs weights. For equal ones, pass pl.lit(1).")
        if not isinstance(self.subset, pl.Expr | str | None):
            raise UsageError("subset= is a condition, such as pl.col('age') >= 65.")
        try:
            self.columns()
        except PoissonError as error:
            raise UsageError(f"In the survey's subset: {error}") from None

    @property
    def keys(self) -> tuple[str, ...]:
        """The strata, and then the PSUs."""
        return tuple(dict.fromkeys([*as_names(self.strata), *as_names(self.psu)]))

    @property
    def description(self) -> str:
        named = {"strata": as_names(self.strata), "PSUs": as_names(self.psu)}
        named |= {"fpc": () if self.fpc is None else (measure_name(self.fpc),)}
        parts = [f"{role} {':'.join(names)}" for role, names in named.items() if names]
        if (subset := self.subset) is not None:
            parts.append(
                f"subset {subset if isinstance(subset, str) else f'by {measure_name(subset)}'}"
            )
        return "; ".join(parts)

    def columns(self) -> list[str]:
        subset = parse_sql(self.subset).expr if isinstance(self.subset, str) else self.subset
        return [*self.keys, *measure_columns(self.weights, self.fpc, subset)]

    def computed(self, schema: pl.Schema) -> dict[str, pl.Expr]:
        require_columns(self.columns(), schema)
        computed = {}
        for name, measure in {WEIGHT: self.weights, FPC: self.fpc}.items():
            if measure is not None:
                require_numbers(measure_name(measure), computed_type(measure_expr(measure), schema))
                computed[name] = measure_expr(measure).cast(pl.Float64)
        if isinstance(subset := self.subset, str):  # In SQL, a condition on NaN is false.
            (sql := parse_sql(subset)).dtype(schema)  # Refuses columns of a wrong type.
            numbers = (column(name).is_nan() for name in sql.columns if schema[name].is_float())
            subset = pl.when(pl.any_horizontal(False, *numbers)).then(None).otherwise(sql.expr)
        if subset is not None:
            if (dtype := computed_type(subset, schema)) != pl.Boolean:
                raise DataError(
                    f"subset= must be true or false for each row, but it gives {dtype}."
                )
            computed[SUBSET] = subset.fill_null(False)
        return computed

    def requirements(
        self, computed: dict[str, pl.Expr], schema: pl.Schema
    ) -> list[rules.Requirement]:
        required = []
        for name, measure in {WEIGHT: self.weights, FPC: self.fpc}.items():
            if measure is not None:
                limits = _KNOWN, *rules.AMOUNT
                required += rules.requirements(
                    measure_name(measure), computed[name], pl.Float64(), limits
                )
        for key in self.keys:
            required += rules.requirements(key, column(key), schema[key], (_KNOWN, rules.FINITE))
        return required


def check_survey(survey: object, **others: object) -> None:
    """Refuse the options that a design takes the place of."""
    if not isinstance(survey, Survey | None):
        raise UsageError(f"survey= takes a pp.Survey(...), not {survey!r:.80}.")
    if survey and (given := [name for name, value in others.items() if value is not None]):
        raise UsageError(
            f"survey= cannot join {given[0]}=: the design holds the weights and the clusters, "
            "and decides the errors."
        )
