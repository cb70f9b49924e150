"""`spermflow.run` on Prefect and Dask, in a process that is the caller's."""

import os
import subprocess
import sys

import spermflow
from tests.flows.prefect_api import ask, of_run
from tests.support import UM_PER_PX, all_rows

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
