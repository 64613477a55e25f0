"""Rows of totals, which would count everything twice. Both label and sums must show one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import listing
from polars_poisson.io.options import unclear

TOTAL_LABEL = (
    r"(?i)^\W*(?:(?:grand|sub)[- ]?)?totals?\b|\b(?:sub)?totals?\W*$"
    r"|^(?:sum|overall|persons|all|both)\W*$|^(?:all|both) \w+(?: \w+)?$"
)
ROW = "<row>"
_TOTAL_WORD = r"(?i)\W*\b(?:(?:grand|sub)[- ]?)?totals?\b\W*"
# Each kind of total, and each choice of numbers that may be its keys, costs a pass.
_MOST_KINDS, _MOST_NUMERIC_KEYS = 40, 4
# A row this near the sum of the others, or above it, is no ordinary row.
_NEAR = 0.98


class _Verdict(NamedTuple):
    adds_up: bool
    is_as_large: bool


def _compared(
    rows: pl.DataFrame, parts: pl.LazyFrame, keys: Sequence[str], numbers: Sequence[str]
) -> _Verdict:
    """The suspects beside the sums of the ordinary rows that share their keys."""
    on = [pl.lit(0).alias("<all>"), *map(column, keys)]
    sums = parts.group_by(on).agg(
        pl.len().alias("<n>"), *(pl.col(n).sum().alias(f"{n}sum") for n in numbers)
    )
    both = (
        rows.lazy()
        .with_columns(on[0])
        .join(sums, on=[pl.col("<all>"), *on[1:]], how="left")
        .collect()
    )
    if (both["<n>"].fill_null(0) < 2).all():
        return _Verdict(False, False)
    adds_up = is_as_large = False
    for name in numbers:
        own, expected = both[name], both[f"{name}sum"].fill_null(0)
        slack = 0.0 if (own % 1 == 0).all() else 1e-4
        if own.count() and (expected.filter(own.is_not_null()) != 0).any():
            adds_up |= ((own - expected).abs() <= (slack + 1e-12) * expected.abs()).all()
            is_as_large |= (own >= _NEAR * expected).all()
    return _Verdict(adds_up, is_as_large)


def _judged(
    rows: pl.DataFrame, parts: pl.LazyFrame, texts: Sequence[str], numbers: Mapping[str, str]
) -> _Verdict:
    """`numbers` maps a column to that of its values. One such as the year may be a key."""
    filled = [name for name in (*texts, *numbers) if not rows[name].has_nulls()]
    occurs = parts.select(
        pl.lit(rows[name].unique()).is_in(column(name).unique().implode()).all().alias(name)
        for name in filled
    ).collect()
    shared = [name for name in filled if occurs[name].item()]
    keys = [name for name in shared if name in texts]
    optional = [name for name in shared if name in numbers][:_MOST_NUMERIC_KEYS]
    is_as_large = False
    for more in (
        some for count in range(len(optional) + 1) for some in combinations(optional, count)
    ):
        own = [*keys, *more]
        if (rows.select(map(column, own)).n_unique() if own else 1) == rows.height:
            verdict = _compared(
                rows, parts, own, [v for name, v in numbers.items() if name not in more]
            )
            if verdict.adds_up:
                return verdict
            is_as_large |= (verdict.is_as_large and not more) or (
                verdict.is_as_large and rows.height > 1
            )
    return _Verdict(False, is_as_large)


def _kinds(
    suspects: pl.DataFrame,
    labelled: Sequence[str],
    texts: Sequence[str],
    known: Mapping[str, pl.Series],
) -> Iterator[pl.DataFrame]:
    """Suspects that total over the same columns, with null there. "North Total" is of North."""
    labels: list[str] = []
    for name in labelled:
        text, is_label = column(name), column(name).str.contains(TOTAL_LABEL).fill_null(False)
        rest = text.str.replace(_TOTAL_WORD, "")
        is_of_level = rest.is_in(known[name].implode()) & (rest != text)
        labels.append(f"<label {len(labels)}>")
        suspects = suspects.with_columns(
            pl.when(~is_label).then(text).when(is_of_level).then(rest).alias(name),
            pl.when(is_label & ~is_of_level).then(text).alias(labels[-1]),
        )
    blanks = (column(name).is_null().alias(f"<blank {k}>") for k, name in enumerate(texts))
    for _, rows in suspects.group_by(*labels, *blanks, maintain_order=True):
        yield rows


def find_totals(
    table: pl.LazyFrame,
    levels: Mapping[str, pl.Series],
    numbers: Mapping[str, pl.Expr],
    choice: str | None,
) -> pl.Series:
    """The `ROW` of each total. `levels` holds the values of each column of text."""
    labelled = [name for name, own in levels.items() if own.str.contains(TOTAL_LABEL).any()]
    found = pl.Series(ROW, [], pl.Int64)
    if not (labelled and numbers):
        return found
    values = {name: f"<number {k}>" for k, name in enumerate(numbers)}
    table = table.with_columns(expr.alias(values[name]) for name, expr in numbers.items())
    is_suspect = pl.any_horizontal(column(n).str.contains(TOTAL_LABEL) for n in labelled).fill_null(
        False
    )
    suspects = table.filter(is_suspect).collect()
    texts = [name for name in levels if name not in numbers]
    kinds = sorted(_kinds(suspects, labelled, [*texts, *numbers], levels), key=len, reverse=True)[
        :_MOST_KINDS
    ]
    parts = table.filter(~is_suspect)
    verdicts = [_judged(rows, parts, texts, values) for rows in kinds]
    if any(map(any, verdicts)) and not all(map(any, verdicts)):
        # Such as the parish of All Saints, which a true total includes.
        others = pl.concat(rows[ROW] for rows, own in zip(kinds, verdicts, strict=True) if any(own))
        parts = table.filter(~pl.col(ROW).is_in(others.implode()))
        verdicts = [
            _judged(r, parts, texts, values) if any(v) and not v.adds_up else v
            for r, v in zip(kinds, verdicts, strict=True)
        ]
    for rows, verdict in zip(kinds, verdicts, strict=True):
        if verdict.adds_up or (verdict.is_as_large and choice == "drop"):
            found = pl.concat([found, rows[ROW].cast(pl.Int64)])
        elif verdict.is_as_large:
            example = suspects.filter(pl.col(ROW) == rows[ROW][0]).select(map(column, labelled))
            raise _unclear(
                f"The rows labelled {listing(filter(None, example.row(0)))} look like totals, but "
                "are not the sums of the others."
            )
    return found


def find_unlabelled_total(
    table: pl.LazyFrame, texts: Sequence[str], numbers: Mapping[str, pl.Expr], choice: str | None
) -> pl.Series:
    """A row of nothing but sums may be a total, or a row whose labels are missing."""
    halves = [(2 * own - own.sum()).abs() < 1e-4 * own.sum().abs() for own in numbers.values()]
    is_total = pl.all_horizontal(*(column(name).is_null() for name in texts), *halves, pl.len() > 2)
    found = table.filter(is_total).collect()
    if found.height and choice is None:
        raise _unclear(
            f"The row {listing(found.select(map(column, numbers)).row(0))} has no label, and holds "
            "the totals of the others."
        )
    return found[ROW].cast(pl.Int64)


def _unclear(problem: str) -> Exception:
    return unclear(
        problem, ("totals", "to 'drop' to leave such rows out, or 'keep' if they are data")
    )
