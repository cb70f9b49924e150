import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from spermflow.cli.main import execute
from tests.support import UM_PER_PX, write_slide

ROOT = Path(__file__).parent.parent
pytest_plugins = ["tests.browser", "tests.flows.servers"]

# As the command does. With PyTorch and Prefect loaded, each search for garbage takes long.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one process, and start the servers in only one."""
    # The shared workers get the address of S3 only if they start after it.
    items.sort(key=lambda item: "s3_server" not in item.fixturenames)
    for item in items:
        group = "servers" if "servers" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """No test cuts the power. The one that asks what is synced puts its own spy here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def data():
    """The real, labelled images. docs/developing.md says how to get them."""
    folder = Path(os.environ.get("SPERMFLOW_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "parsing").is_dir():
        reason = f"no real data in {folder}: set SPERMFLOW_DATA (see docs/developing.md)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


@dataclass
class Outcome:
    exit_status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        exit_status = execute([str(argument) for argument in arguments])
        return Outcome(exit_status, *capsys.readouterr())

    return call


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def where(monkeypatch):
    """The options that say where `run` works. Under tests/flows it is on real servers."""
    monkeypatch.setattr("tasks.runner.slides.RETRY_DELAYS_S", [0, 0])
    # Tests patch this process, which workers would not see.
    monkeypatch.setattr("tasks.runner.direct.LEAST_FIELDS_FOR_PROCESSES", 10**9)
    return ["--direct"]


@pytest.fixture
def run(cli, where, store):
    def call(source, *options, expect=0, um_per_px=UM_PER_PX, out=store):
        size = ["--um-per-px", um_per_px] if um_per_px else []
        outcome = cli("run", source, "--out", out, *size, *where, *options)
        assert outcome.exit_status == expect, outcome
        return outcome

    return call


@pytest.fixture
def computed(cli, store):
    """The number of slides that the last run computed, for each stage where there were any."""

    def call():
        stages = json.loads(cli("status", store, "--json").out)["stages"]
        return {stage: count["computed"] for stage, count in stages.items() if count["computed"]}

    return call


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_slide(folder / "archive" / "a", 1, 2)
    write_slide(folder / "archive" / "b", 3)
    arguments = [folder / "archive", "--out", folder / "store", "--um-per-px", UM_PER_PX]
    assert execute(["run", *map(str, arguments), "--direct"]) == 0
    return folder


@pytest.fixture
def archive(first_run, tmp_path, store, run):
    """Slides `a` (two fields) and `b` (one), already analysed into `store`."""
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    run(tmp_path / "archive")
    return tmp_path / "archive"
