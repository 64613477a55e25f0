"""What to do about errors that the data do not bear out. Every remedy suits the fit in hand."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import scipy

from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.parallel import single_threaded_blas
from polars_poisson.families import FAMILIES
from polars_poisson.inference.adequacy import ENOUGH_ROWS, RARITY, error_ratio
from polars_poisson.inference.estimates import Estimates
from polars_poisson.model.family_choice import called_for
from polars_poisson.model.model import Doubts, Model

# Errors that are scaled by the dispersion are a remedy only if they come this near to robust ones.
_NEAR = 1.2
# Log factorials below this for each row are rounding error.
_NO_FACTORIALS = 1e-9
_BY_CHANCE = 0.05


def _first_groups(model: Model) -> tuple[Model, int]:
    """As many as it takes to settle the matter, and their number."""
    rows = np.zeros(model.n_groups)
    for members, estimates in model.fitted:
        rows[members] = estimates.statistics.nobs
    stop = min(int(np.searchsorted(rows.cumsum(), ENOUGH_ROWS)) + 1, len(rows))
    fitted = [own.below(stop) for own in model.fitted if own.members.min() < stop]
    return replace(model, fitted=fitted), stop


@single_threaded_blas()
def doubts_of(model: Model) -> Doubts:
    origin = model.origin
    # A summary must not read a cluster's rows into this process.
    if not origin or origin.settings.vcov.is_robust or origin.was_distributed:
        return model.doubts
    first, count = _first_groups(model)
    ratios, family = np.full(count, np.nan), None
    with suppress(DataError, RuntimeError):  # The rows, or their executor, are gone.
        for members, own in first.visit(error_ratio, rows=True, batched=True).results:
            ratios[members] = own
        if model.dataset:
            family = called_for(model.estimates, model.dataset, is_doubted=ratios[0] > 1)
    return Doubts(ratios, family)


def advice(model: Model, doubts: Doubts) -> str | None:
    ratios, family = doubts
    if not model.by:
        if family and np.isnan(ratios[0]):
            return (
                "The model expects another number of zeros than there are. "
                f"The counts call for family={family!r}."
            )
        return _of_fit(model.estimates, ratios[0], family)
    doubted = np.flatnonzero(np.isfinite(ratios))
    # Among many groups, some are doubted by chance.
    if (
        not len(doubted)
        or scipy.special.bdtrc(len(doubted) - 1, len(ratios), 2 / RARITY) > _BY_CHANCE
    ):
        return None
    typical = doubted[np.argsort(ratios[doubted])[len(doubted) // 2]]
    home, at = model.homes[:, typical]
    among = "the first " if len(ratios) < model.keys.height else ""
    example = listing(model.keys.row(int(typical)))
    remedy = _of_fit(model.fitted[home].alone(at), ratios[typical])
    return (
        f"The data do not bear out the errors of {len(doubted):,} of {among}{len(ratios):,} "
        f"groups, such as {example}. {remedy}"
    )


def _of_fit(estimates: Estimates, ratio: float, family: str | None = None) -> str | None:
    spec = estimates.spec
    if np.isnan(ratio) or (spec.is_table and ratio < 1):
        return None
    if spec.is_table:
        return (
            "The cells vary more than this model allows, so its errors are about "
            f"{ratio:.1f} times too small. It lacks associations: add interactions."
        )
    is_plain = spec.family.has_leverage and not spec.formula.parts[0].absorbed
    robust = f"vcov={'HC3' if is_plain else 'HC1'!r}"
    size = (
        f"about {ratio:.1f} times too small"
        if ratio > 1
        else f"about {1 / ratio:.1f} times too large"
    )
    if spec.formula.has_random:
        fix = (
            "family='negbin', or " * spec.family.fixes_variance + "a random intercept for every row"
        )
        more = "more" if ratio > 1 else "less"
        return (
            f"Within levels the counts vary {more} than the model assumes, so these errors are "
            f"{size}." + f" Use {fix}." * int(ratio > 1)
        )
    if "weights" in spec.measures:
        return (
            f"Beside robust errors, these are {size}. If the weights count identical rows, pass "
            f"them as freq=. For a survey, pass survey=pp.Survey(...). Otherwise use {robust}."
        )
    found = estimates.statistics
    # Only for counts of 0 and 1 do the log factorials vanish.
    if found.log_lik_kernel - found.log_lik < _NO_FACTORIALS * found.nobs:
        return f"A response of 0 or 1 is no Poisson count: these errors are {size}. Use {robust}."
    remedy = f"The counts call for family={family!r}; or use {robust}." if family else None
    if ratio < 1:
        return f"The counts vary less than the model assumes: these errors are {size}. " + (
            remedy or f"Use {robust}."
        )
    families = " or ".join(map(repr, _families(estimates, ratio)))
    return (
        f"Overdispersion: the counts vary more than the model assumes, so these errors are {size}. "
        + (remedy or f"Use {robust}" + (f", or family={families}." if families else "."))
    )


def _families(estimates: Estimates, ratio: float) -> list[str]:
    spec, scale = estimates.spec, np.sqrt(estimates.statistics.dispersion)
    return [
        family.name
        for family in map(FAMILIES.__getitem__, spec.family.remedies)
        if (family.has_likelihood or 1 / _NEAR < scale / ratio < _NEAR)
        and (family.takes_absorbed or not spec.formula.parts[0].absorbed)
    ]
