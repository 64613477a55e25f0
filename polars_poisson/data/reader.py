"""From a frame to checked arrays: rows are dropped, rules applied and factors coded."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_poisson.core.arrays import Array, floats, scaled, total
from polars_poisson.core.blocks import MORSEL_ROWS, Block, join_blocks
from polars_poisson.core.columns import require_columns, unnamed
from polars_poisson.core.levels import is_text, label_expr, labels
from polars_poisson.core.parallel import each
from polars_poisson.data import rules
from polars_poisson.data.factors import Factor, factorize, join_factors
from polars_poisson.data.measures import measure_columns, measure_name
from polars_poisson.data.sources import Selection
from polars_poisson.data.spec import Spec
from polars_poisson.data.survey import SUBSET
from polars_poisson.formula.compiler import Compiler, Schema, is_date, require_numbers
from polars_poisson.formula.syntax import Node
from polars_poisson.io.faults import reading

EVERY_ROLE = ("y", "offset", "exposure", "weights", "freq", "required")
# A design says which rows are fitted, and nothing of new ones.
FITTED_ROLES = (*EVERY_ROLE, "survey")
_COMPUTED = "<polars_poisson {}>"


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows or cells before encoding. The block's `codes` and `values` follow the two name lists."""

    block: Block
    levels: dict[str, pl.Series]
    numbers: tuple[str, ...]

    def factor(self, key: str) -> Factor:
        return Factor(self.block.codes[list(self.levels).index(key)], self.levels[key])

    def number(self, key: str) -> Array:
        return self.block.values[self.numbers.index(key)]

    def take(self, rows: slice | Array) -> "Batch":
        return replace(self, block=self.block.take(rows))


def join_batches(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    factors = {key: join_factors([batch.factor(key) for batch in batches]) for key in first.levels}
    block = join_blocks([replace(batch.block, codes=()) for batch in batches])
    block = replace(block, codes=tuple(factor.codes for factor in factors.values()))
    return Batch(block, {key: factor.values for key, factor in factors.items()}, first.numbers)


class Reading(NamedTuple):
    """`kept` marks the frame's rows that are in the batch; None means all."""

    batch: Batch | None
    kept: Array | None
    dropped: Counter[str]
    failures: rules.Failures

    def key_sums(self, spec: Spec, frame: pl.DataFrame) -> list[float]:
        """Ties each cluster and group column, which no block holds, to the counts."""
        assert self.batch is not None
        columns = (unnamed(frame.get_column(name)) for name in spec.keys)
        hashes = ((labels(s) if is_text(s.dtype) else s).hash().to_numpy() for s in columns)
        rows = slice(None) if self.kept is None else self.kept
        return [total(hashed[rows] / 2.0**64, self.batch.block.y + 1.0) for hashed in hashes]


class _Column(NamedTuple):
    name: str
    source: str | pl.Expr
    limits: tuple[rules.Rule, ...] = ()
    origins: tuple[str, ...] = ()


def selection(spec: Spec, roles: Collection[str] = FITTED_ROLES) -> Selection:
    formula = spec.formula
    nodes = [variable.source for variable in formula.variables]
    nodes += [formula.response] * ("y" in roles) + [*formula.offsets] * ("offset" in roles)
    measures = {role: measure for role, measure in spec.measures.items() if role in roles}
    nodes += [measure for measure in measures.values() if isinstance(measure, Node)]
    names = [name.value for node in nodes for name in node.names()]
    names += (spec.required + spec.by) * ("required" in roles)
    computed = {_COMPUTED.format(r): m for r, m in measures.items() if isinstance(m, pl.Expr)}
    if spec.survey and "survey" in roles:
        names, computed = [*names, *spec.survey.keys], computed | dict(spec.surveyed)
    stored = (name for name in names if name not in spec.derived)
    return Selection(tuple(dict.fromkeys(stored)), {**computed, **spec.derived})


def needed_columns(spec: Spec, roles: Collection[str] = FITTED_ROLES) -> list[str]:
    chosen = selection(spec, roles)
    return [*chosen.names, *measure_columns(*chosen.computed.values())]


class Reader:
    """Reads batches of one schema for a spec. Only the given `roles` are read, beside variables."""

    def __init__(self, spec: Spec, schema: Schema, roles: Collection[str] = FITTED_ROLES) -> None:
        self.selection, formula = selection(spec, roles), spec.formula
        self.schema = (
            {**schema, **dict.fromkeys(spec.derived, pl.Int64())} if spec.derived else schema
        )
        require_columns(self.selection.names, schema)
        self.columns: dict[str, _Column] = {}
        self.factors: dict[str, str] = {}
        self.numbers: dict[str, str] = {}
        self.offsets: list[str] = []
        if "y" in roles:
            self._add("y", formula.response, rules.of_response(spec.family))
        limits = {"exposure": rules.EXPOSURE, "weights": rules.AMOUNT, "freq": rules.FREQUENCY}
        for role, measure in spec.measures.items():
            if role in roles and isinstance(measure, Node):
                self._add(role, measure, limits[role], name=measure_name(measure))
            elif role in roles:
                source, origins = _COMPUTED.format(role), tuple(measure_columns(measure))
                self.columns[role] = _Column(measure_name(measure), source, limits[role], origins)
        for node in formula.offsets if "offset" in roles else ():
            self.offsets.append(self._add(None, node, rules.OFFSET))
        for variable in formula.variables:
            known = self.factors if variable.reads_levels else self.numbers
            key = variable.source.text
            if key not in known:
                known[key] = self._add(
                    None, variable.source, (rules.FINITE,), variable.reads_levels
                )
        for name in spec.required if "required" in roles else ():
            self.columns[f"c{len(self.columns)}"] = _Column(name, name)
        if SUBSET in self.selection.computed:
            self.columns["subset"] = _Column("subset", SUBSET)

    def _add(
        self,
        slot: str | None,
        node: Node,
        limits: tuple[rules.Rule, ...],
        coded: bool = False,
        name: str | None = None,
    ) -> str:
        slot, compiler = slot or f"c{len(self.columns)}", Compiler(self.schema)
        source: str | pl.Expr = node.value
        if node.kind == "name":
            dtype = compiler.dtype(node)
            if not coded and limits == (rules.FINITE,) and is_date(dtype):
                source = compiler.number(node)
            elif not coded:
                require_numbers(node.value, dtype)
        elif coded and set(node.operators) == {":"}:
            sides = (label_expr(*compiler.factor(arg)) for arg in node.args)
            source = pl.concat_str(
                [s.str.replace_all(r"([\\:])", r"\${1}") for s in sides], separator=":"
            )
        else:
            source = compiler.typed(node)[0] if coded else compiler.number(node)
        name = name or (node.value if node.kind == "name" else node.text)
        origins = tuple(n.value for n in node.names())
        self.columns[slot] = _Column(name, source, limits, origins)
        for k, guard in enumerate(compiler.guards):
            self.columns[f"{slot}g{k}"] = _Column(name, guard, (rules.FINITE,), origins)
        return slot

    def model_columns(self, frame: pl.DataFrame) -> dict[str, pl.Series]:
        found = {
            s: frame.get_column(c.source).alias(s)
            for s, c in self.columns.items()
            if isinstance(c.source, str)
        }
        if len(found) < len(self.columns):
            computed = {s: c.source for s, c in self.columns.items() if s not in found}
            with reading():
                # with_columns stretches constants to the frame's height.
                wide = frame.with_columns(**{_COMPUTED.format(s): e for s, e in computed.items()})
            found |= {slot: wide.get_column(_COMPUTED.format(slot)) for slot in computed}
        for slot in (*self._measured, *self.numbers.values()):
            dtype = found[slot].dtype
            if type(dtype) not in _NATIVE:
                require_numbers(self.columns[slot].name, dtype)
                found[slot] = found[slot].cast(pl.UInt8 if dtype == pl.Boolean else pl.Float64)
        return found

    @cached_property
    def _measured(self) -> list[str]:
        return [s for s in ("y", "exposure", "weights", "freq") if s in self.columns] + self.offsets

    def reasons_to_drop(self, columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
        """Which rows go, by cause. Each row is counted under its first cause."""
        reasons = {"no part in the subset": ~columns["subset"]} if "subset" in columns else {}
        for role in ("weights", "freq"):
            if role in columns and _reaches_zero(columns[role]):
                reasons[f"zero {role}"] = (columns[role] == 0).fill_null(False)
        for slot, series in columns.items():
            if series.has_nulls():
                reasons.setdefault(f"null in {self.columns[slot].name}", series.is_null())
        if "y" in columns and "exposure" in columns and _reaches_zero(columns["exposure"]):
            reasons["zero exposure"] = ((columns["exposure"] == 0) & (columns["y"] == 0)).fill_null(
                False
            )
        return reasons

    def requirements(
        self, columns: dict[str, pl.Series], slots: Collection[str]
    ) -> list[rules.Requirement]:
        counts = pl.col("y") if "y" in columns else None
        found = ((self.columns[slot], pl.col(slot), columns[slot].dtype) for slot in slots)
        return [
            r
            for c, values, dtype in found
            for r in rules.requirements(c.name, values, dtype, c.limits, counts)
        ]

    def __call__(self, frame: pl.DataFrame) -> Reading:
        columns, dropped, gone = self.model_columns(frame), Counter[str](), None
        for reason, rows in self.reasons_to_drop(columns).items():
            if count := int((rows if gone is None else rows & ~gone).sum()):
                dropped[reason], gone = count, rows if gone is None else gone | rows
        kept, length = None, frame.height - dropped.total()
        if gone is not None:
            kept = (~gone).to_numpy()
            columns = pl.DataFrame(columns).filter(~gone).to_dict()
        if not length:
            return Reading(None, kept, dropped, rules.Failures())

        def convert(slot: str) -> tuple[Any, bool]:
            series, coded = columns[slot], slot in self.factors.values()
            if coded:
                return factorize(series), not series.dtype.is_float() or bool(
                    series.is_finite().all()
                )
            if not (limits := self.columns[slot].limits):
                return None, True
            return (values := series.to_numpy()), rules.plainly_hold(limits, values)

        slots = list(columns)
        converted = each(convert, slots, parallel=length > MORSEL_ROWS)
        arrays = {slot: array for slot, (array, _) in zip(slots, converted, strict=True)}
        doubtful = [slot for slot, (_, valid) in zip(slots, converted, strict=True) if not valid]
        if doubtful and (
            found := rules.failures(pl.DataFrame(columns), self.requirements(columns, doubtful))
        ):
            return Reading(None, kept, dropped, found)
        return Reading(self._batch(arrays, length), kept, dropped, rules.Failures())

    def _batch(self, arrays: dict[str, Any], length: int) -> Batch:
        exposure, weight, freq = (
            floats(arrays[role]) if role in arrays else None
            for role in ("exposure", "weights", "freq")
        )
        risk = exposure if self.offsets else None
        for slot in self.offsets:
            exposure = scaled(np.exp(floats(arrays[slot])), exposure)
        block = Block(
            codes=tuple(arrays[slot].codes for slot in self.factors.values()),
            values=tuple(arrays[slot] for slot in self.numbers.values()),
            y=arrays["y"] if "y" in arrays else np.zeros(length, np.uint8),
            exposure=exposure,
            weight=weight,
            freq=freq,
            risk=risk,
        )
        levels = {key: arrays[slot].values for key, slot in self.factors.items()}
        return Batch(block, levels, tuple(self.numbers))


_NATIVE = {pl.Float64, pl.Float32, pl.Int8, pl.Int16, pl.Int32, pl.Int64}
_NATIVE |= {pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64}


def _reaches_zero(series: pl.Series) -> bool:
    least: Any = series.min()
    return least is not None and least <= 0
