"""A model per group: the small ones stacked, the rest one by one through the usual path."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import DataError, PoissonError
from polars_poisson.core.progress import tracked
from polars_poisson.data.dataset import prepare
from polars_poisson.data.keys import Runs, find_groups
from polars_poisson.data.reader import Reader
from polars_poisson.data.rules import Failures
from polars_poisson.data.shards import Shard, shards
from polars_poisson.data.sources import InMemory, Input
from polars_poisson.data.spec import Spec, cluster_columns
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.estimation import Settings, estimate
from polars_poisson.model.scoring import ModelScorer, Request, Scores, unseen_groups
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

    def learn_leverage(self, source: Input, budget: float) -> None:
        """The leverage of absorbed factors needs each group's rows again."""
        if not self.spec.formula.parts[0].absorbed:
            return
        for shard in shards(source, self.spec, tuple(self.keys), budget):
            for group in range(shard.keys.height):
                if scorer := self._scorers.get(shard.first + group):
                    scorer.learn_leverage(prepare(shard.input(group), self.spec, budget)[0])

    def member(self, group: int) -> Estimates | None:
        stack, at = self._homes[:, group]
        return self.stacks[stack].member(at) if stack >= 0 else self.singles.get(group)

    def score(self, frame: pl.DataFrame, request: Request) -> Scores:
        groups = find_groups(frame, self.table)
        values = np.empty((len(request.names), frame.height))
        nulls, unseen = Counter[str](), Failures()
        for rows, scores in self._pieces(frame, groups, request):
            if len(rows) == frame.height:
                return scores
            values[:, rows], nulls, unseen = (
                scores.values,
                nulls + scores.nulls,
                unseen + scores.unseen,
            )
        return Scores(values, nulls, unseen)

    def _pieces(
        self, frame: pl.DataFrame, groups: Array, request: Request
    ) -> Iterator[tuple[Array, Scores]]:
        homes = self._homes[0].take(groups)
        for number, stack in enumerate(self.stacks):
            rows = np.flatnonzero(homes == number)
            own = frame if len(rows) == frame.height else frame[rows]
            yield rows, stack.score(own, request, self._homes[1].take(groups[rows]))
        rest = np.flatnonzero(homes < 0)
        runs = Runs(groups[rest] + 1, self.table.height + 1)
        for group in (np.flatnonzero(runs.sizes) - 1).tolist():
            rows = rest[runs[group + 1]]
            if group in self.singles:
                yield rows, self._scorers[group].score(frame[rows], request)
            else:
                why = (
                    f"It has no model: {self.failures[group]}"
                    if group >= 0
                    else "It was not in the fitted data."
                )
                yield rows, unseen_groups(frame[rows, list(self.keys)], len(request.names), why)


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
    for shard in shards(
        source, spec, by, settings.budget, cluster_columns(settings.cluster, source.schema)
    ):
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
