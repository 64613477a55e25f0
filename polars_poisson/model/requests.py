"""What can be asked of a model for each row: predictions, residuals and leverage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, get_args

import numpy as np
import scipy

from polars_poisson.core.arrays import Array, floats, or_ones, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.core.columns import AUGMENT
from polars_poisson.core.errors import UsageError, check_choice, check_conf_level, check_per
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.data.reader import EVERY_ROLE, FITTED_ROLES
from polars_poisson.data.spec import Spec, families_with_zero
from polars_poisson.families.base import Family
from polars_poisson.families.counts import Counts
from polars_poisson.families.special import TINY, count_mean
from polars_poisson.inference.covariance.leverage import is_exact_fit
from polars_poisson.inference.wald import cutoff

Unseen = Literal["raise", "null", "reference"]


def check_unseen(unseen: str) -> str:
    check_choice("unseen", unseen, get_args(Unseen))
    return unseen


class Linear(NamedTuple):
    """What a model says of each row. Its numbers may differ by row, under `by=`."""

    family: Family
    etas: list[Array]
    variance: Array | None
    spread: Array | None  # x'(X'WX)^-1 x
    degrees: PerGroup
    scale: PerGroup
    rank: PerGroup
    mean_weight: float
    chance: Array | None = None  # A uniform draw that depends only on the row's position.

    @property
    def dispersion(self) -> PerGroup:
        """By which counts vary more than the family's own distribution. Never below 1."""
        return np.fmax(self.scale**2, 1)

    def counts(self, block: Block) -> tuple[Counts, Array]:
        """Each row's distribution, and its `positive_share`."""
        counts = self.family.counts(self.etas, block.exposure)
        if not self.family.has_likelihood:
            counts = Counts.with_variance(counts.mean, counts.mean * self.dispersion)
        return counts, self.family.positive_share(self.etas, counts)

    def weights(self, block: Block) -> Array | None:
        """Of the residuals. A survey's average 1."""
        return None if block.weight is None else block.weight / self.mean_weight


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
    interval: str = "mean"

    def check(self, spec: Spec) -> "Prediction":
        check_choice("type", self.kind, ("count", "response", "rate", "link", "zero"))
        check_unseen(self.unseen)
        check_per(self.per)
        check_choice("interval", self.interval, ("mean", "count"))
        if self.interval == "count" and (
            self.conf_level is None or self.kind not in ("count", "response")
        ):
            raise UsageError(
                "interval='count' gives limits for a count, so it needs conf_level= and "
                "type='count'."
            )
        if self.kind == "rate":
            spec.require_rate()
        if self.kind == "zero" and "zero" not in spec.family.parts:
            raise UsageError(
                "type='zero' is the probability that the zero part gives, "
                f"and needs {families_with_zero()}."
            )
        if "exposure" in self.roles(spec):
            spec.check_applies_to_new_rows()
        if self.per != 1 and self.kind != "rate":
            raise UsageError("per= scales rates, so it needs type='rate'.")
        if self.conf_level is not None:
            check_conf_level(self.conf_level)
            if spec.penalty and self.interval == "mean":
                raise UsageError(
                    "A penalised fit has no standard errors, and so no limits of its mean."
                )
        return self

    @property
    def names(self) -> list[str]:
        return [self.name + end for end in (("", "_low", "_high") if self.conf_level else ("",))]

    @property
    def needs(self) -> str | None:
        if not self.conf_level:
            return None
        if self.interval == "count":
            return "count"
        return self.kind if self.kind in ("link", "zero") else "mean"

    def roles(self, spec: Spec) -> Sequence[str]:
        if self.kind == "zero" or (self.kind == "rate" and spec.family.is_proportional):
            # A lone offset is the exposure; beside an exposure it is a known part of the rate.
            return ("offset",) if "exposure" in spec.measures and self.kind == "rate" else ()
        return "offset", "exposure"

    def __call__(self, block: Block, linear: Linear) -> list[Array]:
        if self.kind == "zero":
            centre = linear.etas[1]
        elif self.kind == "link":
            centre = linear.etas[0] + np.log(or_ones(block.exposure, block.y))
        elif self.kind == "rate" and not linear.family.is_proportional:
            centre = _fitted_rate(block, linear) * self.per
        else:
            centre = linear.family.mean(linear.etas, block.exposure) * self.per
        values = [centre]
        if self.interval == "count":
            assert self.conf_level
            counts, share = linear.counts(block)
            if linear.variance is not None:
                counts = Counts.with_variance(centre, counts.variance + centre**2 * linear.variance)
            return [
                centre,
                *count_limits(counts, share, self.conf_level, linear.family.least_count),
            ]
        if self.conf_level and linear.variance is not None:
            margin = cutoff(self.conf_level, linear.degrees) * np.sqrt(linear.variance)
            margin[np.isinf(linear.etas[0])] = np.nan
            on_own_scale = self.kind in ("zero", "link")
            values += [
                centre + m if on_own_scale else centre * np.exp(m) for m in (-margin, margin)
            ]
        return [scipy.special.expit(value) for value in values] if self.kind == "zero" else values


def count_limits(counts: Counts, share: Array, conf_level: float, least: int) -> list[Array]:
    """Of a distribution whose counts above zero have `share` times the probability."""
    tail = (1 - conf_level) / 2
    limits = counts.quantiles([1 - (1 - tail) / share, 1 - tail / share])
    return [np.maximum(limit, least) for limit in limits]


def quantile_residuals(block: Block, linear: Linear, y: Array) -> Array:
    """Dunn and Smyth's (1996): normal under a true model, however small the counts."""
    assert linear.chance is not None
    counts, share = linear.counts(block)
    below, own, above = counts.tails(y := np.where(y == np.floor(y), y, np.nan))
    if linear.family.modifies_zero:
        none = np.exp(counts.log_zero)
        zero = np.maximum(1 + share * np.expm1(counts.log_zero), 0)
        below = np.where(y > 0, zero + share * np.maximum(below - none, 0), 0)
        own, above = np.where(y > 0, share * own, zero), share * above
    lower, upper = below + linear.chance * own, above + (1 - linear.chance) * own
    size = scipy.special.ndtri(np.maximum(np.minimum(lower, upper), TINY))
    return np.where(np.isnan(y), np.nan, np.copysign(size, lower - upper))


def _fitted_rate(block: Block, linear: Linear) -> Array:
    if not linear.family.is_proportional:
        risk = or_ones(block.exposure if block.risk is None else block.risk, block.y)
        return linear.family.mean(linear.etas, block.exposure) / np.where(risk > 0, risk, np.nan)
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
        family, etas, missing = linear.family, linear.etas, np.full(block.y.shape, np.nan)
        mean = family.mean(etas, block.exposure)
        y = floats(block.y) if "y" in self.read else missing
        pearson, deviance = residuals(block, linear, y, mean)
        hat = missing
        if linear.spread is not None:
            hat = linear.spread * family.curvature(replace(block, freq=None), etas)
            hat = np.where(np.isfinite(etas[0]), hat, np.nan)
            hat[is_exact_fit(hat) & is_exact_fit(2 - hat)] = 1
        left = np.where(hat < 1, 1 - hat, np.nan)
        standard = deviance / (linear.scale * np.sqrt(left))
        cook = (pearson / (left * linear.scale)) ** 2 * hat / linear.rank
        rate = _fitted_rate(block, linear) if self.has_rate else missing
        return [
            mean,
            rate,
            pearson,
            deviance,
            standard,
            hat,
            cook,
            quantile_residuals(block, linear, y),
        ]


def residuals(block: Block, linear: Linear, y: Array, mean: Array) -> tuple[Array, Array]:
    """Pearson's, and the deviance's."""
    family, weight = linear.family, linear.weights(block)
    variance = np.maximum(family.variance(linear.etas, block.exposure), TINY)
    deviance = np.maximum(family.unit_deviance(y, mean), 0)
    return (y - mean) * np.sqrt(scaled(1 / variance, weight)), np.sign(y - mean) * np.sqrt(
        scaled(deviance, weight)
    )


@dataclass(frozen=True)
class Observation:
    """The raw material of hold-out checks and diagnostics."""

    names: tuple[str, ...]
    unseen: str | None
    needs = None

    def roles(self, spec: Spec) -> Sequence[str]:
        return FITTED_ROLES if self.unseen is None else [r for r in EVERY_ROLE if r != "required"]

    def __call__(self, block: Block, linear: Linear) -> list[Array]:
        family, etas, y = linear.family, linear.etas, floats(block.y)
        mean = family.mean(etas, block.exposure)
        makers: dict[str, Callable[[], Array]] = {
            "y": lambda: np.where(np.isnan(mean), np.nan, y),
            "fitted": lambda: mean,
            "rate": lambda: _fitted_rate(block, linear),
            "exposure": lambda: or_ones(block.exposure if block.risk is None else block.risk, y),
            "baseline": lambda: or_ones(block.exposure, y),
            "mass": lambda: or_ones(block.mass, y),
            "freq": lambda: or_ones(block.freq, y),
            "variance": lambda: (
                family.variance(etas, block.exposure)
                * linear.scale**2
                / or_ones(linear.weights(block), y)
            ),
            "spread": lambda: family.variance(etas, block.exposure) * linear.dispersion,
            "positive_share": lambda: linear.counts(block)[1],
            "resid_quantile": lambda: quantile_residuals(block, linear, y),
            "count_mean": lambda: count_mean(etas[0], block.exposure),
            "zero_logit": lambda: etas[1] if family.has_components else np.zeros(y.shape),
            "resid_pearson": lambda: residuals(block, linear, y, mean)[0],
            "resid_deviance": lambda: residuals(block, linear, y, mean)[1],
        }
        return [makers[name]() for name in self.names]
