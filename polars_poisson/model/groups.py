"""A model per group: the small ones stacked, the rest one by one through the usual path."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_poisson.core.blocks import Array
from polars_poisson.core.errors import DataError, PoissonError, listing
from polars_poisson.core.progress import tracked
from polars_poisson.data.batches import Reader
from polars_poisson.data.encoder import UNSEEN_ADVICE
from polars_poisson.data.groups import Runs, Shard, find_groups, shards
from polars_poisson.data.sources import InMemory, Input
from polars_poisson.data.spec import Spec
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.estimation import Settings, estimate
from polars_poisson.model.scoring import ModelScorer, Request
from polars_poisson.model.stacks import Stacked, can_stack, fit_stacked


@dataclass(frozen=True, eq=False)
class Groups:
    """Every group is a row of `table`, and is in one of `stacks`, `singles` or `failures`."""

    spec: Spec
    table: pl.DataFrame
    stacks: list[Stacked] = field(default_factory=list)
    singles: dict[int, Estimates] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def keys(self) -> Sequence[str]:
        return self.table.columns

    @cached_property
    def _homes(self) -> Array:
        """Per group its stack, or -1, and its place there. The last column is for no group."""
        homes = np.full((2, self.table.height + 1), -1)
        for number, stack in enumerate(self.stacks):
            homes[0, stack.members], homes[1, stack.members] = number, np.arange(len(stack.members))
        return homes

    @cached_property
    def _scorers(self) -> dict[int, ModelScorer]:
        return {group: ModelScorer(estimates) for group, estimates in self.singles.items()}

    def member(self, group: int) -> Estimates | None:
        stack, at = self._homes[:, group]
        return self.stacks[stack].member(at) if stack >= 0 else self.singles.get(group)

    def score(self, frame: pl.DataFrame, request: Request) -> Array:
        groups = find_groups(frame, self.table)
        homes, values = (
            self._homes[0].take(groups),
            np.full((len(request.names), frame.height), np.nan),
        )
        for number, stack in enumerate(self.stacks):
            rows = np.flatnonzero(homes == number)
            if len(rows) == frame.height:
                return stack.score(frame, request, self._homes[1].take(groups))
            values[:, rows] = stack.score(frame[rows], request, self._homes[1].take(groups[rows]))
        rest = np.flatnonzero(homes < 0)
        runs = Runs(groups[rest] + 1, self.table.height + 1)
        for group in (np.flatnonzero(runs.sizes) - 1).tolist():
            rows = rest[runs[group + 1]]
            if group in self.singles:
                values[:, rows] = self._scorers[group].score(frame[rows], request)
            elif (
                request.strict
                and not (unknown := frame[rows, list(self.keys)].drop_nulls()).is_empty()
            ):
                why = (
                    f"has no model: {self.failures[group]}"
                    if group >= 0
                    else "was not in the fitted data."
                )
                raise DataError(
                    f"The group {listing(unknown.row(0))} of {listing(self.keys)} {why} "
                    f"{UNSEEN_ADVICE}"
                )
        return values


def _stack_of(shard: Shard, spec: Spec, settings: Settings) -> Stacked | None:
    reader = Reader(spec, shard.frame.schema)
    batch, kept, _, failures = reader(InMemory(shard.frame).whole(reader.selection))
    failures.raise_if_any()
    if batch is None:
        return None
    runs = shard.runs if kept is None else Runs(shard.runs.ids[kept], len(shard.runs.sizes))
    try:
        stack = fit_stacked(spec, settings, batch, runs)
    except DataError:  # These groups lack a named level. Each will say so.
        return None
    if stack is None:
        return None
    stack.statistics["n_dropped"] = (shard.runs.sizes - runs.sizes)[stack.members]
    return replace(stack, members=stack.members + shard.first)


def estimate_groups(source: Input, spec: Spec, by: tuple[str, ...], settings: Settings) -> Groups:
    found, tables = Groups(spec, pl.DataFrame()), []
    for shard in shards(source, spec, by, settings.budget, settings.cluster):
        tables.append(shard.keys)
        alone = np.arange(tables[-1].height)
        if (
            isinstance(shard, Shard)
            and can_stack(spec, settings)
            and (stack := _stack_of(shard, spec, settings))
        ):
            found.stacks.append(stack)
            alone = np.delete(alone, stack.members - shard.first)
        for group in tracked(alone.tolist(), "Fitting groups", len(alone)):
            try:
                found.singles[shard.first + group] = estimate(shard.input(group), spec, settings)[0]
            except PoissonError as error:
                found.failures[shard.first + group] = str(error)
    return replace(found, table=pl.concat(tables))
