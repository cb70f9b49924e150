"""How the work is divided, and where it is done, changes what it costs and nothing else."""

import gc
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from sperm_core.base.errors import InputError
from tasks.runner import cache, direct, slides
from tasks.runner.workers import DIED, Call, WorkerLostError
from tasks.stages import preprocess
from tasks.stages.table import FIELD_STAGES, SEGMENT, UNTANGLE
from tasks.stages.untangle import masks_picture
from tasks.store.artifacts import Failure
from tests.disturbances import Elsewhere
from tests.support import SHAPE, all_rows, last_run, rows, write_field, write_slide

NAMES = [stage.name for stage in FIELD_STAGES]


@pytest.fixture
def use_workers(monkeypatch):
    return lambda workers: monkeypatch.setattr(direct, "direct_workers", lambda *_: workers())


@pytest.fixture
def fields_done(monkeypatch):
    """How many fields each stage has worked on."""
    counts = Counter()
    for stage in FIELD_STAGES:

        def counted(works, name=stage.name, real=stage.run):
            counts[name] += len(works)
            return real(works)

        monkeypatch.setitem(vars(stage), "run", counted)
    return counts


@pytest.fixture
def decoded(monkeypatch):
    calls, real = [], preprocess.decode_image
    monkeypatch.setattr(preprocess, "decode_image", lambda *a: calls.append(a) or real(*a))
    return calls


def n_batches(store):
    return len(list(store.glob("artifacts/segment/*.json")))


def test_rows_do_not_depend_on_batches_or_on_what_a_worker_keeps(
    tmp_path, run, store, monkeypatch, use_workers
):
    slide = write_slide(tmp_path / "slide", *range(4))
    use_workers(direct.InThisThread)
    run(slide)
    monkeypatch.setattr(slides, "MOST_FIELDS_PER_BATCH", 1)
    use_workers(Elsewhere)
    run(slide, out=tmp_path / "singly")
    assert (n_batches(store), n_batches(tmp_path / "singly")) == (1, 4)
    assert all_rows(tmp_path / "singly") == all_rows(store)


def test_a_field_that_is_added_costs_one_field(tmp_path, run, cli, store, fields_done):
    slide = write_slide(tmp_path / "slide", *range(3))
    run(slide)
    assert cli("prune", store, "--yes").exit_status == 0
    for name, seed in (("a.png", 3), ("z.png", 4)):
        fields_done.clear()
        write_field(slide / name, seed)
        run(slide)
        assert fields_done == dict.fromkeys(NAMES, 1)
    run(slide, out=tmp_path / "at-once")
    assert all_rows(store) == all_rows(tmp_path / "at-once")


def test_slides_that_share_images_keep_their_own_batches(tmp_path, run, fields_done):
    write_slide(tmp_path / "archive" / "a", *range(4))
    for number, seed in enumerate(range(4)):
        write_slide(tmp_path / "archive" / str(number), seed, 5 + number)
    run(tmp_path / "archive", "--workers", 1)
    fields_done.clear()
    run(tmp_path / "archive", "--analysis", "few", "--set", "grade.min_sperm=5", "--workers", 3)
    assert fields_done == {}


def test_a_field_that_is_taken_out_costs_only_its_batch(
    tmp_path, run, store, fields_done, monkeypatch
):
    monkeypatch.setattr(slides, "MOST_FIELDS_PER_BATCH", 2)
    run(slide := write_slide(tmp_path / "slide", *range(8)), "--workers", 1)
    fields_done.clear()
    (slide / "f2.png").unlink()
    run(slide)
    assert fields_done == dict.fromkeys(NAMES, 1)
    assert {row["field_id"] for row in rows(store, "sperm")} == {f"f{n}" for n in (1, *range(3, 9))}


@pytest.mark.parametrize(("room", "n_decoded"), [(1e9, 1), (0, 4)])
def test_pixels_wait_for_the_next_stage_while_there_is_room(
    tmp_path, run, decoded, monkeypatch, use_workers, room, n_decoded
):
    use_workers(type("Keeping", (direct.InThisThread,), {"keeps_results": True}))
    monkeypatch.setattr(cache, "_LEAST_BYTES_KEPT", room)
    monkeypatch.setattr(cache, "memory_bytes", lambda: 0)
    run(write_slide(tmp_path / "slide", 1))
    gc.collect()
    assert len(decoded) == n_decoded
    assert [kept for kept in cache._kept if kept.image is not None] == []


def test_only_what_is_missing_is_made_again(tmp_path, run, store, fields_done):
    run(slide := write_slide(tmp_path / "slide", 1))
    for stage in ("preprocess", "segment", "measure"):
        shutil.rmtree(store / "artifacts" / stage)
    fields_done.clear()
    run(slide)
    assert fields_done == {"preprocess": 1, "segment": 1, "measure": 1}


def test_later_stages_follow_masks_that_came_out_otherwise(tmp_path, run, store, monkeypatch):
    """As they do on another device."""
    run(slide := write_slide(tmp_path / "slide", 1))
    shutil.rmtree(store / "artifacts" / "untangle")
    monkeypatch.setitem(vars(UNTANGLE), "run", lambda _: [masks_picture([], SHAPE)])
    run(slide)
    assert rows(store, "sperm") == []
    assert rows(store, "slides")[0]["n_sperm"] == 0


def test_rows_come_from_the_stored_masks_when_another_run_stored_them_first(
    tmp_path, run, store, monkeypatch
):
    def commit_after_another(store, stage, key, files, failures, real=cache.commit_artifact):
        if stage == "untangle":
            real(store, stage, key, UNTANGLE.files({0: masks_picture([], SHAPE)}, 0.1), {})
        return real(store, stage, key, files, failures)

    monkeypatch.setattr(cache, "commit_artifact", commit_after_another)
    run(write_slide(tmp_path / "slide", 1))
    assert rows(store, "sperm") == []


def test_a_field_that_fails_in_a_batch_does_so_alone(tmp_path, run, store, monkeypatch):
    def refuse(works, real=SEGMENT.run):
        if any(work.file.name == "f2.png" for work in works):
            raise InputError("No.")
        return real(works)

    monkeypatch.setitem(vars(SEGMENT), "run", refuse)
    run(write_slide(tmp_path / "slide", 1, 2, 3), "--workers", 1, expect=3)
    assert [(one.field_id, one.stage) for one in last_run(store).problems] == [("f2", "segment")]
    assert {row["field_id"] for row in rows(store, "sperm")} == {"f1", "f3"}


def test_a_field_that_kills_its_worker_fails_alone_and_is_all_that_the_next_run_does(
    tmp_path, run, store, fields_done, use_workers
):
    class Fragile(Elsewhere):
        def submit(self, call):
            names = [work.file.name for work in getattr(call.item, "works", ())]
            if call.runs_network and "f2.png" in names and not call.function.keywords["given_up"]:
                call = replace(call, function=die)
            return super().submit(call)

    use_workers(Fragile)
    run(slide := write_slide(tmp_path / "slide", 1, 2, 3), expect=3)
    (problem,) = last_run(store).problems
    assert (problem.field_id, problem.message, problem.retry_helps) == ("f2", DIED, True)
    assert {row["field_id"] for row in rows(store, "sperm")} == {"f1", "f3"}

    fields_done.clear()
    use_workers(Elsewhere)
    run(slide)
    assert fields_done["segment"] == 1
    assert len(rows(store, "sperm")) == 6


def die(_):
    raise WorkerLostError("It died.")


def test_a_file_that_kills_its_worker_fails_alone_in_a_call():
    class Fragile(direct.InThisThread):
        def submit(self, call):
            return super().submit(Call(die, None, "") if "3" in call.item else call)

    outcomes = list(Fragile().map(int, "01234x6", per_call=3, name=""))
    assert [one for one in outcomes if not isinstance(one, Failure)] == [0, 1, 2, 4, 6]
    assert (outcomes[3].message, outcomes[5].message[:10]) == ("It died.", "ValueError")
