"""Child processes that never outlive the command, however it ends.

Each runs in its own process group, out of reach of the terminal's Ctrl-C, and holds one end of a
pipe. The system closes the other end when the command exits, even by `kill -9`.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue
from subprocess import PIPE
from typing import Any, TypeVar

import psutil

from tasks.errors import ServiceError
from tasks.processes.quick_start import start_quickly

Result = TypeVar("Result")

GRACE_S = 4


class ChildLostError(ServiceError):
    """It died before it answered."""


class Child:
    """A process that calls functions for us, one at a time. It starts at once."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        # It must find the code that we found, and no tasks.py of the user's in its place.
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=PIPE,
            stdout=PIPE,
            env={**os.environ, **path, **(environment or {})},
            **apart(),
        )

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Give what the function returns there, or raise what it raises."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            # Twice, so that the child's main thread does the imports that it needs.
            pickle.dump(pickle.dumps((function, arguments)), requests)
            requests.flush()
            has_returned, outcome = pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildLostError("A process of the run died, perhaps for lack of memory.") from None
        if not has_returned:
            raise outcome
        return outcome

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Interrupt what it does, and wait until it has ended."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()


def call_in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process."""
    with closing(Child()) as child:
        return child.call(function, *arguments)


def apart(sockets: Sequence[int] = ()) -> dict[str, Any]:
    """Give `Popen`'s options for a child that Ctrl-C does not reach, and that has these sockets."""
    if sys.platform == "win32":
        for handle in sockets:
            os.set_handle_inheritable(handle, True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(sockets)})
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP, "startupinfo": handles}
    return {"start_new_session": True, "pass_fds": sockets}


def end_with_parent(and_children: bool) -> SimpleQueue[bytes | None]:
    """End this process when the parent closes its pipe. Give what it sends, and then None."""
    # On Windows, a read that waits on the standard input itself would block imports.
    pipe, this = os.fdopen(os.dup(0), "rb"), psutil.Process()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: SimpleQueue[bytes | None] = SimpleQueue()

    def watch() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(pipe))
        requests.put(None)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for_each(end, [*(this.children(recursive=True) if and_children else ()), this])
            time.sleep(GRACE_S)

    threading.Thread(target=watch, daemon=True).start()
    return requests


def for_each(action: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            action(process)


def _answer_parent() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Its own children are servers, which it stops in order.
    requests = end_with_parent(and_children=False)
    while request := requests.get():
        pickle.dump(_outcome(request), answers)
        answers.flush()


def _outcome(request: bytes) -> tuple[bool, Any]:
    try:
        function, arguments = pickle.loads(request)
        return True, function(*arguments)
    except BaseException as error:
        return False, error


if __name__ == "__main__":
    start_quickly()
    try:
        _answer_parent()
    finally:
        # Prefect's exit hooks would wait for a server that has already been drained and stopped.
        os._exit(0)
