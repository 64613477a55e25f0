"""Errors from a survey's design, as `survey::svyglm`."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polars_poisson.core.arrays import Array, scaled
from polars_poisson.core.blocks import Block
from polars_poisson.core.columns import as_names
from polars_poisson.core.group_axis import PerGroup
from polars_poisson.data.dataset import Keyed
from polars_poisson.data.keyed_sums import KeyedSums
from polars_poisson.data.sampling import Sampling
from polars_poisson.data.stacks import FitData
from polars_poisson.inference.covariance.keyed_scores import keyed_scores, of_batch, one_at_a_time
from polars_poisson.inference.covariance.sandwich import Meat, Sandwich
from polars_poisson.solver.solution import Solution
from polars_poisson.solver.systems.dense import Tables, joint_matrix


@dataclass(frozen=True)
class DesignBased(Sandwich):
    """It counts the PSUs and the strata that hold fitted rows."""

    kind: str = "survey"
    is_design = True

    def n_clusters(self, counts: Array) -> PerGroup:
        return counts[0]

    def degrees(self, counts: Array, rank: PerGroup) -> PerGroup:
        left = counts[0] - counts[1] + 1 - rank
        return np.float64(left if left > 0 else np.nan)

    def describe(self, counts: Array) -> str:
        strata = f" in {counts[1]:,.0f} strata" * int(counts[1] > 1)
        return (
            f"design-based errors from {counts[0]:,.0f} PSUs{strata}"
            + f" ({self.about})" * bool(self.about)
        )

    def meat(self, solution: Solution, data: FitData) -> Meat:
        dataset = one_at_a_time(data)
        survey, sampling = dataset.spec.survey, dataset.spec.sampling
        assert survey and sampling
        if survey.psu:
            keys, scores = keyed_scores(solution, dataset, survey.keys)
            strata, units = sampling.places(keys), keys.height
            squares = scores.T @ (scores * sampling.factors[strata, None])
        else:
            kernel = partial(self._of_single_rows, solution, sampling)
            by_stratum, tables = dataset.over_keys(as_names(survey.strata), kernel)
            keys, sums = by_stratum.summed()
            strata, scores, units = sampling.places(keys), sums[:, :-1], dataset.totals.nobs
            squares = joint_matrix(solution.predictors, tables)
        counts = np.array([units, len(np.unique(strata))], float)
        return Meat(squares - sampling.between(strata, scores), None, counts)

    def _of_single_rows(
        self, solution: Solution, sampling: Sampling, batch: Keyed
    ) -> tuple[KeyedSums, Tables]:
        factors = sampling.factors[sampling.places(batch.keys)]

        def squares(block: Block) -> Tables:
            times = scaled(factors.take(block.codes[-1]), block.freq)
            return self._tables(solution, None, replace(block, freq=times))[0]

        return of_batch(solution, batch), batch.rows.reduce(squares, solution.block_rows)
