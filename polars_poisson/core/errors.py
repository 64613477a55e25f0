"""The errors and warnings that the package raises."""

import difflib
import warnings
from collections.abc import Collection, Iterable
from inspect import currentframe
from numbers import Real
from typing import Any

import polars as pl

FAILURE_SCHEMA = pl.Schema(
    {"column": pl.String(), "rule": pl.String(), "count": pl.Int64(), "examples": pl.List(str)}
)


class PoissonError(Exception):
    """The base of every error that this package raises."""


class FormulaError(PoissonError):
    """A formula cannot be read, or a call names a column that is not there."""


class DataError(PoissonError):
    """The data breaks a rule.

    Attributes
    ----------
    failures
        A row per broken rule: `column`, `rule`, `count` and `examples`.
    """

    def __init__(self, message: str, failures: pl.DataFrame | None = None) -> None:
        super().__init__(message)
        self.failures = pl.DataFrame(schema=FAILURE_SCHEMA) if failures is None else failures


class FitError(PoissonError):
    """A model cannot be fitted, or cannot answer what was asked of it."""


class UsageError(PoissonError, ValueError):
    """An option, or a job file, has a value that makes no sense."""


class OutputError(PoissonError, OSError):
    """An output cannot be written, as on a full disk."""


class PoissonWarning(UserWarning):
    """Part of a result is undefined or needs care."""


def warn(message: str) -> None:
    """Warn at the first line of the caller's own code."""
    frame, level = currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("polars_poisson", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PoissonWarning, stacklevel=level)


def listing(names: Iterable[Any], most: int = 6) -> str:
    """Quote a few names for a message. `repr` keeps control characters harmless."""
    items = list(names)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(repr(name) for name in items[:most]) + rest


def printable(text: str) -> str:
    """Spell out control characters, so that a label cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists some."""
    folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold()[:200], folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {listing(folded.values(), 12)}." if folded else "There are none."


def check_choice(option: str, value: object, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise UsageError(f"{option}={value!r} is not one of {listing(choices, 12)}.")


def check_conf_level(conf_level: float) -> None:
    if not (isinstance(conf_level, Real) and 0 < float(conf_level) < 1):
        raise UsageError(f"conf_level={conf_level!r} must lie between 0 and 1, such as 0.95.")


def check_per(per: float) -> None:
    if not (isinstance(per, Real) and 0 < float(per) < float("inf")):
        raise UsageError(f"per={per!r} must be a positive number.")
