"""`run --watch`: a small direct run for each change of a folder.

No run is open in between, so `prune` need not wait. The runs for one folder share one record.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sperm_core.base.errors import InputError
from tasks.inputs.arrivals import QUIET_S, Arrivals
from tasks.runner.direct import analyse_directly
from tasks.runner.progress import Watcher
from tasks.runner.request import Request, Run, check_model, prepare
from tasks.runner.run import carry_out
from tasks.runner.slides import load_stages
from tasks.storage.files import stamp
from tasks.storage.locations import STORAGE_ERRORS, cause
from tasks.store.runs import WATCH, new_run_id

_POLL_S = 0.1
_RETRY_S = 30


class Watch:
    def __init__(self, request: Request, watcher: Watcher) -> None:
        if not (isinstance(request.input, Path) and request.input.is_dir()):
            raise InputError("--watch needs a folder as INPUT, on this computer or on a share.")
        once = request.replace, request.labels, request.drop_labels
        if any(once) or request.scheduler or request.field_timeout_s:
            raise InputError(
                "--watch cannot take --replace, --labels, --drop-labels, --scheduler or "
                "--field-timeout. Give those to a run of their own."
            )
        self._request, self._watcher = request, watcher
        self._arrivals = Arrivals(Path(os.path.abspath(request.input)))  # noqa: PTH100
        self._run_ids: dict[str, str] = {}
        self._to_retry: dict[str, float] = {}
        self._sheet = self._sheet_stamp()

    def catch_up(self) -> Run:
        """Analyse what is there already, and load the model. Raises InputError before any work."""
        self._arrivals.look()
        time.sleep(QUIET_S)
        self._arrivals.look()
        run = self._run(self._arrivals.folders)
        if not run.recorder.record.was_interrupted:
            load_stages(run.job)
            check_model(run.job.analysis.engine, run.job.settings.segment, run.job.device)
        return run

    def step(self) -> Run | None:
        """Analyse what has come since the last step, if anything. No fault ends the watch."""
        now = time.monotonic()
        folders = self._arrivals.look()
        folders += [folder for folder, at in self._to_retry.items() if at <= now]
        if (sheet := self._sheet_stamp()) != self._sheet:
            folders, self._sheet = self._arrivals.folders, sheet
        try:
            return self._run(folders) if folders else None
        except (InputError, *STORAGE_ERRORS) as error:
            self._to_retry |= dict.fromkeys(folders, now + _RETRY_S)
            reason = error if isinstance(error, InputError) else f"{cause(error)}."
            self._watcher.waiting(f"New fields are not being analysed: {reason}")
            return None

    def go_on(self, show: Callable[[Run], None]) -> None:
        """Take steps until Ctrl-C."""
        while True:
            if (run := self.step()) is None:
                time.sleep(_POLL_S)
            elif run.recorder.record.was_interrupted:
                return
            else:
                show(run)

    def _run(self, folders: list[str]) -> Run:
        run_id = self._run_ids.setdefault(folders[-1] if folders else "", new_run_id() + WATCH)
        listing = self._arrivals.listing(folders)
        run = prepare(replace(self._request, listing=listing, run_id=run_id), self._watcher)
        carry_out(run, analyse_directly)
        record = run.recorder.record
        for folder in folders:
            self._to_retry.pop(folder, None)
        if record.state == "aborted" or any(problem.retry_helps for problem in record.problems):
            self._to_retry |= dict.fromkeys(folders, time.monotonic() + _RETRY_S)
        return run

    def _sheet_stamp(self) -> str:
        return stamp(self._request.sheet) if isinstance(self._request.sheet, Path) else ""
