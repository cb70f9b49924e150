import json

from spermflow.cli import Json, StorePath


def status(
    store: StorePath,
    /,
    *,
    run: str | None = None,
    analysis: str | None = None,
    as_json: Json = False,
) -> None:
    """Show what needs attention, and then how far the last run is or what it published.

    Example: `spermflow status results --json`

    Parameters
    ----------
    run
        A run's id, which is also its name in Prefect. By default the last run.
    analysis
        Show this analysis's last run and problems. By default the problems are the current one's.
    as_json
        Print the run's whole record. `open_problems` has the rows of the table `problems`.
    """
    from spermflow.console.status import print_problems, print_status, print_unfinished
    from tasks.publishing.problems import read_problems
    from tasks.store.analyses import open_analysis
    from tasks.store.runs import add_unsaved, last_run_id, read_run

    opened = open_analysis(store, analysis)
    record = read_run(opened, last_run_id(opened) if analysis and not run else run)
    add_unsaved(opened, record)
    if as_json:
        print(
            json.dumps(
                record.model_dump(exclude={"about"}) | {"open_problems": read_problems(opened)},
                indent=2,
            )
        )
    elif run:
        print_status(opened, record, is_last=False)
        print_problems(opened, read_problems(opened), record)
    else:
        print_unfinished(opened)
        print_problems(opened, read_problems(opened), record)
        print_status(opened, record, is_last=True)
