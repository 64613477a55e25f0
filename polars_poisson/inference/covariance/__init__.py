"""The kinds of covariance, by name. The unit is always the row, never the cell."""

from polars_poisson.core.errors import UsageError, check_choice
from polars_poisson.data.spec import Spec
from polars_poisson.families.base import Family
from polars_poisson.inference.covariance.base import ModelBased, NoErrors, Vcov
from polars_poisson.inference.covariance.clusters import Clustered
from polars_poisson.inference.covariance.sandwich import Sandwich

KINDS: dict[str, Vcov] = {
    vcov.kind: vcov
    for vcov in (
        ModelBased(),
        Sandwich("HC0"),
        Sandwich("HC1", counts_parameters=True),
        Sandwich("HC2", leverage_power=1),
        Sandwich("HC3", leverage_power=2),
    )
}


def vcov_named(kind: str, cluster: tuple[str, ...], family: Family) -> Vcov:
    check_choice("vcov", kind, KINDS)
    vcov = Clustered.of(KINDS[kind], cluster) if cluster else KINDS[kind]
    vcov.check(family)
    return vcov


def vcov_for(spec: Spec, vcov: Vcov) -> Vcov:
    """What a model of this kind makes of the errors that were asked for."""
    if spec.penalty and vcov.is_robust:
        raise UsageError(
            "A penalised fit has no standard errors, robust or not. To keep clusters together "
            "in cross-validation, give Penalty(folds=) a column."
        )
    if spec.formula.has_random and vcov.is_robust:
        raise UsageError(
            "Robust and clustered errors are not supported with (1 | g), whose own errors allow "
            "for those groups. For them, leave the random intercept out and pass cluster=."
        )
    return NoErrors() if spec.penalty else vcov
