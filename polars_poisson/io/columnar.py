"""Files that bring their own types, as one table, though they gain columns or widen them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.core.errors import DataError
from polars_poisson.core.levels import is_text
from polars_poisson.io.arrow import parquet_orders
from polars_poisson.io.faults import reading
from polars_poisson.io.footers import runs_of_one_schema
from polars_poisson.io.listing import File
from polars_poisson.io.table import Part, Table, Used, names_of

Scanner = Callable[[Sequence[File]], pl.LazyFrame]


def scan_parquet(files: Sequence[File], **options: Any) -> pl.LazyFrame:
    options = {
        "hive_partitioning": False,
        "storage_options": files[0].storage.polars_options,
    } | options
    return pl.scan_parquet([file.absolute for file in files], glob=False, **options)


def scan_ipc(files: Sequence[File]) -> pl.LazyFrame:
    (file,) = files
    with file.storage.open(file.path) as stream:
        if stream.read(6) != b"ARROW1":
            stream.seek(0)
            return pl.read_ipc_stream(stream.read()).lazy()
    options = file.storage.polars_options
    return pl.scan_ipc(file.absolute, glob=False, hive_partitioning=False, storage_options=options)


def _common_type(dtypes: Sequence[pl.DataType]) -> pl.DataType | None:
    """The type that holds them all, if there is one."""
    known = list(dict.fromkeys(dtype for dtype in dtypes if dtype != pl.Null))
    if len(known) < 2:
        return (known or dtypes)[0]
    if all(map(is_text, known)):
        orders = [dtype.categories.to_list() for dtype in known if isinstance(dtype, pl.Enum)]
        longest = max(orders, key=len, default=[])
        fits = all(own == [level for level in longest if level in set(own)] for own in orders)
        return pl.Enum(longest) if len(orders) == len(known) and fits else pl.String()
    import pyarrow as pa

    try:
        schemas = [pl.DataFrame(schema={"x": dtype}).to_arrow().schema for dtype in known]
        unified = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        return None
    common = pl.DataFrame(unified.empty_table()).dtypes[0]
    # Arrow would put a large Int32 into a Float32.
    return pl.Float64() if common.is_float() else common


def _key_type(texts: pl.Series) -> pl.DataType:
    """The narrowest type that keeps the values apart: `01` and `1` are two keys."""
    texts = texts.drop_nulls().unique()
    if len(texts) and texts.is_in(["true", "false"]).all():
        return pl.Boolean()
    for dtype in (pl.Int64(), pl.Float64(), pl.Date(), pl.Datetime("us")):
        values = _as_key(texts, dtype).drop_nulls()
        if values.n_unique() == len(texts) > 0 and (
            not dtype.is_float()
            or (values.is_finite().all() and texts.str.contains(".", literal=True).any())
        ):
            return dtype
    return pl.String()


def _as_key(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype.is_temporal():
        form = "%Y-%m-%d" if dtype == pl.Date else "%Y-%m-%d %H:%M:%S%.f"
        return texts.str.to_datetime(form, strict=False).cast(dtype)
    return texts == "true" if dtype == pl.Boolean else texts.cast(dtype, strict=False)


def _raise(message: str, _: pl.Series) -> pl.Series:
    raise DataError(message)


@dataclass(frozen=True)
class _Plan:
    """How any of the files becomes rows of the table. A `conflict` raises only when it is read."""

    scanner: Scanner
    schema: Mapping[str, pl.DataType]
    conflicts: Mapping[str, str]

    def conformed(self, frame: pl.LazyFrame, own: Mapping[str, pl.DataType]) -> pl.LazyFrame:
        if list(own.items()) == list(self.schema.items()) and not self.conflicts:
            return frame

        def value(name: str, dtype: pl.DataType) -> pl.Expr:
            if name not in own:
                return pl.lit(None, dtype).alias(name)
            if name in self.conflicts:
                refuse = partial(_raise, self.conflicts[name])
                return column(name).map_batches(refuse, dtype, is_elementwise=True)
            if dtype == pl.String and own[name].is_nested():
                return pl.struct(column(name)).struct.json_encode().alias(name)
            return column(name).cast(dtype)

        values = (value(name, dtype) for name, dtype in self.schema.items())
        return frame.with_columns(values).select(map(column, self.schema))

    def with_keys(self, files: Sequence[File], own: pl.Schema) -> pl.LazyFrame:
        """Files of one schema and one set of keys. A file's own column wins over a key."""
        keys = {
            name: pl.lit(_as_key(pl.Series([text], dtype=pl.String), self.schema[name])).first()
            for name, text in files[0].keys.items()
            if name not in own
        }
        frame = self.scanner(files).with_columns(**keys)
        return self.conformed(frame, {**own, **{name: self.schema[name] for name in keys}})

    def run(self, files: Sequence[File], own: pl.Schema) -> list[pl.LazyFrame]:
        keys = {name: self.schema[name] for name in files[0].keys if name not in own}
        # Polars skips the partitions that a filter rules out, but takes keys from the whole path.
        if (
            keys
            and files[0].format == "parquet"
            and all(
                f.absolute.count("=") == len(keys) and None not in f.keys.values() for f in files
            )
        ):
            frame = scan_parquet(files, hive_partitioning=True, hive_schema=keys)
            return [self.conformed(frame, {**own, **keys})]
        alike = groupby(files, lambda file: [file.keys[name] for name in keys])
        return [self.with_keys(list(some), own) for _, some in alike]


def _conflict(name: str, runs: Sequence[Sequence[File]], schemas: Sequence[pl.Schema]) -> str:
    having = [
        (run[0].path, own[name]) for run, own in zip(runs, schemas, strict=True) if name in own
    ]
    first, *others = (pair for pair in having if pair[1] != pl.Null)
    other = next((own for own in others if _common_type([first[1], own[1]]) is None), others[-1])
    return (
        "The schemas differ: "
        f"column {name!r} is {other[1]} in {other[0]!r} but {first[1]} in {first[0]!r}."
    )


def refuse_missing(used: Used, columns: Mapping[str, Collection[str]]) -> None:
    """A file without a column that the call names would drop out whole. `columns` is by file."""
    known = dict.fromkeys(name for own in columns.values() for name in own)
    for name in used.matched(known).values():
        if lacking := [path for path, own in columns.items() if name not in own]:
            raise DataError(
                f"The column {name!r} is missing in {lacking[0]!r}. Name only the files that have "
                "it, or pass pp.read(...) of them all, in which it is null for the others."
            )


def unified(files: Sequence[File], scanner: Scanner, used: Used) -> Table:
    is_parquet = files[0].format == "parquet"
    runs, schemas = runs_of_one_schema(files) if is_parquet else [[file] for file in files], []
    for run in runs:
        with reading(run[0].path):
            schemas.append(scanner(run[:1]).collect_schema())
    pairs = list(zip(runs, schemas, strict=True))
    refuse_missing(used, {run[0].path: [*own, *run[0].keys] for run, own in pairs})
    schema, conflicts = dict[str, pl.DataType](), {}
    for name in names_of(schemas):
        common = _common_type([own[name] for own in schemas if name in own])
        schema[name] = pl.String() if common is None else common
        if common is None and name in used.among(names_of(schemas)):
            conflicts[name] = _conflict(name, runs, schemas)
    if conflicts and used.names is not None:
        raise DataError(next(iter(conflicts.values())))
    if is_parquet and (
        ordered := [n for n in used.among(schema) if isinstance(schema[n], pl.Categorical)]
    ):
        schema |= parquet_orders(files, ordered)
    for name in dict.fromkeys(name for run in runs for name in run[0].keys if name not in schema):
        schema[name] = _key_type(
            pl.Series([file.keys.get(name) for file in files], dtype=pl.String)
        )
    plan = _Plan(scanner, schema, conflicts)
    frames = [frame for run, own in pairs for frame in plan.run(run, own)]
    parts = [
        Part(file.path, partial(plan.with_keys, [file], own)) for run, own in pairs for file in run
    ]
    return Table(pl.concat(frames) if len(frames) > 1 else frames[0], parts)
