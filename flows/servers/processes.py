"""The servers' processes, and the folders that they work in."""

import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

import psutil

from sperm_core.base.errors import InputError
from tasks.errors import ServiceError
from tasks.processes.child import GRACE_S, apart, end_with_parent, for_each
from tasks.storage.disk import cache_folder

_START_S = 300
_LOCK_VARIABLE = "SPERMFLOW_LOCK"


@dataclass(frozen=True)
class Workspace:
    """A private folder that only one run uses at a time. It holds no names of slides or files."""

    folder: Path
    is_ours: bool = True
    """False for one that is only looked at."""


def workspace_folder(number: int) -> Path:
    return cache_folder() / f"workspace-{number}"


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
    """Lock a workspace, or yield None if a run is using it, or a killed run's servers still are."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", blocking=False, thread_local=False))
            for of_server in folder.glob("*.lock"):
                with FileLock(of_server, blocking=False):
                    pass
            where = Workspace(folder)
        except Timeout:
            stack.close()
            where = None
        except OSError as error:
            raise InputError(
                f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to a local folder "
                "that you may write to."
            ) from error
        yield where


class OwnedProcess:
    """Runs a command that ends when its standard input closes. It starts at once."""

    def __init__(
        self,
        command: Sequence[str | Path],
        folder: Path,
        log: Path,
        environment: Mapping[str, str],
        sockets: Sequence[int] = (),
    ) -> None:
        self._log = log
        self._popen = partial(
            subprocess.Popen,
            command,
            cwd=folder,
            env=environment,
            stdin=PIPE,
            **apart(sockets),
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
            time.sleep(0.05)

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

    def close(self, grace_s: float = GRACE_S + 1) -> None:
        """Ask it to end, and kill it and all that it started if that takes too long."""
        with self._changing:
            if self._is_closed:
                return
            self._is_closed = True
        # Once it has ended, nothing leads to its children.
        children = self._children()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        # A moment for the others to tidy up, then no more.
        for _ in range(25):
            if not any(map(_is_alive, children)):
                break
            time.sleep(0.02)
        self.kill()
        for_each(psutil.Process.kill, children)
        self._process.wait()

    def kill(self) -> None:
        children = self._children()
        self._process.kill()
        for_each(psutil.Process.kill, children)

    def _children(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.is_running:
                return psutil.Process(self._process.pid).children(recursive=True)
        return []


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def start_module(
    module: str, where: Workspace, name: str, environment: Mapping[str, str], *sockets: int
) -> OwnedProcess:
    """Run a module that works inside `owned`. Its arguments are these sockets."""
    log = where.folder / f"{name}.log"
    log.write_bytes(b"")
    # -P and the other folder keep a user's own tasks.py or flows/ off the import path.
    command = [sys.executable, "-P", "-m", module, *map(str, sockets)]
    lock = {_LOCK_VARIABLE: f"{name}.lock" if where.is_ours else ""}
    return OwnedProcess(command, where.folder, log, {**environment, **lock}, sockets)


@contextmanager
def owned() -> Iterator[None]:
    """End this process and its children with the parent. Until then, keep the workspace busy."""
    from filelock import FileLock

    end_with_parent(and_children=True)
    with ExitStack() as stack:
        if lock := os.environ[_LOCK_VARIABLE]:
            stack.enter_context(FileLock(lock))
        yield
