"""One run in full, with the names behind the keys that Prefect and Dask show."""

from sperm_core.base.errors import InputError
from sperm_core.base.wording import counted
from spermflow.console.summary import plain_table, print_notes, print_settings
from spermflow.console.terminal import results, say
from tasks.storage.parquet import Row
from tasks.store.analyses import CURRENT
from tasks.store.deliveries import all_deliveries, describe_delivery
from tasks.store.runs import Problem, RunRecord, read_run
from tasks.store.store import Store

_MOST_PUBLISHED_OF_LAST_RUN = 20


def print_status(store: Store, record: RunRecord, is_last: bool) -> None:
    size = f" at {record.um_per_px:g} µm/px" if record.um_per_px else ""
    source = f" (source {record.source})" if record.source else ""
    say(f"Run {record.run_id}: {record.state}, after {record.duration_s:.0f} s")
    if record.progress and record.state == "running":
        say(f"Done so far: {record.progress}")
    say(f"Input: {record.input}{source}, {counted(record.n_slides, 'slide')}{size}")
    say(f"Last delivery: {describe_delivery(record.last_delivery)}")
    if record.analysis:
        name = "" if record.analysis_name == CURRENT else f" ({record.analysis_name})"
        say(f"Analysis: {record.analysis_id}{name}, engine {record.analysis.engine}")
        print_settings(record)
    for is_new, title in ((True, "New failures:"), (False, "Failures that earlier runs reported:")):
        if problems := [problem for problem in record.problems if problem.is_new == is_new]:
            say("\n".join([title, *map(_describe, problems)]))
    print_notes(record, say)
    if record.state == "aborted":
        say("The run did not finish. The same command does what is left.")
    _print_published(store, record, _MOST_PUBLISHED_OF_LAST_RUN if is_last else None)
    if record.analysis:
        _print_stages(record)
    if is_last and (deliveries := all_deliveries(store)):
        say("Sources:")
        for delivery in deliveries:
            delivered = describe_delivery(delivery.last_delivery)
            say(f"  {delivery.source}: last delivery {delivered}, last run {delivery.last_run_id}")
    if is_last:
        say("`spermflow health` also looks for drift, silent sources and old analyses.")


def print_unfinished(store: Store) -> None:
    """Tell of each source whose last run did not finish. A later source's clean run hides none."""
    for delivery in all_deliveries(store):
        try:
            run = read_run(store, delivery.last_run_id)
        except InputError:
            continue  # Its record was deleted.
        if run.state == "running":
            say(f"Source {delivery.source} is being analysed: {run.progress or 'starting'}.")
        elif run.state != "finished":
            say(f"Source {delivery.source} needs attention: run {run.run_id} was {run.state}.")
            say("".join(f"  {note}" for note in run.notes[-1:]) or "  It died.")


def print_problems(store: Store, problems: list[Row], shown: RunRecord) -> None:
    """Count the table `problems`, and list those that the run that is shown does not."""
    its_own = {(problem.slide_id, problem.field_id) for problem in shown.problems}
    others = [row for row in problems if (row["slide_id"], row["field_id"]) not in its_own]
    where = f"the analysis {store.analysis}" if store.analysis else "the store"
    lines = [f"Open in {where}: {counted(len(problems), 'problem')}."]
    lines += ["From other runs:"] if others else []
    for row in others:
        field = f", field {row['field_id']}" if row["field_id"] else ""
        lines += [f"  {row['slide_id']}{field}, since {row['since'][:10]}"]
        lines += [f"    {row['cause']} {row['remedy']}"]
    say("\n".join(lines))


def _print_stages(record: RunRecord) -> None:
    table = plain_table("stage", "computed", "cached", "failed")
    for stage, counts in record.stages.items():
        table.add_row(stage, *map(str, counts.values()))
    results.print(table)


def _print_published(store: Store, record: RunRecord, most: int | None) -> None:
    shown = record.published[:most]
    lines = [f"Published {counted(len(record.published), 'slide')}{':' if shown else '.'}"]
    lines += [f"  {store.key(slide_id)}  {slide_id}" for slide_id in shown]
    if len(shown) < len(record.published):
        lines.append(f"  and more: --run {record.run_id} lists them all.")
    say("\n".join(lines))


def _describe(problem: Problem) -> str:
    field = f", field {problem.field_id}" if problem.field_id else ""
    retry = "may help" if problem.retry_helps else "will not help"
    return (
        f"  {problem.slide_key}  {problem.slide_id}{field}, in {problem.stage}\n"
        f"    {problem.message} Running again {retry}."
    )
