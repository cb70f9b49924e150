from typing import Annotated

from cyclopts import Parameter, validators

from spermflow.console.terminal import warn


def review(
    store: str,
    /,
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 0,
    no_browser: bool = False,
) -> None:
    """Check and overrule verdicts in a browser, or read sperm blind, until Ctrl-C.

    Example: `spermflow review results`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    port
        On 127.0.0.1. 0 takes any that is free.
    no_browser
        Only print the address.
    """
    from spermflow.review.app import serve_review
    from tasks.verdicts.follow import open_up_to_date

    serve_review(open_up_to_date(store, warn), port, open_browser=not no_browser)
