"""The pandera schema file that a job names, in YAML or JSON."""

import inspect
from pathlib import Path

import pandera.polars as pa
import polars as pl
import yaml
from pandera.errors import SchemaDefinitionError, SchemaInitError
from pandera.io.polars_io import deserialize_schema

from polars_poisson.core.errors import UsageError, suggestion
from polars_poisson.data.contract import Contract
from polars_poisson.data.sources import schema_of
from polars_poisson.io.faults import reading
from polars_poisson.io.storage import StorageOptions, read_bytes

_MALFORMED = (
    *(yaml.YAMLError, SchemaDefinitionError, SchemaInitError, RecursionError),
    *(ValueError, TypeError, LookupError, AttributeError),
)


def _schema(content: bytes) -> pa.DataFrameSchema:
    described = yaml.safe_load(content)
    schema: pa.DataFrameSchema = deserialize_schema(described)  # type: ignore[no-untyped-call]
    if not (schema.columns or schema.checks):
        raise ValueError("it has no columns, and so checks nothing.")
    # Pandera passes over a misspelt check.
    known = [*dir(pa.Check), *inspect.signature(pa.Column).parameters, "version"]
    for key in (key for own in (described.get("columns") or {}).values() for key in own):
        if key not in known:
            raise ValueError(f"there is no check {key!r}. {suggestion(key, known)}")
    return schema


def check_contract(path: Path | str, rows: pl.LazyFrame, storage: StorageOptions) -> None:
    with reading(path):
        content = read_bytes(path, storage)
    try:
        schema = _schema(content)
    except _MALFORMED as error:
        raise UsageError(f"{str(path)!r} is not a schema of pandera.polars: {error}") from None
    contract = Contract.of(schema, schema_of(rows))
    (contract.recounted(rows) + contract.whole_failures(rows)).raise_if_any()
