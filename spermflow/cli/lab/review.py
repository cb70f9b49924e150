from spermflow.cli import NoBrowser, Port, StorePath


def review(store: StorePath, /, *, port: Port = 0, no_browser: NoBrowser = False) -> None:
    """Check and overrule verdicts in a browser, or read sperm blind, until Ctrl-C.

    Example: `spermflow review results`
    """
    from spermflow.review.app import serve_review
    from tasks.store.store import open_store

    serve_review(open_store(store), port, open_browser=not no_browser)
