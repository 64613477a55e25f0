"""The families, by name. Nothing outside this folder asks which one it has."""

from polars_poisson.core.errors import check_choice
from polars_poisson.families.base import Family
from polars_poisson.families.negbin import NegativeBinomial
from polars_poisson.families.poisson import POISSON, QuasiPoisson
from polars_poisson.families.zero_inflated import ZeroInflated

FAMILIES: dict[str, Family] = {
    family.name: family for family in (POISSON, QuasiPoisson(), NegativeBinomial(), ZeroInflated())
}


def family_named(name: str) -> Family:
    check_choice("family", name, FAMILIES)
    return FAMILIES[name]
