"""Caching by content, the same for each stage from preprocess to grade."""

from dataclasses import dataclass
from typing import Any

from tasks.errors import TransientError
from tasks.runner.fields import run_fields
from tasks.runner.progress import SlideProgress
from tasks.stages.mapper import Mapper
from tasks.stages.table import CACHED_STAGES, CachedStage, FieldStage, SlideStage
from tasks.stages.work import Slide
from tasks.storage.digests import digest_of
from tasks.store.artifacts import (
    Artifact,
    Artifacts,
    Failure,
    Files,
    commit_artifact,
    find_artifact,
)


@dataclass(frozen=True, repr=False)
class WholeSlide:
    """A worker's call for a stage that takes all fields at once."""

    stage: SlideStage
    slide: Slide
    artifacts: Artifacts

    def run(self) -> Files:
        return self.stage.run(self.slide, self.artifacts)


def stage_key(slide: Slide, stage: CachedStage, key_before: str | None) -> str:
    """Digest all that goes into a stage. A change reaches all later stages, and no earlier."""
    inputs = key_before or [slide.um_per_px, [image.digest for image in slide.images]]
    own = slide.job.analysis.stage_digest(stage.name)
    return digest_of(stage.name, inputs, own, stage.from_slide(slide))


def find_or_compute(
    progress: SlideProgress, stage: FieldStage[Any] | SlideStage, mapper: Mapper, is_last_try: bool
) -> int | None:
    """Give the slide this stage's artifact. On the last try, fields that still fail do so alone.

    Returns how many fields failed in it, or None if it was cached.
    """
    slide, position = progress.slide, CACHED_STAGES.index(stage)
    before = progress.artifacts[CACHED_STAGES[position - 1].name] if position else None
    key = stage_key(slide, stage, before.key if before else None)
    if cached := find_artifact(slide.job.store, stage.name, key):
        progress.artifacts[stage.name] = cached
        return None
    if before and CACHED_STAGES[position - 1] in progress.unsaved:
        # Another run made that artifact first. What was worked out ahead may not match it.
        progress.unsaved.clear()
    inherited = before.failures if before else {}
    if isinstance(stage, FieldStage):
        artifact = _by_field(progress, stage, key, inherited, mapper, is_last_try)
    else:
        # On a worker, or finding overlaps would set the pace of a whole cluster.
        (files,) = mapper(WholeSlide.run, [WholeSlide(stage, slide, progress.artifacts)])
        if isinstance(files, Failure):
            raise TransientError(files.message)
        artifact = commit_artifact(slide.job.store, stage.name, key, files, inherited)
    progress.artifacts[stage.name] = artifact
    return len(artifact.failures.keys() - inherited.keys())


def work_ahead(progress: SlideProgress, mapper: Mapper) -> None:
    """Work on a new slide's fields. The first stage takes over their results."""
    slide, first = progress.slide, CACHED_STAGES[0]
    assert isinstance(first, FieldStage)
    key = stage_key(slide, first, None)
    if slide.scan or find_artifact(slide.job.store, first.name, key):
        return
    stages = _stages_at_once(slide, first, key, mapper)
    run_fields(progress, stages, range(len(slide.images)), mapper)


def _by_field(
    progress: SlideProgress,
    stage: FieldStage[Any],
    key: str,
    inherited: dict[int, Failure],
    mapper: Mapper,
    is_last_try: bool,
) -> Artifact:
    slide = progress.slide
    failures = stage.refused(slide) | inherited
    todo = [index for index in range(len(slide.images)) if index not in failures]
    own = run_fields(progress, _stages_at_once(slide, stage, key, mapper), todo, mapper)
    if transient := {index: failure.message for index, failure in own.items() if failure.transient}:
        if not is_last_try:
            raise TransientError
        # The next run looks under the usual key, finds nothing, and tries those fields again.
        key = digest_of(key, transient)
    failures |= own
    results = {i: result for i, result in progress.unsaved[stage].items() if i not in failures}
    files = stage.files(slide, results)
    artifact = commit_artifact(slide.job.store, stage.name, key, files, failures)
    if artifact.sizes == {name: len(data) for name, data in files.items()}:
        del progress.unsaved[stage]
    return artifact


def _stages_at_once(
    slide: Slide, stage: FieldStage[Any], key: str, mapper: Mapper
) -> list[FieldStage[Any]]:
    """List this stage, and those right after it that have no artifact and need the same workers."""
    stages = [stage]
    for later in CACHED_STAGES[CACHED_STAGES.index(stage) + 1 :]:
        key = stage_key(slide, later, key)
        if not isinstance(later, FieldStage):
            break
        changes_workers = mapper.has_gpu and later.runs_network != stage.runs_network
        if changes_workers or find_artifact(slide.job.store, later.name, key):
            break
        stages.append(later)
    return stages
