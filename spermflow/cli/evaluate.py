import json
from pathlib import Path

from spermflow.cli import AnalysisName, StorePath
from spermflow.console.terminal import warn


def evaluate(store: StorePath, /, *, labels: Path, analysis: AnalysisName = None) -> None:
    """Score a store's masks against labels. Prints JSON, in percent.

    Example: `spermflow evaluate results --labels val/parsing`

    Parameters
    ----------
    labels
        LabelMe files or parsing masks, in a folder per slide unless the store has only one.
    """
    from tasks.results.evaluate import evaluate
    from tasks.results.published import open_to_read

    scores, notes = evaluate(open_to_read(store, warn, analysis), labels)
    print(json.dumps(scores))
    for note in notes:
        warn(note)
