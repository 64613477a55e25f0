"""How a model's rows were made from their input, so that it can take such input again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from polars_poisson.core.errors import UsageError
from polars_poisson.data.sql import parse_sql


@dataclass(frozen=True)
class Recipe:
    """`columns` are names with their SQL, in order. `reading` holds the options for files.

    `floats` are the input's columns of floats, with their bits. A database needs to know of them.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)
    floats: Mapping[str, int] = field(default_factory=dict)

    def _traced(
        self, names: Collection[str], present: Collection[str]
    ) -> tuple["Recipe", list[str]]:
        needed, steps = dict.fromkeys(names), {}
        for name, text in reversed(list(self.columns.items())):
            sources = parse_sql(text).columns
            # Data may bring a column ready made, in place of what it is made from.
            is_given = name in present and not self._can_make(name, present)
            if name in needed and not is_given:
                del needed[name]
                needed |= dict.fromkeys(sources)
                steps[name] = text
        floats = {name: bits for name, bits in self.floats.items() if name in needed}
        return Recipe(dict(reversed(steps.items())), self.reading, floats), list(needed)

    def _can_make(self, name: str, present: Collection[str]) -> bool:
        earlier = list(self.columns)[: list(self.columns).index(name)]
        return all(
            source in present or (source in earlier and self._can_make(source, present))
            for source in parse_sql(self.columns[name]).columns
        )

    def leading_to(self, names: Collection[str], present: Collection[str] = ()) -> "Recipe":
        """Only the steps that these columns need, for data that has the `present` ones."""
        return self._traced(names, present)[0]

    def inputs(self, names: Collection[str], present: Collection[str] = ()) -> list[str]:
        """The columns of the input from which these are made."""
        return self._traced(names, present)[1]

    def check_applies_to_new_rows(self, schema: pl.Schema) -> None:
        """`schema` is that of data to which the recipe has been applied."""
        for name, text in self.columns.items():
            sql = parse_sql(text)
            if set(sql.columns) <= set(schema) and not sql.expr.meta.is_row_separable(
                schema=schema
            ):
                raise UsageError(
                    f"The model's column {name!r} is {text}, which depends on other rows and so "
                    "would mean something else in new data. Write the number itself into the job, "
                    "or use scale() in the formula."
                )

    def applied(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        for name, text in self.columns.items():
            frame = parse_sql(text).added(frame, name)
        if self.columns:
            self.check_applies_to_new_rows(frame.collect_schema())
        return frame
