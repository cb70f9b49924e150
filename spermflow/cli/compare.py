import json

from spermflow.cli import Json, StorePath
from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT


def compare(store: StorePath, a: str, b: str, /, *, as_json: Json = False) -> int:
    """Show what changed from one analysis to another, and write a page with the details.

    Example: `spermflow compare results current strict`

    Parameters
    ----------
    a
        The name or id of the analysis to start from. `current` is the one in `tables/`.
    b
        That of the other. Each difference is B less A.
    as_json
        Print every figure, slide and changed verdict.
    """
    from spermflow.console.comparison import print_comparison
    from spermflow.report.comparison import write_comparison
    from tasks.results.compare import compare
    from tasks.results.published import open_to_read
    from tasks.storage.locations import STORAGE_ERRORS, cause
    from tasks.store.analyses import find_analysis

    opened = open_to_read(store, warn)
    comparison = compare(find_analysis(opened, a), find_analysis(opened, b))
    page = None
    try:
        page = write_comparison(opened, comparison)
    except STORAGE_ERRORS as error:
        warn(f"Cannot write the page into the store: {cause(error)}.")
    if as_json:
        print(json.dumps(comparison.as_json() | {"page": page and str(page)}, indent=2))
    else:
        print_comparison(comparison)
        if page:
            say(f"Page: {page}")
    for message in comparison.not_compared:
        warn(f"Not compared: {message}")
    return DONE_EXCEPT if comparison.not_compared else DONE
