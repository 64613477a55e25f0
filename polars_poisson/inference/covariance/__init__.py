"""The kinds of covariance, by name. The unit is always the row, never the cell."""

from polars_poisson.core.errors import UsageError, check_choice
from polars_poisson.data.spec import Spec
from polars_poisson.families.base import Family
from polars_poisson.inference.covariance.autocorrelated import HAC, Autocorrelated
from polars_poisson.inference.covariance.base import ModelBased, NoErrors, Vcov
from polars_poisson.inference.covariance.clusters import Clustered
from polars_poisson.inference.covariance.design_based import DesignBased
from polars_poisson.inference.covariance.jackknife import Jackknife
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


def vcov_named(kind: str | HAC, cluster: tuple[str, ...], family: Family) -> Vcov:
    if isinstance(kind, HAC):
        if cluster:
            raise UsageError(
                "HAC cannot join cluster=. It sums each time over a whole panel, and so allows for "
                "any correlation between its units."
            )
        return Autocorrelated.of(kind)
    check_choice("vcov", kind, KINDS)
    vcov = KINDS[kind]
    if cluster and isinstance(vcov, Sandwich) and vcov.leverage_power:
        if kind != Jackknife.kind:
            raise UsageError(f"vcov={kind!r} is not supported with cluster=. Use 'HC1' or 'HC3'.")
        vcov = Jackknife(cluster=cluster)
    elif cluster:
        vcov = Clustered.of(vcov, cluster)
    vcov.check(family)
    return vcov


def vcov_saved(kind: str, cluster: tuple[str, ...], about: str, family: Family) -> Vcov:
    for own in (Autocorrelated, DesignBased):
        if kind == own.kind:
            return own(about=about)
    return vcov_named(kind, cluster, family)


def vcov_for(spec: Spec, vcov: Vcov) -> Vcov:
    """What a model of this kind makes of the errors that were asked for."""
    if spec.survey:
        if vcov.is_robust:
            raise UsageError(
                "A survey's design decides its errors, so it takes no vcov= or cluster=."
            )
        if spec.penalty or spec.formula.has_random:
            raise UsageError(
                "survey= cannot join penalty= or (1 | g), which have no design-based errors. "
                "For prediction alone, pass the survey's weights as weights=."
            )
        return DesignBased(about=spec.survey.description)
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
