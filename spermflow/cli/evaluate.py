import json
from pathlib import Path

from spermflow.console.terminal import warn


def evaluate(store: str, /, *, labels: Path) -> None:
    """Score a store's masks against labels. Prints JSON, in percent.

    Example: `spermflow evaluate results --labels val/parsing`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    labels
        LabelMe files or parsing masks, in a folder per slide unless the store has only one.
    """
    from tasks.results.evaluate import evaluate
    from tasks.store.store import open_store

    scores, notes = evaluate(open_store(store), labels)
    print(json.dumps(scores))
    for note in notes:
        warn(note)
