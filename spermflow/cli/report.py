from spermflow.cli import AnalysisName, StorePath
from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT


def report(store: StorePath, /, *, analysis: AnalysisName = None) -> int:
    """Write HTML pages of the slides and samples to `STORE/report/`. They open offline.

    Example: `spermflow report results`
    """
    from spermflow.report.report import write_report
    from tasks.results.published import open_to_read

    index, problems = write_report(open_to_read(store, warn, analysis))
    say(f"Report: {index}")
    for message in problems:
        warn(f"Not done: {message}")
    return DONE_EXCEPT if problems else DONE
