"""One server of the stack as a plain process, which never outlives whoever started it."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
LOOPBACK = "127.0.0.1"
_START_S = 300
# Below the ports that systems lend to outgoing connections, so that a restart finds its own free.
_PORTS = (20_000, 32_000)


class StackError(RuntimeError):
    """Its message is written for the user."""


@dataclass
class Service:
    name: str
    folder: Path
    """Its working folder. The log is beside it."""
    command: list[str]
    environment: dict[str, str] = field(repr=False)
    is_ready: Callable[[], bool]
    _process: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def process_group(self) -> int:
        assert self._process is not None
        return self._process.pid

    def launch(self) -> None:
        if self.is_running:
            return
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.log.touch(mode=0o600)
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", HERE / "tether.py", *self.command],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start(self) -> None:
        """Returns once it answers."""
        self.launch()
        deadline = time.monotonic() + _START_S
        while not self.is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise StackError(f"{self.name} did not start. Its log is {self.log}.")
            time.sleep(0.2)

    def stop(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
            self._process.wait()

    def kill(self) -> None:
        """Without warning, as a crash would."""
        if self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self.process_group, signal.SIGKILL)
        self.stop()


def free_ports(count: int) -> int:
    """The first of so many free ports in a row."""
    while True:
        first = random.SystemRandom().randrange(*_PORTS)
        with suppress(OSError), ExitStack() as taken:
            for port in range(first, first + count):
                taken.enter_context(socket.create_server((LOOPBACK, port)))
            return first


def make_secrets(folder: Path) -> dict[str, str]:
    """Made on the first call, and the same ever after."""
    subprocess.run([HERE / "make-secrets.sh", folder], check=True, stdout=subprocess.DEVNULL)
    lines = (folder / "stack.env").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines) | {"TLS_FOLDER": str(folder)}
