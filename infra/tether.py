"""Runs a command until its own standard input closes, then ends all that the command started.

The system closes that pipe when its other end's owner exits, even by `kill -9`.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_S = 10


def tether(command: list[str]) -> None:
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def wait_for_owner() -> None:
        os.read(0, 1)
        is_over.set()

    threading.Thread(target=wait_for_owner, daemon=True).start()
    while child.poll() is None and not is_over.wait(0.2):
        pass
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_S)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    tether(sys.argv[1:])
