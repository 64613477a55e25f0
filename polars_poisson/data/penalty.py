"""`Penalty`, and what it does to a formula."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import FormulaError, UsageError, suggestion
from polars_poisson.formula.terms import Formula

MAX_FOLDS, MAX_STRENGTHS = 200, 1_000


@dataclass(frozen=True)
class Penalty:
    """The lasso, the ridge, or a mix of the two, as in glmnet.

    The fit minimises deviance / (2 * total weight) + strength * (l1_ratio * sum |b| +
    (1 - l1_ratio) / 2 * sum b^2). Numbers count as standardised, and every level of a factor has a
    coefficient of its own.

    Parameters
    ----------
    strength
        A number, or a list to cross-validate. By default, 50 from the least that leaves nothing.
    l1_ratio
        1 is the lasso, and 0 the ridge.
    folds, seed
        The number of random folds and their seed, or a column that holds each row's fold.
    exempt
        Terms to leave unpenalised.

    Examples
    --------
    >>> penalty = pp.Penalty(0.5)
    >>> fit = valve.poisson.fit("Deaths ~ Age + ValveType", exposure="TimeAtRisk", penalty=penalty)
    >>> fit.path()["n_nonzero"].item()
    2
    """

    strength: float | Sequence[float] | None = None
    l1_ratio: float = 1.0
    folds: int | str = 5
    seed: int = 0
    exempt: Names = ()

    def __post_init__(self) -> None:
        strength = self.strength
        if isinstance(strength, Iterable):
            object.__setattr__(self, "strength", strength := tuple(strength))
        object.__setattr__(self, "exempt", as_names(self.exempt))
        given = strength if isinstance(strength, tuple) else [1 if strength is None else strength]
        is_positive = all(isinstance(own, Real) and 0 < float(own) < math.inf for own in given)
        if not (is_positive and 0 < len(given) <= MAX_STRENGTHS):
            raise UsageError(
                f"strength={strength!r:.80} must be a positive number, or a list of 1 to "
                f"{MAX_STRENGTHS:,} of them. For no penalty, leave out penalty=."
            )
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise UsageError(f"l1_ratio={self.l1_ratio!r} must lie from 0 (ridge) to 1 (lasso).")
        is_count = isinstance(self.folds, Integral) and 2 <= int(self.folds) <= MAX_FOLDS
        if not (is_count or isinstance(self.folds, str)):
            raise UsageError(
                f"folds= must be a number from 2 to {MAX_FOLDS}, or the name of a column. "
                "Make an expression a column first, with with_columns."
            )
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise UsageError(f"seed={self.seed!r} must be a whole number that is not negative.")

    @property
    def is_validated(self) -> bool:
        return not isinstance(self.strength, Real)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.folds,) if isinstance(self.folds, str) and self.is_validated else ()

    @property
    def name(self) -> str:
        return {1.0: "lasso", 0.0: "ridge"}.get(self.l1_ratio, "elastic net")

    def applied_to(self, formula: Formula) -> Formula:
        """With its terms marked as shrunk, and the factors that only those hold as penalised."""
        part, free = formula.parts[0], set[int]()
        if part.shrunk or part.absorbed:
            raise UsageError(
                "penalty= cannot join s(), (1 | g) or absorbed factors. Write curves with ns(), "
                "and the factors as terms: the penalty shrinks their levels too."
            )
        names = [formula.term_name(0, k) for k in range(len(part.terms))]
        for name in as_names(self.exempt):
            wanted = {_bare(name), _bare(name.removeprefix("C(").removesuffix(")"))}
            if not (found := {k for k, own in enumerate(names) if _bare(own) in wanted}):
                raise FormulaError(f"exempt= names no term {name!r}. {suggestion(name, names)}")
            free |= found
        if not (shrunk := tuple(k for k in range(len(names)) if k not in free)):
            raise UsageError("The model has no term to penalise. Leave out penalty=.")
        fixed = {i for k in free for i in part.terms[k]}
        variables = (
            replace(own, effect="penalised") if own.kind == "factor" and i not in fixed else own
            for i, own in enumerate(formula.variables)
        )
        return replace(formula, variables=tuple(variables), parts=(replace(part, shrunk=shrunk),))


def _bare(term: str) -> frozenset[str]:
    """Neither spaces nor the order in an interaction matter."""
    return frozenset(term.replace(" ", "").replace("`", "").split(":"))
