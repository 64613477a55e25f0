"""An output folder whose files change all together or not at all.

No system call renames several files at once. So for a moment every output is a symbolic link
through one pointer, which a single rename turns from the old set to the new; then the links
become plain files again. A run that is killed leaves one whole set, and the next one tidies up.

Object storage has no links. There each file appears whole, and a manifest, written last, names the
set with its checksums.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from polars_poisson.core.errors import DataError, listing
from polars_poisson.io.storage import (
    Cloud,
    FilePath,
    StorageOptions,
    as_location,
    cloud_of,
    is_url,
    read_bytes,
)
from polars_poisson.io.writing import inherit_mode, replacing, sync, sync_folder, writing

STATE, RECORD, MANIFEST = ".polars-poisson", "outputs.json", "manifest.json"
_DIGEST_MARK = " sha256:"


class Owner(NamedTuple):
    """A command, or a job file by its path from the folder. A job that has only moved is known
    by the `digest` of its text."""

    name: str
    digest: str = ""

    def __str__(self) -> str:
        return f"{self.name}{_DIGEST_MARK}{self.digest}" if self.digest else self.name

    def wrote(self, record: str) -> bool:
        name, _, digest = record.partition(_DIGEST_MARK)
        return (
            name == self.name and bool(digest) == bool(self.digest)
        ) or digest == self.digest != ""

    def may_replace(self, record: str) -> bool:
        """Release 0.1 recorded only a job file's name. That does not justify deleting anything."""
        return self.wrote(record) or record == Path(self.name).name


def _owners(record: bytes, name: object) -> dict[str, str]:
    try:
        owners = dict(json.loads(record))
    except (ValueError, TypeError):
        raise DataError(f"{str(name)!r} is damaged. Delete it and the old outputs.") from None
    return {file: owner for file, owner in owners.items() if Path(file).name == file}


def _replaced(
    owner: Owner, owners: Mapping[str, str], taken: Collection[str], folder: object, adds: bool
) -> set[str]:
    """The files that this run replaces or removes. It must own those whose names it has `taken`."""
    if foreign := [name for name in taken if not owner.may_replace(owners.get(name, ""))]:
        raise DataError(
            f"{str(folder)!r} already holds {listing(foreign)}, which {owner.name!r} did not "
            "write. Nothing was changed. Move that away, or choose another folder."
        )
    return {*taken, *(name for name, writer in owners.items() if owner.wrote(writer) and not adds)}


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.state = path, path / STATE
        self.old, self.new, self.pointer, self.spare = (
            self.state / name for name in ("old", "new", "current", "spare")
        )
        self.record = self.state / RECORD

    def owners(self) -> dict[str, str]:
        """The command or job that wrote each file."""
        return _owners(self.record.read_bytes() if self.record.exists() else b"{}", self.record)

    def write_owners(self, owners: dict[str, str]) -> None:
        with replacing(self.record) as draft:
            draft.write_text(json.dumps(owners, indent=1))

    def _point(self, link: Path, target: str) -> None:
        self.spare.symlink_to(target, target_is_directory=link == self.pointer)
        self.spare.replace(link)

    def settle(self) -> None:
        """Turn links back into the files that they show, and clear away the rest."""
        self.spare.unlink(missing_ok=True)
        owners = self.owners()
        for name in owners:
            if (output := self.path / name).is_symlink() and output.readlink().parts[:1] == (
                STATE,
            ):
                if output.exists():
                    (self.pointer / name).replace(output)
                else:
                    output.unlink()
        if (
            present := {
                name: owner for name, owner in owners.items() if (self.path / name).exists()
            }
        ) != owners:
            self.write_owners(present)
        self.pointer.unlink(missing_ok=True)
        for leftover in (self.old, self.new):
            shutil.rmtree(leftover, ignore_errors=True)
        sync_folder(self.path)

    def publish(self, owner: Owner, adds: bool) -> None:
        owners, fresh = self.owners(), sorted(path.name for path in self.new.iterdir())
        taken = [name for name in fresh if os.path.lexists(self.path / name)]
        previous = _replaced(owner, owners, taken, self.path, adds)
        sync_folder(self.new)
        self.write_owners(owners | dict.fromkeys(fresh, str(owner)))
        try:
            self._switch(previous, fresh)
        except OSError:  # Links cannot be made, or replaced. Each file is still replaced whole.
            for name in fresh:
                (self.new / name).replace(self.path / name)
            for name in previous - set(fresh):
                (self.path / name).unlink()

    def _switch(self, previous: Collection[str], fresh: Collection[str]) -> None:
        self.old.mkdir()
        for name in previous:
            (self.old / name).hardlink_to(self.path / name)
        self._point(self.pointer, self.old.name)
        for name in {*previous, *fresh}:
            self._point(self.path / name, f"{STATE}/{self.pointer.name}/{name}")
        self._point(self.pointer, self.new.name)
        sync_folder(self.state)


def _upload(drafts: Path, url: str, cloud: Cloud, owner: Owner, adds: bool) -> None:
    def read(name: str) -> bytes:
        return (
            read_bytes(f"{url}/{name}", cloud.options) if cloud.is_file(f"{url}/{name}") else b"{}"
        )

    def write(name: str, content: object) -> None:
        with replacing(f"{url}/{name}", cloud.options) as draft:
            draft.write_text(json.dumps(content, indent=1))

    record, fresh = f"{STATE}/{RECORD}", sorted(path.name for path in drafts.iterdir())
    owners = _owners(read(record), f"{url}/{record}")
    taken = [name for name in fresh if cloud.is_file(f"{url}/{name}")]
    if not owners and cloud.is_file(f"{url}/{MANIFEST}"):
        taken.append(MANIFEST)
    stale = _replaced(owner, owners, taken, url, adds) - set(fresh)
    files = {
        name: own
        for name, own in json.loads(read(MANIFEST)).get("files", {}).items()
        if name not in stale
    }
    write(record, owners := owners | dict.fromkeys(fresh, str(owner)))
    for name in fresh:
        cloud.upload(drafts / name, f"{url}/{name}")
        with (drafts / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        files[name] = {"bytes": (drafts / name).stat().st_size, "sha256": digest}
    for name in stale:
        with suppress(FileNotFoundError):
            cloud.files.delete_file(cloud.key(f"{url}/{name}"))
    if stale:
        write(record, {name: own for name, own in owners.items() if name not in stale})
    write(MANIFEST, {"files": files})


@contextmanager
def publishing(
    path: FilePath, owner: Owner, storage_options: StorageOptions = None, *, adds: bool = False
) -> Iterator[Path]:
    """Give a folder to fill. On success its files replace those that `owner` last put in `path`.

    With `adds`, they join those.
    """
    if is_url(location := as_location(path)):
        cloud = cloud_of(location, storage_options)
        with writing(location), TemporaryDirectory() as drafts:
            yield Path(drafts)
            _upload(Path(drafts), location.rstrip("/"), cloud, owner, adds)
    else:
        with _publishing_here(Path(location), owner, adds) as draft:
            yield draft


@contextmanager
def _publishing_here(path: Path, owner: Owner, adds: bool) -> Iterator[Path]:
    from filelock import FileLock

    folder, existed = _Folder(path), path.exists()
    with writing(path):
        folder.state.mkdir(parents=True, exist_ok=True)
    try:
        with writing(path), FileLock(folder.state / "lock"):
            folder.settle()
            try:
                folder.new.mkdir()
                shared = folder.new.stat().st_mode
                folder.new.chmod(0o700)  # Until each draft has the mode of the file it replaces.
                yield folder.new
                for draft in folder.new.iterdir():
                    sync(draft)
                    inherit_mode(draft, path / draft.name)
                folder.new.chmod(shared)
                folder.publish(owner, adds)
            finally:
                folder.settle()
    finally:
        if not folder.record.exists():
            with suppress(OSError):
                (folder.state / "lock").unlink(missing_ok=True)
                folder.state.rmdir()
                if not existed:
                    path.rmdir()
