import json
from pathlib import Path

from spermflow.console.terminal import warn


def evaluate(store: str, /, *, labels: Path, analysis: str | None = None) -> None:
    """Score a store's masks against labels. Prints JSON, in percent.

    Example: `spermflow evaluate results --labels val/parsing`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    labels
        LabelMe files or parsing masks, in a folder per slide unless the store has only one.
    analysis
        The name or id of an analysis. By default the current one.
    """
    from tasks.results.evaluate import evaluate
    from tasks.store.analyses import find_analysis
    from tasks.verdicts.follow import open_up_to_date

    scores, notes = evaluate(find_analysis(open_up_to_date(store, warn), analysis), labels)
    print(json.dumps(scores))
    for note in notes:
        warn(note)
