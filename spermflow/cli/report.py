from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT


def report(store: str, /, *, analysis: str | None = None) -> int:
    """Write HTML pages of the slides and samples to `STORE/report/`. They open offline.

    Example: `spermflow report results`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    analysis
        The name or id of an analysis. By default the current one.
    """
    from spermflow.report.report import write_report
    from tasks.store.analyses import find_analysis
    from tasks.verdicts.follow import open_up_to_date

    index, problems = write_report(find_analysis(open_up_to_date(store, warn), analysis))
    say(f"Report: {index}")
    for message in problems:
        warn(f"Not done: {message}")
    return DONE_EXCEPT if problems else DONE
