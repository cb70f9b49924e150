"""Untangle: one mask per sperm, from the maps or from a person's labels."""

from sperm_core.engines import ENGINES
from sperm_core.sperm import Shape, Sperm
from tasks.segment import read_segmentation
from tasks.stage_run import StageRun
from tasks.store.artifacts import Failure, Files
from tasks.store.corrections import kept_masks
from tasks.store.masks import MASKS, add_masks
from tasks.store.stack import StackWriter
from tasks.work import FieldWork


def run(stage: StageRun) -> Files:
    images = stage.slide.images
    for index, image in enumerate(images):
        if image.failure:
            # The real cause names a file, so it stays out of the artifact.
            stage.failures.setdefault(index, Failure(message="Its labels were rejected."))
    stack = StackWriter(MASKS, len(images), is_labels=True)
    for index, (sperm, shape) in stage.each_field(_untangle):
        add_masks(stack, index, sperm, shape)
    return stack.files(stage.slide.um_per_px)


def _untangle(work: FieldWork) -> tuple[list[Sperm], Shape]:
    job, segmentation = work.job, read_segmentation(work)
    if work.labels:
        return kept_masks(job.store, work.labels), segmentation.field_shape
    untangler = ENGINES[job.analysis.engine].untangler()
    return untangler.find_sperm(segmentation, job.settings.untangle), segmentation.field_shape
