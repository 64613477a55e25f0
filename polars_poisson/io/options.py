"""The options that settle what a file leaves open."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from polars_poisson.core.columns import as_names
from polars_poisson.core.errors import DataError, UsageError, check_choice, suggestion

MISSING = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", ".")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """See `read`."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    na: tuple[str, ...] = MISSING
    text: tuple[str, ...] = ()
    date_format: str | None = None
    case: Literal["keep", "lower"] | None = None
    sheet: str | None = None
    skip_rows: int | None = None
    totals: Literal["keep", "drop"] | None = None
    storage_options: Mapping[str, str] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "ReadOptions":
        for name in options:
            if name not in (known := cls.__dataclass_fields__):
                raise UsageError(f"There is no option {name!r}. {suggestion(name, known)}")
        lists = {name: as_names(options[name]) for name in ("na", "text") if name in options}
        return cls(**{**options, **lists})

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("case", self.case, (None, "keep", "lower"))
        check_choice("totals", self.totals, (None, "keep", "drop"))
        if self.separator not in (None, "\\t") and len(str(self.separator).encode()) != 1:
            raise UsageError(f"separator={self.separator!r} must be one ASCII character.")
        if (self.skip_rows or 0) < 0:
            raise UsageError("skip_rows cannot be negative.")


def unclear(problem: str, *fixes: tuple[str, str]) -> DataError:
    """An error that names the option, as Python, job files and the command line spell it."""
    ways = (f"{name} (--{name.replace('_', '-')}) {what}" for name, what in fixes)
    return DataError(f"{problem} Set the option {', or '.join(ways)}.")
