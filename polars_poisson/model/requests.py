"""What can be asked of a model for each row: predictions, residuals and leverage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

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
from polars_poisson.families.special import TINY, count_mean
from polars_poisson.inference.covariance.leverage import is_exact_fit
from polars_poisson.inference.wald import cutoff


def check_unseen(unseen: str) -> str:
    check_choice("unseen", unseen, ("raise", "null"))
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

    def check(self, spec: Spec) -> "Prediction":
        check_choice("type", self.kind, ("count", "response", "rate", "link", "zero"))
        check_unseen(self.unseen)
        check_per(self.per)
        if self.kind == "rate":
            spec.require_rate()
        if self.kind == "zero" and "zero" not in spec.family.parts:
            raise UsageError(
                "type='zero' is the probability of a structural zero, "
                f"and needs {families_with_zero()}."
            )
        if "exposure" in self.roles(spec):
            spec.check_applies_to_new_rows()
        if self.per != 1 and self.kind != "rate":
            raise UsageError("per= scales rates, so it needs type='rate'.")
        if self.conf_level is not None:
            check_conf_level(self.conf_level)
            if spec.penalty:
                raise UsageError("A penalised fit has no standard errors, and so no limits.")
            if spec.formula.parts[0].absorbed:
                raise UsageError(
                    "Limits of predictions need the errors of the absorbed effects, "
                    "which are not computed."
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
        family, etas, missing = linear.family, linear.etas, np.full(block.y.shape, np.nan)
        mean = family.mean(etas, block.exposure)
        y = floats(block.y) if "y" in self.read else missing
        pearson, deviance = residuals(family, etas, y, mean, linear.weights(block))
        hat = missing
        if linear.spread is not None:
            hat = linear.spread * family.curvature(replace(block, freq=None), etas)
            hat = np.where(np.isfinite(etas[0]), hat, np.nan)
            hat[is_exact_fit(hat) & is_exact_fit(2 - hat)] = 1
        left = np.where(hat < 1, 1 - hat, np.nan)
        standard = deviance / (linear.scale * np.sqrt(left))
        cook = (pearson / (left * linear.scale)) ** 2 * hat / linear.rank
        rate = _fitted_rate(block, linear) if self.has_rate else missing
        return [mean, rate, pearson, deviance, standard, hat, cook]


def residuals(
    family: Family, etas: Sequence[Array], y: Array, mean: Array, weight: Array | None
) -> tuple[Array, Array]:
    pearson = (y - mean) * np.sqrt(
        scaled(1 / np.maximum(family.variance(etas, mean), TINY), weight)
    )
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
                family.variance(etas, mean) * linear.scale**2 / or_ones(linear.weights(block), y)
            ),
            "count_mean": lambda: count_mean(etas[0], block.exposure),
            "zero_logit": lambda: etas[1] if len(etas) > 1 else np.zeros(y.shape),
            "resid_pearson": lambda: residuals(family, etas, y, mean, linear.weights(block))[0],
            "resid_deviance": lambda: residuals(family, etas, y, mean, linear.weights(block))[1],
        }
        return [makers[name]() for name in self.names]
