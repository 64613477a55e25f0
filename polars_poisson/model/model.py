"""`Model`: all that is known of a fit, with or without groups, and with or without its rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import MEMBER, with_keys
from polars_poisson.core.errors import FitError, listing, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.dataset import Dataset, Passes
from polars_poisson.data.reader import needed_columns
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.shards import LargeGroup, Shard, shards
from polars_poisson.data.sources import Partitions, Scan
from polars_poisson.data.spec import Spec
from polars_poisson.inference.estimates import Estimates
from polars_poisson.io.table import Frame
from polars_poisson.model.estimation import Settings
from polars_poisson.model.groups import Fitted, Outcome, Task, Visit, with_rows_again

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Where a fit's rows came from, and whether results per row should be lazy."""

    passes: Passes
    settings: Settings
    is_lazy: bool
    was_distributed: bool = False

    @property
    def frame(self) -> Frame:
        frame = self.passes.input.frame
        return frame.lazy() if self.is_lazy else frame

    @property
    def vcov_columns(self) -> tuple[str, ...]:
        return self.settings.vcov.columns(self.passes.input.schema)

    def without_executor(self) -> "Origin":
        """The same rows, read in this process."""
        if not isinstance(source := self.passes.input, Partitions):
            return self
        passes = replace(self.passes, input=Scan(source.frame, source.parts))
        return replace(self, passes=passes, was_distributed=True)

    def shards(self, also: Sequence[str] = ()) -> Iterator[Shard | LargeGroup]:
        self.passes.verify()
        names = [*self.vcov_columns, *also]
        return shards(self.passes.input, self.passes.spec, self.settings.budget, names)


class Doubts(NamedTuple):
    """`adequacy.error_ratio` for each of the first groups, and a family that would do better."""

    ratios: Array = np.full(1, np.nan)
    family: str | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """Each group is a row of `keys`, and is in one of `fitted` or in `failures`.

    Without `by=` there are no keys and one group, whose `dataset` is kept. A loaded model has no
    `origin`, and keeps the `doubts` that its rows gave.
    """

    spec: Spec
    fitted: Sequence[Fitted]
    keys: pl.DataFrame = field(default_factory=pl.DataFrame)
    failures: Mapping[int, str] = field(default_factory=dict)
    origin: Origin | None = None
    dataset: Dataset | None = None
    recipe: Recipe = field(default_factory=Recipe)
    doubts: Doubts = field(default_factory=Doubts)

    @classmethod
    def of(
        cls, estimates: Estimates, dataset: Dataset | None = None, origin: Origin | None = None
    ) -> "Model":
        return cls(
            estimates.spec, [Fitted(np.zeros(1, int), estimates)], origin=origin, dataset=dataset
        )

    def __getstate__(self) -> dict[str, object]:
        """A pickle carries no column that the model does not use, and no credentials."""
        state = {own.name: getattr(self, own.name) for own in fields(self)}
        if self.origin:
            passes = self.origin.passes.without_unused(*self.origin.vcov_columns)
            state["origin"] = passes and replace(self.origin, passes=passes)
            state["dataset"] = passes and self.dataset and replace(self.dataset, passes=passes)
        return state

    @property
    def by(self) -> tuple[str, ...]:
        return tuple(self.keys.columns)

    @property
    def n_groups(self) -> int:
        return self.keys.height if self.by else 1

    def require_single(self) -> None:
        if self.by:
            raise FitError("This describes one model. Pick a group first, with .group(key).")

    @property
    def estimates(self) -> Estimates:
        self.require_single()
        return self.fitted[0].estimates

    def rows_for(self, verb: str) -> Origin:
        if self.origin is None:
            raise FitError(
                f"{verb} needs the rows, and a loaded fit has none. Fit the model again."
            )
        return self.origin

    def with_recipe(self, recipe: Recipe) -> "Model":
        """The same model, for input from which `recipe` makes its rows."""
        return replace(self, recipe=recipe.leading_to([*self.by, *needed_columns(self.spec)]))

    @cached_property
    def homes(self) -> Array:
        """Per group its place in `fitted`, or -1, and its place there. The last is for no group."""
        homes = np.full((2, self.n_groups + 1), -1)
        for number, own in enumerate(self.fitted):
            homes[0, own.members], homes[1, own.members] = number, np.arange(len(own.members))
        return homes

    def groups(self, only: int | None = None) -> Iterator["Model | None"]:
        """Each group as a model of its own. Asked for `only` one, it keeps every column."""
        numbers = range(self.keys.height) if only is None else range(only, only + 1)
        if self.origin is None:
            yield from (self._alone(group, None) for group in numbers)
            return
        for shard in self.origin.shards(
            () if only is None else list(self.origin.passes.input.schema)
        ):
            own = range(shard.first, shard.first + shard.keys.height)
            yield from (self._alone(group, shard) for group in own if group in numbers)

    def _alone(self, group: int, shard: Shard | LargeGroup | None) -> "Model | None":
        if group in self.failures:
            return None
        home, at = self.homes[:, group]
        estimates = self.fitted[home].alone(at)
        if not (shard and self.origin):
            return Model.of(estimates).with_recipe(self.recipe)
        estimates, dataset = with_rows_again(estimates, shard, group, self.origin.settings.budget)
        origin = replace(self.origin, passes=dataset.passes)
        return Model.of(estimates, dataset, origin).with_recipe(self.recipe)

    def visit(self, task: Task[T], *, rows: bool, batched: bool) -> Outcome[T]:
        """`task` of every group. With `rows` it also gets the group's data, unless that is gone."""
        if not self.by:
            return Outcome([(self.fitted[0].members, task(self.estimates, self.dataset))])
        visit = Visit(task, batched, self.origin.settings.budget if self.origin else 0)
        with single_threaded_blas():
            if rows and self.origin:
                last = max((own.members.max() for own in self.fitted), default=0)
                for shard in self.origin.shards():
                    visit.with_rows(self.fitted, shard)
                    if shard.first + shard.keys.height > last:
                        break
            else:
                visit.without_rows(self.fitted)
        return visit.outcome

    def table(
        self, task: Task[pl.DataFrame], *, rows: bool = False, batched: bool = False
    ) -> pl.DataFrame:
        return self.keyed(self.visit(task, rows=rows, batched=batched))

    def keyed(self, outcome: Outcome[pl.DataFrame]) -> pl.DataFrame:
        """One frame, with the keys first. Groups without a result are left out, with a warning."""
        if not self.by:
            return outcome.results[0][1]
        errors = sorted(outcome.errors.items())
        for _, error in errors:
            if not (outcome.results and isinstance(error, FitError)):
                raise error
        if not outcome.results:
            raise FitError("No group has a model. glance() says why.")
        if errors:
            example = f"{listing(self.keys.row(errors[0][0]))}: {errors[0][1]}"
            warn(f"{len(errors):,} group(s) are left out, such as {example}")
        groups = np.concatenate([_numbers(*result) for result in outcome.results])
        frames = [frame for _, frame in outcome.results]
        rows = pl.concat(frames, how="diagonal", rechunk=True).drop(MEMBER, strict=False)
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable")
            groups, rows = groups[order], rows[order]
        return with_keys(self.keys[groups], rows)


def _numbers(members: Array, frame: pl.DataFrame) -> Array:
    if MEMBER in frame.columns:
        return members.take(frame[MEMBER].to_numpy())
    return np.resize(members, frame.height)
