"""Which files a path, glob or folder means: all the data there, and nothing else."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from polars_poisson.core.errors import DataError, listing, warn
from polars_poisson.io.publishing import RECORD, STATE
from polars_poisson.io.storage import Cloud, Storage, is_hidden

FORMATS = {
    **dict.fromkeys((".parquet", ".pq", ".parq", ""), "parquet"),  # Hive writes no suffix.
    **dict.fromkeys((".arrow", ".arrows", ".ipc", ".feather"), "ipc"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ".psv"), "text"),
    **dict.fromkeys((".ndjson", ".jsonl", ".json"), "ndjson"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".dta", ".sav", ".zsav", ".sas7bdat", ".xpt"), "statistical"),
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_DELTA_LOG = "_delta_log"
# Files that lie beside data, and are none.
_NO_DATA = re.compile(
    r"(?i)^(readme|~\$|thumbs\.db$|desktop\.ini$|manifest\.json$)"
    r"|^(licen[cs]e|changelog)(\.txt|-[a-z]+)?$"
    r"|\.(md|rst|html?|pdf|docx?|png|jpe?g|svg|log|crc|md5|sha256|ya?ml|toml|py|r|sql|sas7bcat)$"
)
_UNREADABLE_DATA = re.compile(r"(?i)\.(orc|avro|zip|rds|rdata|snappy|lz4|br|deflate|lance)$")
# The files of these tables include superseded rows.
_OTHER_TABLES = {
    "a Delta table": rf"(^|/){_DELTA_LOG}(/|$)",
    "an Iceberg table": r"(^|/)metadata/[^/]*\.metadata\.json$",
    "a Hudi table": r"(^|/)\.hoodie(/|$)",
    "a transactional Hive table": r"(^|/)(delete_)?delta_\d+_\d+(_\d+)?/",
}
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*$")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def suffixes(path: str) -> tuple[str, str]:
    """That of the format, and that of any compression."""
    _, *ends = path.replace(os.sep, "/").rpartition("/")[2].lower().split(".")
    if not ends or f".{ends[-1]}" not in COMPRESSIONS:
        return f".{ends[-1]}" if ends else "", ""
    return f".{ends[-2]}" if ends[1:] else ".txt", f".{ends[-1]}"


class File(NamedTuple):
    """`keys` are those of the hive folders between the file and what the user named."""

    path: str
    format: str
    keys: dict[str, str | None]
    storage: Storage

    @property
    def absolute(self) -> str:
        """A scan must survive a change of directory."""
        is_absolute = self.path[0] == "/" or isinstance(self.storage, Cloud)
        return self.path if is_absolute else str(Path(self.path).absolute())


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


def _format(path: str, storage: Storage) -> str | None:
    suffix, compression = suffixes(path)
    known = FORMATS.get(suffix)
    if compression and known not in ("text", "ndjson"):
        known = None
    if known is None:
        with storage.open(path) as file:
            return "parquet" if file.read(4) == b"PAR1" else None
    return known


def is_delta(location: str, storage: Storage) -> bool:
    return storage.is_folder(f"{location.rstrip('/')}/{_DELTA_LOG}")


def _fixed_part(pattern: str) -> str:
    """The folder before the first wildcard."""
    fixed = re.split(r"[*?]|\[(?![*?\[]\])", pattern)[0]
    folder = fixed[: max(fixed.rfind("/"), fixed.rfind(os.sep)) + 1]
    return re.sub(r"\[([*?\[])\]", r"\1", folder)


def _matches(pattern: str, root: str, storage: Storage) -> list[str]:
    if not isinstance(storage, Cloud):
        found = glob.glob(pattern, recursive=True)  # noqa: PTH207
        below = (storage.walk(path) if storage.is_folder(path) else [path] for path in found)
        # The root keeps its spelling: after a link, `..` is not the folder written before it.
        fixed = _fixed_part(pattern)
        rests = (os.path.normpath(path[len(fixed) :].lstrip("/")) for own in below for path in own)
        return [fixed + rest for rest in dict.fromkeys(rests)]
    parts = {
        "**/": "(?:.*/)?",
        "**": ".*",
        "*": "[^/]*",
        "?": "[^/]",
        "[!": "[^",
        "[": "[",
        "]": "]",
        "-": "-",
    }
    regex = re.sub(r"\*\*/?|\[!|.", lambda found: parts.get(found[0], re.escape(found[0])), pattern)
    return [path for path in storage.walk(root) if re.fullmatch(f"{regex}(/.*)?", path)]


def _refuse_tables(root: str, relatives: Iterable[str], storage: Storage) -> None:
    names = "\n".join(relatives)
    above = root if isinstance(storage, Cloud) else Path(root).resolve().as_posix()
    above = _PARTITIONS.sub("", above)
    if is_delta(above, storage):
        raise DataError(
            f"{above!r} is a Delta table, whose files include superseded rows. Name that folder "
            "itself, and filter its rows."
        )
    if storage.is_folder(f"{above}/.hoodie") or (
        above.endswith("/data") and _is_iceberg(above, storage)
    ):
        raise DataError(
            f"{root!r} is part of a Hudi or Iceberg table. Scan it with Polars, and pass that."
        )
    for kind, pattern in _OTHER_TABLES.items():
        if found := re.search(f"(?m)^(.*?)(?:{pattern})", names):
            raise DataError(
                f"{f'{root}/{found[1]}'.rstrip('/')!r} is {kind}, whose files include superseded "
                "rows. Name a Delta table by itself; scan any other with Polars, and pass that."
            )


def _is_iceberg(data: str, storage: Storage) -> bool:
    metadata = data.removesuffix("data") + "metadata"
    return storage.is_folder(metadata) and any(
        p.endswith(".metadata.json") for p in storage.walk(metadata)
    )


def _outputs(paths: Sequence[str], storage: Storage) -> set[str]:
    """The files that a command or job wrote among these."""
    written = set()
    # A hive partition is no one's output folder, and there may be thousands of them.
    folders = {path.replace(os.sep, "/").rpartition("/")[0] or "." for path in paths}
    for folder in (own for own in folders if "=" not in own.rpartition("/")[2]):
        if storage.is_file(record := f"{folder}/{STATE}/{RECORD}"):
            with storage.open(record) as file:
                written |= {
                    f"{folder}/{name}".removeprefix("./") for name in json.loads(file.read())
                }
    return {path for path in paths if path.replace(os.sep, "/") in written}


def _keys(relative: str) -> dict[str, str | None]:
    pairs = (part.partition("=") for part in relative.split("/")[:-1] if "=" in part)
    return {unquote(k): None if v in (_NULL_KEY, "") else unquote(v) for k, _, v in pairs}


def refuse_copies(files: Sequence[File]) -> None:
    """One file may be there twice: named twice, through a link, or beside its compressed copy."""
    seen: dict[str, File] = {}
    real_folder = cache(os.path.realpath)  # Resolving each of thousands of files is slow.
    for file in files:
        name = file.path
        if not isinstance(file.storage, Cloud):
            folder, own = os.path.split(os.path.realpath(name) if os.path.islink(name) else name)  # noqa: PTH114
            name = f"{real_folder(folder)}/{own}"
        name = name[: len(name) - len(suffixes(name)[1])]
        if (first := seen.setdefault(name, file)) is not file:
            raise DataError(
                f"{file.path!r} and {first.path!r} are one file, whose rows would count twice."
            )


def list_files(location: str, storage: Storage) -> Listing:
    if storage.is_file(location):
        if (kind := _format(location, storage)) is None:
            raise DataError(
                f"Cannot tell the format of {location!r}. Use one of "
                f"{listing(filter(None, FORMATS), 30)}."
            )
        return Listing([File(location, kind, {}, storage)])
    if storage.is_folder(location):
        root = location.rstrip("/") or "/"
        paths = list(storage.walk(root))
    else:
        root = _fixed_part(location).rstrip("/") or "."
        paths = _matches(location, root, storage)
        # A wildcard may lead into a table, past the log that marks it.
        folders = {path.replace(os.sep, "/").rpartition("/")[0] for path in paths}
        for folder in sorted({_PARTITIONS.sub("", own) for own in folders} - {"", root}):
            _refuse_tables(folder, (), storage)
    start = 0 if root == "." and not storage.is_folder(location) else len(root) + 1
    relative = {path: path[start:].replace(os.sep, "/") for path in sorted(paths)}
    _refuse_tables(root, relative.values(), storage)
    visible = [
        path
        for path, own in relative.items()
        if not (any(map(is_hidden, own.split("/"))) or _NO_DATA.search(own.rpartition("/")[2]))
    ]
    found, outputs = Listing(), _outputs(visible, storage)
    if outputs and len(outputs) < len(visible):
        visible = [path for path in visible if path not in outputs]
        found.left_out["output file"] = len(outputs)
    formats = {path: _format(path, storage) for path in visible}
    if set(formats.values()) - {"ndjson", None}:  # Beside other data, JSON describes it.
        formats |= {
            p: None for p in formats if p.lower().endswith(".json") and "part-" not in relative[p]
        }
    if unknown := [path for path, kind in formats.items() if kind is None]:
        if unread := list(filter(_UNREADABLE_DATA.search, unknown)):
            raise DataError(f"Cannot read {listing(unread)}, so {location!r} would lose rows.")
        warn(f"Not data of a known format, and left out: {listing(unknown)}.")
        found.left_out["unknown file"] = len(unknown)
    found.files = [
        File(path, kind, _keys(relative[path]), storage) for path, kind in formats.items() if kind
    ]
    if not found.files:
        raise DataError(f"There is no data file at {location!r}.")
    refuse_copies(found.files)
    return found
