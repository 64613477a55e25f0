"""A model applied to rows: predictions, residuals and leverage, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl
import scipy

from polars_poisson.core.blocks import (
    BLOCK_ROWS,
    MORSEL_ROWS,
    Array,
    Block,
    even_slices,
    floats,
    or_ones,
    scaled,
)
from polars_poisson.core.columns import AUGMENT
from polars_poisson.core.errors import (
    DataError,
    UsageError,
    check_choice,
    check_conf_level,
    check_per,
    printable,
)
from polars_poisson.core.parallel import each
from polars_poisson.data.batches import EVERY_ROLE, Batch, Reader
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.encoder import UNSEEN_ADVICE, encode_known
from polars_poisson.data.spec import Spec
from polars_poisson.inference.estimates import Estimates, defined
from polars_poisson.inference.leverage import EXACT_FIT, Leverage
from polars_poisson.inference.wald import cutoff
from polars_poisson.solver.design import Design
from polars_poisson.solver.families import Family, ZeroInflated, count_mean
from polars_poisson.solver.products import Form, Products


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
    def strict(self) -> bool: ...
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
        check_choice("unseen", self.unseen, ("raise", "null"))
        check_per(self.per)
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
    def strict(self) -> bool:
        return self.unseen == "raise"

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
    strict: bool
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
        return [mean, _fitted_rate(block, linear), pearson, deviance, standard, hat, cook]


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
    strict: bool
    needs = None

    def roles(self, spec: Spec) -> Sequence[str]:
        return (
            EVERY_ROLE if not self.strict else [role for role in EVERY_ROLE if role != "required"]
        )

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

    def score(self, frame: pl.DataFrame, request: Request) -> Array:
        """A row of values for each of the request's names, with NaN for null."""


def read_rows(
    spec: Spec, frame: pl.DataFrame, request: Request
) -> tuple[Batch | None, Array | None]:
    batch, kept, _, failures = Reader(spec, frame.schema, request.roles(spec))(frame)
    failures.raise_if_any()
    return batch, kept


def placed(values: Array, kept: Array | None) -> Array:
    if kept is None:
        return values
    result = np.full((len(values), len(kept)), np.nan)
    for row, own in zip(result, values, strict=True):  # Much quicker than both axes at once.
        row[kept] = own
    return result


def not_estimable(spec: Spec, frame: pl.DataFrame, rows: Array) -> DataError:
    names = dict.fromkeys(name for variable in spec.formula.variables for name in variable.columns)
    first = frame.row(int(rows[0]), named=True)
    example = printable(", ".join(f"{name}={first[name]!r}" for name in list(names)[:12]))
    return DataError(
        f"The fitted data do not determine a prediction for {len(rows):,} row(s), such as "
        f"{example}: "
        f"the combination is unseen or not estimable. {UNSEEN_ADVICE}"
    )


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
        # Not a cached_property, whose lock would stall the Polars threads that this may need.
        if not self._leverage:
            count = self.estimates.scoring[0]
            self._leverage.append(Leverage.of(self.estimates.solution, count, self.dataset))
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

    def _block(self, request: Request, block: Block) -> tuple[list[Array], Array]:
        estimates, needs = self.estimates, request.needs
        # Derived columns serve variances only.
        designs = (p.design if needs else Design(p.design.layout) for p in estimates.scoring)
        products = [Products(design, block) for design in designs]
        etas = [p.extrapolated(x) for p, x in zip(estimates.scoring, products, strict=True)]
        linear = Linear(
            family=estimates.solution.family,
            etas=etas,
            variance=self._variance(needs, products, etas) if needs and needs != "spread" else None,
            spread=self.leverage(products[0]) if needs == "spread" and self.leverage else None,
            degrees=estimates.degrees,
            scale=estimates.statistics["scale"],
            rank=estimates.solution.rank,
        )
        return request(block, linear), np.isnan(etas[0] if len(etas) == 1 else etas[0] + etas[1])

    def score(self, frame: pl.DataFrame, request: Request) -> Array:
        batch, kept = read_rows(self.spec, frame, request)
        if batch is None:
            return np.full((len(request.names), frame.height), np.nan)
        block, unseen = encode_known(self.estimates.encoding, batch, strict=request.strict)
        values, undetermined = (
            np.empty((len(request.names), len(block))),
            np.empty(len(block), bool),
        )

        def fill(part: slice) -> None:
            columns, undetermined[part] = self._block(request, block.take(part))
            for row, column in zip(values, columns, strict=True):
                row[part] = column

        width = (
            len(self.estimates.status) if request.needs and len(self.estimates.scoring) > 1 else 1
        )
        size = min(self.estimates.scoring[0].design.block_rows, 64 * BLOCK_ROWS // width)
        each(fill, even_slices(len(block), size), parallel=len(block) > MORSEL_ROWS)
        if request.strict and undetermined.any():
            rows = np.flatnonzero(undetermined)
            raise not_estimable(
                self.spec, frame, rows if kept is None else np.flatnonzero(kept)[rows]
            )
        if unseen is not None:
            values[:, unseen] = np.nan
        return placed(values, kept)
