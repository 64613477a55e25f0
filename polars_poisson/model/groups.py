"""A task for each group: for the small ones in stacks, and for the rest one by one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.errors import PoissonError
from polars_poisson.core.group_axis import FitAloneError, joined, taken
from polars_poisson.core.parallel import each
from polars_poisson.core.progress import tracked
from polars_poisson.data.dataset import Dataset, prepare
from polars_poisson.data.shards import LargeGroup, Shard
from polars_poisson.data.spec import Spec
from polars_poisson.data.stacks import FitData, ShardRows, can_stack
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.refit import rebased
from polars_poisson.model.estimation import Settings, estimate, estimate_stack

T = TypeVar("T")
Task = Callable[[Estimates, FitData | None], T]


class Fitted(NamedTuple):
    """The groups with these numbers: a stack, or one group without the group axis."""

    members: Array
    estimates: Estimates

    def below(self, stop: int) -> "Fitted":
        """Only the members with lower numbers, of which there must be some."""
        return taken(self, np.flatnonzero(self.members < stop)) if self.estimates.groups else self

    def alone(self, at: int) -> Estimates:
        return self.estimates.alone(at) if self.estimates.groups else self.estimates


@dataclass
class Outcome(Generic[T]):
    """A result for each set of groups, and the error of each group that has none."""

    results: list[tuple[Array, T]] = field(default_factory=list)
    errors: dict[int, PoissonError] = field(default_factory=dict)

    def stack(
        self, task: Callable[[Array], T], chunks: Sequence[Array], numbers: Callable[[Array], Array]
    ) -> Array:
        """Run `task` on each chunk, less the groups that it leaves alone. Returns those done."""

        def attempt(chunk: Array) -> list[tuple[Array, T]]:
            while len(chunk):
                try:
                    return [(chunk, task(chunk))]
                except FitAloneError as error:
                    chunk = chunk[~error.groups]
            return []

        done = [pair for own in each(attempt, chunks) for pair in own]
        self.results += [(numbers(chunk), result) for chunk, result in done]
        return np.concatenate([np.zeros(0, int), *(chunk for chunk, _ in done)])

    def single(self, group: int, task: Callable[[], T]) -> None:
        try:
            self.results.append((np.array([group]), task()))
        except PoissonError as error:
            self.errors[group] = error.with_traceback(None)


def _form(estimates: Estimates) -> object:
    """Stacks of one form and encoding have the same arrays."""
    predictors = estimates.solution.predictors
    rays = [(len(p.directions), p.alias_probe is None, p.limit_probe is None) for p in predictors]
    return estimates.covariance.exact is None, *rays


def _merged(stacks: Sequence[tuple[Array, Estimates]]) -> list[tuple[Array, Estimates]]:
    alike: dict[object, list[tuple[Array, Estimates]]] = {}
    for stack in stacks:
        alike.setdefault(_form(stack[1]), []).append(stack)
    return [taken(stack, np.argsort(stack[0])) for stack in map(joined, alike.values())]


def fit_shard(
    spec: Spec, settings: Settings, only: Collection[int] | None, shard: Shard | LargeGroup
) -> tuple[pl.DataFrame, Outcome[Estimates]]:
    """The shard's keys, and the fits of its groups."""
    outcome, left = Outcome[Estimates](), np.arange(shard.keys.height)
    left = left if only is None else left[np.isin(left + shard.first, list(only))]
    rows = ShardRows.of(shard, spec) if isinstance(shard, Shard) and can_stack(spec) else None
    if rows and (encoding := rows.shared_encoding()):
        done = outcome.stack(
            lambda groups: estimate_stack(rows.stacked(groups, encoding), settings.vcov),
            rows.chunks(left, encoding.total_width),
            partial(np.add, shard.first),
        )
        left, outcome.results = np.setdiff1d(left, done), _merged(outcome.results)

    def fit_alone(group: int) -> Estimates:
        return estimate(shard.input(group), spec, settings)[0]

    for group in tracked(left.tolist(), "Fitting groups", len(left)):
        outcome.single(shard.first + group, partial(fit_alone, group))
    return shard.keys, outcome


@dataclass(frozen=True)
class Visit(Generic[T]):
    """A task for groups that are fitted. Unless it is `batched`, it sees one group at a time."""

    task: Task[T]
    batched: bool
    budget: float
    outcome: Outcome[T] = field(default_factory=Outcome)

    def without_rows(self, fitted: Sequence[Fitted]) -> None:
        for own in fitted:
            places = np.arange(len(own.members))
            if self.batched and own.estimates.groups:
                task = partial(self._on_stack, own, None)
                places = np.setdiff1d(places, self.outcome.stack(task, [places], own.members.take))
            self._one_by_one(own, places, None)

    def with_rows(self, fitted: Sequence[Fitted], shard: Shard | LargeGroup) -> None:
        stacks = [own for own in fitted if own.estimates.groups and self.batched]
        rows = (
            ShardRows.of(shard, stacks[0].estimates.spec)
            if stacks and isinstance(shard, Shard)
            else None
        )
        for own in fitted:
            groups = own.members - shard.first
            places = np.flatnonzero((groups >= 0) & (groups < shard.keys.height))
            if rows and own.estimates.groups:
                order = np.argsort(groups)
                chunks = rows.chunks(groups[places], own.estimates.encoding.total_width)
                chunks = [order[np.searchsorted(groups, chunk, sorter=order)] for chunk in chunks]
                task = partial(self._on_stack, own, rows)
                places = np.setdiff1d(places, self.outcome.stack(task, chunks, own.members.take))
            self._one_by_one(own, places, shard)

    def _on_stack(self, fitted: Fitted, rows: ShardRows | None, places: Array) -> T:
        is_all = np.array_equal(places, np.arange(len(fitted.members)))
        estimates = fitted.estimates if is_all else taken(fitted.estimates, places)
        data = (
            rows.stacked(fitted.members[places] - rows.shard.first, estimates.encoding)
            if rows
            else None
        )
        with np.errstate(all="ignore"):
            return self.task(estimates, data)

    def _one_by_one(self, fitted: Fitted, places: Array, shard: Shard | LargeGroup | None) -> None:
        def alone(at: int) -> T:
            estimates, group = fitted.alone(at), int(fitted.members[at])
            if shard is None:
                return self.task(estimates, None)
            return self.task(*with_rows_again(estimates, shard, group, self.budget))

        for at in tracked(places.tolist(), "Groups", len(places)):
            self.outcome.single(int(fitted.members[at]), partial(alone, at))


def with_rows_again(
    estimates: Estimates, shard: Shard | LargeGroup, group: int, budget: float
) -> tuple[Estimates, Dataset]:
    source = shard.input(group - shard.first)
    dataset = prepare(source, estimates.spec, budget, known=estimates.encoding)[0]
    return replace(
        estimates, solution=rebased(estimates.solution, dataset), dropped=dataset.dropped
    ), dataset
