"""Opening a store, and reading and writing its objects."""

import hashlib
import hmac
import json
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore
from pydantic import BaseModel

from sperm_core.errors import InputError

FORMAT_VERSION = 1
MARKER = "spermflow-store.json"
STORAGE_ERRORS = (OSError, BaseError)

Record = TypeVar("Record", bound=BaseModel)


def digest_of(*values: Any) -> str:
    """128 bits that stand for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Store:
    """Every write is atomic: an object is there whole, or not at all."""

    root: Path = field(repr=False)
    secret: str = field(repr=False)

    @cached_property
    def objects(self) -> LocalStore:
        return LocalStore(self.root, automatic_cleanup=False)

    def key(self, name: str) -> str:
        """What stands for a name outside the store, where it might identify a patient."""
        return hmac.new(self.secret.encode(), os.fsencode(name), "sha256").hexdigest()[:20]

    def read(self, path: str) -> bytes:
        return bytes(self.objects.get(path).bytes())

    def write(self, path: str, data: bytes) -> None:
        self.objects.put(path, data, use_multipart=False)

    def create(self, path: str, data: bytes) -> bool:
        """Write only if nothing is there. Of several writers, one is told True."""
        try:
            self.objects.put(path, data, mode="create")
        except AlreadyExistsError:
            return False
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.objects.delete(path)

    def size(self, path: str) -> int | None:
        try:
            return self.objects.head(path)["size"]
        except FileNotFoundError:
            return None

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every object below a folder, by path."""
        return {one["path"]: one["size"] for batch in self.objects.list(folder) for one in batch}

    def load(self, path: str, kind: type[Record]) -> Record | None:
        try:
            return kind.model_validate(json.loads(self.read(path)))
        except FileNotFoundError:
            return None
        except ValueError as error:
            is_vital = path == MARKER or path.startswith("labels/")
            remedy = "Restore it from a backup" if is_vital else "Delete it, and run again"
            raise DamagedRecordError(f"{self.root / path} is damaged. {remedy}.") from error

    def save(self, path: str, record: BaseModel) -> None:
        self.write(path, encode(record))


class DamagedRecordError(InputError):
    """One of the store's own JSON files cannot be understood."""


def encode(record: BaseModel) -> bytes:
    # Unlike pydantic's own encoder, this takes file names that are not valid UTF-8.
    return json.dumps(record.model_dump(), indent=1).encode()


class _Marker(BaseModel):
    format_version: int
    secret: str = ""


def find_store(location: Path) -> Store | None:
    """The store at this place, or None if there is none."""
    if location.parts and location.parts[0].endswith(":"):
        raise InputError("A store must be a local or mounted folder. URLs are not supported.")
    try:
        if not (location / MARKER).exists():
            return None
        marker = Store(location.resolve(), "").load(MARKER, _Marker)
    except STORAGE_ERRORS as error:
        raise InputError(f"Cannot read the store {location}: {cause(error)}.") from error
    assert marker is not None
    if marker.format_version > FORMAT_VERSION:
        raise InputError(
            f"The store {location} has format version {marker.format_version}, and this spermflow "
            f"reads up to {FORMAT_VERSION}. Upgrade spermflow."
        )
    return Store(location.resolve(), marker.secret)


def open_store(location: Path) -> Store:
    if store := find_store(location):
        return store
    raise InputError(f"{location} is not a store. Give the folder that --out named in a run.")


def create_store(location: Path) -> Store:
    try:
        location.mkdir(parents=True, exist_ok=True)
        names = [entry.name for entry in location.iterdir()]
        others = [name for name in names if not name.startswith((".", MARKER, "lost+found"))]
        if others and MARKER not in names:
            raise InputError(
                f"{location} is not a store, and holds other files. Give --out a new or empty "
                "folder."
            )
        marker = _Marker(format_version=FORMAT_VERSION, secret=secrets.token_hex(32))
        Store(location.resolve(), "").create(MARKER, encode(marker))
    except STORAGE_ERRORS as error:
        raise unwritable(location, error) from error
    return open_store(location)


def unwritable(location: Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot write the store {location}: {cause(error)}. Give --out a folder that you may "
        "write to, on a disk with room."
    )


def cause(error: BaseException) -> str:
    """One line, without the debugging detail that the storage library adds."""
    if isinstance(error, FileExistsError):
        return "it is a file"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.splitlines()[0].rstrip(".")
