"""Child processes that never outlive the command, however it ends.

Each runs in its own process group, out of reach of the terminal's Ctrl-C, and holds one end of a
pipe. The system closes the other end when the command exits, even by `kill -9`.
"""

import fcntl
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sperm_core.errors import InputError

_START_S = 300
_GRACE_S = 4


class ServiceError(RuntimeError):
    """The server or the cluster did not start, or cannot be reached."""


@dataclass(frozen=True)
class Workspace:
    """A private folder that only one run uses at a time. It holds no names of slides or files."""

    folder: Path
    lock: int


@contextmanager
def workspace() -> Iterator[Workspace]:
    """Reused by later runs, since making Prefect's database takes longer than a small run."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spermflow"
    for number in itertools.count(1):
        folder = cache.absolute() / f"workspace-{number}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (folder / "lock").open("w")
        except OSError as error:
            raise InputError(
                f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a local folder "
                "that you may write to."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield Workspace(folder, lock.fileno())
            return


class OwnedProcess:
    """Runs a module whose first act is `end_with_parent`."""

    def __init__(
        self, module: str, where: Workspace, environment: Mapping[str, str], *files: int
    ) -> None:
        self._log = where.folder / f"{module.rpartition('.')[2]}.log"
        with self._log.open("w") as log:
            # -P and the other folder keep a user's own tasks.py or flows/ off the import path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, files)],
                cwd=where.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=(where.lock, *files),
                start_new_session=True,
            )

    def wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _START_S
        while not is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise ServiceError(f"{what} did not start. Its log is {self._log}.")
            time.sleep(0.1)

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S + 1)
        # A moment for the rest of the group to tidy up, then no more.
        with suppress(ProcessLookupError, PermissionError):
            for _ in range(10):
                os.killpg(self._process.pid, 0)
                time.sleep(0.05)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def end_with_parent() -> None:
    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
