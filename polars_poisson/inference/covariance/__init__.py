"""The kinds of covariance, by name. The unit is always the row, never the cell."""

from polars_poisson.core.errors import check_choice
from polars_poisson.families.base import Family
from polars_poisson.inference.covariance.base import ModelBased, Vcov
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
