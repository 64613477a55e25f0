"""`contract=`: a user's own pandera schema, split so that it can be checked as the rows go by."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.data.rules import EXAMPLES, Failures
from polars_poisson.data.sources import collect

if TYPE_CHECKING:
    import pandera.polars as pa

UserSchema: TypeAlias = "pa.DataFrameSchema | type[pa.DataFrameModel]"


def breach(schema: "pa.DataFrameSchema", frame: pl.DataFrame) -> "pa.errors.SchemaError | None":
    """Pandera's first objection, even if the environment has switched it off."""
    import pandera.polars as pa
    from pandera.config import ValidationDepth, config_context

    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(frame)
        except pa.errors.SchemaError as error:
            return error
        except pa.errors.SchemaErrors as errors:
            return next(iter(errors.schema_errors))
    return None


class _Clause(NamedTuple):
    """A schema of one rule. `names` are the columns that it reads."""

    subject: str
    rule: str
    names: Sequence[str]
    schema: "pa.DataFrameSchema"
    is_by_row: bool

    def failures(self, frame: pl.DataFrame) -> Failures:
        if (error := breach(self.schema, frame.select(map(column, self.names)))) is None:
            return Failures()
        cases = error.failure_cases
        if not isinstance(cases, pl.DataFrame | pl.LazyFrame):
            return Failures({(self.subject, self.rule): (frame.height, [str(error)[:300]], "")})
        cases = cases.lazy().collect()
        shown = cases[[name for name in self.names if name in cases.columns] or cases.columns[:1]]
        rows = shown.unique(maintain_order=True).head(EXAMPLES).rows()
        examples = [
            " / ".join("null" if value is None else str(value) for value in row) for row in rows
        ]
        return Failures({(self.subject, self.rule): (cases.height, examples, "")})


def _unreadable(_: pl.DataFrame) -> NoReturn:
    raise LookupError("The check looks at the rows to build its query.")


def _is_by_row(check: "pa.Check", key: str, schema: pl.Schema) -> bool:
    """Polars moves a slice ahead of a query just if each row's answer needs only that row."""
    import pandera.polars as pa

    if check.element_wise or (check.statistics and check.name != "unique_values_eq"):
        return True
    rows = pl.LazyFrame(schema=schema).map_batches(
        _unreadable, slice_pushdown=True, streamable=True
    )
    try:
        plan = check._check_fn(pa.PolarsData(rows, key)).slice(1, 1).explain()
        # A summary, such as the number of rows, has an answer even for none.
        answers = check._check_fn(pa.PolarsData(pl.LazyFrame(schema=schema), key)).collect()
    except Exception:  # Whatever else it is, it is right on the whole column.
        return False
    is_moved = plan.count("DF [") == 1 and re.search(r"SLICE.*\s+OPAQUE_PYTHON\s+DF ", plan)
    return bool(is_moved and answers.is_empty())


def _uncapped(check: "pa.Check") -> "pa.Check":
    """So that every failing row is counted."""
    check = copy(check)
    check.n_failure_cases = None
    return check


def _clauses(user: "pa.DataFrameSchema", schema: pl.Schema) -> Iterator[_Clause]:
    import pandera.polars as pa

    matched = [
        (name, own)
        for pattern, own in user.columns.items()
        for name in schema
        if (re.search(pattern, name) if own.regex else name == pattern)
    ]
    types = {name: own.dtype for name, own in matched if own.coerce or user.coerce}

    def column_for(
        name: str, *checks: "pa.Check", nullable: bool = True, unique: bool = False
    ) -> "pa.Column":
        return pa.Column(
            types.get(name), list(checks), nullable=nullable, unique=unique, coerce=name in types
        )

    everything, coerced = list(schema), {name: column_for(name) for name in types}
    for name, own in matched:
        for rule, applies, part in (
            ("its type", name in types, column_for(name)),
            ("not null", not own.nullable, column_for(name, nullable=False)),
            ("unique", own.unique, column_for(name, unique=True)),
        ):
            if applies:
                yield _Clause(name, rule, [name], pa.DataFrameSchema({name: part}), not part.unique)
        for check in own.checks:
            # A check that the user wrote may look at other columns too.
            names, others = (
                ([name], {}) if check.statistics or check.element_wise else (everything, coerced)
            )
            only = pa.DataFrameSchema(others | {name: column_for(name, _uncapped(check))})
            yield _Clause(
                name, check.error or check.name, names, only, _is_by_row(check, name, schema)
            )
    subject = user.name or "the table"
    for check in user.checks:
        only = pa.DataFrameSchema(coerced, checks=[_uncapped(check)])
        yield _Clause(
            subject, check.error or check.name, everything, only, _is_by_row(check, "*", schema)
        )
    if user.unique:
        yield _Clause(
            subject, "unique", everything, pa.DataFrameSchema(coerced, unique=user.unique), False
        )


def _as_schema(user: UserSchema) -> "pa.DataFrameSchema":
    import pandera.polars as pa

    schema = (
        user.to_schema() if isinstance(user, type) and issubclass(user, pa.DataFrameModel) else user
    )
    if not isinstance(schema, pa.DataFrameSchema):
        raise UsageError("contract= is a DataFrameSchema or DataFrameModel of pandera.polars.")
    columns = schema.columns.values()
    if (
        schema.add_missing_columns
        or any(part.parsers or part.drop_invalid_rows for part in (schema, *columns))
        or any(own.default is not None for own in columns)
    ):
        raise UsageError(
            "contract= only checks the data, and this schema would change it, with a parser, a "
            "default or dropped rows. Pass the result of its validate() instead."
        )
    return schema


@dataclass(frozen=True)
class Contract:
    user: UserSchema
    schema: pl.Schema
    clauses: Sequence[_Clause]

    def __reduce__(self) -> tuple[object, ...]:
        """A model pickles by its name, where the checks that are made of it do not."""
        return Contract.of, (self.user, self.schema)

    @classmethod
    def of(cls, user: UserSchema, schema: pl.Schema) -> "Contract":
        """Names and types are checked at once."""
        full = _as_schema(user)
        bare = full.update_columns({name: {"checks": []} for name in full.columns})
        bare.checks = []
        if error := breach(bare, pl.DataFrame(schema=schema)):
            raise DataError(f"The data breaks the contract: {error}")
        return cls(user, schema, list(_clauses(full, schema)))

    @property
    def names(self) -> list[str]:
        """The columns that `failures` reads."""
        return list(dict.fromkeys(n for own in self.clauses if own.is_by_row for n in own.names))

    def failures(self, batch: pl.DataFrame) -> Failures:
        return sum((own.failures(batch) for own in self.clauses if own.is_by_row), Failures())

    def whole_failures(self, rows: pl.LazyFrame) -> Failures:
        """Of the rules that need all rows at once, such as uniqueness."""
        clauses = [own for own in self.clauses if not own.is_by_row]
        names = dict.fromkeys(name for own in clauses for name in own.names)
        frame = collect(rows.select(map(column, names))) if clauses else pl.DataFrame()
        return sum((own.failures(frame) for own in clauses), Failures())

    def marks(self, found: list[Failures] | None = None) -> pl.Expr:
        """True for the rows of a batch that breaks a rule. Its failures are added to `found`.

        Pandera runs queries of its own, which can deadlock a frame's callback, but not a column's.
        """

        def mark(batch: pl.Series) -> pl.Series:
            failures = self.failures(batch.struct.unnest())
            if found is not None:
                found.append(failures)
            return pl.repeat(bool(failures), len(batch), eager=True)

        if not self.names:
            return pl.lit(False)
        return pl.struct(map(column, self.names)).map_batches(mark, pl.Boolean, is_elementwise=True)

    def recounted(self, rows: pl.LazyFrame) -> Failures:
        found: list[Failures] = []
        collect(rows.select(self.marks(found).sum()))
        return sum(found, Failures())
