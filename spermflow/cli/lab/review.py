from spermflow.cli import NoBrowser, Port, StorePath
from spermflow.console.terminal import warn


def review(store: StorePath, /, *, port: Port = 0, no_browser: NoBrowser = False) -> None:
    """Check and overrule verdicts in a browser, or read sperm blind, until Ctrl-C.

    Example: `spermflow review results`
    """
    from spermflow.review.app import serve_review
    from tasks.verdicts.follow import open_up_to_date

    serve_review(open_up_to_date(store, warn), port, open_browser=not no_browser)
