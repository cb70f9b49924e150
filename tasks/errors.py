"""Why a slide or a run was not finished, and the exit status that tells a script."""

DONE = 0
ABORTED = 1
"""Worth running again."""
REFUSED = 2
"""Before any work."""
DONE_EXCEPT = 3
"""For the fields or slides that it listed."""


class HeldBackError(Exception):
    """Publishing this slide might overwrite a result that the user wants. The text has names."""

    def __init__(self, message: str, retry_helps: bool = False) -> None:
        super().__init__(message)
        self.retry_helps = retry_helps


class RemovedError(HeldBackError):
    """`prune --slide` removed it. That is no failure, and its name must not be recorded again."""

    def __init__(self, slide_key: str) -> None:
        super().__init__("It was removed from the store.")
        self.slide_key = slide_key


class TransientError(Exception):
    """Some fields failed in a way that may not recur."""


class ServiceError(RuntimeError):
    """The server or the cluster did not start, or cannot be reached."""


class StoppedError(Exception):
    """The run is ending."""
