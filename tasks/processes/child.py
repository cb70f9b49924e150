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
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from subprocess import PIPE
from typing import Any, TypeVar

import psutil

from tasks.errors import ServiceError
from tasks.processes.quick_start import start_quickly

Result = TypeVar("Result")

GRACE_S = 4
_between_calls = threading.Lock()


def call_in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process. Give what it returns, or raise what it raises."""
    # It must find the code that we found, and no tasks.py of the user's in its place.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, **apart())
    assert child.stdin and child.stdout
    try:
        pickle.dump(pickle.dumps((function, arguments)), child.stdin)
        child.stdin.flush()
        has_returned, outcome = pickle.load(child.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        raise ServiceError("A process of the run died, perhaps for lack of memory.") from None
    finally:
        # That interrupts it, if it is still at work.
        child.communicate()
    if not has_returned:
        raise outcome
    return outcome


def follow_parent(pipe: Connection) -> None:
    """Set up a process of a pool. It leaves Ctrl-C to its parent, and ends when the pipe does."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        # Ending halfway through an answer would leave the pool waiting for the rest.
        _between_calls.acquire(timeout=GRACE_S)
        os._exit(0)

    _between_calls.acquire()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    start_quickly()


def call_in_pool(function: Callable[[Any], Result], item: Any) -> Result:
    """Do a call in a process that follows its parent. It may be cut short."""
    _between_calls.release()
    try:
        return function(item)
    finally:
        _between_calls.acquire()


def apart(sockets: Sequence[int] = ()) -> dict[str, Any]:
    """Give `Popen`'s options for a child that Ctrl-C does not reach, and that has these sockets."""
    if sys.platform == "win32":
        for handle in sockets:
            os.set_handle_inheritable(handle, True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(sockets)})
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP, "startupinfo": handles}
    return {"start_new_session": True, "pass_fds": sockets}


def end_with_parent(and_children: bool) -> None:
    """End this process when the parent closes its standard input."""
    # On Windows, a read that waits on the standard input itself would block imports.
    pipe, this = os.dup(0), psutil.Process()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for_each(end, [*(this.children(recursive=True) if and_children else ()), this])
            time.sleep(GRACE_S)

    threading.Thread(target=watch, daemon=True).start()


def for_each(action: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            action(process)


def _answer_parent() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Pickled twice, so that the parent is watched while the imports that it needs go on.
    request = pickle.load(sys.stdin.buffer)
    # Its own children are servers, which it stops in order.
    end_with_parent(and_children=False)
    try:
        function, arguments = pickle.loads(request)
        outcome = True, function(*arguments)
    except BaseException as error:
        outcome = False, error
    pickle.dump(outcome, answers)
    answers.flush()


if __name__ == "__main__":
    start_quickly()
    try:
        _answer_parent()
    finally:
        # Prefect's exit hooks would wait for a server that has already been drained and stopped.
        os._exit(0)
