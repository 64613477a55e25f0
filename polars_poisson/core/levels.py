"""How the values of a factor are labelled and ordered."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.errors import DataError, listing

# A Float64 tells apart any two numbers of this many digits.
_FLOAT_DIGITS = 15
# Python is done with so many values before a Polars query has started.
FEW_VALUES = 500


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def label_expr(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Values as text. Equal numbers get equal labels whatever their type: 1975.0 is `1975`."""
    if dtype.is_float():
        return values.cast(pl.String).str.strip_suffix(".0").replace("-0", "0")
    if dtype.is_decimal():
        exact = values.cast(pl.String).str.replace(r"(\.\d*[1-9])0+$|\.0+$", "${1}")
        digits = exact.str.replace_all(r"^[-0.]+|\.", "").str.len_bytes()
        as_float = label_expr(values.cast(pl.Float64), pl.Float64())
        return pl.when(digits > _FLOAT_DIGITS).then(exact).otherwise(as_float)
    if isinstance(dtype, pl.Duration):
        return values.dt.to_string("polars")
    return values.cast(pl.String)


def labels(values: pl.Series) -> pl.Series:
    values = values.alias("")
    if is_text(values.dtype) or values.dtype.is_integer():
        return values.cast(pl.String)
    return values.to_frame("v").select(label_expr(pl.col("v"), values.dtype)).to_series()


def label(value: Any) -> str:
    return value if isinstance(value, str) else str(labels(pl.Series([value]))[0])


def natural_key(text: pl.Expr) -> pl.Expr:
    """Text that sorts as people would: no case, digits as numbers, `<` first and `>` last."""
    bare = text.str.strip_chars_start()
    edge = (
        pl.when(bare.str.contains("^[<≤]"))
        .then(pl.lit("0"))
        .when(bare.str.contains("^[>≥]"))
        .then(pl.lit("2"))
        .otherwise(pl.lit("1"))
    )
    return edge + (
        bare.str.normalize("NFKD")
        .str.to_lowercase()
        .str.replace_all(r"\p{Mn}|^[<>≤≥]=? *", "")
        .str.replace_all(r"([0-9]),([0-9]{3})(?:,([0-9]{3}))?([^0-9]|$)", "${1}${2}${3}${4}")
        .str.replace_all(r"([0-9]+)(\.[0-9]+)?", "\x02" + "0" * 24 + "${1}\x02${2}\x01")
        .str.replace_all("\x020*([0-9]{24,})\x02", "${1}")
    )


def level_order(values: pl.Series) -> pl.Series:
    """The positions that put distinct values in level order, with null last."""
    if (
        isinstance(dtype := values.dtype, pl.Enum)
        and len(dtype.categories) + len(values) <= FEW_VALUES
    ):
        places = {level: k for k, level in enumerate([*dtype.categories.to_list(), None])}
        return pl.Series(np.argsort([places[level] for level in values.to_list()]))
    if not isinstance(dtype, pl.String | pl.Categorical):
        return values.arg_sort(nulls_last=True)
    text = values.cast(pl.String)
    if text.str.contains(r"^(?:[a-z][a-z_]*|)$").all():  # Compiling the key costs a millisecond.
        return text.arg_sort(nulls_last=True)
    # Ids such as `firm_17` sort by their numbers, which is far quicker than by the key.
    stem = re.match(r"[^\W\d]*", text[0] or "")[0]  # type: ignore[index]
    numbered = (
        stem
        and text.str.starts_with(stem).all()
        and text.str.contains(r"^[^\W\d]*[0-9]{1,15}$").all()
    )
    numbers = (text.str.strip_prefix(stem) if numbered else text).cast(pl.Float64, strict=False)
    key = pl.lit(numbers) if numbers.null_count() == text.null_count() else natural_key(pl.col("v"))
    order = pl.arg_sort_by(key.alias("key"), pl.col("v"), nulls_last=True)
    return text.to_frame("v").select(order).to_series()


def sorted_levels(values: pl.Series) -> pl.Series:
    distinct = values.alias("").unique()
    return distinct.gather(level_order(distinct)).alias(values.name)


def check_paired(purpose: str, names: Sequence[str], first: pl.Series, second: pl.Series) -> None:
    """Refuse two sides of a square table that spell their levels differently.

    One side may lack a level, as a rater may never give some grade.
    """
    if isinstance(first.dtype, pl.Enum) and first.dtype == second.dtype:
        return
    sides = [dict.fromkeys(labels(side).drop_nulls()) for side in (first, second)]
    unmatched = [[v for v in own if v not in other] for own, other in (sides, sides[::-1])]
    spellings = Counter(level.strip().casefold() for level in sides[0] | sides[1])
    is_respelt = any(spellings[v.strip().casefold()] > 1 for own in unmatched for v in own)
    if all(unmatched) or is_respelt:
        only = zip(names, unmatched, strict=True)
        raise DataError(
            f"{purpose} pairs levels by label, but "
            + " and ".join(f"only {name!r} has {listing(own)}" for name, own in only if own)
            + ". Spell them alike or, if they do differ, cast both columns to one Enum."
        )
