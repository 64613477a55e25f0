"""Text files as plain UTF-8, which is all that Polars scans."""

import bz2
import gzip
import io
import lzma
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any

from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.io.faults import reading
from polars_poisson.io.listing import File, suffixes
from polars_poisson.io.options import unclear
from polars_poisson.io.storage import Cloud

Content = Path | bytes

SAMPLE_BYTES = 200_000
# A copy of more than this goes to a temporary file.
_MEMORY_BYTES = 2**28
_CHUNK = 2**24


def _open_zstd(stream: IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def not_in_encoding(path: str, encoding: str) -> DataError:
    problem = f"{path!r} is not {encoding.upper()} text."
    return unclear(problem, ("encoding", "to its encoding, such as cp1252 or utf-16"))


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Private to the user, and removed when Python exits."""
    return TemporaryDirectory(prefix="polars_poisson-")


def _kept(chunks: Iterable[bytes]) -> Content:
    held, size, remaining = [], 0, iter(chunks)
    for chunk in remaining:
        held.append(chunk)
        if (size := size + len(chunk)) > _MEMORY_BYTES:
            with NamedTemporaryFile(dir=_scratch().name, delete=False) as copy:
                copy.writelines(held)
                copy.writelines(remaining)
            return Path(copy.name)
    return b"".join(held)


@contextmanager
def viewed(content: Content) -> Iterator[bytes | mmap.mmap]:
    if isinstance(content, bytes) or not content.stat().st_size:
        yield content if isinstance(content, bytes) else b""
        return
    with content.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        yield view


def rewritten(
    content: Content, change: Callable[[bytes], bytes] = bytes, end: int | None = None
) -> Content:
    """A copy up to `end`, with `change` applied to whole lines at a time."""

    def chunks(view: bytes | mmap.mmap) -> Iterator[bytes]:
        start, last = 0, len(view) if end is None else end
        while start < last:
            stop = view.find(b"\n", start + _CHUNK, last) + 1 or last
            yield change(view[start:stop])
            start = stop

    with viewed(content) as view:
        return _kept(chunks(view))


def as_utf8(file: File, encoding: str) -> Content:
    """The file itself if it can be scanned as it is, and otherwise a copy."""
    is_utf8 = encoding.lower().replace("-", "") in ("utf8", "utf8sig")
    compression = suffixes(file.path)[1]
    with (
        reading(file.path, (OSError, EOFError, lzma.LZMAError)),
        file.storage.open(file.path) as stream,
    ):
        if is_utf8 and not compression and not isinstance(file.storage, Cloud):
            head = stream.read(SAMPLE_BYTES).rstrip(b"\r")
            if head.count(b"\r") == head.count(b"\r\n"):
                return Path(file.path).absolute()
            stream.seek(0)
        try:
            plain = _OPENERS[compression](stream) if compression else stream
            text = io.TextIOWrapper(plain, "utf-8-sig" if is_utf8 else encoding)
            return _kept(iter(lambda: text.read(_CHUNK).encode(), b""))
        except UnicodeError:
            raise not_in_encoding(file.path, encoding) from None
        except LookupError:
            raise UsageError(f"encoding={encoding!r} is not a known encoding.") from None
