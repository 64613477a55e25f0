"""Rows of totals, which would count everything twice. Both label and sums must show one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import listing
from polars_poisson.io.options import unclear

ROW = "<row>"
_TOTAL = r"\b(?:(?:grand|sub)[- ]?)?totals?\b"
_TOTAL_WORD = rf"(?i)\W*{_TOTAL}(?: for\b| of\b)?\W*"
# These need less proof than labels such as "All risks" or "Total loss".
_PLAIN_LABEL = (
    rf"(?i){_TOTAL}\W*$|^\W*{_TOTAL}(?: for | of | all | ?[,(:])"
    r"|^(?:sum|overall|persons|all|_T)\W*$"
    r"|^(?:all|both)[- ](?:age|area|cause|countrie|gender|people|person|race|region|sexe|year)s?\b"
)
_LABEL = rf"{_PLAIN_LABEL}|^\W*{_TOTAL}|^(?:all|both)\b"
_NO_LABEL = r"(?i)^all others?(?: \w+)?$|total .*(?:replacement|plasty|ectomy)$"
# Rows share these with the total that follows them, and with the one before them.
_RUNS = ("<run above>", "<run below>")
# Each kind of total, and each choice of numbers that may be its keys, costs a pass.
_MOST_KINDS, _MOST_NUMERIC_KEYS = 40, 4
# A row this near the sum of the others, or above it, is no ordinary row.
_NEAR = 0.98
# How far a sum may be off: of whole numbers, and of fractions that were rounded for print.
_EXACT, _PRINTED = 1e-12, 1e-4


class _Verdict(NamedTuple):
    adds_up: bool
    is_as_large: bool


class _Evidence(NamedTuple):
    """What one column of numbers says of the suspects."""

    is_code: bool  # Such as an ID or a flag, in which 1 + 2 = 3 proves little.
    is_whole: bool
    is_equal: bool
    is_near: bool
    is_large: bool
    is_small: bool


def _is_label(text: pl.Expr) -> pl.Expr:
    return (text.str.contains(_LABEL) & ~text.str.contains(_NO_LABEL)).fill_null(False)


def _evidence(own: pl.Series, parts: pl.DataFrame, *, is_plain: bool) -> _Evidence:
    def mostly(holds: pl.Series) -> bool:
        return 2 * holds.sum() >= max(holds.count(), 1)

    total, most, least = parts["sum"].fill_null(0), parts["max"], parts["min"]
    are_whole = (own % 1 == 0).all()
    is_whole = are_whole and parts["whole"].all()
    gap, slack = (own - total).abs(), _EXACT if are_whole else _PRINTED
    is_close = (gap <= (1 - _NEAR) * total.abs()) & (parts["n"].fill_null(0) > 1)
    is_near = mostly(is_close.filter((total != 0) | (own != 0)))
    return _Evidence(
        is_code=is_whole and ((most - least < parts["n"]) & (own <= most + 1)).all(),
        is_whole=is_whole,
        is_equal=(gap <= slack * total.abs()).all(),
        is_near=is_near,
        # Parts may overlap, as 65+ and 85+ do, so that their total is below their sum.
        is_large=is_near or (own >= _NEAR * total).all() or (is_plain and mostly(own > most)),
        is_small=is_whole and (least >= 0).all() and not mostly(own >= most),
    )


def _compared(
    rows: pl.DataFrame, parts: pl.LazyFrame, keys: Sequence[str], numbers: Sequence[str]
) -> _Verdict:
    """The suspects beside the sums of the ordinary rows that share their keys."""
    on = [pl.lit(0).alias("<all>"), *map(column, keys)]
    summaries = (
        pl.struct(
            n=pl.len(), sum=x.sum(), min=x.min(), max=x.max(), whole=(x % 1 == 0).all()
        ).alias(f"{name}parts")
        for name, x in zip(numbers, map(pl.col, numbers), strict=True)
    )
    sums = parts.group_by(on).agg(pl.len().alias("<n>"), *summaries)
    both = (
        rows.lazy()
        .with_columns(on[0])
        .join(sums, on=[pl.col("<all>"), *on[1:]], how="left")
        .collect()
    )
    is_plain, is_run = rows["<plain>"].all(), bool(set(keys) & set(_RUNS))
    found = [
        _evidence(both[name], own, is_plain=is_plain)
        for name in numbers
        if ((own := both[f"{name}parts"].struct.unnest())["sum"] != 0)
        .filter(both[name].is_not_null())
        .any()
    ]
    all_equal = bool(found) and all(e.is_equal for e in found)
    if (both["<n>"].fill_null(0) < 2).all():  # The total of one row repeats it.
        is_large = any(e.is_large for e in found) and not any(e.is_small for e in found)
        is_likely = is_plain and is_large and not is_run
        return _Verdict(is_likely and all_equal and rows.height * len(found) > 1, is_likely)
    firm = [e for e in found if not e.is_code]
    # Fractions add up by chance too, as two half years do.
    needs_whole = not is_plain and (is_run or any(e.is_small for e in found))
    equal = sum(e.is_equal for e in firm if e.is_whole or not needs_whole)
    small = sum(e.is_small for e in firm)
    if all_equal or equal > small or (is_plain and equal):
        return _Verdict(True, True)
    if is_run:
        return _Verdict(False, any(e.is_near for e in firm))
    if is_plain and not small and any(e.is_equal for e in found):
        return _Verdict(True, True)
    # No total is below one of its parts, which outweighs a large rate or code.
    telling = [e for e in firm if e.is_whole or e.is_equal] if small else found
    is_large = any(e.is_large for e in telling)
    return _Verdict(False, is_large or (is_plain and any(e.is_equal for e in found)))


def _judged(
    rows: pl.DataFrame, parts: pl.LazyFrame, texts: Sequence[str], numbers: Mapping[str, str]
) -> _Verdict:
    """`numbers` maps a column to that of its values. One such as the year may be a key."""
    filled = [name for name in (*texts, *numbers) if not rows[name].has_nulls()]
    occurs = parts.select(
        pl.lit(rows[name].unique()).is_in(column(name).unique().implode()).mean().alias(name)
        for name in filled
    ).collect()
    # Some groups may have a total and no parts.
    shares = {name: share for name in filled if (share := occurs[name].item()) >= 0.5}
    shared = sorted(shares, key=lambda name: -shares[name])
    keys = [name for name in shared if name in texts]
    optional = [name for name in shared if name in numbers][:_MOST_NUMERIC_KEYS]
    choices = [
        [*keys, *more]
        for count in range(len(optional) + 1)
        for more in combinations(optional, count)
    ]
    is_as_large = rows["<subtotal>"].all()
    for own in choices + [[run] for run in _RUNS if rows["<ends run>"].all()]:
        if (rows.select(map(column, own)).n_unique() if own else 1) == rows.height:
            verdict = _compared(rows, parts, own, [v for n, v in numbers.items() if n not in own])
            if verdict.adds_up:
                return verdict
            # A single row may share a number with others by chance.
            is_as_large |= verdict.is_as_large and (rows.height > 1 or not set(own) & set(numbers))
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
        text, is_label = column(name), _is_label(column(name))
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
    for name, own in levels.items():
        if all(code in own for code in "FMT"):  # Eurostat's sexes. Elsewhere T may be true.
            table = table.with_columns(column(name).replace("T", "T (total)"))
            levels = {**levels, name: own.replace("T", "T (total)")}
    labels = {
        name: own.filter(pl.select(_is_label(pl.lit(own))).to_series())
        for name, own in levels.items()
    }
    labelled = [name for name, own in labels.items() if len(own)]
    found = pl.Series(ROW, [], pl.Int64)
    if not (labelled and numbers):
        return found
    values = {name: f"<number {k}>" for k, name in enumerate(numbers)}
    table = table.with_columns(expr.alias(values[name]) for name, expr in numbers.items())

    def says(pattern: str) -> pl.Expr:
        return pl.any_horizontal(
            column(name).is_in(labels[name].filter(labels[name].str.contains(pattern)).implode())
            for name in labelled
        ).fill_null(False)

    is_suspect, ends_run = says(_LABEL), says(f"{_PLAIN_LABEL}|{_TOTAL}")
    table = table.with_columns(
        (ends_run.cum_sum() - ends_run).alias(_RUNS[0]), ends_run.cum_sum().alias(_RUNS[1])
    )
    suspects = (
        table.filter(is_suspect)
        .with_columns(
            says(_PLAIN_LABEL).alias("<plain>"),
            says(r"(?i)^\W*sub[- ]?totals?\W*$").alias("<subtotal>"),
            ends_run.alias("<ends run>"),
        )
        .collect()
    )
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
    halves = [(2 * own - own.sum()).abs() < _PRINTED * own.sum().abs() for own in numbers.values()]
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
