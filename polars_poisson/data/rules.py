"""The value rules, each written once, and the report of what broke them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import FAILURE_SCHEMA, DataError, printable
from polars_poisson.core.levels import labels
from polars_poisson.families.base import Family

# A Polars expression, or a NumPy number.
Values = Any

EXAMPLES = 5
# exp() of an offset, and its reciprocal, must stay finite when multiplied by counts.
MAX_OFFSET = 500


@dataclass(frozen=True)
class Rule:
    """`broken` takes a column and the count column. A null result breaks nothing."""

    name: str
    broken: Callable[[Values, Values], Values]
    advice: str = ""
    floats_only: bool = False


# Rules go to workers, so their tests are functions that pickle by name. They use only operators,
# which mean the same for expressions and arrays.
def _not_finite(x: Values, _: Values) -> Values:
    return ~(abs(x) < np.inf)


def _negative(x: Values, _: Values) -> Values:
    return x < 0


def _zero(x: Values, _: Values) -> Values:
    return x == 0


def _null(x: Values, _: Values) -> Values:
    return x.is_null()


def _fractional(x: Values, _: Values) -> Values:
    return (abs(x) < np.inf) & (x % 1 != 0)


def _events_in_no_time(time: Values, count: Values) -> Values:
    return (time == 0) & (count > 0)


def _extreme(x: Values, _: Values) -> Values:
    return (abs(x * 1.0) < np.inf) & (abs(x * 1.0) > MAX_OFFSET)


def plainly_hold(rules: Sequence[Rule], values: Array) -> bool:
    """Try the rules on the values most likely to break them, which costs far less than on all."""
    is_float = values.dtype.kind == "f"
    with np.errstate(all="ignore"):
        if rules == (FINITE,):
            witnesses = [np.dot(values, values) if is_float else 0]
        else:
            witnesses = [values.min(), values.max()]
        if is_float and any(rule.broken is _fractional for rule in rules):
            witnesses.append(values[(np.floor(values) != values).argmax()])
        return not any(rule.broken(np.float64(x), 1) for rule in rules for x in witnesses)


def whole(advice: str) -> Rule:
    return Rule("a whole number", _fractional, advice, floats_only=True)


FINITE = Rule("finite", _not_finite, "Use null for a missing value.", floats_only=True)
NOT_NULL = Rule("not null", _null, "Drop those rows, or fill them.")
AMOUNT = (FINITE, Rule("not negative", _negative))
COUNT = (
    *AMOUNT,
    whole(
        "For a rate, pass the count with exposure=. "
        "For any other non-negative response, use family='quasipoisson'."
    ),
)
POSITIVE = Rule(
    "positive",
    _zero,
    "A truncated family is for counts that cannot be 0. With zeros, use a hurdle.",
)
FREQUENCY = (
    *AMOUNT,
    whole("freq counts identical rows, which a survey weight does not: pass survey=."),
)
EXPOSURE = (
    *AMOUNT,
    Rule(
        "positive where there are events",
        _events_in_no_time,
        "Events need time at risk. Give those rows a short time, such as half a day, with "
        "pl.col(...).replace(0, ...); before person_time, move their exit that much later.",
    ),
)
OFFSET = (
    FINITE,
    Rule(f"within ±{MAX_OFFSET}", _extreme, "An offset is a log; exposure= takes the log for you."),
)


def of_response(family: Family) -> tuple[Rule, ...]:
    return (COUNT if family.whole_counts else AMOUNT) + (POSITIVE,) * family.least_count


@dataclass(frozen=True)
class Requirement:
    """A rule applied to one column. `name` is what the user calls that column."""

    name: str
    rule: Rule
    values: pl.Expr
    broken: pl.Expr


def requirements(
    name: str,
    values: pl.Expr,
    dtype: pl.DataType,
    rules: Iterable[Rule],
    counts: pl.Expr | None = None,
) -> list[Requirement]:
    counts = pl.lit(0) if counts is None else counts
    applying = (rule for rule in rules if dtype.is_float() or not rule.floats_only)
    return [Requirement(name, rule, values, rule.broken(values, counts)) for rule in applying]


@dataclass(frozen=True)
class Failures:
    """Per column and rule: how many rows broke it, a few of their values, and advice."""

    found: dict[tuple[str, str], tuple[int, list[str], str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.found)

    def __add__(self, other: "Failures") -> "Failures":
        merged = dict(self.found)
        for key, (count, examples, advice) in other.found.items():
            earlier, seen, _ = merged.get(key, (0, [], ""))
            merged[key] = earlier + count, list(dict.fromkeys(seen + examples))[:EXAMPLES], advice
        return Failures(merged)

    @classmethod
    def of(cls, requirement: Requirement, count: int, values: pl.Series) -> "Failures":
        examples = labels(values.unique(maintain_order=True).head(EXAMPLES)).fill_null("null")
        key = requirement.name, requirement.rule.name
        return cls({key: (count, examples.to_list(), requirement.rule.advice)})

    def raise_if_any(self) -> None:
        if self.found:
            raise self.error()

    def error(self, *, is_whole: bool = True) -> "RuleError":
        """Unless `is_whole`, the counts are those of one batch."""
        bound = "" if is_whole else "at least "
        lines = [
            f"{name!r} breaks the rule {rule!r} in {bound}{count:,} row{'s' * (count > 1)}, "
            f"with {printable(', '.join(examples))}. {advice}".strip()
            for (name, rule), (count, examples, advice) in self.found.items()
        ]
        rows = [(*key, count, examples) for key, (count, examples, _) in self.found.items()]
        error = RuleError("\n".join(lines), pl.DataFrame(rows, FAILURE_SCHEMA, orient="row"))
        error.found = self
        return error


class RuleError(DataError):
    """Keeps what was `found`, so that the failures of several batches can be added up."""

    found: Failures


def failures(frame: pl.DataFrame, required: Iterable[Requirement]) -> Failures:
    found = Failures()
    for requirement in required:
        values = frame.select(requirement.values.filter(requirement.broken)).to_series()
        if len(values):
            found += Failures.of(requirement, len(values), values)
    return found
