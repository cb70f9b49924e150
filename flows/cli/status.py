import json
from typing import Annotated

from cyclopts import Parameter

from flows.terminal import counted, say


def status(
    store: str,
    /,
    *,
    run: str | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Show what a run computed, what it found cached, and what failed and why.

    Example: `spermflow status results --json`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    run
        A run's id. By default the last run.
    as_json
        Print the run's whole record, with its settings, versions and weights.
    """
    from flows.summary import print_problems, print_settings, print_stages
    from tasks.store.runs import read_run
    from tasks.store.store import open_store

    record = read_run(open_store(store), run)
    if as_json:
        print(json.dumps(record.model_dump(), indent=2))
        return
    size = f" at {record.um_per_px:g} µm/px" if record.um_per_px else ""
    say(f"Run {record.run_id}: {record.state}, after {record.duration_s:.0f} s")
    say(f"Input: {record.input}, {counted(record.n_slides, 'slide')}{size}")
    say(f"Analysis: {record.analysis_id}, engine {record.analysis.engine}")
    print_settings(record)
    print_stages(record)
    print_problems(record)
