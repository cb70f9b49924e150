"""Runs a command until its own standard input closes, then ends all that the command started.

The system closes that pipe when its other end's owner exits, even by `kill -9`.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_GRACE_S = 8
_PR_SET_CHILD_SUBREAPER = 36


def tether(command: list[str]) -> None:
    # Prefect gives each flow run a session of its own. This way an orphan becomes our child.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def wait_for_owner() -> None:
        os.read(0, 1)
        is_over.set()

    def wait_for_child() -> None:
        with suppress(ChildProcessError):
            while os.wait()[0] != child.pid:
                pass
        is_over.set()

    for wait in (wait_for_owner, wait_for_child):
        threading.Thread(target=wait, daemon=True).start()
    is_over.wait()
    _signal_descendants(signal.SIGTERM, _GRACE_S)
    while _signal_descendants(signal.SIGKILL, 1):
        pass


def _signal_descendants(number: signal.Signals, wait_s: float) -> bool:
    """Signal them, and tell whether there were any."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    psutil.wait_procs(descendants, wait_s)
    return bool(descendants)


if __name__ == "__main__":
    tether(sys.argv[1:])
