"""Caching by content, the same for each stage from preprocess to grade."""

from importlib import import_module

from sperm_core.engines import ENGINES
from tasks.mapper import Mapper
from tasks.stage_run import StageRun
from tasks.store.analysis import CACHED_STAGES
from tasks.store.artifacts import Artifact, commit_artifact, find_artifact
from tasks.store.store import digest_of
from tasks.work import Slide


class PassingFailureError(Exception):
    """Some fields failed in a way that may not recur."""


def find_cached(slide: Slide, stage: str) -> Artifact | None:
    return find_artifact(slide.job.store, stage, _key(slide, stage))


def compute(slide: Slide, stage: str, mapper: Mapper, is_last_try: bool) -> Artifact:
    """On the last try, fields that still fail do so alone."""
    before = _previous(slide, stage)
    inherited = before.failures if before else {}
    run = StageRun(slide, mapper, dict(inherited))
    # Imported here, since a run that finds everything cached needs none of the science.
    files = import_module(f"tasks.{stage}").run(run)

    key = _key(slide, stage)
    passing = {
        i: one.message for i, one in run.failures.items() if one.passing and i not in inherited
    }
    if passing:
        if not is_last_try:
            raise PassingFailureError
        # The next run looks under the usual key, finds nothing, and tries those fields again.
        key = digest_of(key, passing)
    return commit_artifact(slide.job.store, stage, key, files, run.failures)


def _key(slide: Slide, stage: str) -> str:
    """Each key holds the one before it, so a change reaches all later stages and no earlier."""
    before = _previous(slide, stage)
    inputs = before.key if before else [slide.um_per_px, [one.digest for one in slide.images]]
    return digest_of(
        stage, inputs, slide.job.analysis.stage_digest(stage), _particular(slide, stage)
    )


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
