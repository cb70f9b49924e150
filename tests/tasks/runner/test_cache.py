"""Working ahead, batches and a GPU's way of working change what it costs, and nothing else."""

import pickle
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest

from sperm_core.base.errors import InputError
from sperm_core.settings import Settings
from tasks.errors import TransientError
from tasks.runner.analysis import describe_analysis
from tasks.runner.cache import find_or_compute
from tasks.runner.fields import Batch
from tasks.runner.progress import SlideProgress
from tasks.stages import preprocess, untangle
from tasks.stages.mapper import attempt, in_batches
from tasks.stages.measure import read_measured
from tasks.stages.table import CACHED_STAGES, FieldStage, stage_named
from tasks.stages.untangle import pack_masks
from tasks.stages.work import Job, Slide
from tasks.storage.digests import file_digest
from tasks.storage.files import stamp
from tasks.store.artifacts import Failure
from tasks.store.layout import manifest_path
from tasks.store.slides import FieldRecord
from tasks.store.store import create_store
from tests.support import SHAPE, UM_PER_PX, write_slide

PER_FIELD = [stage.name for stage in CACHED_STAGES if isinstance(stage, FieldStage)]


@dataclass
class Workers:
    n_workers: int = 1
    has_gpu: bool = False
    deadly: tuple[int, str] | None = None
    """The field and stage that kill a worker."""
    calls: list = field(default_factory=list)

    def __call__(self, function, batches):
        for batch in batches:
            indices, names = [], ["grade"]
            if isinstance(batch, Batch):
                indices, names = (
                    [work.index for work in batch.works],
                    [stage.name for stage in batch.stages],
                )
                self.calls.append((indices, names))
            if self.deadly and self.deadly[0] in indices and self.deadly[1] in names:
                yield Failure(message="Its worker died.", transient=True)
            else:
                yield attempt(function, pickle.loads(pickle.dumps(batch)))


@pytest.fixture
def new_slide(tmp_path):
    def make(n_fields, store="store"):
        folder = write_slide(tmp_path / store.upper(), *range(n_fields))
        files = sorted(folder.iterdir())
        fields = [
            FieldRecord(field_id=file.stem, file=str(file), digest=file_digest(file), index=index)
            for index, file in enumerate(files)
        ]
        analysis = describe_analysis(None, None, {})
        progress = Slide(
            job=Job(create_store(tmp_path / f"{store}.d"), analysis, Settings(), "cpu"),
            slide_id="slide",
            location=folder,
            um_per_px=UM_PER_PX,
            stain="",
            metadata={},
            fields=fields,
            stamps={str(file): stamp(file) for file in files},
            corrections={},
            is_duplicate=False,
            notes=[],
        )
        return SlideProgress(progress)

    return make


@pytest.fixture
def fields_done(monkeypatch):
    """How many fields each stage has worked on."""
    counts = Counter()
    for stage in map(stage_named, PER_FIELD):

        def counted(work, name=stage.name, real=stage.run_field):
            counts[name] += 1
            return real(work)

        monkeypatch.setitem(vars(stage), "run_field", counted)
    return counts


def run(progress, workers, names=tuple(stage.name for stage in CACHED_STAGES)):
    for name in names:
        find_or_compute(progress, stage_named(name), workers, is_last_try=True)
    return progress


def measured(progress):
    return list(read_measured(progress.slide.job.store, progress.artifacts))


def contents(progress):
    return {
        (stage, artifact.key, name): artifact.read(progress.slide.job.store, name)
        for stage, artifact in progress.artifacts.items()
        for name in artifact.sizes
    }


def test_artifacts_are_the_same_however_the_work_is_divided(new_slide):
    batched, singly, on_gpu = Workers(1), Workers(8), Workers(1, has_gpu=True)
    expected = contents(run(new_slide(8), batched))
    assert contents(run(new_slide(8, "singly"), singly)) == expected
    assert contents(run(new_slide(8, "gpu"), on_gpu)) == expected
    assert [len(workers.calls) for workers in (batched, singly)] == [4, 8]
    assert ([*range(8)], ["segment"]) in on_gpu.calls
    assert {tuple(names) for _, names in on_gpu.calls} == {
        ("preprocess",),
        ("segment",),
        ("untangle", "measure"),
    }


def test_a_field_is_decoded_once_and_nothing_is_kept_afterwards(new_slide, monkeypatch):
    decoded, real = [], preprocess.decode_image
    monkeypatch.setattr(preprocess, "decode_image", lambda *a: decoded.append(a) or real(*a))
    progress = run(new_slide(2), Workers())
    assert (len(decoded), len(measured(progress)), progress.unsaved) == (2, 4, {})


def test_working_ahead_stops_at_what_is_cached(new_slide, fields_done):
    progress = run(new_slide(1), Workers())
    for stage in ("preprocess", "segment", "measure"):
        progress.slide.job.store.delete(manifest_path(stage, progress.artifacts[stage].key))
    fields_done.clear()
    run(replace(progress, artifacts={}), Workers())
    assert fields_done == {"preprocess": 1, "segment": 1, "measure": 1}


def test_a_failure_ahead_belongs_to_its_own_stage(new_slide, monkeypatch):
    def refuse_the_first(work, real=untangle.run_field):
        if work.index == 0:
            raise InputError("No.")
        return real(work)

    monkeypatch.setitem(vars(stage_named("untangle")), "run_field", refuse_the_first)
    progress = run(new_slide(2), Workers())
    assert [list(progress.artifacts[stage].failures) for stage in PER_FIELD] == [[], [], [0], [0]]
    assert {row["index"] for row in measured(progress)} == {1}


def test_a_field_that_kills_its_worker_fails_alone_and_is_all_that_is_retried(new_slide):
    workers = Workers(deadly=(2, "segment"))
    progress = run(new_slide(8), workers, ["preprocess"])
    with pytest.raises(TransientError):
        find_or_compute(progress, stage_named("segment"), workers, is_last_try=False)
    workers.calls.clear()
    run(progress, workers, ["segment"])
    assert workers.calls == [([2], ["segment"])]
    run(progress, workers, ["untangle", "measure"])
    assert [list(progress.artifacts[stage].failures) for stage in PER_FIELD] == [[], [2], [2], [2]]
    assert {row["index"] for row in measured(progress)} == {0, 1, 3, 4, 5, 6, 7}


def test_rows_come_from_the_stored_masks_when_another_run_stored_them_first(new_slide, monkeypatch):
    ours = run(new_slide(1), Workers(), ["preprocess", "segment"])
    theirs = replace(ours, artifacts=dict(ours.artifacts), unsaved={})
    with monkeypatch.context() as patch:
        patch.setitem(vars(stage_named("untangle")), "run_field", lambda _: pack_masks([], SHAPE))
        run(theirs, Workers(deadly=(0, "measure")), ["untangle"])
    assert ours.unsaved[stage_named("measure")][0]
    assert measured(run(ours, Workers(), ["untangle", "measure"])) == []


def test_a_file_that_kills_its_worker_fails_alone_in_a_batch():
    class Fragile:
        n_workers = 2

        def __call__(self, function, items):
            for item in items:
                is_deadly = "3" in getattr(item, "works", [item])
                yield Failure(message="It died.") if is_deadly else attempt(function, item)

    outcomes = list(in_batches(Fragile(), int, "01234x6"))
    assert [one for one in outcomes if not isinstance(one, Failure)] == [0, 1, 2, 4, 6]
    assert (outcomes[3].message, outcomes[5].message[:10]) == ("It died.", "ValueError")
