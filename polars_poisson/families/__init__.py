"""The families, by name. Nothing outside this folder asks which one it has."""

from polars_poisson.core.errors import check_choice
from polars_poisson.families.base import Family
from polars_poisson.families.hurdle import Hurdle, HurdleNegbin
from polars_poisson.families.negbin import NegativeBinomial
from polars_poisson.families.poisson import POISSON, QuasiPoisson
from polars_poisson.families.truncated import Truncated, TruncatedNegbin
from polars_poisson.families.zero_inflated import ZeroInflated, ZeroInflatedNegbin

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        *(POISSON, QuasiPoisson(), NegativeBinomial()),
        *(ZeroInflated(), ZeroInflatedNegbin()),
        *(Hurdle(), HurdleNegbin()),
        *(Truncated(), TruncatedNegbin()),
    )
}


def family_named(name: str) -> Family:
    check_choice("family", name, FAMILIES)
    return FAMILIES[name]
