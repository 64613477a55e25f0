"""Failures to read, as errors that name their cause and hold no secret."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import polars as pl

from polars_poisson.core.errors import DataError, PoissonError, UsageError

_POLARS_FAILURES = pl.exceptions.PolarsError, pl.exceptions.PanicException
_SECRET_NAME = re.compile(r"(?i)secret|token|password|_key|^key|sas|credential")
_CLOUD_VARIABLE = re.compile(r"AWS_|AZURE_|GOOGLE_")
_URL_SECRET = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=\?)[^\s'\"]*=[^\s'\"\]]*")
# Anything shorter would also match ordinary words.
_SHORTEST_SECRET = 6
_secrets: set[str] = set()


def remember_secrets(options: Mapping[str, object]) -> None:
    _secrets.update(str(value) for name, value in options.items() if _SECRET_NAME.search(name))


def without_secrets(text: object) -> str:
    """Libraries quote URLs and credentials in their messages."""
    remember_secrets({k: v for k, v in os.environ.items() if _CLOUD_VARIABLE.match(k)})
    clean = _URL_SECRET.sub("***", str(text)) if "://" in str(text) else str(text)
    for secret in sorted(_secrets, key=len, reverse=True):
        clean = clean.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else clean
    return clean


@contextmanager
def reading(what: object = None, also: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Report a failure of Polars, or one of the kinds in `also`, as a `DataError`."""
    kinds: tuple[type[BaseException], ...] = (*_POLARS_FAILURES, *also)
    try:
        yield
    except PoissonError:
        raise
    except kinds as error:
        name = "the data" if what is None else repr(str(what))
        message = f"Cannot read {name}: " + str(error).partition("\n\n")[0]
        is_clean = without_secrets(error) == str(error)
        raise DataError(without_secrets(message)) from (error if is_clean else None)


def from_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(f"{purpose} needs the package's extra `{extra}`.") from None
