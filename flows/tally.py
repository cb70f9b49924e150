"""What a run has done so far. It keeps the run's record in the store up to date."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flows.exit_status import ABORTED, DONE, DONE_EXCEPT
from tasks.store.runs import LEASE_S, Outcome, Problem, RunRecord, save_run
from tasks.store.slides import SlideRecord
from tasks.store.store import STORAGE_ERRORS, Store
from tasks.work import Slide


class Tally:
    """Safe to use from several threads."""

    def __init__(self, store: Store, record: RunRecord) -> None:
        self.record = record
        self.published: list[str] = []
        """The ids of the run's slides whose tables are up to date."""
        self._store = store
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._was_cut_short = False

    @property
    def exit_status(self) -> int:
        return ABORTED if self._was_cut_short else DONE_EXCEPT if self.record.problems else DONE

    def count(self, stage: str, outcome: Outcome) -> None:
        with self._lock:
            self.record.stages[stage][outcome] += 1

    def slide_done(self, asked_id: str, slide: Slide, result: SlideRecord) -> None:
        with self._lock:
            self.published.append(result.slide_id)
            if asked_id != result.slide_id:
                self.record.notes.append(
                    f"The store knows {asked_id} as {result.slide_id}, and keeps it under that id."
                )
            self.record.notes += [f"{result.slide_id}: {note}" for note in slide.notes]
            for field in result.fields:
                if correction := slide.corrections.get(field.digest or ""):
                    self.record.notes += [
                        f"{result.slide_id}: {one}" for one in correction.warnings
                    ]
                if field.failure:
                    problem = self._problem(
                        result.slide_id, field.failure.message, field.failure.passing
                    )
                    problem.field_id = field.field_id
                    self.record.problems.append(problem)

    def slide_failed(
        self, slide_id: str, stage: str, message: str, retry_helps: bool = False
    ) -> None:
        self.count(stage, "failed")
        with self._lock:
            self.record.problems.append(self._problem(slide_id, message, retry_helps))

    def cut_short(self, note: str | None = None) -> None:
        """Work is left that the same command may well finish."""
        with self._lock:
            self._was_cut_short = True
            self.record.notes += [note] if note else []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Save the record now, at intervals, and at the end."""
        self._save()
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(LEASE_S / 12):
                with suppress(*STORAGE_ERRORS):
                    self._save()

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        except BaseException:
            self.cut_short()
            raise
        finally:
            ended.set()
            renewer.join()
            self._close()

    def _close(self) -> None:
        record = self.record
        record.problems.sort(key=lambda problem: (problem.slide_id, problem.field_id or ""))
        record.state = "aborted" if self._was_cut_short else "finished"
        record.exit_code = self.exit_status
        self._save()

    def _save(self) -> None:
        with self._lock:
            self.record.duration_s = round(time.monotonic() - self._began, 1)
            save_run(self._store, self.record)

    def _problem(self, slide_id: str, message: str, retry_helps: bool) -> Problem:
        key = self._store.key(slide_id)
        return Problem(slide_id=slide_id, slide_key=key, message=message, retry_helps=retry_helps)
