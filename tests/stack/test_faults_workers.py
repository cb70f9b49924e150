"""Fields that take their worker down, and workers that come and go."""

import os
import re
import signal
import time
from pathlib import Path

from tests.flows.prefect_api import flow_states, task_states
from tests.support import all_rows, last_run, rows, write_slide


def test_a_field_that_crashes_and_one_that_hangs_fail_alone(tmp_path, run, store, on_workers):
    archive, broken = tmp_path / "archive", tmp_path / "broken"
    write_slide(archive / "a", 1, 2)
    write_slide(archive / "b", 3, 4)
    write_slide(archive / "c", 5)
    run(archive, out=tmp_path / "undisturbed")
    # Ample for a sound field, on a machine of any speed.
    timeout_s = max(4, round(last_run(tmp_path / "undisturbed").duration_s / 4))

    def fault(work):
        if work.file.name == "f2.png" and broken.exists():
            if work.file.parent.name == "a":
                os.kill(os.getpid(), signal.SIGSEGV)
            # Endless, and it holds the GIL, so that the worker does not even send heartbeats.
            re.match("(a+)+b", "a" * 99)

    on_workers(fault)
    broken.touch()
    run(archive, "--field-timeout", timeout_s, expect=3)

    failed = {
        (row["slide_id"], row["field_id"]): row["error"]
        for row in rows(store, "fields")
        if row["status"] != "ok"
    }
    assert list(failed) == [("a", "f2"), ("b", "f2")]
    assert f"It took over {timeout_s} s" in failed["b", "f2"]
    assert len(rows(store, "sperm")) == 6
    run_id = last_run(store).run_id
    assert flow_states(run_id) == ["NewFailures"]
    assert task_states(run_id).count(("preprocess", "FieldsFailed")) == 2

    broken.unlink()
    run(archive)
    assert all_rows(store) == all_rows(tmp_path / "undisturbed")


def test_a_worker_that_comes_back_with_other_code_is_refused(
    first_run, tmp_path, run, store, servers, on_workers
):
    from distributed import WorkerPlugin

    killed, asked = tmp_path / "killed", tmp_path / "asked"

    class Upgrade(WorkerPlugin):
        def setup(self, worker):
            from flows.cluster import remote

            self.real = remote.installation
            if killed.exists():
                remote.installation = lambda: asked.touch() or "spermflow 9"

        def teardown(self, worker):
            from flows.cluster import remote

            remote.installation = self.real

    def fault(work):
        from flows.cluster import remote

        if remote.installation.__name__ == "<lambda>":
            Path(tmp_path, "misused").touch()
        if work.file.name == "f2.png":
            if not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            # The run lasts until the new worker has joined.
            while not asked.exists():
                time.sleep(0.1)

    on_workers(fault)
    servers.register_plugin(Upgrade(), name="upgrade")
    try:
        outcome = run(first_run / "archive")
    finally:
        servers.unregister_worker_plugin("upgrade")
    assert "It has spermflow 9" in outcome.err
    assert not (tmp_path / "misused").exists()
    assert all_rows(store) == all_rows(first_run / "store")
