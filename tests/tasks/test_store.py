import threading

import numpy as np
import pytest

from sperm_core.sperm import Sperm
from tasks.store import runs
from tasks.store.analysis import describe_analysis
from tasks.store.artifacts import commit_artifact, find_artifact
from tasks.store.masks import MASKS, add_masks, read_masks
from tasks.store.prune import delete_unused
from tasks.store.stack import StackWriter
from tasks.store.store import create_store


@pytest.fixture
def store(tmp_path):
    return create_store(tmp_path / "store")


def test_the_first_attempt_to_finish_wins(store):
    first = commit_artifact(store, "stage", "key", {"file": b"first"}, {})
    assert commit_artifact(store, "stage", "key", {"file": b"second"}, {}) == first
    assert find_artifact(store, "stage", "key").read(store, "file") == b"first"


def test_keys_differ_between_stores(store, tmp_path):
    assert store.key("name") != create_store(tmp_path / "other").key("name")


def test_masks_of_any_size_and_overlap_come_back_exactly(store):
    rng = np.random.default_rng(0)
    shapes, counts = [(30, 40), (90, 70), (20, 200)], [0, 30, 2]
    fields = [
        [
            Sperm.cropped(
                rng.integers(0, 6, (12, 12)), *rng.integers(0, 8, 2).tolist(), 0.5, ("x",)
            )
            for _ in range(count)
        ]
        for count in counts
    ]
    stack = StackWriter(MASKS, 3, is_labels=True)
    for index, (sperm, shape) in enumerate(zip(fields, shapes, strict=True)):
        add_masks(stack, index, sperm, shape)
    artifact = commit_artifact(store, "untangle", "key", stack.files(0.1), {})

    for index, sperm in enumerate(fields):
        back, shape = read_masks(store, artifact, index)
        assert shape == shapes[index]
        for ours, theirs in zip(sperm, back, strict=True):
            assert np.array_equal(ours.in_field(shape), theirs.in_field(shape))
            assert (theirs.confidence, theirs.flags) == (0.5, ("x",))


def test_a_shard_that_vanishes_is_an_error_not_an_empty_field(store):
    stack = StackWriter(MASKS, 1, is_labels=True)
    add_masks(stack, 0, [Sperm(0, 0, np.ones((2, 2), np.uint8))], (9, 9))
    artifact = commit_artifact(store, "untangle", "key", stack.files(0.1), {})
    next(store.root.rglob("c/0/0/0/0")).unlink()
    with pytest.raises(FileNotFoundError):
        read_masks(store, artifact, 0)


@pytest.fixture
def live_run(store):
    analysis = describe_analysis(None, None, {})
    record = runs.RunRecord(input="", um_per_px=0.1, n_slides=1, analysis_id="", analysis=analysis)
    runs.save_run(store, record)
    return record


def test_a_run_whose_lease_ran_out_was_aborted(store, live_run, monkeypatch):
    assert runs.read_run(store).state == "running"
    monkeypatch.setattr(runs, "LEASE_S", -1)
    runs.save_run(store, live_run)
    assert runs.read_run(store).state == "aborted"


def test_prune_waits_for_a_live_run(store, live_run):
    commit_artifact(store, "stage", "key", {"file": b"in use"}, {})
    waiting = threading.Event()
    pruner = threading.Thread(target=delete_unused, args=(store, lambda _: waiting.set()))
    pruner.start()
    assert waiting.wait(30)
    assert find_artifact(store, "stage", "key")
    runs.save_run(store, live_run.model_copy(update={"state": "finished"}))
    pruner.join()
    assert find_artifact(store, "stage", "key") is None
