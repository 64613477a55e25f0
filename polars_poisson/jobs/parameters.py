"""A job's parameters: typed values that stand in its paths, its title and its expressions."""

import math
import re
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from polars_poisson.core.errors import UsageError, suggestion
from polars_poisson.data.sql import QUOTED

Value = bool | int | float | str | date | datetime
Parameters = Mapping[str, Value]

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    date: "a date, such as 2025-03-01",
    datetime: "a date and time, such as 2025-03-01T09:30",
}
_USE = re.compile(r"\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<name>\w+)(?::(?P<form>[^{}]*))?\})")
_USE_OR_QUOTED = re.compile(f"(?P<quoted>{QUOTED})|{_USE.pattern}", re.DOTALL)


def settled(defaults: Any, given: Mapping[str, object]) -> dict[str, Value]:
    """Each given value takes the type of its default."""
    if not isinstance(defaults, dict):
        raise UsageError("[parameters] is a table of names and their defaults.")
    values = {}
    for name in given.keys() - defaults.keys():
        raise UsageError(f"The job has no parameter {name!r}. {suggestion(name, defaults)}")
    for name, default in defaults.items():
        if (kind := type(default)) not in _KINDS or not (name.isascii() and name.isidentifier()):
            raise UsageError(
                f"The parameter {name!r} needs a name of letters, digits and _, and a default that "
                "is text, a number, a Boolean or a date."
            )
        values[name] = _as(kind, name, given.get(name, default))
    return values


def _as(kind: type, name: str, value: object) -> Value:
    error = UsageError(f"The parameter {name!r} is {_KINDS[kind]}, not {value!r:.80}.")
    # Digits alone would be read as seconds since 1970.
    if issubclass(kind, date) and not re.match(r"\d{4}-", str(value)):
        raise error
    try:
        typed: Value = TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise error from None
    if isinstance(typed, float) and not math.isfinite(typed):
        raise error
    return typed


def _value(use: re.Match[str], parameters: Parameters) -> Value:
    if (name := use["bare"] or use["name"]) not in parameters:
        raise ValueError(f"There is no parameter {name!r}. {suggestion(name, parameters)}")
    return parameters[name]


def in_text(text: str, parameters: Parameters) -> str:
    """In a job without parameters, a `$` is only itself."""

    def written(use: re.Match[str]) -> str:
        value = _value(use, parameters)
        is_word = isinstance(value, bool) and not use["form"]
        return str(value).lower() if is_word else format(value, use["form"] or "")

    return _USE.sub(written, text) if parameters else text


def _literal(value: Value) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, date):
        return f"{'TIMESTAMP' if isinstance(value, datetime) else 'DATE'} '{value}'"
    return str(value)


def in_sql(text: str, parameters: Parameters) -> str:
    """Each value becomes one literal, between blanks so that it joins no other token."""

    def written(use: re.Match[str]) -> str:
        if use["quoted"] is None:
            value = _value(use, parameters)
            return f" {_literal(format(value, use['form']) if use['form'] else value)} "
        names = (own["bare"] or own["name"] for own in _USE.finditer(use[0]))
        if use[0].startswith("'") and (name := next(filter(parameters.__contains__, names), None)):
            raise ValueError(f"Write ${name} without quotes: it brings its own type.")
        return use[0]

    return _USE_OR_QUOTED.sub(written, text).strip() if parameters else text
