"""Where files lie: on this machine, or in object storage."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from polars_poisson.core.errors import DataError, UsageError
from polars_poisson.io.faults import remember_secrets, without_secrets

FilePath = str | PathLike[str]
StorageOptions = Mapping[str, str] | None

_CLOUDS = {"s3": "aws", "s3a": "aws", "gs": "google", "gcs": "google"}
_CLOUDS |= dict.fromkeys(("az", "azure", "abfs", "abfss"), "azure")


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[A-Za-z][\w+.-]+://", path))


def is_cloud(path: object) -> bool:
    return is_url(path) and urlsplit(str(path)).scheme.lower() in _CLOUDS


def as_location(path: FilePath) -> str:
    """A URL, or a local path with `~` filled in."""
    text = os.fspath(path)
    if text.startswith("file://"):
        return text.removeprefix("file://")
    if not is_url(text) and text.partition(":/")[0] in _CLOUDS:
        raise UsageError(f"A Path cannot hold the URL {without_secrets(text)!r}. Pass it as text.")
    return text if is_url(text) else str(Path(text).expanduser())


def is_hidden(name: str) -> bool:
    """Writers leave markers and unfinished parts under such names."""
    return name[0] in "._" and "=" not in name


class Local:
    """The files of this machine. Paths are text, as a Path for each of thousands is slow."""

    polars_options = None

    def is_file(self, path: str) -> bool:
        return Path(path).is_file()

    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def open(self, path: str) -> IO[bytes]:
        return Path(path).open("rb")

    def walk(self, folder: str) -> Iterator[str]:
        """All files below, links followed. A hidden folder is given in place of its files."""
        seen: dict[Path, str] = {}
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            if (first := seen.setdefault(Path(parent).resolve(), parent)) != parent:
                raise DataError(
                    f"{parent!r} and {first!r} are one folder, whose rows would count twice."
                )
            yield from (f"{parent}{os.sep}{name}" for name in (*names, *filter(is_hidden, folders)))
            folders[:] = [name for name in folders if not is_hidden(name)]


def _raise(error: OSError) -> None:
    raise error


@dataclass(frozen=True)
class Cloud:
    """One kind of object storage. `options` are named as for Polars, and add to the environment."""

    scheme: str
    bucket: str
    options: Mapping[str, str] = field(repr=False)

    def _setting(self, *names: str) -> str | None:
        prefix = _CLOUDS[self.scheme]
        given = {name.lower(): str(value) for name, value in self.options.items()}
        found = [given.get(own) for name in names for own in (f"{prefix}_{name}", name)]
        found += [os.environ.get(f"{prefix}_{name}".upper()) for name in names]
        return next(filter(None, found), None)

    @property
    def _endpoint(self) -> str | None:
        return self._setting("endpoint_url_s3", "endpoint_url", "endpoint", "storage_endpoint")

    @property
    def polars_options(self) -> dict[str, str]:
        is_plain = (self._endpoint or "").startswith("http://")
        return {**({"allow_http": "true"} if is_plain else {}), **self.options}

    @cached_property
    def files(self) -> Any:
        """The same storage for pyarrow, which lists, reads footers and writes."""
        import pyarrow.fs

        setting, cloud = self._setting, _CLOUDS[self.scheme]
        endpoint, anonymous = urlsplit(self._endpoint or ""), setting("skip_signature") == "true"
        if cloud == "azure":
            if not (account := setting("storage_account_name", "account_name")):
                raise UsageError("Azure needs AZURE_STORAGE_ACCOUNT_NAME, or that storage option.")
            return pyarrow.fs.AzureFileSystem(
                account,
                account_key=setting("storage_account_key", "account_key", "access_key"),
                sas_token=setting("storage_sas_token", "storage_sas_key", "sas_token", "sas_key"),
                blob_storage_authority=endpoint.netloc or None,
                blob_storage_scheme=endpoint.scheme or None,
            )
        address = {"endpoint_override": endpoint.netloc or None, "scheme": endpoint.scheme or None}
        if cloud == "google":
            if any("service_account" in name.lower() for name in self.options):
                raise UsageError("Name a service account's file in GOOGLE_APPLICATION_CREDENTIALS.")
            return pyarrow.fs.GcsFileSystem(anonymous=anonymous, **address)
        region = setting("region", "default_region")
        keys = {
            "access_key": setting("access_key_id"),
            "secret_key": setting("secret_access_key"),
            "session_token": setting("session_token"),
        }
        return pyarrow.fs.S3FileSystem(
            region=region
            or ("us-east-1" if endpoint.netloc else pyarrow.fs.resolve_s3_region(self.bucket)),
            **({"anonymous": True} if anonymous else keys),
            **address,
        )

    def key(self, url: str) -> str:
        """The bucket and the path in it."""
        path = url.partition("://")[2].partition("/")[2]
        return f"{self.bucket}/{path}".rstrip("/")

    def is_file(self, url: str) -> bool:
        return bool(self.files.get_file_info(self.key(url)).is_file)

    def is_folder(self, url: str) -> bool:
        return bool(self.files.get_file_info(self.key(url)).type.name == "Directory")

    def open(self, url: str) -> IO[bytes]:
        stream: IO[bytes] = self.files.open_input_file(self.key(url))
        return stream

    def walk(self, folder: str) -> Iterator[str]:
        import pyarrow.fs

        below = pyarrow.fs.FileSelector(self.key(folder), allow_not_found=True, recursive=True)
        for info in self.files.get_file_info(below):
            if info.is_file:
                yield folder + info.path.removeprefix(self.key(folder))

    def upload(self, draft: Path, url: str) -> None:
        """An object appears only once it is complete."""
        import pyarrow.fs

        local = pyarrow.fs.LocalFileSystem()
        pyarrow.fs.copy_files(
            str(draft.resolve()),
            self.key(url),
            source_filesystem=local,
            destination_filesystem=self.files,
        )


Storage = Local | Cloud


def cloud_of(url: str, options: StorageOptions) -> Cloud:
    remember_secrets(options or {})
    parts = urlsplit(url)
    if not is_cloud(url):
        raise UsageError(f"{without_secrets(url)!r} is not in s3://, gs:// or az:// storage.")
    if ":" in parts.netloc or "=" in parts.query:
        raise UsageError(
            "Give credentials in the environment or storage_options, and not in a URL."
        )
    bucket, _, host = parts.netloc.partition("@")
    account = {"account_name": host.partition(".")[0]} if host else {}
    return Cloud(parts.scheme.lower(), bucket, {**account, **(options or {})})


def storage_of(location: str, options: StorageOptions) -> Storage:
    return cloud_of(location, options) if is_url(location) else Local()


def read_bytes(path: FilePath, options: StorageOptions = None) -> bytes:
    with storage_of(location := as_location(path), options).open(location) as file:
        return file.read()
