"""Batches as blocks of an encoding: the one route for fitting and for prediction."""

from dataclasses import replace

import numpy as np

from polars_poisson.core.blocks import BLOCK_ROWS, Array, Block, even_slices
from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.levels import labels
from polars_poisson.core.parallel import each
from polars_poisson.data.batches import Batch
from polars_poisson.data.factors import code_type
from polars_poisson.data.rules import EXAMPLES, Failures
from polars_poisson.formula.bases import Basis
from polars_poisson.formula.encoding import Encoding, Learnt

UNSEEN_ADVICE = "Pass unseen='null' to get null for such rows."


def _recoded(learnt: Learnt, batch: Batch, strict: bool) -> tuple[Array, Array | None]:
    """Each row's level, and which rows have none."""
    codes, values = batch.factor(learnt.variable.source.text)
    places, unseen = learnt.positions(labels(values)), None
    if (places < 0).any() and (missing := (places < 0).take(codes)).any():
        unseen = missing
        if strict:
            names = labels(values.gather(np.unique(codes[missing]))).to_list()
            report = Failures(
                {
                    (learnt.variable.name, "a level that the fit saw"): (
                        int(missing.sum()),
                        names[:EXAMPLES],
                        UNSEEN_ADVICE,
                    )
                }
            )
            report.raise_if_any()
    if (places == np.arange(len(places)))[places >= 0].all() and unseen is None:
        return codes, None
    return np.maximum(places, 0).astype(code_type(int(places.max()) + 1)).take(codes), unseen


def _expanded(basis: Basis, x: Array) -> list[Array]:
    width = len(basis(x[:1]))
    columns = [np.empty(len(x)) for _ in range(width)]

    def fill(part: slice) -> None:
        for column, values in zip(columns, basis(x[part]), strict=True):
            column[part] = values

    each(fill, even_slices(len(x), BLOCK_ROWS // 2))
    return columns


def encode_known(encoding: Encoding, batch: Batch, *, strict: bool) -> tuple[Block, Array | None]:
    """The block, and which of its rows hold a level that the encoding lacks."""
    codes, values, unseen = [], [], None
    for learnt in encoding.learnt:
        if learnt.variable.reads_levels:
            level, missing = _recoded(learnt, batch, strict)
            if missing is not None:
                unseen = missing if unseen is None else unseen | missing
            if learnt.is_factor:
                codes.append(level)
            else:
                values.append(level + 1.0)
        else:
            x = batch.number(learnt.variable.source.text)
            values += [x] if learnt.basis is None else _expanded(learnt.basis, x)
    return replace(batch.block, codes=tuple(codes), values=tuple(values)), unseen


def encode(encoding: Encoding, batch: Batch) -> Block:
    """Encode rows of the data that the encoding was learnt from."""
    try:
        return encode_known(encoding, batch, strict=True)[0]
    except DataError as error:
        raise DataError(
            f"{listing(error.failures['column'])} has levels that the fit did not see."
        ) from None
