from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT


def report(store: str, /) -> int:
    """Write HTML pages of the slides and samples to `STORE/report/`. They open offline.

    Example: `spermflow report results`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    """
    from spermflow.report.report import write_report
    from tasks.verdicts.follow import open_up_to_date

    index, problems = write_report(open_up_to_date(store, warn))
    say(f"Report: {index}")
    for message in problems:
        warn(f"Not done: {message}")
    return DONE_EXCEPT if problems else DONE
