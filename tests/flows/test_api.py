"""`spermflow.run` on Prefect and Dask, in a process that is the caller's."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

import spermflow
from tests.conftest import ROOT
from tests.flows.prefect_api import ask, of_run
from tests.support import STAGES, UM_PER_PX, all_rows, write_slide

SCRIPT = f"""
import os, sys
before = dict(os.environ)
import spermflow
archive, scheduler = sys.argv[1:]
on_servers = spermflow.run(archive, out="on-servers", um_per_px={UM_PER_PX}, scheduler=scheduler)
direct = spermflow.run(archive, out="direct", um_per_px={UM_PER_PX}, direct=True)
again = spermflow.run(archive, out="on-servers", um_per_px={UM_PER_PX}, scheduler=scheduler)
assert (on_servers.record.n_written, again.record.n_unchanged, len(direct.sperm)) == (2, 2, 6)
assert dict(os.environ) == before, os.environ.items() ^ before.items()
assert "prefect" not in sys.modules
"""


def test_a_script_gets_the_same_rows_either_way_and_keeps_its_environment(
    first_run, tmp_path, servers, home
):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT_", "OMP_"))}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PREFECT_HOME": "the-callers"}
    command = [sys.executable, "-c", SCRIPT, first_run / "archive", servers.scheduler.address]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all_rows(tmp_path / "direct") == all_rows(tmp_path / "on-servers")


def test_in_a_users_flow_each_run_is_a_subflow(first_run, tmp_path, servers):
    from prefect import flow

    @flow
    def theirs():
        options = {"um_per_px": UM_PER_PX, "scheduler": servers.scheduler.address}
        return [
            spermflow.run(first_run / "archive" / "b", tmp_path / out, **options) for out in "12"
        ]

    before = dict(os.environ)
    for results in theirs():
        (subflow,) = ask("flow_runs", flow_runs=of_run(results.record.run_id))
        assert subflow["parent_task_run_id"]
        assert (subflow["state_name"], len(results.sperm)) == ("Completed", 2)
    assert dict(os.environ) == before


def test_the_documented_flow_gives_the_commands_rows(first_run, tmp_path, servers, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first_run / "archive", "archive")
    page = (ROOT / "docs" / "operations" / "own-flows.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    options = f"{UM_PER_PX}, scheduler='{servers.scheduler.address}'"
    Path("nightly.py").write_text(example.replace("0.053", options))
    runpy.run_path("nightly.py")
    assert all_rows(tmp_path / "results") == all_rows(first_run / "store")

    # The server records tasks late.
    deadline = time.monotonic() + 60
    while len(tasks := ask("task_runs", flows={"name": {"any_": ["nightly"]}})) < 16:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    stages = {task["id"]: task["name"].split("-")[0] for task in tasks}
    follows = {
        (stages[task["id"]], stages[before["id"]])
        for task in tasks
        for before in task["task_inputs"]["slide"]
    }
    assert follows >= set(zip(STAGES[2:], STAGES[1:], strict=False))


def test_tasks_can_be_submitted_and_a_flow_can_stop_early(first_run, store, servers, run, computed):
    from prefect import flow

    from flows.pipeline import preprocess, segment

    @flow
    def theirs():
        options = {"um_per_px": UM_PER_PX, "scheduler": servers.scheduler.address}
        with spermflow.slides(first_run / "archive", store, **options) as slides:
            maps = [segment.submit(preprocess.submit(slide)) for slide in slides]
            assert [one.result().key for one in maps] == [slide.key for slide in slides]

    theirs()
    assert list(computed()) == STAGES[:3]
    run(first_run / "archive")
    assert list(computed()) == STAGES[3:]
    with pytest.raises(spermflow.InputError, match="only in a Prefect flow"):
        spermflow.slides(first_run / "archive", store).__enter__()


def test_no_name_reaches_the_log_of_a_users_flow(tmp_path, store, servers, cli):
    from prefect import flow

    options = {"um_per_px": UM_PER_PX, "scheduler": servers.scheduler.address}
    slide = write_slide(tmp_path / "Quillfeather", 1)
    (slide / "Quillfeather.jpg").write_text("corrupt")

    @flow
    def theirs(name):
        with pytest.warns(spermflow.IncompleteWarning, match="spermflow status") as warned:
            spermflow.run(slide, store, **options)
        assert "Quillfeather" not in "".join(str(one.message) for one in warned)
        with spermflow.slides(slide / name, store, **options):
            pass

    with pytest.raises(spermflow.InputError) as raised:
        theirs("missing")
    logged = traceback.format_exception(raised.value.with_traceback(None))
    assert "Quillfeather" not in "".join(logged)
    assert "Quillfeather/missing" in cli("status", store).out
