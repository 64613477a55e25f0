"""Which Parquet files share a schema, from their footers alone."""

import os
import re
from collections.abc import Sequence
from typing import Any

from polars_poisson.io.faults import reading
from polars_poisson.io.listing import File
from polars_poisson.io.storage import Cloud

# Object storage answers slowly, but many requests at a time.
_CLOUD_THREADS = 16
# In a footer's Thrift: the end of the schema, the number of rows, and the start of the row groups.
_AFTER_SCHEMA = re.compile(rb"\x00\x16[\x80-\xff]*[\x00-\x7f]\x19")
_TRAILER_BYTES = 8


def _schema(file: File) -> Any:
    import pyarrow.dataset
    import pyarrow.fs

    storage, parquet = file.storage, pyarrow.dataset.ParquetFileFormat()
    with reading(file.path, (OSError, ValueError)):
        if isinstance(storage, Cloud):
            return parquet.inspect(storage.key(file.path), storage.files).remove_metadata()
        return parquet.inspect(file.absolute, pyarrow.fs.LocalFileSystem()).remove_metadata()


def _schema_bytes(path: str) -> tuple[bytes, bytes] | None:
    """Parquet's schema and Arrow's, unparsed: for a small file, parsing costs half a scan."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            trailer = file.read(_TRAILER_BYTES)
            file.seek(
                -_TRAILER_BYTES - (size := int.from_bytes(trailer[:4], "little")), os.SEEK_END
            )
            footer = file.read(size) if trailer.endswith(b"PAR1") else b""
    except OSError:
        return None
    end = _AFTER_SCHEMA.search(footer)
    return end and (footer[: end.start()], footer.partition(b"ARROW:schema")[2])


def _schemas(files: Sequence[File]) -> list[Any]:
    if isinstance(files[0].storage, Cloud):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_CLOUD_THREADS) as pool:
            return list(pool.map(_schema, files))
    known, schemas = dict[object, Any](), []
    for file in files:
        if (key := _schema_bytes(file.path) or file.path) not in known:
            known[key] = _schema(file)
        schemas.append(known[key])
    return schemas


def runs_of_one_schema(files: Sequence[File]) -> list[list[File]]:
    """Neighbours with the same columns and keys, which Polars can scan together."""
    runs, schemas = [[files[0]]], _schemas(files) if len(files) > 1 else []
    for file, schema, before in zip(files[1:], schemas[1:], schemas, strict=False):
        # The levels of an Enum are in its field's metadata.
        is_same = schema is before or schema.equals(before, check_metadata=True)
        if not (is_same and list(file.keys) == list(runs[-1][0].keys)):
            runs.append([])
        runs[-1].append(file)
    return runs
