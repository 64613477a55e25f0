"""`df.poisson`, `df.xtab` and `pl.col(...).poisson`: the package's functions, as methods."""

from importlib import import_module
from types import MethodType
from typing import Any, ClassVar

import polars as pl


class _Namespace:
    """Binds the functions of a module to a frame. They are imported when first used."""

    module: ClassVar[str]
    verbs: ClassVar[tuple[str, ...]]

    def __init__(self, owner: pl.DataFrame | pl.LazyFrame | pl.Expr) -> None:
        self._owner = owner

    def __dir__(self) -> list[str]:
        return [*self.verbs, *(["plot"] if hasattr(type(self), "plot") else [])]

    def __getattr__(self, name: str) -> Any:
        if name not in self.verbs:
            raise AttributeError(
                f"There is no verb {name!r} here. Choose from {', '.join(dir(self))}."
            )
        return MethodType(getattr(import_module(self.module), name), self._owner)


class PoissonPlots(_Namespace):
    module, verbs = "polars_poisson.plot", ("boxplot", "distribution")


class TablePlots(_Namespace):
    module, verbs = "polars_poisson.plot", ("mosaic",)


@pl.api.register_dataframe_namespace("poisson")
@pl.api.register_lazyframe_namespace("poisson")
class Poisson(_Namespace):
    """Models, rates and distributions of counts."""

    module = "polars_poisson"
    verbs = (
        "fit",
        "describe",
        "distribution",
        "compare_distributions",
        "rates",
        "rate_ratios",
        "standardize",
    )

    @property
    def plot(self) -> PoissonPlots:
        return PoissonPlots(self._owner)


@pl.api.register_dataframe_namespace("xtab")
@pl.api.register_lazyframe_namespace("xtab")
class Tables(_Namespace):
    """Contingency tables and person-time."""

    module = "polars_poisson.xtab"
    verbs = (
        "to_cells",
        "table",
        "shares",
        "expected",
        "test",
        "odds_ratios",
        "loglinear",
        "person_time",
    )

    @property
    def plot(self) -> TablePlots:
        return TablePlots(self._owner)


@pl.api.register_expr_namespace("poisson")
class PoissonExpressions(_Namespace):
    """The Poisson distribution."""

    module, verbs = "polars_poisson", ("pmf", "cdf", "sf", "ppf", "sample")
