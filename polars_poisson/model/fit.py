"""`Fit`: a fitted model and its verbs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import polars as pl

from polars_poisson.core.columns import Names, as_names, output, require_columns
from polars_poisson.core.errors import DataError, FitError, warn
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.data.dataset import Dataset, Passes
from polars_poisson.data.reader import EVERY_ROLE, needed_columns
from polars_poisson.data.recipe import Recipe
from polars_poisson.data.sources import Input, as_frame, schema_of
from polars_poisson.data.spec import NO_RATE, cluster_columns
from polars_poisson.inference import adequacy, margins, wald
from polars_poisson.inference.covariance.sandwich import check_vcov
from polars_poisson.inference.estimates import Estimates
from polars_poisson.inference.term_tests import term_tests
from polars_poisson.io.inputs import Data
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.table import Frame
from polars_poisson.io.writing import written
from polars_poisson.model import diagnostics, holdout, summary
from polars_poisson.model import tidy as frames
from polars_poisson.model.advice import error_advice
from polars_poisson.model.estimation import variance_warning, with_errors
from polars_poisson.model.queries import NullCount, Scoring, after
from polars_poisson.model.scoring import (
    Augmentation,
    ModelScorer,
    Observation,
    Prediction,
    Scorer,
    check_unseen,
)

if TYPE_CHECKING:
    from polars_poisson.report.plots import FitPlots

Vcov = Literal["model", "HC0", "HC1", "HC2", "HC3"]
Test = Literal["lr", "rao", "wald", "f"]
PredictionType = Literal["count", "response", "rate", "link", "zero"]
Unseen = Literal["raise", "null"]


@dataclass(frozen=True)
class Origin:
    """Where a fit's rows came from, and whether results per row should be lazy."""

    input: Input
    passes: Passes
    is_lazy: bool

    @property
    def frame(self) -> Frame:
        return self.input.frame.lazy() if self.is_lazy else self.input.frame


class Fit:
    """A fitted model. Make one with `fit` or `load`; it never changes afterwards."""

    _recipe = Recipe()

    def __init__(
        self, estimates: Estimates, dataset: Dataset | None = None, origin: Origin | None = None
    ) -> None:
        self._estimates, self._dataset, self._origin = estimates, dataset, origin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle carries no column that the model does not use, and no credentials."""
        state = {name: value for name, value in vars(self).items() if name != "_scorer"}
        if self._origin:
            passes = self._origin.passes.without_unused(*self._cluster_columns)
            state["_origin"] = passes and replace(self._origin, input=passes.input, passes=passes)
            if dataset := state.get("_dataset"):
                state["_dataset"] = passes and replace(dataset, passes=passes)
        return state

    @property
    def _cluster_columns(self) -> tuple[str, ...]:
        assert self._origin
        return cluster_columns(self._estimates.covariance.cluster, self._origin.input.schema)

    def _with_recipe(self, recipe: Recipe) -> "Fit":
        """The same fit, for input from which `recipe` makes its rows."""
        fit = object.__new__(type(self))
        steps = recipe.leading_to([*self.by, *needed_columns(self._scorer.spec)])
        vars(fit).update(vars(self), _recipe=steps)
        return fit

    @cached_property
    def _error_ratio(self) -> float:
        if self._dataset is None:
            return self._estimates.error_ratio
        try:
            with single_threaded_blas():
                return adequacy.error_ratio(self._estimates, self._dataset)
        except (DataError, RuntimeError):  # The rows, or their executor, are gone.
            return float("nan")

    @property
    def _advice(self) -> str | None:
        return error_advice(self._estimates, self._error_ratio)

    @cached_property
    def _scorer(self) -> Scorer:
        return ModelScorer(self._estimates, self._dataset)

    def _data(self, verb: str) -> Dataset:
        if self._dataset is None:
            raise without_data(verb)
        return self._dataset

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self._scorer.spec.formula.text

    @property
    def by(self) -> tuple[str, ...]:
        """The columns that split the data into groups, if any."""
        return tuple(self._scorer.keys)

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
        return self._tidy(
            frames.TidyOptions(conf_level, exponentiate, conf_method, dist, include_reference, per)
        )

    def _tidy(self, options: frames.TidyOptions) -> pl.DataFrame:
        if options.conf_method == "wald":
            return frames.tidy(self._estimates, None, options)
        with single_threaded_blas():
            return frames.tidy(self._estimates, self._data("A profile"), options)

    def glance(self) -> pl.DataFrame:
        """One row of statistics of the fit, all of them for the rows that were passed."""
        return output(**frames.glance_values(self._estimates))

    def vcov(self) -> pl.DataFrame:
        """The covariance matrix: `term`, then a column per term."""
        return wald.covariance_frame(self._estimates)

    def absorbed(self) -> pl.DataFrame:
        """The effects of the factors after `|`, on the log scale.

        The first factor carries the intercept. Each later one has its first level at zero,
        within each set of levels that the data connect.
        """
        return frames.absorbed_effects(self._estimates)

    @single_threaded_blas()
    def with_vcov(self, vcov: Vcov = "model", cluster: Names = None) -> "Fit":
        """The same fit with other standard errors. Nothing is refitted."""
        check_vcov(vcov, names := as_names(cluster), self._scorer.spec.family)
        estimates = with_errors(self._estimates, self._data("with_vcov"), vcov, names)
        for message in variance_warning(estimates):
            warn(message)
        return Fit(estimates, self._dataset, self._origin)._with_recipe(self._recipe)

    @single_threaded_blas()
    def anova(self, type: Literal[1, 2, 3] = 2, test: Test | None = None) -> pl.DataFrame:
        """A test for each term.

        Parameters
        ----------
        type
            1 adds terms in order. 2 tests each after all others that do not contain it.
            3 tests each after all others, with factors coded to sum to zero.
        test
            By default `"lr"`, but `"f"` for quasipoisson and `"wald"` under robust errors.
        """
        return term_tests(self._estimates, self._dataset, type, test)

    def goodness_of_fit(self) -> pl.DataFrame:
        """Deviance and Pearson tests. A p-value is null where counts are too small for it."""
        return adequacy.goodness_of_fit(self._estimates, self._data("goodness_of_fit"))

    def dispersion_test(self) -> pl.DataFrame:
        """A one-sided test of a Poisson fit for a variance above the mean."""
        return adequacy.dispersion_test(self._estimates, self._data("dispersion_test"))

    def contrast(
        self, weights: Mapping[str, float], exponentiate: bool = False, *, conf_level: float = 0.95
    ) -> pl.DataFrame:
        """One linear combination of coefficients, such as `{"age[65+]": 1, "age[55-64]": -1}`."""
        return wald.contrast(self._estimates, weights, exponentiate, conf_level)

    def adjusted_rates(
        self, factor: str, per: float = 1, *, conf_level: float = 0.95
    ) -> pl.DataFrame:
        """Per level, the rate if every row had that level, averaged over the data by exposure."""
        return margins.adjusted_rates(
            self._estimates, self._data("adjusted_rates"), factor, per, conf_level
        )

    def rate_ratios(
        self,
        factor: str,
        within: str | None = None,
        pairs: Literal["reference", "all"] = "reference",
        *,
        conf_level: float = 0.95,
    ) -> pl.DataFrame:
        """Ratios of adjusted rates, optionally with `within` set to each of its levels in turn."""
        return margins.rate_ratios(
            self._estimates, self._dataset, factor, within, pairs, conf_level
        )

    def relativities(self, *, conf_level: float = 0.95) -> pl.DataFrame:
        """A rating table: each level's exposure, events and multiplier against the reference."""
        return margins.relativities(self._estimates, conf_level)

    @overload
    def predict(
        self,
        data: pl.DataFrame,
        type: PredictionType = ...,
        per: float = ...,
        conf_level: float | None = ...,
        name: str = ...,
        unseen: Unseen = ...,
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
    ) -> Frame: ...
    def predict(
        self,
        data: Data,
        type: PredictionType = "count",
        per: float = 1,
        conf_level: float | None = None,
        name: str = "fitted",
        unseen: Unseen = "raise",
    ) -> Frame:
        """The rows with their prediction. A null predictor gives null.

        So does, with a warning, a row for which no estimate exists, as in a level without events.

        Parameters
        ----------
        type
            `"count"` (or `"response"`) needs the exposure; `"rate"` is per `per` units of it;
            `"link"` is the log count; `"zero"` is the probability of a structural zero.
        conf_level
            Also give `fitted_low` and `fitted_high`, formed on the log scale.
        unseen
            What a new level or group, or a combination that is not estimable, gives.

        Examples
        --------
        >>> fit = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")
        >>> fit.predict(pl.DataFrame({"Age": ["55+"]}), "rate", per=1000)["fitted"].round(2).item()
        5.22
        """
        return self._predicted(data, Prediction(type, per, conf_level, name, unseen))

    def _predicted(self, data: Data, request: Prediction, nulls: NullCount | None = None) -> Frame:
        scoring = Scoring(
            self._scorer, request.check(self._scorer.spec), self._recipe, nulls or NullCount()
        )
        frame = self._new_rows(data, scoring.inputs())
        return scoring.added_to(frame, overwrite_fix="Choose another with name=.")

    def expr(
        self, type: PredictionType = "count", per: float = 1, unseen: Unseen = "raise"
    ) -> pl.Expr:
        """The prediction as a Polars expression, for use in any query."""
        request = Prediction(type, per, unseen=unseen).check(self._scorer.spec)
        return Scoring(self._scorer, request, self._recipe).expression()

    def _new_rows(self, data: Data, used: Sequence[str]) -> Frame:
        return as_frame(data, [*used, *self._recipe.columns], self._recipe.reading)

    def _rows(self, data: Data | None, verb: str) -> tuple[Frame, Recipe]:
        if data is not None:
            self._scorer.spec.check_applies_to_new_rows()
            used = self._recipe.inputs([*self.by, *needed_columns(self._scorer.spec)])
            return self._new_rows(data, used), self._recipe
        if self._origin is None:
            raise without_data(verb)
        return self._origin.frame, Recipe()

    def _learn_leverage(self) -> object:
        return getattr(self._scorer, "leverage", None)

    def augment(
        self, data: Data | None = None, prefix: str = "", *, unseen: Unseen = "raise"
    ) -> Frame:
        """Every row, in order, with its fitted value, residuals, leverage and Cook's distance.

        Rows that the fit dropped get nulls. So do the residuals of `data` that has no response.
        Separated rows have a fitted value of 0, but in `data` they are null, as for `predict`.
        """
        (frame, recipe), spec = self._rows(data, "augment without data"), self._scorer.spec
        present = set(schema_of(frame))
        roles = tuple(
            role
            for role in EVERY_ROLE
            if role in ("offset", "exposure")
            or present >= set(recipe.inputs(needed_columns(spec, [role]), present))
        )
        if not spec.has_rate:
            warn(f"fitted_rate is null. {NO_RATE}")
        request = Augmentation(
            prefix, roles, None if data is None else check_unseen(unseen), spec.has_rate
        )

        def prepare() -> None:
            if data is None and self._origin:
                self._origin.passes.verify()
            # With absorbed factors this reads the rows, which a streaming step must not do.
            self._learn_leverage()

        if isinstance(frame, pl.DataFrame):
            prepare()
        result = Scoring(self._scorer, request, recipe).added_to(
            frame, overwrite_fix="Pass a prefix=."
        )
        return result if isinstance(result, pl.DataFrame) else after(prepare, result)

    def _scored(
        self, data: Data | None, names: Sequence[str], keep: Sequence[str], unseen: str
    ) -> pl.LazyFrame:
        """Every row, as `keep` and the named parts of `Observation`."""
        frame, recipe = self._rows(data, "This diagnostic")
        request = Observation(("y", *names), None if data is None else check_unseen(unseen))
        if data is None and self._origin:
            self._origin.passes.verify()
        keep = list(dict.fromkeys([*self.by, *keep]))
        # Here the keys of the result are the model's own columns, not the input's.
        wanted = [*keep, *needed_columns(self._scorer.spec, request.roles(self._scorer.spec))]
        rows = frame.lazy()
        require_columns(recipe.inputs(keep, schema_of(rows)), schema_of(rows))
        rows = recipe.leading_to(wanted, schema_of(rows)).applied(rows)
        marked = [holdout.own(name).meta.output_name() for name in request.names]
        return Scoring(self._scorer, request).added_to(rows, keep=keep, names=marked).lazy()

    def _observed(
        self,
        data: Data | None,
        names: Sequence[str],
        keep: Sequence[str] = (),
        unseen: str = "raise",
    ) -> pl.LazyFrame:
        return self._scored(data, names, keep, unseen).filter(holdout.own("y").is_not_null())

    def evaluate(self, data: Data, by: Names = (), *, unseen: Unseen = "raise") -> pl.DataFrame:
        """How well the model predicts new data: totals, Poisson deviance, D2 and Gini.

        `n_dropped` counts the rows that were left out, for a null or for want of a prediction.
        """
        keys = list(dict.fromkeys([*self.by, *as_names(by)]))
        result = holdout.evaluate(self._scored(data, holdout.NEEDED, keys, unseen), keys)
        if self._scorer.spec.has_rate:
            return result
        warn(f"gini is null. {NO_RATE}")
        return result.with_columns(gini=pl.lit(None, pl.Float64))

    def calibration(self, data: Data, bins: int = 10, *, unseen: Unseen = "raise") -> pl.DataFrame:
        """Observed and expected rates in bins of equal exposure, from low to high prediction."""
        self._scorer.spec.require_rate()
        return holdout.calibration(self._scored(data, holdout.NEEDED, (), unseen), self.by, bins)

    def rootogram(
        self, data: Data | None = None, *, max_count: int | None = None, unseen: Unseen = "raise"
    ) -> pl.DataFrame:
        """For each count `k`, how many rows have it and how many the model expects."""
        rows = self._observed(data, diagnostics.NEEDED, unseen=unseen)
        bands = diagnostics.by_mean(
            rows, diagnostics.DEFAULT_COUNT if max_count is None else max_count
        )
        return diagnostics.rootogram(bands, self._estimates.solution.family, max_count)

    def mean_variance(
        self, data: Data | None = None, *, bins: int = 20, unseen: Unseen = "raise"
    ) -> pl.DataFrame:
        """In bins of fitted mean, the variance about the fit beside the model's own variance."""
        return diagnostics.mean_variance(
            diagnostics.by_mean(self._observed(data, diagnostics.NEEDED, unseen=unseen), 0), bins
        )

    @property
    def plot(self) -> "FitPlots":
        """Altair charts of the fit. They need the extra `report`."""
        plots: FitPlots = import_module("polars_poisson.report.plots").FitPlots(self)
        return plots

    def report(self, path: FilePath, *, storage_options: StorageOptions = None) -> Path | str:
        """Write one self-contained HTML page about the fit. It needs the extra `report`."""
        import_module("polars_poisson.report.page").write_report(self, path, storage_options)
        return written(path)

    def save(self, path: FilePath, *, storage_options: StorageOptions = None) -> Path | str:
        """Write the model as versioned JSON, without any rows. `load` reads it back."""
        from polars_poisson.model.store.saving import write_model

        write_model(self._saved_form(), self._recipe, path, storage_options)
        return written(path)

    def _saved_form(self) -> Scorer:
        return ModelScorer(replace(self._estimates, error_ratio=self._error_ratio))

    def _summary(self) -> summary.Summary:
        return summary.of_fit(self._estimates, self.tidy(), self._advice)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def without_data(verb: str) -> FitError:
    return FitError(f"{verb} needs the rows, and a loaded fit has none. Fit the model again.")
