"""From an input and a spec to a `Model`, and from that to one with other errors."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import polars as pl

from polars_poisson.core.errors import UsageError, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.contract import Contract
from polars_poisson.data.dataset import Passes
from polars_poisson.data.first_pass import FirstPass, first_pass
from polars_poisson.data.schema import check_spec
from polars_poisson.data.shards import over_shards
from polars_poisson.data.sources import InMemory, Input
from polars_poisson.data.spec import Spec
from polars_poisson.inference.covariance import vcov_for
from polars_poisson.inference.covariance.base import Vcov
from polars_poisson.model import messages
from polars_poisson.model.estimation import Settings, estimate, with_errors
from polars_poisson.model.groups import Fitted, fit_shard
from polars_poisson.model.model import Model, Origin

# Below this many rows, limiting BLAS's threads costs more than it saves.
_SMALL_ROWS = 2_000


def fit_model(
    source: Input,
    spec: Spec,
    settings: Settings,
    *,
    is_lazy: bool,
    first: FirstPass | None = None,
    contract: Contract | None = None,
) -> Model:
    check_spec(spec, source.schema)
    settings = replace(settings, vcov=vcov_for(spec, settings.vcov))
    if spec.by:
        # Bad values are the data's fault and not one group's, so all rows are checked first.
        (first,) = first_pass(source, [spec], None, contract)
        passes = Passes(source, first.sampled(spec), replace(first, units=None))
        return _warned_of_groups(_fit_groups(Origin(passes, settings, is_lazy)))
    is_small = isinstance(source, InMemory) and source.frame.height < _SMALL_ROWS
    with single_threaded_blas(when=not is_small):
        first = first or first_pass(source, [spec], settings.budget, contract)[0]
        estimates, dataset = estimate(source, spec, settings, first)
    for message in messages.sentences(messages.cautions(estimates)):
        warn(message)
    return Model.of(estimates, dataset, Origin(dataset.passes, settings, is_lazy))


@single_threaded_blas()
def _fit_groups(origin: Origin, only: Collection[int] | None = None) -> Model:
    spec, settings = origin.passes.spec, origin.settings
    task = partial(fit_shard, spec, settings, only)
    done = over_shards(origin.passes.input, spec, settings.budget, task, origin.vcov_columns)
    fitted = [Fitted(*result) for _, outcome in done for result in outcome.results]
    failures = {group: str(error) for _, own in done for group, error in own.errors.items()}
    return Model(
        spec, fitted, pl.concat(keys for keys, _ in done), failures, origin.without_executor()
    )


def _warned_of_groups(model: Model) -> Model:
    cautioned = sum(messages.count_cautioned(own.estimates) for own in model.fitted)
    if troubled := len(model.failures) + cautioned:
        warn(
            f"{troubled:,} of {model.keys.height:,} groups failed or need care. "
            "See `message` in glance()."
        )
    return model


@single_threaded_blas()
def with_vcov(model: Model, vcov: Vcov) -> Model:
    if model.spec.survey:
        raise UsageError("A survey's design decides its errors. For others, fit with weights=.")
    origin, vcov = model.rows_for("with_vcov"), vcov_for(model.spec, vcov)
    origin = replace(origin, settings=replace(origin.settings, vcov=vcov))
    model = replace(model, origin=origin)
    if model.by and origin.vcov_columns:
        origin.passes.verify(*origin.vcov_columns)
    outcome = model.visit(partial(with_errors, vcov=vcov), rows=True, batched=True)
    fitted = [Fitted(*result) for result in outcome.results]
    if not model.by:
        for message in messages.sentences(messages.variance_cautions(fitted[0].estimates)):
            warn(message)
        return replace(model, fitted=fitted)
    failures = {group: str(error) for group, error in outcome.errors.items()}
    if model.failures:  # It may have been only their errors that failed.
        again = _fit_groups(origin, only=list(model.failures))
        fitted, failures = [*fitted, *again.fitted], {**failures, **again.failures}
    return _warned_of_groups(replace(model, fitted=fitted, failures=failures))
