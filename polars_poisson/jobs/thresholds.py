"""Thresholds on statistics, and the file that says which were broken."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from polars_poisson.core.errors import FitError, PoissonError, listing
from polars_poisson.io.publishing import Owner, publishing
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.jobs.job_file import Range


class Breach(NamedTuple):
    step: str
    statistic: str
    value: float | None
    min: float | None
    max: float | None
    keys: dict[str, Any]

    def __str__(self) -> str:
        shown = "null" if self.value is None else f"{self.value:.6g}"
        where = f" for {listing(self.keys.values())}" if self.keys else ""
        ends = {"at least": self.min, "at most": self.max}
        limits = " and ".join(f"{name} {own:g}" for name, own in ends.items() if own is not None)
        found = f"In {self.step}: {self.statistic} is {shown}{where}"
        return f"{found}, outside its threshold of {limits}."


class ThresholdError(FitError):
    def __init__(self, breaches: Sequence[Breach]) -> None:
        more = f" So are {len(breaches) - 1:,} more." * (len(breaches) > 1)
        super().__init__(f"{breaches[0]}{more}")
        self.breaches = breaches

    def __reduce__(self) -> tuple[type[FitError], tuple[str]]:
        return FitError, (str(self),)


def breaches(
    step: str, frame: pl.DataFrame, thresholds: Mapping[Any, Range], keys: Sequence[str]
) -> Iterator[Breach]:
    """Of the thresholds on the frame's columns. A null breaks any."""
    keys = list(dict.fromkeys(keys))
    for name, limits in thresholds.items():
        low, high = (own if math.isfinite(own) else None for own in (limits.min, limits.max))
        for value, *own in frame[:, [name, *keys]].iter_rows():
            if value is None or not limits.min <= value <= limits.max:
                yield Breach(step, name, value, low, high, dict(zip(keys, own, strict=True)))


@contextmanager
def guarded_outputs(
    out: FilePath, owner: Owner, name: str, storage: StorageOptions = None, **facts: object
) -> Iterator[Path]:
    """As `publishing`. If thresholds are broken, NAME.failed.json joins the earlier outputs."""
    try:
        with publishing(out, owner, storage) as draft:
            yield draft
    except ThresholdError as error:
        file, found = f"{name}.failed.json", [own._asdict() for own in error.breaches]
        for own in found:  # JSON has no infinity.
            own["value"] = str(own["value"]) if math.isinf(own["value"] or 0) else own["value"]
        content = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **facts,
            "failures": found,
        }
        try:
            with publishing(out, owner, storage, adds=True) as draft:
                (draft / file).write_text(json.dumps(content, indent=1, default=str) + "\n")
            where = f"{file} lists what failed."
        except PoissonError as failure:
            where = f"{file} could not be written: {failure}"
        error.args = (f"{error} No output was replaced, and {where}",)
        raise
