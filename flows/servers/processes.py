"""Child processes that never outlive the command, however it ends.

Each runs in its own process group, out of reach of the terminal's Ctrl-C, and holds one end of a
pipe. The system closes the other end when the command exits, even by `kill -9`.
"""

import fcntl
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any, TypeVar

from sperm_core.base.errors import InputError
from tasks.errors import ServiceError

Result = TypeVar("Result")

_START_S = 300
_GRACE_S = 4


@dataclass(frozen=True)
class Workspace:
    """A private folder that only one run uses at a time. It holds no names of slides or files."""

    folder: Path
    lock: int | None
    """None for one that is only looked at."""


def workspace_folder(number: int) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spermflow"
    return cache.absolute() / f"workspace-{number}"


@contextmanager
def workspace() -> Iterator[Workspace]:
    """Take a free one. Runs reuse them: making Prefect's database takes longer than a small run."""
    for number in itertools.count(1):
        with locked(workspace_folder(number)) as where:
            if where:
                yield where
                return


@contextmanager
def locked(folder: Path) -> Iterator[Workspace | None]:
    """Lock a workspace, or yield None if a run is using it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a local folder "
            "that you may write to."
        ) from error
    with lock:
        where = None
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            where = Workspace(folder, lock.fileno())
        yield where


class OwnedProcess:
    """Runs a command that ends when its standard input closes. It starts at once."""

    def __init__(
        self,
        command: Sequence[str | Path],
        folder: Path,
        log: Path,
        environment: Mapping[str, str],
        files: Sequence[int] = (),
    ) -> None:
        self._log = log
        self._popen = partial(
            subprocess.Popen,
            command,
            cwd=folder,
            env=environment,
            stdin=PIPE,
            pass_fds=files,
            start_new_session=True,
        )
        self._changing = threading.Lock()
        self._is_closed = False
        self._process = self._start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _start(self) -> "subprocess.Popen[Any]":
        with self._log.open("a") as log:
            return self._popen(stdout=log, stderr=log)

    def wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _START_S
        while not is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise ServiceError(f"{what} did not start. Its log is {self._log}.")
            time.sleep(0.1)

    def restart_if_it_dies(self, times: int, then: Callable[[], None]) -> None:
        def watch() -> None:
            for n_left in range(times, -1, -1):
                self._process.wait()
                with self._changing:
                    if self._is_closed:
                        return
                    if n_left:
                        self._process = self._start()
            then()

        threading.Thread(target=watch, daemon=True).start()

    def close(self, grace_s: float = _GRACE_S + 1) -> None:
        """Ask it to end, and kill its process group if that takes too long."""
        with self._changing:
            if self._is_closed:
                return
            self._is_closed = True
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        # A moment for the rest of the group to tidy up, then no more.
        with suppress(ProcessLookupError, PermissionError):
            for _ in range(10):
                os.killpg(self._process.pid, 0)
                time.sleep(0.05)
            self.kill()
        self._process.wait()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def start_module(
    module: str, where: Workspace, log_name: str, environment: Mapping[str, str], *files: int
) -> OwnedProcess:
    """Run a module whose first act is `end_with_parent`. Its arguments are these open files."""
    log = where.folder / f"{log_name}.log"
    log.write_text("")
    # -P and the other folder keep a user's own tasks.py or flows/ off the import path.
    command = [sys.executable, "-P", "-m", module, *map(str, files)]
    inherited = files if where.lock is None else (where.lock, *files)
    return OwnedProcess(command, where.folder, log, environment, inherited)


def end_with_parent() -> None:
    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def call_in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process, and give what it returns or raise what it raises."""
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            has_returned, outcome = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            raise ServiceError("A process of the run died, perhaps for lack of memory.") from None
        finally:
            child.stdin.close()
            child.wait()
    if not has_returned:
        raise outcome
    return outcome


def _answer_parent() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    function, arguments = pickle.load(sys.stdin.buffer)
    end_with_parent()
    outcome: tuple[bool, Any]
    try:
        outcome = True, function(*arguments)
    except BaseException as error:
        outcome = False, error
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError), answer:
        pickle.dump(outcome, answer)
    # Prefect's exit hooks would wait for a server that has already been drained and stopped.
    os._exit(0)


if __name__ == "__main__":
    _answer_parent()
