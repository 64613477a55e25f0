"""An output folder whose files change all together or not at all.

No system call renames several files at once. So for a moment every output is a symbolic link
through one pointer, which a single rename turns from the old set to the new; then the links
become plain files again. A run that is killed leaves one whole set, and the next one tidies up.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from polars_poisson.core.errors import DataError, listing
from polars_poisson.core.writing import inherit_mode, replacing, sync, sync_folder, writing

STATE = ".polars-poisson"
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


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.state = path, path / STATE
        self.old, self.new, self.pointer, self.spare = (
            self.state / name for name in ("old", "new", "current", "spare")
        )
        self.record = self.state / "outputs.json"

    def owners(self) -> dict[str, str]:
        """The command or job that wrote each file."""
        try:
            owners = dict(json.loads(self.record.read_bytes())) if self.record.exists() else {}
        except (ValueError, TypeError):
            raise DataError(
                f"{str(self.record)!r} is damaged. Delete it and the old outputs."
            ) from None
        return {name: owner for name, owner in owners.items() if Path(name).name == name}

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

    def publish(self, owner: Owner) -> None:
        owners, fresh = self.owners(), sorted(path.name for path in self.new.iterdir())
        taken = [name for name in fresh if os.path.lexists(self.path / name)]
        if foreign := [name for name in taken if not owner.may_replace(owners.get(name, ""))]:
            raise DataError(
                f"{str(self.path)!r} already holds {listing(foreign)}, which {owner.name!r} did "
                "not write. Nothing was changed. Move that away, or choose another folder."
            )
        previous = {*taken, *(name for name, writer in owners.items() if owner.wrote(writer))}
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


@contextmanager
def publishing(path: Path, owner: Owner) -> Iterator[Path]:
    """Give a folder to fill. On success its files replace those that `owner` last put in `path`."""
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
                folder.publish(owner)
            finally:
                folder.settle()
    finally:
        if not folder.record.exists():
            with suppress(OSError):
                (folder.state / "lock").unlink(missing_ok=True)
                folder.state.rmdir()
                if not existed:
                    path.rmdir()
