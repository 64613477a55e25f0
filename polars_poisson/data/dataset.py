"""The data of one fit, as sources of blocks: cells, rows in memory, or rows read on every pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, even_slices, thinned
from polars_poisson.core.blocks import BLOCK_ROWS, Block, Resident, Source, join_blocks
from polars_poisson.core.columns import require_columns
from polars_poisson.core.errors import DataError, FitError, listing
from polars_poisson.core.group_axis import refuse
from polars_poisson.core.levels import labels
from polars_poisson.core.parallel import fold, listed, single_threaded_blas
from polars_poisson.data.basis_learning import learn_basis
from polars_poisson.data.cells import dense_ids
from polars_poisson.data.encoder import encode, resident, with_curves
from polars_poisson.data.factors import join_factors
from polars_poisson.data.first_pass import FirstPass, first_pass
from polars_poisson.data.learning import check_levels, check_width, learn
from polars_poisson.data.measures import Measure, measure_columns
from polars_poisson.data.reader import Batch, Reader, needed_columns
from polars_poisson.data.rules import Failures
from polars_poisson.data.smooth_learning import learn_smooths
from polars_poisson.data.sources import InMemory, Input, Partitions, collect, narrowed
from polars_poisson.data.spec import Spec
from polars_poisson.data.totals import LevelTotals, Totals, imprint, level_totals, same_imprint
from polars_poisson.formula.centring import centred, uncentred
from polars_poisson.formula.encoding import Encoding, Learnt
from polars_poisson.formula.syntax import quote
from polars_poisson.formula.terms import Variable, factor_of

T = TypeVar("T")
_ROWS_PER_SAMPLED = 20


def _checked_batch(
    reader: Reader,
    spec: Spec,
    shape: tuple[int, int] | None,
    kernel: Callable[[Batch], T],
    frame: pl.DataFrame,
) -> tuple[T | None, int, Array | None, Failures]:
    batch, _, _, failures = reading = reader(frame)
    if batch is None:
        return None, 0, None, failures
    mark = imprint(batch, *shape, reading.key_sums(spec, frame), sized=False) if shape else None
    return kernel(batch), len(batch.block), mark, failures


def _over_blocks(encoding: Encoding, kernel: Callable[[Block], T], rows: int, batch: Batch) -> T:
    return resident(encoding, [batch]).reduce(kernel, rows)


def _sampled(encoding: Encoding, stride: int, batch: Batch) -> list[Block]:
    return [with_curves(encoding, encode(encoding, batch.take(thinned(len(batch.block), stride))))]


class Keyed(NamedTuple):
    """Rows whose last code is their place among the distinct `keys`."""

    rows: Resident
    keys: pl.DataFrame


def _with_keys(
    encoding: Encoding, names: Sequence[str], kernel: Callable[[Keyed], T], batch: Batch
) -> T:
    block, factors = encode(encoding, batch), [batch.factor(quote(name)) for name in names]
    ids, keys = np.zeros(len(block), np.uint8), pl.DataFrame({"<whole sample>": [0]})
    if factors:
        ids, count = dense_ids([own.codes for own in factors], [len(own.values) for own in factors])
        members = np.full(count, -1)
        members[ids] = np.arange(len(ids))
        if not (is_used := members >= 0).all():
            ids, members = (is_used.cumsum() - 1).take(ids), members[is_used]
        keys = pl.DataFrame(
            [
                f.values.gather(f.codes[members]).alias(n)
                for f, n in zip(factors, names, strict=True)
            ]
        )
    rows = Resident([replace(block, codes=(*block.codes, ids))], partial(with_curves, encoding))
    return kernel(Keyed(rows, keys))


def _last_levels(keys: Sequence[str], batch: Batch) -> tuple[LevelTotals, ...]:
    factors = {key: batch.factor(key) for key in keys}
    block = replace(batch.block, codes=tuple(factor.codes for factor in factors.values()))
    return level_totals(Batch(block, {key: f.values for key, f in factors.items()}, ()))


@dataclass(frozen=True, eq=False)
class Passes:
    """Reads the rows again, and refuses them if they are not the rows of the first pass."""

    input: Input
    spec: Spec
    first_pass: FirstPass
    extra: tuple[Variable, ...] = ()

    @single_threaded_blas()
    def fold(self, kernel: Callable[[Batch], T]) -> T:
        own, schema = self.spec.formula.variables, self.input.schema
        reader = Reader(self.spec.with_variables(own + self.extra), schema)
        first = self.first_pass.imprint
        plain = Reader(self.spec, schema)
        shape = None if first is None else (len(plain.factors), len(plain.numbers))
        checked = partial(_checked_batch, reader, self.spec, shape, kernel)
        try:
            result, kept, mark, failures = self.input.fold(
                reader.selection, checked, self.first_pass.read
            )
        except DataError as error:
            raise self._changed(f" {error}") from error
        added = [name for variable in self.extra for name in variable.columns]
        if added and all(name in added for name, _ in failures.found):
            failures.raise_if_any()
            if kept < self.first_pass.kept:
                raise DataError(
                    f"{self.first_pass.kept - kept:,} of the fit's rows have no value for "
                    f"{listing(dict.fromkeys(added))}, or the source has changed. "
                    "Drop those rows and fit again."
                )
        if (
            result is None
            or kept != self.first_pass.kept
            or not (first is None or same_imprint(first, mark))
        ):
            raise self._changed()
        return result

    def _changed(self, detail: str = "") -> DataError:
        return DataError(
            f"{self.input.suspects()} has changed since it was first "
            f"read.{detail} Fit the model again."
        )

    def without_unused(self, *also: str) -> "Passes | None":
        """The same rows, with only the columns that the model reads."""
        source = narrowed(self.input, [*needed_columns(self.spec), *also])
        return None if source is None else replace(self, input=source)

    def verify(self, *names: str) -> None:
        """Check that the rows are unchanged, and that each has a value in the named columns."""
        if names or self.first_pass.imprint is not None:
            replace(self, extra=tuple(map(factor_of, names))).fold(bool)


@dataclass(frozen=True, eq=False)
class Streamed:
    """Blocks that are read from their source on every pass. `kept` is the first pass's sample."""

    passes: Passes
    encoding: Encoding
    kept: tuple[Batch, ...] = ()

    def reduce(self, kernel: Callable[[Block], T], rows: int = BLOCK_ROWS) -> T:
        return self.passes.fold(partial(_over_blocks, self.encoding, kernel, rows))

    def sample(self, rows: int) -> Resident | None:
        """A larger one than asked for, since it costs far less than the pass that it may save."""
        count, total = sum(len(batch.block) for batch in self.kept), self.passes.first_pass.kept
        if rows <= count <= total / 4:
            stride = max(1, count // max(4 * rows, total // _ROWS_PER_SAMPLED))
            blocks = [_sampled(self.encoding, stride, batch)[0] for batch in self.kept]
            return Resident([join_blocks(blocks)])
        stride = total // (4 * rows)
        if stride < 4 or isinstance(self.passes.input, Partitions):
            return None
        return Resident([join_blocks(self.passes.fold(partial(_sampled, self.encoding, stride)))])


@dataclass(frozen=True, eq=False)
class Dataset:
    """`held` is what the solver fits: the cells, or rows that are in memory anyway."""

    passes: Passes
    encoding: Encoding
    level_totals: list[LevelTotals]
    budget: float
    cells: Batch | None
    held: Resident | None

    @property
    def first_pass(self) -> FirstPass:
        return self.passes.first_pass

    @property
    def spec(self) -> Spec:
        return self.passes.spec

    @property
    def totals(self) -> Totals:
        return self.first_pass.totals

    @property
    def dropped(self) -> dict[str, int]:
        return dict(self.first_pass.dropped)

    @property
    def n_dropped(self) -> int:
        return self.first_pass.dropped.total()

    @property
    def n_cells(self) -> int:
        return len(self.cells.block) if self.cells else self.first_pass.kept

    @property
    def schema(self) -> pl.Schema:
        return self.passes.input.schema

    @property
    def has_totals(self) -> bool:
        """Whether the solver sees the totals of cells in place of rows."""
        return self.cells is not None and self.spec.family.sums_suffice

    @property
    def fits_in_memory(self) -> bool:
        source = self.passes.input
        local = not isinstance(source, Partitions)
        return isinstance(source, InMemory) or (local and self.first_pass.row_bytes <= self.budget)

    def source(self, encoding: Encoding | None = None) -> Source:
        """The smallest form of the data that gives the same likelihood."""
        if encoding is None and self.held:
            return self.held
        if encoding and self.cells and not self._extra(encoding):
            return resident(encoding, [self.cells])
        return self._read(encoding or self.encoding, once=False)

    def uncentred(self) -> "Dataset":
        """The same data in the formula's own columns, for models that lack some margins."""
        encoding = uncentred(self.encoding)
        source = self.held and self.source(encoding)
        return replace(
            self, encoding=encoding, held=source if isinstance(source, Resident) else None
        )

    def rows(self, *, once: bool = True) -> Source:
        """The observations. `once` says that one pass is enough, so none need be kept."""
        return self.held if self.held and not self.has_totals else self._read(self.encoding, once)

    def some_rows(self, count: int) -> Source:
        """About `count` observations: from all over a DataFrame, or from the start of a scan."""
        source, stride = self.passes.input, self.first_pass.read // count
        if stride < 2 and (isinstance(source, InMemory) or not self.has_totals):
            return self.rows()
        reader = Reader(self.spec, source.schema)
        rows = reader.selection.of(source.frame.lazy())
        rows = rows.gather_every(stride) if isinstance(source, InMemory) else rows.head(count)
        batch = reader(collect(rows)).batch
        return resident(self.encoding, [batch]) if batch else self.rows()

    def _extra(self, encoding: Encoding) -> tuple[Variable, ...]:
        own = {(variable.source, variable.reads_levels) for variable in self.encoding.variables}
        return tuple(v for v in encoding.variables if (v.source, v.reads_levels) not in own)

    def _read(self, encoding: Encoding, once: bool) -> Source:
        passes = replace(self.passes, extra=self._extra(encoding))
        if once or not self.fits_in_memory:
            return Streamed(passes, encoding)
        return resident(encoding, passes.fold(listed))

    def over_keys(self, keys: Sequence[Measure], kernel: Callable[[Keyed], T]) -> T:
        """One pass, in which the kernel gets each batch's rows with their keys."""
        derived = {f"<key {k}>": key for k, key in enumerate(keys) if isinstance(key, pl.Expr)}
        names = [key if isinstance(key, str) else f"<key {k}>" for k, key in enumerate(keys)]
        require_columns(measure_columns(*keys), self.schema)
        passes = replace(
            self.passes,
            spec=replace(self.spec, derived=derived),
            extra=tuple(map(factor_of, names)),
        )
        return passes.fold(partial(_with_keys, self.encoding, names, kernel))

    def keyed(self, names: Sequence[str]) -> tuple[Source, list[int]]:
        """The observations with these columns as their last codes, and how many codes each has."""
        require_columns(names, self.passes.input.schema)
        variables = tuple(map(factor_of, names))
        passes, keys = replace(self.passes, extra=variables), [v.source.text for v in variables]
        if not self.fits_in_memory:
            found = zip(variables, passes.fold(partial(_last_levels, keys)), strict=True)
            learnt = [Learnt(variable, labels(totals.values)) for variable, totals in found]
            return Streamed(passes, self.encoding.with_factors(*learnt)), [
                item.size for item in learnt
            ]
        batches = passes.fold(listed)
        factors = [join_factors([batch.factor(key) for batch in batches]) for key in keys]
        block = join_blocks([encode(self.encoding, batch) for batch in batches])
        block = replace(block, codes=(*block.codes, *(factor.codes for factor in factors)))
        source = Resident([block], partial(with_curves, self.encoding))
        return source, [len(factor.values) for factor in factors]


def prepare(
    source: Input,
    spec: Spec,
    budget: float,
    found: FirstPass | None = None,
    known: Encoding | None = None,
) -> tuple[Dataset, Source]:
    """Read and encode the data. The source may hold rows that the dataset lets go.

    `known` is the encoding of an earlier fit to these rows.
    """
    found = found or first_pass(source, [spec], budget)[0]
    pile = found.pile
    assert pile is not None
    spec = found.sampled(spec)
    passes = Passes(source, spec, replace(found, pile=None, units=None))

    def over_batches(kernel: Callable[[Batch], Any]) -> Any:
        parts = [
            b.take(part) for b in pile.batches for part in even_slices(len(b.block), 8 * BLOCK_ROWS)
        ]
        return fold(kernel, parts) if parts else passes.fold(kernel)

    keys = dict.fromkeys(v.source.text for v in spec.formula.variables if v.reads_levels)
    levels = dict(zip(keys, pile.level_totals(), strict=True))
    check_levels(spec, levels, found.totals.nobs)
    bases = {item.variable: item.basis for item in known.learnt} if known else {}
    if not known:
        bases = {
            **learn_smooths(
                spec.formula.variables, over_batches, budget, is_held=bool(pile.batches)
            )
        }
    encoding, totals = learn(
        spec, levels, lambda own: bases.get(own) or learn_basis(own, over_batches)
    )
    check_width(encoding)
    if found.ends and found.ends.are_far.any():
        numbers = dict.fromkeys(v.source.text for v in spec.formula.variables if not v.reads_levels)
        encoding = centred(encoding, found.ends.centres(list(numbers)))
    encoding = known.with_factors(*encoding.learnt[len(known.learnt) :]) if known else encoding
    blocks = resident(encoding, pile.batches) if pile.batches else None
    cells = pile.batches[0] if pile.has_cells else None
    held = blocks if cells or isinstance(source, InMemory) else None
    source_of_blocks = blocks or Streamed(
        passes, encoding, pile.sample.batches if pile.sample else ()
    )
    return Dataset(passes, encoding, totals, budget, cells, held), source_of_blocks


def check_events(spec: Spec, totals: Totals) -> None:
    response = spec.formula.response.text
    refuse(
        totals.events <= 0,
        FitError,
        f"There are no events: {response} is 0 in every row, so no rate can be estimated.",
    )
    groups, reason = spec.family.objection(response, totals.zeros)
    refuse(groups, DataError, reason)
