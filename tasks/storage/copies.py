"""Copies of files on S3, for readers that take only a path. None outlives the processes using it.

Each process has a folder of its own. It takes hard links from the others' folders, so a machine
downloads and stores a file once, and the space is free when the last link is gone.
"""

import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tasks.storage.digests import digest_of
from tasks.storage.disk import cache_folder
from tasks.storage.locations import S3Path

MOST_COPIES = 4
IDLE_S = 600.0
"""A process that lives on, such as the review app, drops a copy that it has not used so long."""
_BYTES_PER_REQUEST = 1 << 24
_LOCK = "lock"
# Its input ends when we do, even by `kill -9`. It forks, since a run kills its workers' children.
_DELETE_AFTER_US = """
import os, shutil, sys
if not (hasattr(os, "fork") and os.fork()):
    sys.stdin.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@dataclass
class _Use:
    n_readers: int = 0
    ended_at: float = 0


class _Copies:
    def __init__(self, root: Path) -> None:
        self._folder = root / secrets.token_hex(8)
        self._uses: dict[Path, _Use] = {}
        self._changing = threading.Lock()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(root / _LOCK):
            _delete_abandoned(root)
            self._folder.mkdir()
            self._alive = FileLock(self._folder / _LOCK, thread_local=False)
            self._alive.acquire()
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _DELETE_AFTER_US, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if hasattr(os, "fork"):
            self._janitor.wait()
        threading.Thread(target=self._drop_when_idle, daemon=True).start()

    @contextmanager
    def of(self, files: Mapping[str, S3Path | None]) -> Iterator[Path]:
        versions = [(name, file and (str(file), file.etag)) for name, file in files.items()]
        copy = self._folder / digest_of(versions)
        with self._changing:
            use = self._uses.setdefault(copy, _Use())
            use.n_readers += 1
        try:
            if not copy.exists():
                self._drop_unused()
                # A few locks serve all scans, since their files stay.
                with FileLock(self._folder.parent / f"{_LOCK}-{copy.name[0]}"):
                    if not copy.exists():
                        _fetch(files, copy)
            yield copy
        finally:
            with self._changing:
                use.n_readers, use.ended_at = use.n_readers - 1, time.monotonic()

    def _drop_unused(self) -> None:
        with self._changing:
            for copy, use in sorted(self._uses.items(), key=lambda item: item[1].ended_at):
                is_idle = time.monotonic() - use.ended_at > IDLE_S
                if not use.n_readers and (is_idle or len(self._uses) > MOST_COPIES):
                    del self._uses[copy]
                    # Renamed first, so that no other process takes links from half of it.
                    with suppress(OSError):
                        shutil.rmtree(copy.rename(copy.with_name(secrets.token_hex(8))))

    def _drop_when_idle(self) -> None:
        while True:
            time.sleep(IDLE_S / 10)
            self._drop_unused()


_by_root: dict[Path, _Copies] = {}
_starting = threading.Lock()


@contextmanager
def copied(files: Mapping[str, S3Path | None]) -> Iterator[Path]:
    """Give a folder that has these files under these names. None stands for an empty file."""
    root = cache_folder() / "scans"
    with _starting:
        if root not in _by_root:
            _by_root[root] = _Copies(root)
    with _by_root[root].of(files) as folder:
        yield folder


def _fetch(files: Mapping[str, S3Path | None], copy: Path) -> None:
    unfinished = copy.with_suffix(".part")
    others = list(copy.parent.parent.glob(f"*/{copy.name}"))
    try:
        for name, file in files.items():
            (target := unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            for other in others:
                with suppress(OSError):
                    os.link(other / name, target)
            if file is None:
                target.touch()
            elif not target.exists():
                with file.open("rb") as source, target.open("wb") as written:
                    shutil.copyfileobj(source, written, _BYTES_PER_REQUEST)
        unfinished.rename(copy)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _delete_abandoned(root: Path) -> None:
    """Delete what a power cut left, or a container that was stopped with all its processes."""
    for lock in root.glob(f"*/{_LOCK}"):
        with suppress(Timeout, OSError):
            with FileLock(lock, blocking=False):
                pass
            shutil.rmtree(lock.parent)
