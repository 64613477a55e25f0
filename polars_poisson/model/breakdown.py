"""The `by=` of a check on new data: columns, or expressions under their own names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_poisson.core.columns import as_names, refuse_overwrite
from polars_poisson.core.errors import UsageError
from polars_poisson.data.measures import Measure, measure_columns

Keys = Measure | Sequence[Measure] | None


@dataclass(frozen=True, eq=False)
class Breakdown:
    """An expression may have the name of a column that the model reads, so it works under another.

    `names` are those that the rows hold, and `shown` maps the made ones to the user's.
    """

    names: list[str]
    computed: dict[str, pl.Expr]
    shown: dict[str, str]

    @classmethod
    def of(cls, by: Keys, groups: Sequence[str] = ()) -> "Breakdown":
        """`groups`, the model's own keys, come first."""
        is_many = isinstance(by, Iterable) and not isinstance(by, str)
        keys: list[Any] = list(by) if is_many else [by] * (by is not None)  # type: ignore[arg-type]
        measure_columns(*keys)
        computed = {f"<key {k}>": key for k, key in enumerate(keys) if isinstance(key, pl.Expr)}
        if not all(key.meta.is_length_preserving() for key in computed.values()):
            raise UsageError("An expression in by= must give one value for each row.")
        shown = {name: key.meta.output_name() for name, key in computed.items()}
        own = as_names(
            [key if isinstance(key, str) else f"<key {k}>" for k, key in enumerate(keys)]
        )
        names = list(dict.fromkeys([*groups, *own]))
        as_names([shown.get(name, name) for name in names])
        return cls(names, computed, shown)

    @property
    def columns(self) -> list[str]:
        """Those that the data must have."""
        plain = [name for name in self.names if name not in self.computed]
        return [*plain, *measure_columns(*self.computed.values())]

    def named(self, result: pl.DataFrame) -> pl.DataFrame:
        refuse_overwrite(self.shown.values(), result.columns, "Give the expression an alias.")
        return result.rename(self.shown)
