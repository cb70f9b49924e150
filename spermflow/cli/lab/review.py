from spermflow.cli import NoBrowser, Port, StorePath


def review(store: StorePath, /, *, port: Port = 0, no_browser: NoBrowser = False) -> None:
    """Open the lab's app in a browser, to see, judge and sign results, until Ctrl-C.

    Example: `spermflow review results`
    """
    from spermflow.review.app import serve_review
    from tasks.store.store import open_store

    serve_review(open_store(store), port, open_browser=not no_browser)
