"""`Fit`: a fitted model and its verbs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, Self, overload

import polars as pl
from typing_extensions import TypeVar

from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import FitError, listing
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.dataset import Dataset
from polars_poisson.data.keys import find_groups
from polars_poisson.data.measures import Measure
from polars_poisson.data.stacks import FitData
from polars_poisson.inference import adequacy, margins, shrunk, wald
from polars_poisson.inference.covariance import vcov_named
from polars_poisson.inference.covariance.autocorrelated import HAC
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.relativities import relativities
from polars_poisson.inference.settings import Value, Values, as_list
from polars_poisson.inference.term_tests import term_tests
from polars_poisson.io.inputs import Data
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.table import Frame
from polars_poisson.io.writing import check_suffix, replacing, written
from polars_poisson.model import diagnostics, fitting, rows, summary
from polars_poisson.model import tidy as frames
from polars_poisson.model.advice import advice, doubts_of
from polars_poisson.model.autocorrelation import autocorrelation
from polars_poisson.model.breakdown import Keys
from polars_poisson.model.excess import excess
from polars_poisson.model.model import Doubts, Model
from polars_poisson.model.queries import Scoring
from polars_poisson.model.rating_workbook import write_rating_workbook
from polars_poisson.model.requests import Prediction, Unseen
from polars_poisson.model.scoring import Scorer

if TYPE_CHECKING:
    from polars_poisson.report.plots import FitPlots

Test = Literal["lr", "rao", "wald", "f"]
PredictionType = Literal["count", "response", "rate", "link", "zero"]
Interval = Literal["mean", "count"]
Pairs = Literal["reference", "all"]
# The kind of frame that a fit was given, and gives back from `augment`.
Rows_co = TypeVar("Rows_co", bound=Frame, default=Frame, covariant=True)


class Fit(Generic[Rows_co]):
    """A fitted model. Make one with `fit` or `load`; it never changes afterwards."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __reduce__(self) -> tuple[type[Self], tuple[Model]]:
        return type(self), (self.model,)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model)

    @cached_property
    def _doubts(self) -> Doubts:
        return doubts_of(self.model)

    def _of_each(self, verb: Callable[[Estimates], pl.DataFrame]) -> pl.DataFrame:
        return self.model.table(lambda estimates, _: verb(estimates))

    def _of_each_with_rows(
        self, verb: Callable[[Estimates, Dataset], pl.DataFrame]
    ) -> pl.DataFrame:
        def task(estimates: Estimates, data: FitData | None) -> pl.DataFrame:
            assert isinstance(data, Dataset)
            return verb(estimates, data)

        self.model.rows_for(verb.__name__)
        return self.model.table(task, rows=True)

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self.model.spec.formula.text

    @property
    def by(self) -> tuple[str, ...]:
        """The columns that split the data into groups, if any."""
        return self.model.by

    def tidy(
        self,
        conf_level: float = 0.95,
        exponentiate: bool = False,
        conf_method: Literal["wald", "profile"] = "wald",
        dist: Literal["z", "t"] | None = None,
        include_reference: bool = False,
        per: float = 1,
    ) -> pl.DataFrame:
        """A row per coefficient, with its error, test, limits and `status`.

        Parameters
        ----------
        exponentiate
            Give the estimate and limits as rate ratios. The error stays on the log scale.
        conf_method
            `"profile"` inverts the likelihood-ratio test. A separated coefficient then has one
            infinite limit.
        dist
            The reference distribution: by default `"t"` for quasipoisson and for clustered errors,
            and otherwise `"z"`.
        include_reference
            Add a row for the reference level of each main effect.
        per
            Put the intercept per this many units of exposure.

        Examples
        --------
        >>> fit = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")
        >>> fit.tidy(exponentiate=True).select("term", pl.col("estimate").round(4)).rows()
        [('(Intercept)', 0.0015), ('Age[55+]', 3.4893)]
        """
        options = frames.TidyOptions(
            conf_level, exponentiate, conf_method, dist, include_reference, per
        )
        return frames.tidy(self.model, options)

    def glance(self) -> pl.DataFrame:
        """One row of statistics of the fit, all of them for the rows that were passed."""
        return frames.glance(self.model)

    def vcov(self) -> pl.DataFrame:
        """The covariance matrix: `term`, then a column per term."""
        return self._of_each(wald.covariance_frame)

    def absorbed(self) -> pl.DataFrame:
        """The effects of the factors after `|`, on the log scale.

        The first factor carries the intercept. Each later one has its first level at zero,
        within each set of levels that the data connect.
        """
        return self._of_each(frames.absorbed_effects)

    def smooths(self) -> pl.DataFrame:
        """Each curve's effective degrees of freedom, and an approximate test that it is flat."""
        return self._of_each(shrunk.smooths)

    def variances(self, *, conf_level: float = 0.95) -> pl.DataFrame:
        """The standard deviation of each random factor, on the log scale of the rate."""
        return self._of_each(partial(shrunk.variances, conf_level=conf_level))

    def random_effects(self, *, conf_level: float = 0.95) -> pl.DataFrame:
        """The effect of each level of the random factors, on the log scale."""
        return self._of_each(partial(shrunk.random_effects, conf_level=conf_level))

    def path(self) -> pl.DataFrame:
        """A row for each strength of the penalty, strongest first, with its cross-validation."""
        return self._of_each(shrunk.path)

    def with_vcov(self, vcov: str | HAC = "model", cluster: Names = None) -> Self:
        """The same fit with other standard errors. Nothing is refitted."""
        kind = vcov_named(vcov, as_names(cluster), self.model.spec.family)
        return type(self)(fitting.with_vcov(self.model, kind))

    @single_threaded_blas()
    def anova(self, type: Literal[1, 2, 3] = 2, test: Test | None = None) -> pl.DataFrame:
        """A test for each term.

        Parameters
        ----------
        type
            1 adds terms in order. 2 tests each after all others that do not contain it.
            3 tests each after all others, with factors coded to sum to zero.
        test
            By default `"lr"`, but `"f"` for quasipoisson and `"wald"` under robust errors or
            with `s()` or `(1 | g)`.
        """
        return self.model.table(partial(term_tests, kind=type, test=test), rows=True, batched=True)

    def goodness_of_fit(self) -> pl.DataFrame:
        """Deviance and Pearson tests. A p-value is null where counts are too small for it."""
        return self._of_each_with_rows(adequacy.goodness_of_fit)

    def dispersion_test(self) -> pl.DataFrame:
        """A one-sided test of a Poisson fit for a variance above the mean."""
        return self._of_each_with_rows(adequacy.dispersion_test)

    def autocorrelation(self, time: Measure, lags: int | None = None) -> pl.DataFrame:
        """Of the Pearson residuals at each lag, with Ljung and Box's test up to that lag.

        In a panel they are those of each time's total. `bound` is the size that independent
        residuals pass one time in twenty.
        """
        return autocorrelation(self._scorer, time, lags)

    def contrast(
        self, weights: Mapping[str, float], exponentiate: bool = False, *, conf_level: float = 0.95
    ) -> pl.DataFrame:
        """One linear combination of coefficients, such as `{"age[65+]": 1, "age[55-64]": -1}`."""
        return self._of_each(lambda own: wald.contrast(own, weights, exponentiate, conf_level))

    def adjusted_rates(
        self, factor: str, per: float = 1, *, conf_level: float = 0.95, at: Values | None = None
    ) -> pl.DataFrame:
        """The rate if every row had a level or a value, averaged over the data by exposure.

        Parameters
        ----------
        factor
            A factor, or a column of numbers or dates, in whatever terms it enters.
        at
            The levels or values. For a number the default is a grid of 100 over its range, or its
            values if there are at most 20.
        """
        self.model.rows_for("adjusted_rates")
        at = None if at is None else as_list(at)
        task = partial(margins.adjusted_rates, factor=factor, per=per, conf_level=conf_level, at=at)
        return self.model.table(task, rows=True, batched=True)

    def rate_ratios(
        self,
        factor: str,
        within: str | None = None,
        pairs: Pairs = "reference",
        *,
        conf_level: float = 0.95,
        at: Values | None = None,
        versus: Value | None = None,
    ) -> pl.DataFrame:
        """Ratios of adjusted rates, optionally with `within` set to each of its levels in turn.

        `versus` is by default a factor's reference, or a number's median.
        """
        comparison = margins.Comparison(factor, within, pairs, conf_level, at, versus)
        return self.model.table(comparison.ratios, rows=True, batched=True)

    def rate_differences(
        self,
        factor: str,
        within: str | None = None,
        pairs: Pairs = "reference",
        *,
        per: float = 1,
        conf_level: float = 0.95,
        at: Values | None = None,
        versus: Value | None = None,
    ) -> pl.DataFrame:
        """As `rate_ratios`, but the differences, with errors by the delta method."""
        self.model.rows_for("rate_differences")
        comparison = margins.Comparison(factor, within, pairs, conf_level, at, versus)
        return self.model.table(partial(comparison.differences, per=per), rows=True, batched=True)

    def relativities(self, *, conf_level: float = 0.95, per: float = 1) -> pl.DataFrame:
        """The whole model as a rating table: the base rate, then a multiplier for every term.

        A row's rate is the product of the relativities whose `level` it has, or is null. One that
        has a `unit` is first raised to the power of that.
        """
        return self.model.table(partial(relativities, per=per, conf_level=conf_level), rows=True)

    def write_relativities(
        self,
        path: FilePath,
        *,
        conf_level: float = 0.95,
        per: float = 1,
        storage_options: StorageOptions = None,
    ) -> Path | str:
        """Write `relativities` as an Excel workbook. It needs the extra `report`."""
        check_suffix(path, [".xlsx"])
        table = self.relativities(conf_level=conf_level, per=per)
        with replacing(path, storage_options) as draft:
            write_rating_workbook(table, self.model.spec, per, draft)
        return written(path)

    @overload
    def predict(
        self,
        data: pl.DataFrame,
        type: PredictionType = ...,
        per: float = ...,
        conf_level: float | None = ...,
        name: str = ...,
        unseen: Unseen = ...,
        *,
        interval: Interval = ...,
    ) -> pl.DataFrame: ...
    @overload
    def predict(
        self,
        data: pl.LazyFrame | FilePath,
        type: PredictionType = ...,
        per: float = ...,
        conf_level: float | None = ...,
        name: str = ...,
        unseen: Unseen = ...,
        *,
        interval: Interval = ...,
    ) -> pl.LazyFrame: ...
    @overload
    def predict(
        self,
        data: Data,
        type: PredictionType = ...,
        per: float = ...,
        conf_level: float | None = ...,
        name: str = ...,
        unseen: Unseen = ...,
        *,
        interval: Interval = ...,
    ) -> Frame: ...
    def predict(
        self,
        data: Data,
        type: PredictionType = "count",
        per: float = 1,
        conf_level: float | None = None,
        name: str = "fitted",
        unseen: Unseen = "raise",
        *,
        interval: Interval = "mean",
    ) -> Frame:
        """The rows with their prediction. A null predictor gives null.

        So does, with a warning, a row for which no estimate exists, as in a level without events.

        Parameters
        ----------
        type
            `"count"` (or `"response"`) needs the exposure; `"rate"` is per `per` units of it;
            `"link"` is the log count; `"zero"` is the probability that a zero part gives.
        conf_level
            Also give `fitted_low` and `fitted_high`, formed on the log scale.
        interval
            `"count"` makes those the limits for a new count, which are far wider than its mean's.
        unseen
            What a new level or group, or a combination that is not estimable, gives. With
            `"reference"` a new level counts as its factor's reference, and the other two are null.

        Examples
        --------
        >>> fit = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")
        >>> fit.predict(pl.DataFrame({"Age": ["55+"]}), "rate", per=1000)["fitted"].round(2).item()
        5.22
        """
        return rows.predicted(
            self._scorer, data, Prediction(type, per, conf_level, name, unseen, interval)
        )

    def expr(
        self, type: PredictionType = "count", per: float = 1, unseen: Unseen = "raise"
    ) -> pl.Expr:
        """The prediction as a Polars expression, for use in any query."""
        request = Prediction(type, per, unseen=unseen).check(self.model.spec)
        return Scoring(self._scorer, request, self.model.recipe).expression()

    def sql(self, dialect: str = "duckdb", type: PredictionType = "count", per: float = 1) -> str:
        """The prediction as one SQL expression, in a dialect of sqlglot. It needs the extra `sql`.

        Where `predict` would give null or refuse the row, it gives NULL.
        """
        from polars_poisson.model.to_sql.prediction import prediction_sql

        return prediction_sql(self.model, dialect, Prediction(type, per).check(self.model.spec))

    @overload
    def augment(self, data: None = ..., prefix: str = ..., *, unseen: Unseen = ...) -> Rows_co: ...
    @overload
    def augment(
        self, data: pl.DataFrame, prefix: str = ..., *, unseen: Unseen = ...
    ) -> pl.DataFrame: ...
    @overload
    def augment(
        self, data: pl.LazyFrame | FilePath, prefix: str = ..., *, unseen: Unseen = ...
    ) -> pl.LazyFrame: ...
    @overload
    def augment(self, data: Data, prefix: str = ..., *, unseen: Unseen = ...) -> Frame: ...
    def augment(
        self, data: Data | None = None, prefix: str = "", *, unseen: Unseen = "raise"
    ) -> Frame:
        """Every row, in order, with its fitted value, residuals, leverage and Cook's distance.

        Rows that the fit dropped get nulls. So do the residuals of `data` that has no response.
        Separated rows have a fitted value of 0, but in `data` they are null, as for `predict`.
        """
        return rows.augmented(self._scorer, data, prefix, unseen)

    def evaluate(self, data: Data, by: Keys = (), *, unseen: Unseen = "raise") -> pl.DataFrame:
        """How well the model predicts new data: totals, Poisson deviance, D2 and Gini.

        `by` takes columns and expressions. `n_dropped` counts the rows that were left out, for a
        null or for want of a prediction.
        """
        return rows.evaluated(self._scorer, data, by, unseen)

    def excess(
        self, data: Data, by: Keys = (), conf_level: float = 0.95, *, unseen: Unseen = "raise"
    ) -> pl.DataFrame:
        """Observed totals against expected ones, with limits for what the model lets them be.

        A random factor in `by` is set to 0, so that no unit is measured against its own effect.
        """
        return excess(self._scorer, data, by, [conf_level], unseen)[0]

    def calibration(self, data: Data, bins: int = 10, *, unseen: Unseen = "raise") -> pl.DataFrame:
        """Observed and expected rates in bins of equal exposure, from low to high prediction."""
        return rows.calibration(self._scorer, data, bins, unseen)

    def rootogram(
        self, data: Data | None = None, *, max_count: int | None = None, unseen: Unseen = "raise"
    ) -> pl.DataFrame:
        """For each count `k`, how many rows have it and how many the model expects."""
        observed = rows.observed(self._scorer, data, diagnostics.NEEDED, unseen=unseen)
        bands = diagnostics.by_mean(
            observed, diagnostics.DEFAULT_COUNT if max_count is None else max_count
        )
        return diagnostics.rootogram(bands, self.model.estimates.solution.family, max_count)

    def mean_variance(
        self, data: Data | None = None, *, bins: int = 20, unseen: Unseen = "raise"
    ) -> pl.DataFrame:
        """In bins of fitted mean, the variance about the fit beside the model's own variance."""
        return diagnostics.mean_variance(
            diagnostics.by_mean(
                rows.observed(self._scorer, data, diagnostics.NEEDED, unseen=unseen), 0
            ),
            bins,
        )

    @property
    def plot(self) -> "FitPlots":
        """Altair charts of the fit. They need the extra `report`."""
        from polars_poisson.report.plots import FitPlots

        return FitPlots(self._scorer)

    def report(self, path: FilePath, *, storage_options: StorageOptions = None) -> Path | str:
        """Write one self-contained HTML page about the fit. It needs the extra `report`."""
        from polars_poisson.report.fit_sections import write_report

        write_report(self.model, path, storage_options)
        return written(path)

    def save(self, path: FilePath, *, storage_options: StorageOptions = None) -> Path | str:
        """Write the model as versioned JSON, without any rows. `load` reads it back."""
        from polars_poisson.model.store.saving import write_model

        model = self.model if self.by else replace(self.model, doubts=self._doubts)
        write_model(model, path, storage_options)
        return written(path)

    def _summary(self) -> summary.Summary:
        model, remark = self.model, advice(self.model, self._doubts)
        if self.by:
            return summary.of_groups(model.spec, self.by, self.glance(), remark)
        return summary.of_fit(model.estimates, self.tidy(), remark)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


class GroupedFit(Fit[Rows_co]):
    """A model for each group. A group that failed has only its row in `glance`."""

    def group(self, *key: object) -> Fit[Rows_co]:
        """One group's model as a `Fit` of its own, for its charts and report."""
        keys, number = self.model.keys, -1
        if len(key) == keys.width:
            number = int(find_groups(pl.DataFrame([key], keys.columns, orient="row"), keys)[0])
        if number < 0:
            raise FitError(f"There is no group {listing(key)} of {listing(self.by)}.")
        if (model := next(self.model.groups(only=number))) is None:
            raise FitError(f"The group {listing(key)} has no model: {self.model.failures[number]}")
        return Fit(model)


def as_fit(model: Model) -> Fit:
    return GroupedFit(model) if model.by else Fit(model)
