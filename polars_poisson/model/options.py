"""What a call asks of a model, whether it comes from Python, the command line or a job file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import UsageError
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.sources import Input
from polars_poisson.data.spec import (
    Reference,
    Spec,
    check_zero,
    cluster_columns,
    formula_columns,
    make_spec,
)
from polars_poisson.data.survey import Survey, check_survey
from polars_poisson.families import family_named
from polars_poisson.families.poisson import QuasiPoisson
from polars_poisson.inference.covariance import vcov_named
from polars_poisson.inference.covariance.autocorrelated import HAC
from polars_poisson.inference.covariance.base import Vcov


@dataclass(frozen=True)
class ModelOptions:
    """Checked as far as they can be without data. `fit` describes each."""

    formula: str
    exposure: Measure | None = None
    weights: Measure | None = None
    freq: Measure | None = None
    family: str = "poisson"
    zero: str | None = None
    penalty: Penalty | None = None
    survey: Survey | None = None
    vcov: str | HAC = "model"
    cluster: Names = None
    reference: Reference = None
    levels: Mapping[str, Sequence[object]] | None = None
    by: Names = None

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty | None):
            raise UsageError(f"penalty= takes a pp.Penalty(...), not {self.penalty!r:.80}.")
        robust = None if self.vcov == "model" else self.vcov
        check_survey(
            self.survey,
            weights=self.weights,
            freq=self.freq,
            cluster=self.cluster or None,
            vcov=robust,
        )
        check_zero(family_named(self.family), self.zero)
        self.errors()

    def errors(self) -> Vcov:
        return vcov_named(self.vcov, as_names(self.cluster), family_named(self.family))

    @property
    def _required(self) -> tuple[str, ...]:
        times = measure_columns(self.vcov.time) if isinstance(self.vcov, HAC) else ()
        return *as_names(self.cluster), *times, *(self.penalty.columns if self.penalty else ())

    def columns(self) -> list[str]:
        """Those that the call may name. A `.` among them stands for all."""
        others = *as_names(self.by), *self._required, *cluster_columns(self._required)
        measures = measure_columns(self.exposure, self.weights, self.freq)
        measures += self.survey.columns() if self.survey else []
        return [*formula_columns(self.formula, self.zero), *measures, *others]

    def spec(self, source: Input) -> Spec:
        # A design decides the errors, so the counts need not be whole, nor their variance known.
        is_quasi = self.survey and family_named(self.family).sums_suffice
        weights = self.survey.weights if self.survey else self.weights
        return make_spec(
            self.formula,
            source.schema,
            family=QuasiPoisson.name if is_quasi else self.family,
            measures={"exposure": self.exposure, "weights": weights, "freq": self.freq},
            zero=self.zero,
            required=self._required,
            by=as_names(self.by),
            reference=self.reference,
            levels=self.levels,
            left_out=source.left_out,
            penalty=self.penalty,
            survey=self.survey,
        )
