"""Data from other libraries, with the order of its categories."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from polars_poisson.core.columns import column
from polars_poisson.io.faults import reading
from polars_poisson.io.listing import File
from polars_poisson.io.table import Frame


def _enum(dictionaries: Iterable[Any]) -> pl.Enum:
    """Each chunk has a dictionary of its own. The longest gives the order."""
    longest_first = sorted((own.to_pylist() for own in dictionaries), key=len, reverse=True)
    return pl.Enum(
        list(dict.fromkeys(level for own in longest_first for level in own if level is not None))
    )


def _ordered_fields(schema: Any) -> list[str]:
    """An Enum of Polars' own says so in its metadata, and needs no help."""
    return [
        field.name
        for field in schema
        if getattr(field.type, "ordered", False)
        and not any(b"ENUM" in key for key in field.metadata or {})
    ]


def _orders(table: Any, names: Iterable[str]) -> dict[str, pl.Enum]:
    return {
        name: _enum(chunk.dictionary.cast("string") for chunk in table[name].chunks)
        for name in names
    }


def _with_orders(frame: Any, orders: dict[str, pl.Enum]) -> Any:
    return frame.with_columns(
        column(name).cast(pl.String).cast(own) for name, own in orders.items()
    )


def parquet_orders(files: Sequence[File], names: Sequence[str]) -> dict[str, pl.Enum]:
    """The ordered categoricals that pandas or R wrote, which Polars reads as unordered."""
    import pyarrow.parquet as pq

    found: dict[str, list[Any]] = {}
    for file in files:
        with reading(file.path), file.storage.open(file.path) as stream:
            parquet = pq.ParquetFile(stream)
            if not (
                ordered := [name for name in _ordered_fields(parquet.schema_arrow) if name in names]
            ):
                return {}
            for batch in parquet.iter_batches(2**20, columns=ordered):
                for name in ordered:
                    found.setdefault(name, []).append(batch[name].dictionary)
    return {name: _enum(dictionaries) for name, dictionaries in found.items()}


def _from_pandas(data: Any) -> Any:
    """Unordered categories keep their order too, unless pandas merely sorted them."""
    import pyarrow as pa

    data = data.copy(deep=False)
    for name, dtype in data.dtypes.items():
        if dtype.name == "category":
            labels = list(map(str, dtype.categories))
            is_text = dtype.categories.inferred_type == "string"
            is_ordered = dtype.ordered or not is_text or labels != sorted(labels)
            values = data[name].cat.rename_categories(labels)
            data[name] = values.cat.as_ordered() if is_ordered else values
    has_names = any(name is not None for name in data.index.names)
    return pa.Table.from_pandas(data, preserve_index=has_names)


def from_foreign(data: Any) -> Frame | None:
    """A dataset is scanned, and a stream, which can be read only once, is kept. Else None."""
    library = type(data).__module__.lstrip("_").partition(".")[0]
    is_dataset = library == "pyarrow" and hasattr(data, "scanner")
    if not (
        is_dataset or hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    ):
        return None
    import pyarrow as pa

    with reading(also=(OSError, pa.ArrowException)):
        if is_dataset:
            names = _ordered_fields(data.schema)
            orders = _orders(data.to_table(columns=names), names) if names else {}
            scan: pl.LazyFrame = _with_orders(pl.scan_pyarrow_dataset(data), orders)
            return scan
        table = pa.table(_from_pandas(data) if library == "pandas" else data)
        names = _ordered_fields(table.schema)
        if library == "duckdb":  # Its only dictionaries are ENUMs.
            names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        frame: pl.DataFrame = _with_orders(pl.DataFrame(table), _orders(table, names))
        return frame
