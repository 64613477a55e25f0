"""Replacing a file so that a failure leaves the old one whole."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from polars_poisson.core.errors import OutputError, UsageError
from polars_poisson.io.faults import without_secrets
from polars_poisson.io.storage import FilePath, StorageOptions, as_location, cloud_of, is_url


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make renames last. Windows, and some shares, cannot open or sync a folder."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def inherit_mode(draft: Path, old: Path) -> None:
    """A file that was private stays private when it is replaced."""
    if old.exists():
        shutil.copymode(old, draft)


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Report a failure of the file system as one to write `path`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        message = f"Cannot write {str(path)!r}: {error.strerror or error}."
        raise OutputError(without_secrets(message)) from None


@contextmanager
def replacing(path: FilePath, storage_options: StorageOptions = None) -> Iterator[Path]:
    """Give a local path to write, which takes the place of `path` once it is complete."""
    if is_url(location := as_location(path)):
        cloud = cloud_of(location, storage_options)
        with writing(location), TemporaryDirectory() as folder:
            yield (draft := Path(folder) / "draft")
            cloud.upload(draft, location)
    else:
        with _replacing_here(Path(location)) as draft:
            yield draft


def check_suffix(path: FilePath, suffixes: Collection[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        raise UsageError(
            f"The name of {without_secrets(path)!r} must end in {' or '.join(suffixes)}."
        )
    return suffix


def written(path: FilePath) -> Path | str:
    """What a verb returns for the file that it wrote. A Path cannot hold a URL."""
    return location if is_url(location := as_location(path)) else Path(location)


@contextmanager
def _replacing_here(path: Path) -> Iterator[Path]:
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{uuid4().hex[:8]}.partial")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if target.exists() else 0o666)
            yield draft
            sync(draft)
            inherit_mode(draft, target)
            draft.replace(target)
            sync_folder(target.parent)
        finally:
            draft.unlink(missing_ok=True)
