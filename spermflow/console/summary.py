"""What a person sees at the end of a run."""

from collections import Counter
from collections.abc import Callable

from rich import box
from rich.table import Table
from rich.text import Text

from sperm_core.base.wording import counted, listed
from sperm_core.grade.results import WITHHOLDING
from spermflow.console.terminal import printable, results, say, warn
from spermflow.console.words import term
from tasks.store import layout
from tasks.store.layout import table_path
from tasks.store.runs import RunRecord
from tasks.store.store import Store

_MOST_SLIDES = 15
_MOST_PROBLEMS = 20


def print_summary(store: Store, record: RunRecord, slide_ids: list[str]) -> None:
    if slide_ids:
        _print_slides(store, sorted(slide_ids))
    n_cached = record.n_unchanged
    if record.state == "aborted":
        say(f"Stopped with {len(slide_ids)} of {counted(record.n_slides, 'slide')} published.")
        say("Run the same command again to finish.")
    elif not any(counts["computed"] for counts in record.stages.values()) and n_cached:
        say(f"Nothing to compute: {counted(n_cached, 'slide')} up to date.")
    else:
        unchanged = f", {n_cached} unchanged" if n_cached else ""
        written = counted(record.n_written, "slide")
        say(f"Published {written}{unchanged}, in {record.duration_s:.0f} s.")
    print_settings(record)
    say(f"Tables: {store.place(layout.TABLES)}")
    print_notes(record, warn)
    _print_problems(record)


def print_settings(record: RunRecord) -> None:
    if record.analysis and (given := record.analysis.given):
        say("Settings: " + ", ".join(f"{name}={value}" for name, value in given.items()))


def print_notes(record: RunRecord, show: Callable[[str], None]) -> None:
    for note in record.notes:
        show(note)
    if record.waiting:
        say(f"Still arriving, and left for the next run: {listed(record.waiting)}.")
    if record.n_removed:
        say(f"Passed over {counted(record.n_removed, 'slide')} that `prune --slide` removed.")


def _print_problems(record: RunRecord) -> None:
    for problem in record.problems[:_MOST_PROBLEMS]:
        lead = "Not done" if problem.is_new else "Still not done"
        warn(f"{lead}: {problem.describe()}")
    if len(record.problems) > _MOST_PROBLEMS:
        warn(f"`spermflow status` lists {len(record.problems) - _MOST_PROBLEMS} more.")


def _print_slides(store: Store, slide_ids: list[str]) -> None:
    from tasks.storage.parquet import decode_rows

    table = plain_table("slide", "fields", "sperm", "assessed", "normal % (95% CI)")
    table.add_column("flags", overflow="fold")
    withheld: Counter[str] = Counter()
    for slide_id in slide_ids[:_MOST_SLIDES]:
        (row,) = decode_rows(store.read(table_path("slides", store.key(slide_id))))
        counts = dict(row["ungraded_counts"])
        withheld.update({flag: counts.get(flag, 0) for flag in WITHHOLDING if flag in row["flags"]})
        normal = "{percent_normal:.1f} ({percent_normal_low:.1f}-{percent_normal_high:.1f})"
        table.add_row(
            Text(printable(slide_id)),
            *(str(row[name]) for name in ("n_fields", "n_sperm", "n_assessed")),
            "-" if row["percent_normal"] is None else normal.format(**row),
            " ".join(row["flags"]),
        )
    if len(slide_ids) > _MOST_SLIDES:
        table.add_row(f"and {len(slide_ids) - _MOST_SLIDES} more")
    results.print(table)
    for flag, n_sperm in withheld.items():
        advice = term("slide", flag)
        warn(f"{flag} ({n_sperm} sperm): {advice.meaning} {advice.action}")


def plain_table(first: str, *numeric: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for name in numeric:
        table.add_column(name, justify="right", no_wrap=True)
    return table
