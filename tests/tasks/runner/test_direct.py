"""A larger run without servers works on processes of its own."""

import os
import signal
import threading
from types import SimpleNamespace

import psutil
import pytest

from sperm_core.engines.registry import ENGINES
from sperm_core.settings import Settings
from tasks.processes.child import Child
from tasks.runner import direct
from tasks.runner.fields import Batch
from tests.support import all_rows, last_run


@pytest.fixture
def on_processes(run, first_run, monkeypatch):
    """Run on two workers. `before_call` gets the child and the stages of each batch of fields."""
    monkeypatch.setattr(direct, "LEAST_FIELDS_FOR_PROCESSES", 0)
    call = Child.call

    def start(before_call, expect=0):
        def watched(child, function, *arguments):
            if arguments and isinstance(arguments[-1], Batch):
                before_call(child, tuple(stage.name for stage in arguments[-1].stages))
            return call(child, function, *arguments)

        monkeypatch.setattr(Child, "call", watched)
        others = set(psutil.Process().children())
        run(first_run / "archive", "--workers", 2, expect=expect)
        assert set(psutil.Process().children()) <= others

    return start


def test_rows_are_those_of_threads_though_a_worker_dies(on_processes, store, first_run):
    called = []

    def kill_the_first(child, stages):
        called.append(child)
        called[0].kill()

    on_processes(kill_the_first)
    assert len(called) > 3
    assert all_rows(store) == all_rows(first_run / "store")


def test_with_a_gpu_workers_do_all_but_segment(on_processes, store, first_run, monkeypatch):
    monkeypatch.setattr(direct, "choose_device", lambda _: "cuda")
    seen = set()
    on_processes(lambda _, stages: seen.add(stages))
    assert seen == {("preprocess",), ("untangle", "measure")}
    assert all_rows(store) == all_rows(first_run / "store")


def test_ctrl_c_ends_the_run_and_its_workers(on_processes, store):
    once = threading.Lock()
    on_processes(lambda *_: once.acquire(False) and os.kill(os.getpid(), signal.SIGINT), expect=1)
    assert last_run(store).was_interrupted
    assert last_run(store).problems == []


@pytest.mark.parametrize(
    ("engine", "device", "n_fields", "cores", "memory_gb", "expected"),
    [
        ("parts", "cuda", 500, 16, 128, (12, 4)),
        ("parts", "cuda", 500, 4, 16, (3, 1)),
        ("attention", "cuda", 500, 16, 128, (12, 1)),
        ("parts", "cpu", 500, 16, 16, (7, 0)),
        ("parts", "cpu", 500, 64, 256, (16, 0)),
        ("parts", "cpu", 36, 2, 16, (2, 0)),
        ("parts", "cpu", 12, 2, 16, (0, 0)),
        ("parts", "cpu", 500, 1, 16, (0, 0)),
        ("parts", "cuda", 36, 16, 128, (0, 0)),
        ("attention", "cpu", 500, 16, 128, (0, 0)),
    ],
)
def test_processes_suit_the_machine(
    monkeypatch, engine, device, n_fields, cores, memory_gb, expected
):
    monkeypatch.setattr(direct, "choose_device", str)
    monkeypatch.setattr(direct, "n_cores", lambda: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=memory_gb * 1e9))
    job = SimpleNamespace(engine=ENGINES[engine], settings=Settings(), device=device)
    slide = SimpleNamespace(is_scan=False, fields=range(n_fields))
    assert direct.count_processes(job, [slide], None) == expected


def test_two_workers_on_a_scan_are_processes():
    job = SimpleNamespace(engine=ENGINES["parts"], settings=Settings(), device="cpu")
    assert direct.count_processes(job, [SimpleNamespace(is_scan=True)], 2) == (2, 0)
