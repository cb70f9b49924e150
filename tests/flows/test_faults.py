"""Failures that may pass are retried, never cached, and never replace a good result."""

import os
import shutil
from importlib import import_module
from pathlib import Path

from tests.flows.prefect_api import task_states
from tests.support import all_rows, last_run, rows, write_slide


def test_a_killed_worker_costs_no_row(first_run, tmp_path, run, store, on_workers):
    deaths = tmp_path / "deaths"
    deaths.mkdir()

    def die_twice(work):
        if work.file.name == "f2.png" and len(os.listdir(deaths)) < 2:  # noqa: PTH208
            Path(deaths, str(os.getpid())).touch()
            os._exit(1)

    on_workers(die_twice)
    run(first_run / "archive")
    assert len(list(deaths.iterdir())) == 2
    assert all_rows(store) == all_rows(first_run / "store")
    assert ("preprocess", "Retried") in task_states(last_run(store).run_id)


def test_a_field_that_keeps_failing_does_so_alone_until_it_passes(tmp_path, run, store, on_workers):
    slide, broken = write_slide(tmp_path / "slide", 1, 2), tmp_path / "broken"

    def fail(work):
        if work.file.name == "f2.png" and broken.exists():
            raise MemoryError

    on_workers(fail)
    broken.touch()
    assert "MemoryError. Running again may help." in run(slide, expect=3).err
    assert [row["status"] for row in rows(store, "fields")] == ["ok", "failed"]

    broken.unlink()
    run(slide)
    good = all_rows(store)
    assert [row["status"] for row in good["fields"]] == ["ok", "ok"]

    broken.touch()
    shutil.rmtree(store / "artifacts" / "preprocess")
    assert "earlier result stays published" in run(slide, expect=3).err
    assert all_rows(store) == good


def test_a_storage_fault_aborts_and_the_same_command_finishes(first_run, run, store, servers):
    def fill_the_disk():
        from unittest import mock

        from tasks.store.store import Store

        mock.patch.object(Store, "write", side_effect=OSError(28, "No space left")).start()

    servers.run(fill_the_disk)
    try:
        assert "No space left" in run(first_run / "archive", expect=1).err
    finally:
        servers.run(lambda: import_module("unittest.mock").patch.stopall())
    assert task_states(last_run(store).run_id) == [("preprocess", "Failed")] * 2
    run(first_run / "archive")
    assert all_rows(store) == all_rows(first_run / "store")
