"""Why a run leaves a slide alone."""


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
