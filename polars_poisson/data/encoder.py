"""Batches as blocks of an encoding: the one route for fitting and for prediction."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from polars_poisson.core.arrays import Array, even_slices
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Resident
from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.levels import labels
from polars_poisson.core.parallel import each
from polars_poisson.data.factors import code_type
from polars_poisson.data.reader import Batch
from polars_poisson.data.rules import EXAMPLES, Failures
from polars_poisson.formula.bases import Basis, Smooth
from polars_poisson.formula.encoding import Encoding, Learnt


def _recoded(learnt: Learnt, batch: Batch) -> tuple[Array, Array | None, Failures]:
    """Each row's level, which rows have none, and the report of those."""
    codes, values = batch.factor(learnt.variable.source.text)
    places, unseen, report = learnt.positions(labels(values)), None, Failures()
    if (places < 0).any() and (missing := (places < 0).take(codes)).any():
        names = labels(values.gather(np.unique(codes[missing])[:EXAMPLES])).to_list()
        unseen = missing
        rule, choice = (
            "a level that the fit saw",
            "Pass unseen='reference' to use the reference level.",
        )
        report = unseen_rows(learnt.variable.name, rule, int(missing.sum()), names, choice)
    if (places == np.arange(len(places)))[places >= 0].all() and unseen is None:
        return codes, None, report
    recoded = np.maximum(places, 0).astype(code_type(int(places.max()) + 1)).take(codes)
    return recoded, unseen, report


def unseen_rows(name: str, rule: str, count: int, examples: list[str], why: str = "") -> Failures:
    advice = f"{why} Pass unseen='null' to get null for such rows.".strip()
    return Failures({(name, rule): (count, examples[:EXAMPLES], advice)})


def _expanded(basis: Basis, x: Array, group: Array | None) -> list[Array]:
    if group is not None:
        return basis(x, group)
    width = len(basis(x[:1]))
    columns = [np.empty(len(x)) for _ in range(width)]

    def fill(part: slice) -> None:
        for column, values in zip(columns, basis(x[part]), strict=True):
            column[part] = values

    each(fill, even_slices(len(x), BLOCK_ROWS // 2))
    return columns


def encode_known(
    encoding: Encoding, batch: Batch, group: Array | None = None
) -> tuple[Block, Array | None, Failures]:
    """The block, which of its rows hold a level that the encoding lacks, and their report.

    A smooth is still one value. `with_curves` makes its columns, for a few rows at a time.
    """
    codes, values, unseen, report = [], [], None, Failures()
    for learnt in encoding.learnt:
        if learnt.variable.reads_levels:
            level, missing, own = _recoded(learnt, batch)
            if missing is not None:
                report += own
                unseen = missing if unseen is None else unseen | missing
            if learnt.scores is None:
                codes.append(level)
            else:
                values.append(learnt.scores.take(level))
        else:
            x = batch.number(learnt.variable.source.text)
            values += (
                [x]
                if isinstance(learnt.basis, Smooth | None)
                else _expanded(learnt.basis, x, group)
            )
    return replace(batch.block, codes=tuple(codes), values=tuple(values)), unseen, report


def with_curves(encoding: Encoding, block: Block) -> Block:
    if not encoding.has_smooths:
        return block
    given, values = iter(block.values), list[Array]()
    for item in encoding.learnt:
        if isinstance(item.basis, Smooth):
            values += item.basis(next(given))
        elif not item.is_factor:
            values += islice(given, item.size)
    return replace(block, values=tuple(values))


def resident(encoding: Encoding, batches: Sequence[Batch]) -> Resident:
    return Resident([encode(encoding, batch) for batch in batches], partial(with_curves, encoding))


def encode(encoding: Encoding, batch: Batch) -> Block:
    """Encode rows of the data that the encoding was learnt from, as `encode_known` does."""
    block, _, report = encode_known(encoding, batch)
    if report:
        raise DataError(
            f"{listing(name for name, _ in report.found)} has levels that the fit did not see."
        )
    return block
