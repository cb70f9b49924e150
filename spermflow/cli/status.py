import json
from typing import Annotated

from cyclopts import Parameter


def status(
    store: str,
    /,
    *,
    run: str | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Show what a run published, what failed and why, and whether a retry helps.

    Example: `spermflow status results --json`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    run
        A run's id, which is also its name in Prefect. By default the last run.
    as_json
        Print the run's whole record, with its settings, versions and weights.
    """
    from spermflow.console.status import print_status
    from tasks.store.runs import add_unsaved, read_run
    from tasks.store.store import open_store

    opened = open_store(store)
    record = read_run(opened, run)
    add_unsaved(opened, record)
    if as_json:
        print(json.dumps(record.model_dump(), indent=2))
    else:
        print_status(opened, record, is_last=run is None)
