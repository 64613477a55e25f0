"""`Fit` for `by=`: the same verbs, with each group's keys as first columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NoReturn

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.columns import GLANCE, Names, as_names, output, with_keys
from polars_poisson.core.errors import FitError, listing, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.core.progress import tracked
from polars_poisson.data.dataset import Passes
from polars_poisson.data.first_pass import first_pass
from polars_poisson.data.keys import find_groups
from polars_poisson.data.shards import shards
from polars_poisson.data.sources import Input
from polars_poisson.data.spec import Spec, cluster_columns
from polars_poisson.inference.covariance.sandwich import check_vcov
from polars_poisson.inference.estimates import coefficient_names
from polars_poisson.inference.wald import wald_columns
from polars_poisson.model import summary
from polars_poisson.model import tidy as frames
from polars_poisson.model.estimation import Settings, aliasing_note, cautions, estimate
from polars_poisson.model.fit import Fit, Origin, Vcov, without_data
from polars_poisson.model.groups import Groups, estimate_groups
from polars_poisson.model.stacks import Stacked

Piece = tuple[Array, pl.DataFrame]
"""Result rows, and the number of each one's group."""


def _per_group(verb: Callable[..., pl.DataFrame], *, rows: bool) -> Any:
    @wraps(verb)
    def on_groups(self: "GroupedFit", *args: Any, **kwargs: Any) -> pl.DataFrame:
        return across_groups([self], lambda fit: verb(fit, *args, **kwargs), rows=rows)

    return on_groups


class GroupedFit(Fit):
    """A model for each group. A group that failed has only its row in `glance`."""

    def __init__(
        self, groups: Groups, settings: Settings | None = None, origin: Origin | None = None
    ) -> None:
        self._groups, self._settings, self._origin = groups, settings, origin

    @property
    def _scorer(self) -> Groups:
        return self._groups

    def _saved_form(self) -> Groups:
        return self._groups

    @property
    def _cluster_columns(self) -> tuple[str, ...]:
        assert self._origin and self._settings
        return cluster_columns(self._settings.cluster, self._origin.input.schema)

    def _learn_leverage(self) -> None:
        if self._origin and self._settings:
            self._groups.learn_leverage(self._origin.input, self._settings.budget)

    def _members(self, *, rows: bool, only: int | None = None) -> Iterator[Fit | None]:
        """Each group as a fit of its own. To have `rows`, it is fitted from them again."""
        groups, origin, settings = self._groups, self._origin, self._settings
        numbers = range(groups.table.height) if only is None else [only]
        if not (rows and origin and settings):
            yield from (Fit(own) if (own := groups.member(group)) else None for group in numbers)
            return
        origin.passes.verify()
        others = list(origin.input.schema) if only is not None else self._cluster_columns
        for shard in shards(origin.input, groups.spec, self.by, settings.budget, others):
            for group in range(shard.keys.height):
                if shard.first + group not in numbers:
                    continue
                if shard.first + group in groups.failures:
                    yield None
                    continue
                estimates, dataset = estimate(source := shard.input(group), groups.spec, settings)
                yield Fit(estimates, dataset, Origin(source, dataset.passes, origin.is_lazy))

    def group(self, *key: Any) -> Fit:
        """One group's model as a `Fit` of its own, for its charts and report."""
        table = self._groups.table
        if (
            len(key) != table.width
            or (number := find_groups(pl.DataFrame([key], table.columns, orient="row"), table)[0])
            < 0
        ):
            raise FitError(f"There is no group {listing(key)} of {listing(self.by)}.")
        if (fit := next(self._members(rows=True, only=int(number)))) is None:
            raise FitError(
                f"The group {listing(key)} has no model: {self._groups.failures[number]}"
            )
        return fit._with_recipe(self._recipe)

    def _keyed(self, pieces: Iterable[Piece]) -> pl.DataFrame:
        numbers, results = zip(*pieces, strict=True)
        groups, rows = np.concatenate(numbers), pl.concat(results, how="diagonal", rechunk=True)
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable")
            groups, rows = groups[order], rows[order]
        return with_keys(self._groups.table[groups], rows)

    def _tidy(self, options: frames.TidyOptions) -> pl.DataFrame:
        if options.conf_method == "profile" or options.include_reference:
            return across_groups(
                [self], lambda fit: fit._tidy(options), rows=options.conf_method == "profile"
            )
        if options.per != 1:
            self._groups.spec.require_rate()
        singles = (
            (group, frames.tidy(own, None, options)) for group, own in self._groups.singles.items()
        )
        pieces = [_stack_tidy(stack, options) for stack in self._groups.stacks]
        pieces += [(np.full(rows.height, group), rows) for group, rows in singles]
        nothing = frames.coefficient_frame(
            [], wald_columns(np.zeros(0), np.zeros(0), np.inf, 0.5), [], components=False
        )
        return self._keyed(pieces or [(np.zeros(0, int), nothing)])

    def glance(self) -> pl.DataFrame:
        groups = self._groups
        rows = {group: frames.glance_values(own) for group, own in groups.singles.items()}
        failed = {"converged": False, "family": groups.spec.family}
        rows |= {group: failed | {"message": message} for group, message in groups.failures.items()}
        pieces = [_stack_glance(stack) for stack in groups.stacks]
        if rows:
            pieces.append(
                (
                    np.array(list(rows)),
                    output(**{name: [row.get(name) for row in rows.values()] for name in GLANCE}),
                )
            )
        return self._keyed(pieces)

    def with_vcov(self, vcov: Vcov = "model", cluster: Names = None) -> Fit:
        if not (self._origin and self._settings):
            raise without_data("with_vcov")
        check_vcov(vcov, names := as_names(cluster), self._groups.spec.family)
        self._origin.passes.verify(*cluster_columns(names, self._origin.input.schema))
        settings = replace(self._settings, vcov=vcov, cluster=names)
        return _fitted(self._origin, self.by, settings)._with_recipe(self._recipe)

    vcov = _per_group(Fit.vcov, rows=False)
    absorbed = _per_group(Fit.absorbed, rows=False)
    contrast = _per_group(Fit.contrast, rows=False)
    relativities = _per_group(Fit.relativities, rows=False)
    anova = _per_group(Fit.anova, rows=True)
    goodness_of_fit = _per_group(Fit.goodness_of_fit, rows=True)
    dispersion_test = _per_group(Fit.dispersion_test, rows=True)
    adjusted_rates = _per_group(Fit.adjusted_rates, rows=True)
    rate_ratios = _per_group(Fit.rate_ratios, rows=True)

    def _one_model_only(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FitError("This describes one model. Pick a group first, with .group(key).")

    rootogram = mean_variance = _one_model_only
    plot = property(_one_model_only)

    def _summary(self) -> summary.Summary:
        return summary.of_groups(self._groups.spec, self.by, self.glance())


def _stack_tidy(stack: Stacked, options: frames.TidyOptions) -> Piece:
    names, (member, column) = coefficient_names(stack.encoding), np.nonzero(stack.owns)
    present = stack.present[stack.owns]
    values = (stack.coefficients + options.shifts(stack.encoding, names))[stack.owns]
    errors = np.sqrt(stack.covariance.variances()[stack.owns])
    residual = stack.statistics["df_residual"][member]
    degrees = options.degrees(residual if stack.spec.family == "quasipoisson" else np.inf, residual)
    values, errors = np.where(present, [values, errors], np.nan)
    numbers = wald_columns(
        values,
        errors,
        degrees,
        options.conf_level,
        exponentiate=options.exponentiate,
    )
    labels = frames.coefficient_frame(names, {}, ["ok"] * len(names), components=False).drop(
        "status"
    )[column]
    status = pl.Series(["aliased", "ok"]).gather(present.astype(int))
    return stack.members[member], labels.hstack(output(**numbers, status=status))


def _stack_glance(stack: Stacked) -> Piece:
    count, empty = len(stack.members), stack.owns & ~stack.present
    names = np.array([name.name for _, name in coefficient_names(stack.encoding)], object)
    messages = pl.repeat(None, count, dtype=pl.String, eager=True)
    if len(noted := np.flatnonzero(empty.any(axis=1))):
        messages = messages.scatter(
            noted, [aliasing_note(names[empty[at]].tolist()) for at in noted]
        )
    labels = {"family": stack.spec.family, "vcov": stack.covariance.label}
    found = (
        stack.statistics
        | {"n_clusters": np.full(count, np.nan)}
        | {name: pl.repeat(text, count, eager=True) for name, text in labels.items()}
    )
    return stack.members, output(**{name: found.get(name, messages) for name in GLANCE})


@single_threaded_blas()
def across_groups(
    fits: Sequence[GroupedFit], verb: Callable[..., pl.DataFrame], *, rows: bool = True
) -> pl.DataFrame:
    """`verb` of each group's fits. Groups for which it fails are left out, with a warning."""
    first, pieces, refusals = fits[0], [], {}
    table = first._groups.table
    if not all(table.equals(fit._groups.table) for fit in fits):
        raise FitError("The fits are not on the same rows: their groups differ.")
    members = zip(*(fit._members(rows=rows) for fit in fits), strict=True)
    for group, own in tracked(enumerate(members), "Groups", table.height):
        if all(own):
            try:
                result = verb(*own)
                pieces.append((np.full(result.height, group), result))
            except FitError as error:
                refusals[group] = error
    if not pieces:
        raise next(iter(refusals.values()), FitError("No group has a model. glance() says why."))
    if refusals:
        group, reason = next(iter(refusals.items()))
        warn(
            f"{len(refusals):,} group(s) are left out, such as {listing(table.row(group))}: "
            f"{reason}"
        )
    return first._keyed(pieces)


@single_threaded_blas()
def _fitted(origin: Origin, by: tuple[str, ...], settings: Settings) -> GroupedFit:
    groups = estimate_groups(origin.input, origin.passes.spec, by, settings)
    troubled = len(groups.failures) + sum(bool(cautions(own)) for own in groups.singles.values())
    if troubled:
        warn(
            f"{troubled:,} of {groups.table.height:,} groups failed or need care. See "
            "`message` "
            "in glance()."
        )
    return GroupedFit(groups, settings, origin)


def fit_groups(
    source: Input, spec: Spec, by: tuple[str, ...], settings: Settings, *, is_lazy: bool
) -> GroupedFit:
    # Bad values are the data's fault and not one group's, so all rows are checked first.
    (found,) = first_pass(source, [spec], budget=None)
    return _fitted(Origin(source, Passes(source, spec, found), is_lazy), by, settings)
