"""Caching by content, the same for each stage from preprocess to grade."""

from importlib import import_module

from sperm_core.engines.registry import ENGINES
from tasks.errors import TransientError
from tasks.runner.fields import WholeSlide, grade_whole_slide, run_fields
from tasks.stages.mapper import Mapper
from tasks.stages.work import Slide
from tasks.storage.digests import digest_of
from tasks.store.analysis import CACHED_STAGES
from tasks.store.artifacts import Artifact, Failure, Files, commit_artifact, find_artifact

_FIELD_STAGES = ("preprocess", "segment", "untangle", "measure")
"""Their modules have `run_field`, for the workers, and `files`, which puts the results together."""


def find_cached(slide: Slide, stage: str) -> Artifact | None:
    return find_artifact(slide.job.store, stage, stage_key(slide, stage))


def compute(slide: Slide, stage: str, mapper: Mapper, is_last_try: bool) -> Artifact:
    """On the last try, fields that still fail do so alone."""
    before, key = _previous(slide, stage), stage_key(slide, stage)
    if before and before.stage in slide.unsaved:
        # Another run made that artifact first. What was worked out ahead may not match it.
        slide.unsaved.clear()
    inherited = before.failures if before else {}
    failures = (_rejected_labels(slide) if stage == "untangle" else {}) | inherited
    if stage in _FIELD_STAGES:
        todo = [index for index in range(len(slide.images)) if index not in failures]
        failures |= run_fields(slide, _stages_at_once(slide, stage, mapper), todo, mapper)

    transient = {
        i: failure.message
        for i, failure in failures.items()
        if failure.transient and i not in inherited
    }
    if transient:
        if not is_last_try:
            raise TransientError
        # The next run looks under the usual key, finds nothing, and tries those fields again.
        key = digest_of(key, transient)
    files = _files(slide, stage, failures) if stage in _FIELD_STAGES else _graded(slide, mapper)
    artifact = commit_artifact(slide.job.store, stage, key, files, failures)
    if artifact.sizes == {name: len(data) for name, data in files.items()}:
        slide.unsaved.pop(stage, None)
    return artifact


def stage_key(slide: Slide, stage: str) -> str:
    before = _previous(slide, stage)
    inputs = before.key if before else [slide.um_per_px, [image.digest for image in slide.images]]
    return _key_after(inputs, slide, stage)


def _key_after(inputs: object, slide: Slide, stage: str) -> str:
    """Each key holds the one before it, so a change reaches all later stages and no earlier."""
    return digest_of(
        stage, inputs, slide.job.analysis.stage_digest(stage), _particular(slide, stage)
    )


def _stages_at_once(slide: Slide, stage: str, mapper: Mapper) -> list[str]:
    """This stage, and those right after it that have no artifact and run on the same workers."""
    stages, key = [stage], stage_key(slide, stage)
    for later in _FIELD_STAGES[_FIELD_STAGES.index(stage) + 1 :]:
        key = _key_after(key, slide, later)
        changes_workers = mapper.has_gpu and "segment" in (stage, later)
        if changes_workers or find_artifact(slide.job.store, later, key):
            break
        stages.append(later)
    return stages


def _files(slide: Slide, stage: str, failures: dict[int, Failure]) -> Files:
    results = {i: result for i, result in slide.unsaved[stage].items() if i not in failures}
    # Imported here, since a run that finds everything cached needs none of the science.
    return import_module(f"tasks.stages.{stage}").files(slide, results)


def _graded(slide: Slide, mapper: Mapper) -> Files:
    """On a worker, or finding overlaps would set the pace of a whole cluster."""
    (outcome,) = mapper(grade_whole_slide, [WholeSlide(slide)])
    if isinstance(outcome, Failure):
        raise TransientError(outcome.message)
    return outcome


def _rejected_labels(slide: Slide) -> dict[int, Failure]:
    # The real cause names a file, so it stays out of the artifact.
    failure = Failure(message="Its labels were rejected.")
    return {index: failure for index, image in enumerate(slide.images) if image.failure}


def _particular(slide: Slide, stage: str) -> object:
    """What this stage takes from the slide itself, besides its images."""
    if stage == "segment" and ENGINES[slide.job.analysis.engine].reads_stain:
        return slide.grade_settings.stain
    if stage == "untangle":
        return [(slide.labels_of(image), bool(image.failure)) for image in slide.images]
    return slide.grade_settings.model_dump() if stage == "grade" else None


def _previous(slide: Slide, stage: str) -> Artifact | None:
    position = CACHED_STAGES.index(stage)
    return slide.artifacts[CACHED_STAGES[position - 1]] if position else None
