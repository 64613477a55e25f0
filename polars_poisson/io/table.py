"""What every reader gives, and what it is told of the call."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from polars_poisson.core.columns import column

Frame = pl.DataFrame | pl.LazyFrame


class Part(NamedTuple):
    """One file's share of a table. `scan` pickles, so that a worker can read it for itself."""

    name: str
    scan: Callable[[], pl.LazyFrame]


@dataclass(frozen=True)
class Table:
    """`left_out` counts, by kind, what the files hold beside the table."""

    frame: Frame
    parts: Sequence[Part] = ()
    left_out: Counter[str] = field(default_factory=Counter)
    is_text: bool = False


@dataclass(frozen=True)
class Used:
    """The columns that a call names. A `.` among them, or no names at all, stands for any."""

    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, names: Collection[str] | None) -> "Used":
        return cls(None if names is None else tuple(names))

    @property
    def is_open(self) -> bool:
        return self.names is None or "." in self.names

    def matched(self, columns: Collection[str]) -> dict[str, str]:
        """The file's column for each name: its own, or the only one that differs just in case."""
        by_case: dict[str, list[str]] = {}
        for name in columns:
            by_case.setdefault(name.casefold(), []).append(name)
        alike = {
            name: [name] if name in columns else by_case.get(name.casefold(), [])
            for name in self.names or ()
        }
        return {name: own[0] for name, own in alike.items() if len(own) == 1}

    def among(self, columns: Collection[str]) -> set[str]:
        return set(columns if self.is_open else self.matched(columns).values())

    def respelt(self, frame: pl.LazyFrame, columns: Collection[str]) -> pl.LazyFrame:
        """The frame with its columns spelt as the call spells them."""
        matched = self.matched(columns)
        if not (others := {name: own for name, own in matched.items() if name != own}):
            return frame
        spellings = {
            own: [name for name in matched if matched[name] == own] for own in others.values()
        }
        return frame.select(
            column(own).alias(name) for own in columns for name in spellings.get(own, [own])
        )


def left_out_text(left_out: Counter[str]) -> str:
    def counted(kind: str, count: int) -> str:
        return f"{count:,} {kind}{'s' * (count > 1)}"

    return ", ".join(counted(*pair) for pair in left_out.items() if pair[1])


def names_of(schemas: Iterable[pl.Schema]) -> list[str]:
    return list(dict.fromkeys(name for schema in schemas for name in schema))
