"""Hold-out checks, from rows that a model has scored."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import column, output, with_keys
from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.data.counting import in_level_order
from polars_poisson.data.sources import collect

NEEDED = ("fitted", "rate", "exposure", "baseline", "mass", "freq")
# A null deviance below this share of the events is rounding error.
_NO_DEVIANCE = 1e-12


def own(name: str) -> pl.Expr:
    """A column of `Observation`, under a name that no user's column has."""
    return pl.col(f"<{name}>")


def _y_log(y: pl.Expr, mean: pl.Expr) -> pl.Expr:
    return pl.when(y > 0).then(y * (y / mean).log()).otherwise(0.0)


def _by_rate(
    rows: pl.LazyFrame, keys: Sequence[str]
) -> list[tuple[pl.DataFrame, dict[str, Array]]]:
    """Per group of `keys`, totals for each predicted rate, from low to high."""
    y, mean, mass = own("y"), own("fitted"), own("mass")
    sums = {
        "observed": mass * y,
        "expected": mass * mean,
        "exposure": mass * own("exposure"),
        "baseline": mass * own("baseline"),
        "mass": mass,
        "deviance": 2 * mass * (_y_log(y, mean) - y + mean),
        "y_log_rate": mass * _y_log(y, own("baseline")),
        "dropped": y.is_null(),
    }
    # Single precision keeps the ranking, and bounds the number of distinct rates.
    groups = rows.group_by(*map(column, keys), own("rate").cast(pl.Float32))
    table = collect(groups.agg(value.sum().alias(f"<{name}>") for name, value in sums.items()))
    if not table["<mass>"].sum():
        count = table["<dropped>"].sum()
        raise DataError(
            f"The model can score none of the {count:,} rows: each has a null, "
            "an unseen level or no estimate."
            if count
            else "The data has no rows."
        )
    table = table.sort(own("rate"))
    parts = (
        in_level_order(table, keys).partition_by(list(keys), maintain_order=True)
        if keys
        else [table]
    )
    return [
        (part[:1, list(keys)], {name: part[f"<{name}>"].to_numpy() for name in sums})
        for part in parts
    ]


def evaluate(rows: pl.LazyFrame, keys: Sequence[str]) -> pl.DataFrame:
    groups = _by_rate(rows, keys)
    totals = {name: np.array([sums[name].sum() for _, sums in groups]) for name in groups[0][1]}
    observed = totals["observed"]
    # Twice the area under the curve of events against exposure, from low to high prediction.
    areas = np.array(
        [(2 * s["observed"].cumsum() - s["observed"]) @ s["exposure"] for _, s in groups]
    )
    with np.errstate(all="ignore"):
        null = 2 * (totals["y_log_rate"] - observed * np.log(observed / totals["baseline"]))
        result = output(
            observed=observed,
            expected=totals["expected"],
            ratio=observed / totals["expected"],
            mean_deviance=totals["deviance"] / totals["mass"],
            d2=np.where(null > _NO_DEVIANCE * observed, 1 - totals["deviance"] / null, np.nan),
            gini=1 - areas / (observed * totals["exposure"]),
            n_dropped=totals["dropped"],
            exposure=totals["exposure"],
        )
    return with_keys(pl.concat([key for key, _ in groups]), result) if keys else result


def check_bins(bins: int) -> None:
    if not (isinstance(bins, int) and 1 <= bins <= 10_000):
        raise UsageError(f"bins={bins!r} must be a whole number from 1 to 10,000.")


def calibration(rows: pl.LazyFrame, keys: Sequence[str], bins: int) -> pl.DataFrame:
    """Rows with one prediction are shared out between bins, so that no order of ties matters."""
    check_bins(bins)
    frames = []
    for key, sums in _by_rate(rows, keys):
        along, *curves = (
            np.r_[0, sums[name].cumsum()] for name in ("exposure", "observed", "expected")
        )
        edges = np.linspace(0, along[-1], bins + 1)
        observed, expected = (np.diff(np.interp(edges, along, curve)) for curve in curves)
        exposure = np.diff(edges)
        with np.errstate(all="ignore"):
            frame = output(
                bin=np.arange(1, bins + 1),
                exposure=exposure,
                observed=observed,
                expected=expected,
                observed_rate=observed / exposure,
                expected_rate=expected / exposure,
                ratio=observed / expected,
                n_dropped=np.full(bins, sums["dropped"].sum()),
            )
        frames.append(with_keys(key[[0] * bins], frame) if keys else frame)
    return pl.concat(frames)
