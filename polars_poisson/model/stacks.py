"""Many small groups fitted together, in the columns of one shared encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, Scatter, scaled
from polars_poisson.core.blocks import BLOCK_ROWS, Block
from polars_poisson.core.parallel import WORKERS, each
from polars_poisson.data.encoder import encode
from polars_poisson.data.keys import Runs
from polars_poisson.data.learning import learn
from polars_poisson.data.reader import Batch
from polars_poisson.data.spec import LARGEST, Spec
from polars_poisson.data.totals import (
    LevelTotals,
    Totals,
    level_totals,
    risk_and_events,
    row_totals,
)
from polars_poisson.formula.encoding import Encoding
from polars_poisson.inference.covariance.leverage import Leverage
from polars_poisson.inference.covariance.sandwich import (
    LEVERAGE_KINDS,
    meat_tables,
    model_covariance,
    sandwich,
)
from polars_poisson.inference.estimates import Covariance, Estimates, defined, design_of
from polars_poisson.inference.statistics import cancels, null_deviance, summarise
from polars_poisson.model.estimation import Settings
from polars_poisson.model.scoring import Judged, Linear, Request, Scores, score_rows
from polars_poisson.solver.design import Design, Layout
from polars_poisson.solver.families import POISSON
from polars_poisson.solver.likelihood import joint_matrix
from polars_poisson.solver.products import Form, Products, Ray
from polars_poisson.solver.solution import Predictor, Solution
from polars_poisson.solver.stacked import solve_stack

# Past these a group is as quick to fit by itself, with factors kept as codes.
_MAX_WIDTH, _MAX_VALUES = 64, 100_000
_CHUNK_VALUES = 800_000


def _dense_design(encoding: Encoding) -> Design:
    return Design(Layout(encoding.design_terms(0), encoding.sizes, expand=True))


@dataclass(frozen=True, eq=False)
class Stacked:
    """Arrays with a leading axis over the `members`, which are numbers of groups.

    A group `owns` the columns that it would have alone. Of those, the ones not `present` are
    all zero in it, and so aliased.
    """

    spec: Spec
    encoding: Encoding
    members: Array
    coefficients: Array
    information: Array
    covariance: Covariance
    owns: Array
    present: Array
    statistics: dict[str, Array]
    level_exposure: Sequence[Array]
    level_events: Sequence[Array]

    @cached_property
    def design(self) -> Design:
        return _dense_design(self.encoding)

    def member(self, at: int) -> Estimates:
        """One group as the fit that it would have had alone."""
        totals = [
            LevelTotals(pl.Series(item.labels), exposure[at], events[at]).take(
                np.flatnonzero(exposure[at])
            )
            for item, exposure, events in zip(
                self.encoding.factors, self.level_exposure, self.level_events, strict=True
            )
        ]
        levels = (own.values for own in totals)
        learnt = (
            replace(item, levels=next(levels)) if item.is_factor else item
            for item in self.encoding.learnt
        )
        encoding, present = (
            replace(self.encoding, learnt=tuple(learnt)),
            self.present[at][self.owns[at]],
        )
        found = {name: values[at].item() for name, values in self.statistics.items()}
        predictor = Predictor(
            design=design_of(encoding, 0, 1),
            free=np.flatnonzero(present),
            coefficients=self.coefficients[at][self.owns[at]],
            rank=int(present.sum()),
            aliased=np.flatnonzero(~present),
            alias_probe=None
            if present.all()
            else Ray(np.random.default_rng(0).uniform(1, 2, len(present)) * ~present),
        )
        free, own = np.ix_(self.present[at], self.present[at]), self.covariance
        covariance = replace(
            own,
            bread=own.bread[at][free],
            matrix=own.matrix[at][free],
            noise=None if own.noise is None else np.asarray(own.noise[at]),
            exact=None if own.exact is None else own.exact[at][free],
        )
        deviance = found["deviance"]
        solution = Solution(
            POISSON,
            (predictor,),
            self.information[at][free],
            deviance,
            deviance,
            found["pearson_chi2"],
            True,
            int(found["iterations"]),
        )
        return Estimates(self.spec, encoding, solution, covariance, found, totals)

    def _linear(self, block: Block, at: Array, needs: str | None) -> Linear:
        products, eta = Products(self.design, block), np.zeros(len(block))
        x, empty = products.rows() if needs else None, self.owns & ~self.present
        for values, column in zip(products.dense, self.design.dense_slots, strict=True):
            eta += self.coefficients[:, column].take(at) * values
            if empty[:, column].any():
                eta[empty[:, column].take(at) & (values != 0)] = np.nan
        for codes, exposure in zip(block.codes, self.level_exposure, strict=True):
            eta[exposure[at, codes] == 0] = np.nan

        def form(matrix: Array | None) -> Any:
            if matrix is None or x is None:
                return None
            own = x * self.present[at]
            return np.einsum("ni,nij,nj->n", own, matrix[at], own)

        wants_variance, found = needs not in (None, "spread"), self.statistics
        return Linear(
            family=POISSON,
            etas=[eta],
            variance=defined(form(self.covariance.matrix), form(self.covariance.floor))
            if wants_variance
            else None,
            spread=form(self.covariance.bread) if needs == "spread" else None,
            degrees=found["df_residual"].take(at) if self.spec.family == "quasipoisson" else np.inf,
            scale=found["scale"].take(at),
            rank=found["rank"].take(at),
        )

    def score(self, frame: pl.DataFrame, request: Request, at: Array) -> Scores:
        """`at` holds each row's place among the members."""

        def judge(block: Block, rows: Array) -> Judged:
            linear = self._linear(block, at[rows], request.needs)
            return Judged(linear, np.isnan(linear.etas[0]), np.zeros(len(block), bool))

        size = 16 * BLOCK_ROWS // max(16, self.design.layout.width ** (2 if request.needs else 1))
        return score_rows(self.spec, self.encoding, frame, request, judge, size)


def _owned_columns(design: Design, seen: Sequence[Array], groups: int) -> Array:
    """A group's own reference is the first level that it has."""
    owns = np.ones((groups, design.layout.width), bool)
    for term in design.layout.terms:
        mask = np.ones((groups, 1), bool)
        for factor, coding in zip(term.factors, term.codings, strict=True):
            own = (
                seen[factor]
                if coding == "full"
                else (seen[factor] & (seen[factor].cumsum(axis=1) > 1))[:, 1:]
            )
            mask = (own[:, :, None] & mask[:, None, :]).reshape(groups, -1)
        owns[:, term.columns] = mask
    return owns


def _fit_chunk(
    spec: Spec,
    encoding: Encoding,
    design: Design,
    settings: Settings,
    rows: Block,
    runs: Runs,
    members: Array,
) -> tuple[Stacked, Array]:
    """Fit groups of similar size, padded with rows of frequency zero. Also says which are sound."""
    sizes = runs.sizes[members, None]
    places, count = np.arange(sizes.max()), len(members)
    block = rows.take(runs.order.take(runs.starts[members, None] + np.minimum(places, sizes - 1)))
    block = replace(
        block, y=block.y.astype(float), freq=scaled((places < sizes).astype(float), block.freq)
    )
    amounts = [amount.ravel() for amount in risk_and_events(block)] if encoding.factors else []
    by_level = [
        [
            Scatter((np.arange(count)[:, None] * size + codes).ravel(), count * size)(
                amount
            ).reshape(count, size)
            for amount in amounts
        ]
        for codes, size in zip(block.codes, encoding.sizes, strict=True)
    ]
    seen = [exposure > 0 for exposure, _ in by_level]
    owns = _owned_columns(design, seen, count)
    stack, products = solve_stack(design, block, owns)
    totals = Totals(*np.broadcast_arrays(*row_totals(spec.family == "poisson", block)))
    intercept, sound = encoding.parts[0].intercept, stack.sound
    found = summarise(
        totals,
        spec.family,
        intercept,
        rank=stack.present.sum(axis=1),
        loss=stack.deviance,
        deviance=stack.deviance,
        pearson=stack.pearson,
    )
    found |= {
        "null_deviance": null_deviance(totals, intercept),
        "n_cells": sizes[:, 0],
        "iterations": stack.iterations,
    }
    sound &= ~cancels(totals, found["null_deviance"]) & ~np.isnan(found["scale"])
    for item, levels in zip(encoding.factors, seen, strict=True):
        sound &= (levels.sum(axis=1) > 1) & (
            levels[:, 0] | (item.variable.source.text not in spec.reference)
        )
    covariance = model_covariance(stack.information, found)
    if (kind := settings.vcov) != "model":
        bread, predictor = covariance.bread, Predictor.of(design, np.arange(design.layout.width))
        leverage = (
            Leverage(Form.of(design, predictor.free, bread)) if kind in LEVERAGE_KINDS else None
        )
        tables, exact = meat_tables(
            kind, POISSON, leverage, [products], [products.predict(stack.coefficients)]
        )
        meat, exact = joint_matrix([predictor], tables), exact and joint_matrix([predictor], exact)
        exact = np.zeros_like(meat) if leverage and exact is None else exact
        covariance = sandwich(kind, (), bread, meat, exact, found, totals.events / totals.nobs)
        sound &= ~(np.isnan(covariance.variances()) & stack.present).any(axis=1)
    exposure, events = ([pair[k] for pair in by_level] for k in range(2))
    return Stacked(
        spec,
        encoding,
        members,
        stack.coefficients,
        stack.information,
        covariance,
        owns,
        stack.present,
        found,
        exposure,
        events,
    ), sound


def _joined(chunks: Sequence[tuple[Stacked, Array]]) -> Stacked:
    """The sound members of all chunks, in the order of their groups."""
    parts, sound = [chunk for chunk, _ in chunks], np.concatenate([mask for _, mask in chunks])
    at = np.flatnonzero(sound)[np.argsort(np.concatenate([part.members for part in parts])[sound])]

    def join(values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, np.ndarray):
            return np.concatenate(values)[at]
        if isinstance(first, list):
            return [join(column) for column in zip(*values, strict=True)]
        if isinstance(first, dict):
            return {name: join([value[name] for value in values]) for name in first}
        if isinstance(first, Stacked | Covariance):
            return replace(
                first, **{f.name: join([getattr(v, f.name) for v in values]) for f in fields(first)}
            )
        return first

    joined: Stacked = join(parts)
    return joined


def can_stack(spec: Spec, settings: Settings) -> bool:
    """Whether every group's columns are a subset of the columns of all groups together."""
    plain = all(variable.kind in ("factor", "number") for variable in spec.formula.variables)
    own_reference = LARGEST in spec.reference.values()
    return (
        spec.sums_suffice
        and plain
        and not (own_reference or settings.cluster or spec.formula.parts[0].absorbed)
    )


def fit_stacked(spec: Spec, settings: Settings, batch: Batch, runs: Runs) -> Stacked | None:
    """Fit the groups that are small and untroubled. The others are left to be fitted singly."""
    encoding = learn(
        spec,
        dict(zip(batch.levels, level_totals(batch), strict=True)),
        lambda kernel: kernel(batch),
    )[0]
    width = encoding.width(0)
    small = np.flatnonzero((runs.sizes > 0) & (runs.sizes * width <= _MAX_VALUES))
    if width > _MAX_WIDTH or 1 in encoding.sizes or not len(small):
        return None
    small = small[np.argsort(runs.sizes[small], kind="stable")]
    # Equal shares for the cores. A chunk also ends where its padding would grow fourfold.
    sizes = runs.sizes[small]
    work = (np.maximum(sizes, width) * (width + 2)).cumsum()
    shares = WORKERS * -(-work[-1] // (WORKERS * _CHUNK_VALUES))
    labels = (work - 1) * shares // work[-1] + np.log2(sizes / sizes[0]).astype(int) // 2
    chunks = np.split(small, np.flatnonzero(np.diff(labels)) + 1)
    kernel = partial(
        _fit_chunk, spec, encoding, _dense_design(encoding), settings, encode(encoding, batch), runs
    )
    stacked = _joined(each(kernel, chunks))
    count = len(stacked.members)
    constants = {"n_separated": 0.0, "theta": np.nan, "theta_std_error": np.nan, "converged": True}
    stacked.statistics.update({name: np.full(count, value) for name, value in constants.items()})
    return stacked if count else None
