"""What to do about errors that the data do not bear out. Every remedy suits the fit in hand."""

import numpy as np

from polars_poisson.inference.estimates import Estimates

# Quasi-Poisson errors are a remedy only if they come this near to the robust ones.
_NEAR = 1.2


def error_advice(estimates: Estimates, ratio: float) -> str | None:
    """`ratio` is that of `adequacy.error_ratio`."""
    spec = estimates.spec
    if np.isnan(ratio) or (spec.is_table and ratio < 1):
        return None
    if spec.is_table:
        return (
            "The cells vary more than this model allows, so its errors are about "
            f"{ratio:.1f} times too small. It lacks associations: add interactions."
        )
    is_plain = spec.family != "zip" and not spec.formula.parts[0].absorbed
    robust = f"vcov={'HC3' if is_plain else 'HC1'!r}"
    size = (
        f"about {ratio:.1f} times too small"
        if ratio > 1
        else f"about {1 / ratio:.1f} times too large"
    )
    if "weights" in spec.measures:
        return (
            f"Beside robust errors, these are {size}. If the weights count identical rows, pass "
            f"them as freq=. Otherwise, and for any survey, use {robust}, or cluster= on its PSUs."
        )
    found = estimates.statistics
    # Only for counts of 0 and 1 do the log factorials vanish.
    if found["log_lik_kernel"] - found["log_lik"] < 1e-9 * found["nobs"]:
        return f"A response of 0 or 1 is no Poisson count: these errors are {size}. Use {robust}."
    if ratio < 1:
        return (
            f"The counts vary less than the model assumes: these errors are {size}. Use {robust}."
        )
    families = " or ".join(map(repr, _families(estimates, ratio)))
    return (
        f"Overdispersion: the counts vary more than the model assumes, so these errors are {size}. "
        f"Use {robust}" + (f", or family={families}." if families else ".")
    )


def _families(estimates: Estimates, ratio: float) -> list[str]:
    spec, quasi_ratio = estimates.spec, np.sqrt(estimates.statistics["dispersion"])
    found = []
    if spec.family == "poisson" and 1 / _NEAR < quasi_ratio / ratio < _NEAR:
        found.append("quasipoisson")
    if spec.family in ("poisson", "zip") and not spec.formula.parts[0].absorbed:
        found.append("negbin")
    return found
