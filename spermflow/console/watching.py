"""What the person at the microscope reads while `run --watch` goes on."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spermflow.console.progress import ProgressBar
from spermflow.console.summary import print_summary
from spermflow.console.terminal import say, warn
from spermflow.console.words import term
from tasks.errors import DONE
from tasks.publishing.read import read_rows
from tasks.runner.request import Request, Run
from tasks.runner.watch import Watch
from tasks.storage.files import changed_at
from tasks.store.slides import FieldRecord, SlideRecord, read_slide
from tasks.store.store import Store


def watch_and_tell(request: Request) -> int:
    with ProgressBar() as bar:
        watch = Watch(request, bar)
        first = watch.catch_up().recorder
    if first.record.n_slides:
        print_summary(first.store, first.record, first.published)
    if first.record.was_interrupted:
        return first.exit_status
    say(f"Watching {request.input}. Ctrl-C stops it.")
    told = set(first.record.notes)
    with suppress(KeyboardInterrupt):
        watch.go_on(lambda run: tell(run, told))
    return DONE


def tell(run: Run, told: set[str]) -> None:
    """Give each changed slide's count. Of notes and problems, give only the new ones."""
    store, record = run.job.store, run.recorder.record
    for text in (*record.notes, *(f"Not done: {one.describe()}" for one in record.problems)):
        if text not in told:
            warn(text)
            told.add(text)
    for slide_id in record.published:
        if slide := read_slide(store, store.key(slide_id)):
            n_assessed, n_wanted = slide.summary["n_assessed"], slide.thresholds["min_sperm"]
            enough = " That is enough." if n_assessed >= n_wanted else ""
            say(f"{time.strftime('%X')} {slide_id}: {n_assessed} of {n_wanted} sperm.{enough}")
            for text in _doubts(store, slide):
                warn(f"  {text}")


def _doubts(store: Store, slide: SlideRecord) -> Iterator[str]:
    last = max(slide.fields, key=_written_at).field_id
    for row in read_rows(store, "fields", store.key(slide.slide_id)):
        for flag in row["flags"] if row["field_id"] == last else ():
            advice = term("field", flag)
            yield f"Last field, {last}: {advice.title.lower()}. {advice.action}"


def _written_at(field: FieldRecord) -> float:
    with suppress(OSError):
        return changed_at(Path(field.file))
    return 0
