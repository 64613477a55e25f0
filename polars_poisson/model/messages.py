"""What a fit says of itself: its warnings, and the `message` of `glance`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import listing
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.inference.estimates import Estimates, Status

# A group's place in its stack. For a single fit it is empty.
At = tuple[int, ...]


class Note(NamedTuple):
    applies: PerGroup
    text: str | Callable[[At], str]

    def of(self, at: At) -> str:
        return self.text if isinstance(self.text, str) else self.text(at)


def _named(estimates: Estimates, marks: Array) -> str:
    return listing(estimates.labels[k] for k in marks.nonzero()[0].tolist())


def _separation(estimates: Estimates, at: At) -> str:
    count = estimates.statistics.n_separated[at]
    separated = estimates.status[at] == Status.SEPARATED
    rows = "rows have" if count > 1 else "row has"
    text = f"Separation: {count:,.0f} {rows} no events and a fitted mean of exactly 0."
    if separated.any():
        text += f" The other rows do not determine {_named(estimates, separated)}."
    encoding = estimates.encoding
    absorbed = {encoding.slots[i] for i in encoding.parts[0].absorbed}
    for slot, (item, totals) in enumerate(
        zip(encoding.factors, estimates.level_totals, strict=True)
    ):
        events, first = totals.events[at], int((totals.exposure[at] > 0).argmax())
        name, is_empty = item.variable.source.text, (events == 0) & (totals.exposure[at] > 0)
        if is_empty.any() and not item.has_spare and estimates.spec.family.takes_shrinkage:
            text += f" A random intercept, (1 | {name}), gives levels without events an estimate."
        if events[first] == 0 and slot not in absorbed and not item.has_spare:
            name, best = item.variable.name, item.labels[int(events.argmax())]
            text += (
                f" The reference level {item.labels[first]!r} of {name!r} has no events: pass "
                f"reference={ {name: best}!r}."
            )
    return text


def variance_cautions(estimates: Estimates) -> Iterator[Note]:
    if estimates.covariance.vcov.is_robust:
        undefined = np.isnan(estimates.std_errors) & (estimates.status == Status.OK)
        undefined &= estimates.is_listed

        def text(at: At) -> str:
            why, names = estimates.covariance.why_undefined(at), _named(estimates, undefined[at])
            return f"{why} for {names}, whose errors are null."

        yield Note(undefined.any(axis=-1), text)
    if estimates.covariance.vcov.is_design:
        yield Note(
            np.isnan(estimates.degrees),
            "The design has no degrees of freedom left for this many coefficients, so tests and "
            "limits are null. Drop terms.",
        )


def cautions(estimates: Estimates) -> Iterator[Note]:
    """What a user must not miss. Each is a warning at the fit, and part of its message."""
    found, count = estimates.statistics, estimates.solution.count
    yield Note(
        found.converged == 0,
        lambda at: (
            f"The fit did not converge in {found.iterations[at]:.0f} iterations, "
            "so its numbers are not reliable."
        ),
    )
    yield Note(
        np.isnan(found.scale) & (found.df_residual > 0),
        "The model fits every row exactly, so the scale and the errors are null.",
    )
    yield Note(found.n_separated > 0, partial(_separation, estimates))
    drifting = (estimates.status == Status.SEPARATED) & estimates.is_listed
    drifting[found.n_separated > 0, ..., : count.design.layout.width] = False
    yield Note(
        drifting.any(axis=-1),
        lambda at: estimates.spec.family.drift_message.format(
            names=_named(estimates, drifting[at])
        ),
    )
    if (shrinkage := estimates.solution.shrinkage) and shrinkage.held:
        encoding = estimates.encoding
        names = listing(encoding.curves[k - len(encoding.random)].name for k in shrinkage.held)
        text = f"Left without bends, for too few events to choose a smoothness: {names}."
        yield Note(True, text)
    yield from variance_cautions(estimates)


def notes(estimates: Estimates) -> Iterator[Note]:
    yield from cautions(estimates)
    aliased = estimates.status == Status.ALIASED
    yield Note(
        aliased.any(axis=-1),
        lambda at: f"Aliased with earlier terms, and left out: {_named(estimates, aliased[at])}.",
    )
    if shrinkage := estimates.solution.shrinkage:
        for position, std_dev in zip(estimates.encoding.random, shrinkage.std_devs, strict=False):
            name = estimates.encoding.variables[position].name
            text = f"The variance of {name!r} is 0, its boundary: its levels differ only by chance."
            yield Note(std_dev == 0, text)
    yield from map(Note._make, estimates.solution.family.notes())
    yield Note(
        estimates.solution.rank_is_bound,
        "With three or more absorbed factors, rank is an upper bound and df_residual a lower one.",
    )


def sentences(found: Iterable[Note]) -> list[str]:
    """Of a single fit."""
    return [note.of(()) for note in found if note.applies]


def messages(estimates: Estimates) -> list[str | None]:
    """One for each group."""
    if not estimates.groups:
        return [" ".join(sentences(notes(estimates))) or None]
    texts: list[str | None] = [None] * estimates.groups[0]
    for note in notes(estimates):
        for at in np.flatnonzero(note.applies).tolist():
            texts[at] = f"{texts[at] or ''} {note.of((at,))}".lstrip()
    return texts


def count_cautioned(estimates: Estimates) -> int:
    return int(np.any([note.applies for note in cautions(estimates)], axis=0).sum())
