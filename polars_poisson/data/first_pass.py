"""The first pass: validate, count, aggregate, and keep what fits in memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array
from polars_poisson.core.blocks import BLOCK_ROWS
from polars_poisson.core.errors import DataError, printable
from polars_poisson.core.parallel import fold, merge
from polars_poisson.data.cells import to_cells, would_shrink
from polars_poisson.data.contract import Contract
from polars_poisson.data.keyed_sums import KeyedSums
from polars_poisson.data.pile import Pile
from polars_poisson.data.reader import Reader
from polars_poisson.data.rules import Failures
from polars_poisson.data.sampling import Sampling, count_units
from polars_poisson.data.sources import InMemory, Input, Partitions, Selection
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import Ends, Totals, imprint, row_totals

MEMORY_BUDGET = 400_000_000


@dataclass(frozen=True)
class FirstPass:
    read: int
    dropped: Counter[str]
    failures: Failures
    ends: Ends | None = None
    sums: Totals | None = None
    imprint: Array | None = None
    row_bytes: int = 0
    pile: Pile | None = field(default=None, repr=False)
    units: KeyedSums | None = field(default=None, repr=False)

    def sampled(self, spec: Spec) -> Spec:
        """With what the rows say of its design. A group's is that of the whole sample."""
        if not (spec.survey and self.units):
            return spec
        units, sums = self.units.summed()
        sampling = Sampling.of(spec.survey, units, sums[:, 0])
        return replace(spec, sampling=sampling, mean_weight=sums[:, 2].sum() / sums[:, 1].sum())

    @property
    def totals(self) -> Totals:
        assert self.sums is not None
        return Totals(*map(float, self.sums))

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def __add__(self, other: "FirstPass") -> "FirstPass":
        return FirstPass(
            *(merge(getattr(self, f), getattr(other, f)) for f in self.__dataclass_fields__)
        )


Kernel = Callable[[pl.DataFrame], FirstPass]


def _first_pass_batch(
    reader: Reader, spec: Spec, empty: Pile | None, may_change: bool, frame: pl.DataFrame
) -> FirstPass:
    units = None
    if spec.survey and not spec.sampling:
        failures, units = count_units(spec.survey, frame)
        if failures:
            return FirstPass(frame.height, Counter(), failures)
    batch, _, dropped, failures = reading = reader(frame)
    if batch is None:
        return FirstPass(frame.height, dropped, failures, units=units)
    block = batch.block
    sums = fold(partial(row_totals, spec.family.whole_counts), block.split(2 * BLOCK_ROWS))
    # One full batch of a scan is likely to be followed by many more.
    horizon = len(block) * (8 if may_change and len(block) > 4 * BLOCK_ROWS else 1)
    if shrinks := empty is not None and would_shrink(block, not spec.family.sums_suffice, horizon):
        batch = to_cells(batch, not spec.family.sums_suffice)
    pile = empty and replace(empty, batches=(batch,), has_cells=shrinks)
    shape = len(batch.levels), len(batch.numbers)
    mark = imprint(batch, *shape, reading.key_sums(spec, frame), sized=True) if may_change else None
    return FirstPass(
        frame.height, dropped, failures, Ends.of(block), sums, mark, block.nbytes, pile, units
    )


def _sums_only(kernel: Kernel, frame: pl.DataFrame) -> FirstPass:
    """A worker sends cells, but never rows."""
    found = kernel(frame)
    return (
        replace(found, pile=replace(found.pile, keeps_sample=False).spill())
        if found.pile and not found.pile.has_cells
        else found
    )


def _first_pass_each(
    kernels: Sequence[tuple[Kernel, dict[str, str]]], contract: Contract | None, frame: pl.DataFrame
) -> tuple[Failures, tuple[FirstPass, ...]]:
    """Each kernel comes with the names under which it expects its computed columns."""
    found = tuple(kernel(frame.rename(names) if names else frame) for kernel, names in kernels)
    return contract.failures(frame) if contract else Failures(), found


def _concluded(found: FirstPass) -> FirstPass:
    found.failures.raise_if_any()
    if not found.kept:
        why = dropped_text(found.dropped)
        raise DataError(f"No rows are left: {why}." if found.read else "The data has no rows.")
    pile = found.pile
    return replace(
        found, pile=pile and (pile.spill() if pile.nbytes > pile.budget else pile.compacted())
    )


def first_pass(
    source: Input, specs: Sequence[Spec], budget: float | None, contract: Contract | None = None
) -> list[FirstPass]:
    """One pass for all the specs, which share the budget. Without one, no rows are kept."""
    readers = [Reader(spec, source.schema) for spec in specs]
    resident = isinstance(source, InMemory)
    kernels: list[Kernel] = []
    for spec, reader in zip(specs, readers, strict=True):
        empty = (
            None
            if budget is None
            else Pile(not spec.family.sums_suffice, np.inf if resident else budget / len(specs))
        )
        kernel = partial(_first_pass_batch, reader, spec, empty, not resident)
        kernels.append(partial(_sums_only, kernel) if isinstance(source, Partitions) else kernel)
    names = dict.fromkeys(name for reader in readers for name in reader.selection.names)
    names |= dict.fromkeys(contract.names if contract else ())
    computed: dict[str, pl.Expr] = {}
    renames = []
    for k, reader in enumerate(readers):
        own = {f"{name}{k}": name for name in reader.selection.computed}
        computed |= {unique: reader.selection.computed[name] for unique, name in own.items()}
        renames.append(own)
    each = partial(_first_pass_each, list(zip(kernels, renames, strict=True)), contract)
    broken, found = source.fold(Selection(tuple(names), computed), each)
    if contract:
        broken += contract.whole_failures(source.frame.lazy())
    return [_concluded(replace(own, failures=own.failures + broken)) for own in found]


def dropped_text(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} with {printable(reason)}" for reason, count in dropped.items())
