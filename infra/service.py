"""One server of the stack as a plain process, which never outlives whoever started it."""

import random
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from flows.servers.processes import OwnedProcess

HERE = Path(__file__).parent
LOOPBACK = "127.0.0.1"
_STOP_S = 60
# Below the ports that systems lend to outgoing connections, so that a restart finds its own free.
_PORTS = (20_000, 32_000)


@dataclass
class Service:
    name: str
    folder: Path
    """Its working folder. The log is beside it."""
    command: list[str]
    environment: dict[str, str] = field(repr=False)
    is_ready: Callable[[], bool]
    _process: OwnedProcess | None = None

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_running

    def launch(self) -> OwnedProcess:
        if self._process is None or not self.is_running:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self.log.touch(mode=0o600)
            command = [sys.executable, "-I", str(HERE / "tether.py"), *self.command]
            self._process = OwnedProcess(command, self.folder, self.log, self.environment)
        return self._process

    def start(self) -> None:
        """Launch it, and return once it answers."""
        self.launch().wait_until(self.is_ready, self.name)

    def stop(self) -> None:
        if self._process is not None:
            self._process.close(_STOP_S)

    def kill(self) -> None:
        """End it without warning, as a crash would."""
        if self._process is not None and self.is_running:
            self._process.kill()
        self.stop()


def free_ports(count: int) -> int:
    """Find the first of so many free ports in a row."""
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
