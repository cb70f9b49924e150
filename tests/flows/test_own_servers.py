"""The installed command, with the server and cluster that it starts for itself."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import tifffile

from tests.support import STAGES, UM_PER_PX, all_rows, small_smear, write_slide

PATIENT = "Quillfeather"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A user's project, with its own `tasks.py` and `flows/`."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "flows").mkdir()
    for file in ("tasks.py", "flows/__init__.py"):
        (folder / file).write_text("raise SystemExit('imported the wrong one')")
    for number in range(4):
        write_slide(folder / "in" / f"{PATIENT}-{number}", *range(3 * number, 3 * number + 3))
    (folder / "in" / f"{PATIENT}-0" / f"{PATIENT}.jpg").write_text("corrupt")
    (folder / "in" / f"{PATIENT}-1" / f"{PATIENT}.tif").write_bytes(b"II*\0corrupt")
    # Readable, but with metadata that the TIFF library complains of, by the file's name.
    tifffile.imwrite(
        folder / "in" / f"{PATIENT}-2" / f"{PATIENT}.tif",
        small_smear(12).image,
        description="ImageJ=1.53\nimages=7\nslices=7\n",
        metadata=None,
    )
    return folder


@pytest.fixture(scope="module")
def start(folder):
    started = []

    def call(store):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        environment["XDG_CACHE_HOME"] = str(folder / "cache")
        command = [Path(sys.executable).with_name("spermflow"), "run", "in", "--out", store]
        started.append(
            psutil.Popen(
                [*command, "--um-per-px", str(UM_PER_PX), "--workers", "2"],
                cwd=folder,
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield call
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_for(process, folder, pattern):
    """The command's descendants, once a new file like this exists."""
    before = set(folder.glob(pattern))
    while set(folder.glob(pattern)) == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process.children(recursive=True)


def assert_all_end(processes):
    assert len(processes) >= 4
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture(scope="module")
def undisturbed(folder, start):
    process = start(PATIENT)
    children = wait_for(process, folder / PATIENT, "artifacts/segment/*.json")
    sockets = [socket for one in [process, *children] for socket in one.net_connections()]
    errors = process.communicate()[1]
    assert process.returncode == 3, errors
    assert_all_end(children)
    with closing(sqlite3.connect(next(folder.glob("cache/**/prefect.db")))) as database:
        tasks = database.execute("select name, state_name from task_run").fetchall()
    return all_rows(folder / PATIENT), sockets, tasks


def test_everything_stays_on_loopback(undisturbed):
    _, sockets, _ = undisturbed
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) >= 2
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}


def test_prefect_has_every_task_state_by_the_end(undisturbed):
    _, _, tasks = undisturbed
    assert Counter(name.split("-")[0] for name, _ in tasks) == dict.fromkeys(STAGES[1:], 4)
    assert Counter(state for _, state in tasks) == {"Completed": 26, "FieldsFailed": 2}


def test_no_name_reaches_prefect_or_dask(undisturbed, folder):
    files = [file for file in (folder / "cache").rglob("*") if file.is_file()]
    assert {"prefect.db", "dask_cluster.log"} <= {file.name for file in files}
    assert [file for file in files if PATIENT.encode() in file.read_bytes()] == []


def test_ctrl_c_and_kill_leave_no_process_and_lose_no_row(undisturbed, folder, start):
    process = start("store")
    children = wait_for(process, folder / "store", "artifacts/preprocess/*.json")
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (1, False), errors
    assert_all_end(children)

    # On a busy machine the signal may have come late, and left too little to be killed in.
    shutil.rmtree(folder / "store" / "artifacts" / "untangle", ignore_errors=True)
    process = start("store")
    children = wait_for(process, folder / "store", "artifacts/untangle/*.json")
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert_all_end(children)

    process = start("store")
    errors = process.communicate()[1]
    assert process.returncode == 3, errors
    assert all_rows(folder / "store") == undisturbed[0]
