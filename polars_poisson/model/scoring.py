"""A model applied to rows: predictions, residuals and leverage, a batch at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.arrays import Array, even_slices, floats, or_ones, scaled
from polars_poisson.core.blocks import BLOCK_ROWS, MORSEL_ROWS, Block
from polars_poisson.core.columns import AUGMENT
from polars_poisson.core.errors import (
    UsageError,
    check_choice,
    check_conf_level,
    check_per,
    listing,
)
from polars_poisson.core.parallel import each
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.encoder import encode_known, unseen_rows
from polars_poisson.data.reader import EVERY_ROLE, Reader
from polars_poisson.data.rules import Failures
from polars_poisson.data.spec import Spec
from polars_poisson.formula.encoding import Encoding
from polars_poisson.inference.covariance.leverage import EXACT_FIT, Leverage
from polars_poisson.inference.estimates import Estimates, defined
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import Family, ZeroInflated, count_mean
from polars_poisson.solver.products import Form, Products

NO_ESTIMATE = "no estimate"
_UNSEEN = "an unseen level, combination or group"
# Beyond these log odds, a zero part that is at its boundary has run off to certainty.
_CERTAIN_ZERO = 12.0


def check_unseen(unseen: str) -> str:
    check_choice("unseen", unseen, ("raise", "null"))
    return unseen


class Scores(NamedTuple):
    """A row of values for each name of a request, with NaN for null, and why rows are null."""

    values: Array
    nulls: Counter[str]
    unseen: Failures


class Linear(NamedTuple):
    """What a model says of each row. The last three may differ by row, under `by=`."""

    family: Family
    etas: list[Array]
    variance: Array | None
    spread: Array | None  # x'(X'WX)^-1 x
    degrees: Any
    scale: Any
    rank: Any


class Request(Protocol):
    """What to compute for each row, and what that needs."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def unseen(self) -> str | None:
        """What an unseen level gives. None for the fit's own rows."""

    @property
    def needs(self) -> str | None: ...
    def roles(self, spec: Spec) -> Sequence[str]: ...
    def __call__(self, block: Block, linear: Linear) -> list[Array]: ...


@dataclass(frozen=True)
class Prediction:
    kind: str = "count"
    per: float = 1
    conf_level: float | None = None
    name: str = "fitted"
    unseen: str = "raise"

    def check(self, spec: Spec) -> "Prediction":
        check_choice("type", self.kind, ("count", "response", "rate", "link", "zero"))
        check_unseen(self.unseen)
        check_per(self.per)
        if self.kind == "rate":
            spec.require_rate()
        if self.kind == "zero" and spec.family != "zip":
            raise UsageError(
                "type='zero' is the probability of a structural zero, and needs family='zip'."
            )
        if "exposure" in self.roles(spec):
            spec.check_applies_to_new_rows()
        if self.per != 1 and self.kind != "rate":
            raise UsageError("per= scales rates, so it needs type='rate'.")
        if self.conf_level is not None:
            check_conf_level(self.conf_level)
            if spec.formula.parts[0].absorbed:
                raise UsageError(
                    "Limits of predictions need the errors of the absorbed effects, which are "
                    "not "
                    "computed."
                )
        return self

    @property
    def names(self) -> list[str]:
        return [self.name + end for end in (("", "_low", "_high") if self.conf_level else ("",))]

    @property
    def needs(self) -> str | None:
        return (
            self.conf_level and (self.kind if self.kind in ("link", "zero") else "mean")
        ) or None

    def roles(self, spec: Spec) -> Sequence[str]:
        if self.kind in ("rate", "zero"):
            # A lone offset is the exposure; beside an exposure it is a known part of the rate.
            return ("offset",) if "exposure" in spec.measures and self.kind == "rate" else ()
        return "offset", "exposure"

    def __call__(self, block: Block, linear: Linear) -> list[Array]:
        if self.kind == "zero":
            centre = linear.etas[1]
        elif self.kind == "link":
            centre = linear.etas[0] + np.log(or_ones(block.exposure, block.y))
        else:
            centre = linear.family.mean(linear.etas, block.exposure) * self.per
        values = [centre]
        if self.conf_level and linear.variance is not None:
            margin = cutoff(self.conf_level, linear.degrees) * np.sqrt(linear.variance)
            margin[np.isinf(linear.etas[0])] = np.nan
            on_own_scale = self.kind in ("zero", "link")
            values += [
                centre + m if on_own_scale else centre * np.exp(m) for m in (-margin, margin)
            ]
        return [scipy.special.expit(value) for value in values] if self.kind == "zero" else values


def _fitted_rate(block: Block, linear: Linear) -> Array:
    offset = (
        None
        if block.risk is None
        else block.exposure / np.where(block.risk > 0, block.risk, np.nan)
    )
    return linear.family.mean(linear.etas, offset)


@dataclass(frozen=True)
class Augmentation:
    """Without the response, only the fitted values are not null."""

    prefix: str
    read: tuple[str, ...]
    unseen: str | None
    has_rate: bool
    needs = "spread"

    @property
    def names(self) -> list[str]:
        return [self.prefix + name for name in AUGMENT]

    def roles(self, spec: Spec) -> Sequence[str]:
        return self.read

    def __call__(self, block: Block, linear: Linear) -> list[Array]:
        family, etas, missing = linear.family, linear.etas, np.full(len(block), np.nan)
        mean, y = (
            family.mean(etas, block.exposure),
            floats(block.y) if "y" in self.read else missing,
        )
        pearson, deviance = residuals(family, etas, y, mean, block.weight)
        hat = missing
        if linear.spread is not None:
            hat = linear.spread * family.curvature(replace(block, freq=None), etas)
            hat = np.where(np.isfinite(etas[0]), hat, np.nan)
            hat[np.abs(hat - 1) < 1 - EXACT_FIT] = 1
        left = np.where(hat < 1, 1 - hat, np.nan)
        standard = deviance / (linear.scale * np.sqrt(left))
        cook = (pearson / (left * linear.scale)) ** 2 * hat / linear.rank
        rate = _fitted_rate(block, linear) if self.has_rate else missing
        return [mean, rate, pearson, deviance, standard, hat, cook]


def residuals(
    family: Family, etas: Sequence[Array], y: Array, mean: Array, weight: Array | None
) -> tuple[Array, Array]:
    pearson = (y - mean) * np.sqrt(
        scaled(1 / np.maximum(family.variance(etas, mean), 1e-300), weight)
    )
    if isinstance(family, ZeroInflated):
        return pearson, np.full(len(y), np.nan)
    return pearson, np.sign(y - mean) * np.sqrt(
        scaled(np.maximum(family.unit_deviance(y, mean), 0), weight)
    )


@dataclass(frozen=True)
class Observation:
    """The raw material of hold-out checks and diagnostics."""

    names: tuple[str, ...]
    unseen: str | None
    needs = None

    def roles(self, spec: Spec) -> Sequence[str]:
        return [role for role in EVERY_ROLE if role != "required" or self.unseen is None]

    def __call__(self, block: Block, linear: Linear) -> list[Array]:
        family, etas, y = linear.family, linear.etas, floats(block.y)
        mean = family.mean(etas, block.exposure)
        makers = {
            "y": lambda: np.where(np.isnan(mean), np.nan, y),
            "fitted": lambda: mean,
            "rate": lambda: _fitted_rate(block, linear),
            "exposure": lambda: or_ones(block.exposure if block.risk is None else block.risk, y),
            "baseline": lambda: or_ones(block.exposure, y),
            "mass": lambda: or_ones(block.mass, y),
            "freq": lambda: or_ones(block.freq, y),
            "variance": lambda: (
                family.variance(etas, mean) * linear.scale**2 / or_ones(block.weight, y)
            ),
            "count_mean": lambda: count_mean(etas[0], block.exposure),
            "zero_logit": lambda: etas[1] if len(etas) > 1 else np.zeros(len(y)),
            "resid_pearson": lambda: residuals(family, etas, y, mean, block.weight)[0],
            "resid_deviance": lambda: residuals(family, etas, y, mean, block.weight)[1],
        }
        return [makers[name]() for name in self.names]  # type: ignore[no-untyped-call]


class Scorer(Protocol):
    @property
    def spec(self) -> Spec: ...
    @property
    def keys(self) -> Sequence[str]: ...

    def score(self, frame: pl.DataFrame, request: Request) -> Scores: ...


class Judged(NamedTuple):
    """A model of some rows, and the two ways in which it can have nothing to say of one."""

    linear: Linear
    is_open: Array
    has_no_estimate: Array


def score_rows(
    spec: Spec,
    encoding: Encoding,
    frame: pl.DataFrame,
    request: Request,
    judge: Callable[[Block, Array], Judged],
    rows_at_once: int,
) -> Scores:
    """The one rule for what is estimable. `judge` takes a block and its rows' places in `frame`."""
    batch, kept, dropped, failures = Reader(spec, frame.schema, request.roles(spec))(frame)
    failures.raise_if_any()
    if batch is None:
        return Scores(np.full((len(request.names), frame.height), np.nan), dropped, Failures())
    block, unseen, report = encode_known(encoding, batch)
    places = np.arange(len(block)) if kept is None else np.flatnonzero(kept)
    values = np.empty((len(request.names), len(block)))
    is_open, has_no_estimate = np.empty((2, len(block)), bool)

    def fill(part: slice) -> None:
        rows = block.take(part)
        linear, is_open[part], has_no_estimate[part] = judge(rows, places[part])
        for row, column in zip(values, request(rows, linear), strict=True):
            row[part] = column

    each(fill, even_slices(len(block), rows_at_once), parallel=len(block) > MORSEL_ROWS)
    if unseen is not None:
        is_open &= ~unseen
    if is_open.any():
        report += _not_estimable(spec, frame, places[is_open])
    unseen = is_open if unseen is None else unseen | is_open
    causes = {_UNSEEN: unseen, NO_ESTIMATE: has_no_estimate & ~unseen}
    for cause, rows in causes.items():
        if count := int(np.count_nonzero(rows)):
            values[:, rows], dropped[cause] = np.nan, count
    return Scores(_placed(values, kept), dropped, report)


def unseen_groups(keys: pl.DataFrame, count: int, why: str) -> Scores:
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


@dataclass(frozen=True, eq=False)
class ModelScorer:
    estimates: Estimates
    dataset: Dataset | None = None
    _leverage: list[Leverage | None] = field(default_factory=list)
    keys = ()

    @property
    def spec(self) -> Spec:
        return self.estimates.spec

    @property
    def leverage(self) -> Leverage | None:
        return self.learn_leverage(self.dataset) if not self._leverage else self._leverage[0]

    def learn_leverage(self, dataset: Dataset | None) -> Leverage | None:
        # Not a cached_property, whose lock would stall the Polars threads that this may need.
        count = self.estimates.scoring[0]
        self._leverage[:] = [Leverage.of(self.estimates.solution, count, dataset)]
        return self._leverage[0]

    @cached_property
    def _forms(self) -> list[Form]:
        count, covariance = self.estimates.scoring[0], self.estimates.covariance
        matrices = (m for m in (covariance.matrix, covariance.floor) if m is not None)
        return [Form.of(count.design, count.free, matrix) for matrix in matrices]

    def _variance(self, of: str, products: list[Products], etas: list[Array]) -> Array:
        if len(products) == 1:
            variance, *floor = map(products[0].quadratic, self._forms)
            return defined(variance, floor[0] if floor else None)
        slopes: Any = {"link": (None, 0.0), "zero": (0.0, None)}.get(of)
        pairs = zip(
            products, slopes or self.estimates.solution.family.log_mean_slopes(etas), strict=True
        )
        rows = np.hstack([scaled(x.rows().T, slope).T for x, slope in pairs])
        variance = self.estimates.covariance.variances(self.estimates.to_solver(rows))
        return np.where(
            variance < 1e6, variance, np.nan
        )  # Beyond this, the zero part is at its boundary.

    def _judged(self, request: Request, block: Block, _: Array) -> Judged:
        estimates, needs, predictors = self.estimates, request.needs, self.estimates.scoring
        # Derived columns serve variances only.
        designs = (p.design if needs else Design(p.design.layout) for p in predictors)
        products = [Products(design, block) for design in designs]
        is_open = has_no_estimate = np.zeros(len(block), bool)
        if request.unseen is None:
            predictors = tuple(replace(p, alias_probe=None, limit_probe=None) for p in predictors)
        pairs = list(zip(predictors, products, strict=True))
        etas = [p.extrapolated(x) for p, x in pairs]
        if request.unseen is not None:
            has_no_estimate = ~np.isfinite(reduce(np.add, etas))
            if has_no_estimate.any():
                is_open = reduce(np.logical_or, (p.is_unlike_data(x) for p, x in pairs))
            if len(etas) > 1 and len(predictors[1].separated):
                has_no_estimate |= etas[1] > _CERTAIN_ZERO
        linear = Linear(
            family=estimates.solution.family,
            etas=etas,
            variance=self._variance(needs, products, etas) if needs and needs != "spread" else None,
            spread=self.leverage(products[0]) if needs == "spread" and self.leverage else None,
            degrees=estimates.degrees,
            scale=estimates.statistics["scale"],
            rank=estimates.solution.rank,
        )
        return Judged(linear, is_open, has_no_estimate)

    def score(self, frame: pl.DataFrame, request: Request) -> Scores:
        estimates = self.estimates
        width = len(estimates.status) if request.needs and len(estimates.scoring) > 1 else 1
        size = min(estimates.scoring[0].design.block_rows, 64 * BLOCK_ROWS // width)
        judge = partial(self._judged, request)
        return score_rows(self.spec, estimates.encoding, frame, request, judge, size)
