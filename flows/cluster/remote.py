"""What runs on a worker. The scheduler imports this too, so it imports little."""

import faulthandler
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tasks.storage.digests import folder_digest

_CODE = ("sperm_core/**/*.py", "sperm_core/**/weights/*", "tasks/**/*.py", "flows/cluster/*.py")
_STDERR = 2

# Taken on import: an upgrade changes the files, but not what a running worker has loaded.
_DIGEST = folder_digest(Path(__file__).parents[2], *_CODE)
_INSTALLATION = f"spermflow {version('spermflow')} (code {_DIGEST[:12]})"
_deadlines: list[float] = []
_deadlines_lock = threading.Lock()


def installation() -> str:
    return _INSTALLATION


@dataclass(frozen=True, repr=False)
class Sealed:
    """A call that Dask cannot look into. It would log arguments, and pickles that fail to load."""

    pickled: bytes
    timeout_s: float


def seal(function: Callable[[Any], Any], item: Any, timeout_s: float) -> Sealed:
    return Sealed(pickle.dumps((function, item)), timeout_s)


def run_sealed(call: Sealed) -> Any:
    from tasks.stages.mapper import attempt

    with _exit_after(call.timeout_s):
        return attempt(_open_and_run, call)


def _open_and_run(call: Sealed) -> Any:
    function, item = pickle.loads(call.pickled)
    return function(item)


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """End the process, since a thread cannot be stopped. Its nanny starts another.

    faulthandler's timer fires even if the hang holds the GIL, and logs where each thread was.
    """
    deadline = time.monotonic() + seconds
    with _deadlines_lock:
        _deadlines.append(deadline)
        _set_timer()
    try:
        yield
    finally:
        with _deadlines_lock:
            _deadlines.remove(deadline)
            _set_timer()


def _set_timer() -> None:
    """Set the process's one timer, however many calls its threads run."""
    if _deadlines:
        seconds = max(min(_deadlines) - time.monotonic(), 0.001)
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
    else:
        faulthandler.cancel_dump_traceback_later()
