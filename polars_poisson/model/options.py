"""What a call asks of a model, whether it comes from Python, the command line or a job file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import UsageError
from polars_poisson.data.penalty import Penalty
from polars_poisson.data.sources import Input
from polars_poisson.data.spec import (
    Measure,
    Reference,
    Spec,
    check_zero,
    cluster_columns,
    formula_columns,
    make_spec,
    measure_columns,
)
from polars_poisson.families import family_named
from polars_poisson.inference.covariance import vcov_named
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
    vcov: str = "model"
    cluster: Names = None
    reference: Reference = None
    levels: Mapping[str, Sequence[object]] | None = None
    by: Names = None

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty | None):
            raise UsageError(f"penalty= takes a pp.Penalty(...), not {self.penalty!r:.80}.")
        check_zero(family_named(self.family), self.zero)
        self.errors()

    def errors(self) -> Vcov:
        return vcov_named(self.vcov, as_names(self.cluster), family_named(self.family))

    @property
    def _required(self) -> tuple[str, ...]:
        return *as_names(self.cluster), *(self.penalty.columns if self.penalty else ())

    def columns(self) -> list[str]:
        """Those that the call may name. A `.` among them stands for all."""
        others = *as_names(self.by), *self._required, *cluster_columns(self._required)
        measures = measure_columns(self.exposure, self.weights, self.freq)
        return [*formula_columns(self.formula, self.zero), *measures, *others]

    def spec(self, source: Input) -> Spec:
        return make_spec(
            self.formula,
            source.schema,
            family=self.family,
            measures={"exposure": self.exposure, "weights": self.weights, "freq": self.freq},
            zero=self.zero,
            required=self._required,
            by=as_names(self.by),
            reference=self.reference,
            levels=self.levels,
            left_out=source.left_out,
            penalty=self.penalty,
        )
