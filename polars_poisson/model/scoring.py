"""A model applied to rows, a batch at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, even_slices, uniform_at
from polars_poisson.core.blocks import BLOCK_ROWS, MORSEL_ROWS, Block
from polars_poisson.core.columns import POSITION
from polars_poisson.core.errors import FitError, listing
from polars_poisson.core.group_axis import Pick, along_rows, taken
from polars_poisson.core.parallel import each
from polars_poisson.data.encoder import encode_known, unseen_rows, with_curves
from polars_poisson.data.keys import Runs, find_groups
from polars_poisson.data.reader import Reader
from polars_poisson.data.rules import Failures
from polars_poisson.data.spec import Spec
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.base import defined
from polars_poisson.inference.covariance.leverage import MAX_SIDE_LEVELS, Leverage, RandomShare
from polars_poisson.inference.estimates import Estimates, design_of
from polars_poisson.model.model import Model
from polars_poisson.model.requests import Linear, Request
from polars_poisson.solver.design import Design, lay_out
from polars_poisson.solver.products import Form, Products
from polars_poisson.solver.solution import Predictor

NO_ESTIMATE = "no estimate"
_UNSEEN = "an unseen level, combination or group"
# Beyond this variance of a prediction, a later part of the model is at its boundary.
_UNBOUNDED = 1e6


class Scores(NamedTuple):
    """A row of values for each name of a request, with NaN for null, and why rows are null."""

    values: Array
    nulls: Counter[str]
    unseen: Failures


class _Judged(NamedTuple):
    """A model of some rows, and the two ways in which it can have nothing to say of one."""

    linear: Linear
    is_open: Array
    has_no_estimate: Array


def _unseen_groups(keys: pl.DataFrame, count: int, why: str) -> Scores:
    """For rows whose group has no model. A null key is a missing value, and no fault."""
    examples = [listing(row) for row in keys.drop_nulls().unique(maintain_order=True).head().rows()]
    known = keys.drop_nulls().height
    report = unseen_rows(", ".join(keys.columns), "a group with a model", known, examples, why)
    values = np.full((count, keys.height), np.nan)
    return Scores(values, Counter({_UNSEEN: keys.height}), report if known else Failures())


def _placed(values: Array, kept: Array | None) -> Array:
    if kept is None:
        return values
    result = np.full((len(values), len(kept)), np.nan)
    for row, own in zip(result, values, strict=True):  # Much quicker than both axes at once.
        row[kept] = own
    return result


def _not_estimable(spec: Spec, frame: pl.DataFrame, rows: Array) -> Failures:
    names = dict.fromkeys(name for variable in spec.formula.variables for name in variable.columns)
    first = frame.row(int(rows[0]), named=True)
    example = ", ".join(f"{name}={first[name]!r}" for name in list(names)[:12])
    why = (
        "The fitted data do not determine a prediction: the combination is unseen or not estimable."
    )
    return unseen_rows(", ".join(list(names)[:12]), "estimable", len(rows), [example], why)


@dataclass(eq=False)
class _Rows:
    """Scores by one fit or one stack. There, each row is taken as a group of its own."""

    estimates: Estimates
    leverage: Leverage | None = None

    @cached_property
    def predictors(self) -> tuple[Predictor, ...]:
        """In the layout for many rows, which is also that of a loaded fit."""
        encoding, stacked = self.estimates.encoding, bool(self.estimates.groups)
        layouts = (
            design_of(encoding, k, stacked=stacked).layout for k in range(len(encoding.parts))
        )
        pairs = zip(self.estimates.solution.predictors, layouts, strict=True)
        # What is not needed here would be copied for every row of a stack.
        return tuple(
            replace(p, design=replace(p.design, layout=own), active=None, rank=0)
            for p, own in pairs
        )

    @cached_property
    def _forms(self) -> list[Form]:
        count, covariance = self.predictors[0], self.estimates.covariance
        matrices = (m for m in (covariance.matrix, covariance.floor) if m is not None)
        design, free = (
            (self._joint, self.estimates.free) if self._joint else (count.design, count.free)
        )
        return [Form.of(design, free, matrix) for matrix in matrices]

    @cached_property
    def _joint(self) -> Design | None:
        """All predictors as one design, in which each is multiplied by one of the last values."""
        designs = [own.design for own in self.predictors]
        if (
            not self.estimates.spec.family.modifies_zero
            or self.estimates.groups
            or any(own.derived for own in designs)
        ):
            return None
        starts = accumulate((own.layout.width for own in designs), initial=0)
        terms = [
            replace(term, values=(*term.values, k - len(designs)), columns=term.columns + start)
            for k, (design, start) in enumerate(zip(designs, starts, strict=False))
            for term in design.layout.terms
        ]
        return Design(lay_out(terms, designs[0].layout.sizes, (), expand=False))

    @cached_property
    def _random(self) -> RandomShare | None:
        return RandomShare.of(self.estimates.solution, self.predictors[0])

    def _variance(self, of: str, pick: Pick, products: list[Products], etas: list[Array]) -> Array:
        family, exposure = pick(self.estimates.solution.family), products[0].block.exposure
        if self.estimates.spec.penalty:  # Only limits for counts come here.
            return np.zeros(etas[0].shape)
        if self.estimates.encoding.parts[0].absorbed:
            assert self.leverage
            return np.asarray(self.leverage(products[0]) * self.estimates.statistics.scale**2)
        if not family.modifies_zero:
            variance, *floor = map(products[0].quadratic, pick(self._forms))
            if self._random:
                variance += self._random(products[0]) * self.estimates.statistics.scale**2
            return defined(variance, floor[0] if floor else None)
        slopes: Sequence[Array | float | None] = [
            float(part == {"link": "count"}.get(of, of)) for part in family.parts
        ]
        slopes = family.log_mean_slopes(etas, exposure) if of == "mean" else slopes
        block = products[0].block
        scales = [np.broadcast_to(1.0 if own is None else own, block.y.shape) for own in slopes]
        if self._joint:
            joint = Products(self._joint, replace(block, values=(*block.values, *scales)))
            variance, *floor = map(joint.quadratic, self._forms)
            variance = defined(variance, floor[0] if floor else None)
        else:
            pairs = zip(products, scales, strict=True)
            rows = np.concatenate([x.rows() * along_rows(own) for x, own in pairs], axis=-1)
            variance = pick(self.estimates.covariance).variances(self.estimates.to_solver(rows))
        return np.where(variance < _UNBOUNDED, variance, np.nan)

    def _judged(self, request: Request, block: Block, at: Array | None) -> _Judged:
        estimates, needs = self.estimates, request.needs
        if needs == "count":  # A family that modifies zeros gives its own quantiles.
            needs = None if estimates.spec.family.modifies_zero else "mean"
        pick: Pick = (lambda whole: whole) if at is None else partial(taken, groups=at)
        predictors, family = pick((self.predictors, estimates.solution.family))
        # Derived columns serve variances only.
        products = [
            Products(p.design if needs else Design(p.design.layout), block) for p in predictors
        ]
        is_open, has_no_estimate = np.zeros((2, *block.y.shape), bool)
        if request.unseen is None:
            predictors = tuple(
                replace(
                    p,
                    alias_probe=None,
                    limit_probe=None if family.is_proportional else p.limit_probe,
                )
                for p in predictors
            )
        pairs = list(zip(predictors, products, strict=True))
        etas = [p.extrapolated(x) for p, x in pairs]
        if request.unseen is not None:
            has_no_estimate = ~np.isfinite(reduce(np.add, etas))
            if has_no_estimate.any():
                is_open = reduce(np.logical_or, (p.is_unlike_data(x) for p, x in pairs))
            has_no_estimate |= family.has_run_off(predictors, etas, block.exposure)
        if at is not None:
            for codes, totals in zip(block.codes, estimates.level_totals, strict=True):
                if not totals.exposure.all():
                    is_open = is_open | (totals.exposure[at[:, None], codes] == 0)
        numbers = estimates.degrees, estimates.reported.scale, estimates.solution.edf
        degrees, scale, rank = map(along_rows, pick(numbers))
        linear = Linear(
            family,
            etas,
            self._variance(needs, pick, products, etas) if needs and needs != "spread" else None,
            pick(self.leverage)(products[0]) if needs == "spread" and self.leverage else None,
            degrees,
            scale,
            rank,
            estimates.spec.mean_weight,
        )
        return _Judged(linear, is_open, has_no_estimate)

    def _with_references(self, block: Block, at: Array | None) -> Block:
        """A new level has the first code already. In a stack, a group's own first may be later."""
        if at is None:
            return block
        seen = (totals.exposure > 0 for totals in self.estimates.level_totals)
        codes = (
            np.where(has[at, own], own, has.argmax(axis=1)[at])
            for own, has in zip(block.codes, seen, strict=True)
        )
        return replace(block, codes=tuple(codes))

    def _rows_at_once(self, request: Request) -> int:
        width = len(self.estimates.names)
        if self.estimates.groups:
            return 16 * BLOCK_ROWS // max(16, width ** (2 if request.needs else 1))
        is_dense = request.needs and self.estimates.spec.family.modifies_zero and not self._joint
        return min(
            self.predictors[0].design.block_rows, 64 * BLOCK_ROWS // (width if is_dense else 1)
        )

    def score(self, frame: pl.DataFrame, request: Request, members: Array | None = None) -> Scores:
        """The one rule for what is estimable. `members` holds each row's place in the stack."""
        spec = self.estimates.spec
        spec.require_same_time_scale(frame.schema)
        batch, kept, dropped, failures = Reader(spec, frame.schema, request.roles(spec))(frame)
        failures.raise_if_any()
        if batch is None:
            return Scores(np.full((len(request.names), frame.height), np.nan), dropped, Failures())
        at = members if self.estimates.groups else None
        at = at if at is None or kept is None else at[kept]
        block, unseen, report = encode_known(self.estimates.encoding, batch, at)
        if request.unseen == "reference":
            block, unseen, report = self._with_references(block, at), None, Failures()
        positions = frame[POSITION].to_numpy() if POSITION in frame else None
        positions = positions if positions is None or kept is None else positions[kept]
        values = np.empty((len(request.names), len(block)))
        is_open, has_no_estimate = np.empty((2, len(block)), bool)

        def fill(part: slice) -> None:
            rows = with_curves(self.estimates.encoding, block.take(part))
            rows = rows if at is None else rows.as_groups()
            judged = self._judged(request, rows, None if at is None else at[part])
            is_open[part] = judged.is_open.ravel()
            has_no_estimate[part] = judged.has_no_estimate.ravel()
            linear = judged.linear
            if positions is not None:
                linear = linear._replace(chance=uniform_at(positions[part]).reshape(rows.y.shape))
            for row, column in zip(values, request(rows, linear), strict=True):
                row[part] = column.ravel()

        parts = even_slices(len(block), self._rows_at_once(request))
        each(fill, parts, parallel=len(block) > MORSEL_ROWS)
        if unseen is not None:
            is_open &= ~unseen
        if is_open.any():
            places = np.arange(len(block)) if kept is None else np.flatnonzero(kept)
            report += _not_estimable(spec, frame, places[is_open])
        unseen = is_open if unseen is None else unseen | is_open
        for cause, rows in {_UNSEEN: unseen, NO_ESTIMATE: has_no_estimate & ~unseen}.items():
            if count := int(np.count_nonzero(rows)):
                values[:, rows], dropped[cause] = np.nan, count
        return Scores(_placed(values, kept), dropped, report)


def _leverage(estimates: Estimates, data: FitData | None) -> Leverage | None:
    return Leverage.of(estimates.solution, _Rows(estimates).predictors[0], data)


class Scorer:
    """Scores each row by the model of its group."""

    def __init__(self, model: Model) -> None:
        self.model, self.spec, self.keys = model, model.spec, model.by
        self._parts = [_Rows(own.estimates) for own in model.fitted]
        self._knows_leverage = False

    def learn_leverage(self) -> None:
        """With absorbed factors this reads the rows, which a streaming step must not do."""
        if self._knows_leverage:
            return
        if self.spec.formula.parts[0].absorbed:
            for members, own in self.model.visit(_leverage, rows=True, batched=False).results:
                self._parts[self.model.homes[0, members[0]]].leverage = own
        else:
            for part in self._parts:
                part.leverage = _leverage(part.estimates, None)
        self._knows_leverage = True

    def learn_errors(self) -> None:
        """Those of absorbed effects, for limits."""
        if not self.spec.formula.parts[0].absorbed:
            return
        self.model.rows_for("A limit with absorbed factors")
        if any(part.estimates.covariance.vcov.is_robust for part in self._parts):
            raise FitError(
                "Absorbed effects have no robust errors, so limits that rest on them need "
                "with_vcov('model'). For overdispersion, use family='quasipoisson' or 'negbin'."
            )
        self.learn_leverage()
        if not all(part.leverage for part in self._parts):
            raise FitError(
                "Limits need the errors of the absorbed effects, which are computed only while the "
                f"factors other than the largest have at most {MAX_SIDE_LEVELS:,} levels."
            )

    def leverage_of(self, group: int) -> Leverage | None:
        return self._parts[int(self.model.homes[0, group])].leverage

    def score(self, frame: pl.DataFrame, request: Request) -> Scores:
        if not self.keys:
            return self._parts[0].score(frame, request)
        groups = find_groups(frame, self.model.keys)
        homes, places = (own.take(groups) for own in self.model.homes)
        if len(homes) and homes.min() == homes.max() >= 0:
            return self._parts[int(homes[0])].score(frame, request, places)
        values = np.empty((len(request.names), frame.height))
        nulls, unseen = Counter[str](), Failures()
        for rows, scores in self._pieces(frame, request, groups, homes, places):
            values[:, rows] = scores.values
            nulls, unseen = nulls + scores.nulls, unseen + scores.unseen
        return Scores(values, nulls, unseen)

    def _pieces(
        self, frame: pl.DataFrame, request: Request, groups: Array, homes: Array, places: Array
    ) -> Iterator[tuple[Array, Scores]]:
        runs = Runs(homes + 1, len(self._parts) + 1)
        for home in np.flatnonzero(runs.sizes[1:]).tolist():
            rows = runs[home + 1]
            yield rows, self._parts[home].score(frame[rows], request, places[rows])
        homeless = np.flatnonzero(homes < 0)
        runs = Runs(groups[homeless] + 1, self.model.keys.height + 1)
        for group in (np.flatnonzero(runs.sizes) - 1).tolist():
            rows, failure = homeless[runs[group + 1]], self.model.failures.get(group)
            why = f"It has no model: {failure}" if failure else "It was not in the fitted data."
            yield rows, _unseen_groups(frame[rows, list(self.keys)], len(request.names), why)
