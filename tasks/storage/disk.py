"""Writing files whole on any file system, and so that they outlast a power cut."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WAITS_FOR_READERS_S = (0.01, 0.05, 0.2, 0.5, 1, 2, 2, 4)
_ABANDONED_S = 30
"""A claim is held for two calls to the file system. One that is this old was a killed run's."""


def cache_folder() -> Path:
    """Give the folder for what speeds up this user's runs. It holds no names of slides or files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "spermflow"


def write_file(file: Path, data: bytes, sync: bool, staging: Path | None = None) -> None:
    """Replace a file at once. It is prepared beside itself, or in the folder `staging`."""
    _make_folder(file.parent, sync)
    with _prepared(staging or file.parent, data, sync) as prepared:
        replace_file(prepared, file)
    if sync:
        _sync_folder(file.parent)


def replace_file(prepared: Path, file: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, so wait for them."""
    for wait_s in _WAITS_FOR_READERS_S:
        with suppress(PermissionError):
            prepared.replace(file)
            return
        time.sleep(wait_s)
    prepared.replace(file)


def create_file(file: Path, data: bytes, sync: bool) -> bool:
    """Write only if nothing is there. Of several writers, one is told True."""
    _make_folder(file.parent, sync)
    with _prepared(file.parent, data, sync) as prepared:
        try:
            os.link(prepared, file)
        except FileExistsError:
            return False
        except OSError:
            # exFAT, FAT and many network shares have no hard links.
            with _claimed(file):
                if file.exists():
                    return False
                replace_file(prepared, file)
    if sync:
        _sync_folder(file.parent)
    return True


@contextmanager
def _prepared(folder: Path, data: bytes, sync: bool) -> Iterator[Path]:
    """Write under a name that ends in # and digits. Listings omit it, and `prune` deletes it."""
    _make_folder(folder, sync=False)
    prepared = folder / f".new#{secrets.randbits(60)}"
    try:
        with prepared.open("xb") as opened:
            opened.write(data)
            if sync:
                opened.flush()
                os.fsync(opened.fileno())
        yield prepared
    finally:
        prepared.unlink(missing_ok=True)


@contextmanager
def _claimed(file: Path) -> Iterator[None]:
    claim, waiting_since = file.with_name(f".{file.name}#0"), time.monotonic()
    while True:
        with suppress(FileExistsError):
            claim.touch(exist_ok=False)
            break
        # By our own clock, since a share's may be wrong.
        if time.monotonic() - waiting_since > _ABANDONED_S:
            break
        time.sleep(0.02)
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


def _make_folder(folder: Path, sync: bool) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, sync)
        folder.mkdir(exist_ok=True)
        if sync:
            _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    # Windows cannot open a folder, and some shares refuse to sync one.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
