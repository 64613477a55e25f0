"""`fit.plot`: each chart, from the summary of the data that it needs."""

from functools import cached_property
from typing import Literal

import altair as alt
import polars as pl

from polars_poisson.core.columns import Names, as_names, column
from polars_poisson.core.errors import FitError, UsageError, check_choice
from polars_poisson.data.counting import in_level_order
from polars_poisson.data.measures import Measure
from polars_poisson.data.sources import collect
from polars_poisson.inference import shrunk
from polars_poisson.inference.margins import Comparison
from polars_poisson.inference.settings import Value, Values
from polars_poisson.io.inputs import Data
from polars_poisson.model import diagnostics, rows
from polars_poisson.model.autocorrelation import autocorrelation
from polars_poisson.model.excess import excess
from polars_poisson.model.holdout import own
from polars_poisson.model.one_way import one_way
from polars_poisson.model.scoring import Scorer
from polars_poisson.model.tidy import TidyOptions, tidy
from polars_poisson.report import effect_charts, effects, excess_charts, fit_charts

_MOST_POINTS = 1_500


def has_whole_counts(scorer: Scorer) -> bool:
    if scorer.spec.family.whole_counts:
        return True
    return not collect(rows.observed(scorer, None, ()).select((own("y") % 1 != 0).any())).item()


class FitPlots:
    """Charts of one fit. Large data is summarised, so that every chart stays small."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._model, self._estimates = scorer, scorer.model, scorer.model.estimates

    def _rows(self, *keep: str) -> pl.LazyFrame:
        return rows.observed(self._scorer, None, diagnostics.NEEDED, keep)

    @cached_property
    def _by_mean(self) -> pl.DataFrame:
        return diagnostics.by_mean(self._rows())

    def coefficients(self, *, terms: Names = ()) -> alt.LayerChart:
        """A forest plot of the rate ratios, or of those of some terms. Curves are left out."""
        ratios = tidy(self._model, TidyOptions(exponentiate=True))
        shown = effects.forest_rows(self._estimates.encoding, ratios, as_names(terms))
        if shown.is_empty():
            raise FitError(
                "The model has no coefficients to draw beside its intercept. "
                "For a curve, use plot.rate_ratios."
            )
        return effect_charts.forest(shown, self._model.spec.family)

    def random_effects(self, factor: str | None = None) -> alt.LayerChart:
        """A caterpillar chart of one random factor, by default the first."""
        table = shrunk.random_effects(self._estimates, 0.95)
        names = table["factor"].unique(maintain_order=True).to_list()
        check_choice("factor", factor := factor or names[0], names)
        return effect_charts.caterpillar(table.filter(factor=factor))

    def path(self) -> alt.LayerChart:
        """The cross-validated deviance at each strength of the penalty."""
        return fit_charts.path(shrunk.path(self._estimates))

    def residuals(
        self, x: str | None = None, type: Literal["quantile", "pearson", "deviance"] | None = None
    ) -> alt.LayerChart:
        """Residuals against a column, by default the fitted mean.

        They are quantile residuals unless the response has fractions, which get Pearson's.
        """
        check_choice("type", type, (None, "quantile", "pearson", "deviance"))
        if type == "deviance" and not self._estimates.spec.family.has_deviance:
            raise FitError(
                f"family={self._estimates.spec.family.name!r} has no deviance residuals."
            )
        name = f"resid_{type or ('quantile' if has_whole_counts(self._scorer) else 'pearson')}"
        title, keep = x or "Fitted mean", [x] if x else []
        if self._estimates.statistics.nobs <= _MOST_POINTS:
            points = collect(
                self._rows(*keep).select(own(name).alias(name), x=column(x) if x else own("fitted"))
            )
            return fit_charts.residual_points(in_level_order(points, ["x"]), title, name)
        bands = (
            diagnostics.by_column(self._rows(x), x) if x else self._by_mean.with_columns(x="fitted")
        )
        return fit_charts.residual_bands(bands, title, name)

    def qq(self) -> alt.LayerChart:
        """The quantile residuals against normal quantiles."""
        observed = rows.observed(self._scorer, None, ("freq", "resid_quantile"))
        return fit_charts.qq(diagnostics.normal_quantiles(observed))

    def funnel(self, data: Data, by: Names, *, unseen: str = "raise") -> alt.LayerChart:
        """Each unit's observed over expected events, between limits at 95% and 99.8%."""
        if not (keys := as_names(by)):
            raise UsageError("A funnel needs by=, the column that names each unit.")
        tables = excess(self._scorer, data, keys, levels := [0.95, 0.998], unseen)
        return excess_charts.funnel(dict(zip(levels, tables, strict=True)), len(keys))

    def excess(
        self, data: Data, time: Measure, *, conf_level: float = 0.95, unseen: str = "raise"
    ) -> alt.LayerChart:
        """Observed events at each time, over the expected ones and their limits."""
        return excess_charts.over_time(
            excess(self._scorer, data, [time], [conf_level], unseen)[0], conf_level
        )

    def linearity(self, x: str) -> alt.LayerChart:
        """The observed and the fitted log rate in bins of a column."""
        return fit_charts.linearity(diagnostics.by_column(self._rows(x), x), x)

    def autocorrelation(self, time: Measure, lags: int | None = None) -> alt.LayerChart:
        """The residuals' autocorrelation at each lag, between the bounds of chance."""
        return fit_charts.autocorrelation(autocorrelation(self._scorer, time, lags))

    def mean_variance(self) -> alt.LayerChart:
        """The variance about the fit against the fitted mean, beside what the family implies."""
        return fit_charts.mean_variance(diagnostics.mean_variance(self._by_mean, 20))

    def rootogram(self) -> alt.LayerChart:
        """How often each count occurs, hung from how often the model expects it."""
        return fit_charts.rootogram(
            diagnostics.rootogram(self._by_mean, self._estimates.solution.family, None)
        )

    def rates(self, factor: str, *, per: float = 1, at: Values | None = None) -> alt.LayerChart:
        """The adjusted rate of each level with its limits, or along a number with its band."""
        return effects.rates(self._model, factor, per, at)

    def rate_ratios(
        self,
        factor: str,
        within: str | None = None,
        *,
        at: Values | None = None,
        versus: Value | None = None,
    ) -> alt.LayerChart:
        """The ratios of those rates to that at `versus`, for each level of any `within`."""
        return effects.ratios(self._model, Comparison(factor, within, at=at, versus=versus))

    def one_way(
        self, data: Data, x: Measure, *, bins: int = 10, unseen: str = "raise"
    ) -> alt.LayerChart:
        """Observed and predicted rates by a factor or a banded number, over bars of exposure."""
        name = x if isinstance(x, str) else x.meta.output_name()
        return fit_charts.one_way(one_way(self._scorer, data, x, bins, unseen), name)

    def lift(self, data: Data, *, bins: int = 10, unseen: str = "raise") -> alt.LayerChart:
        """Observed and predicted rates on new data, in bins of equal exposure."""
        return fit_charts.lift(rows.calibration(self._scorer, data, bins, unseen))
