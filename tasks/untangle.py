"""Untangle: one mask per sperm, from the maps or from a person's labels."""

from sperm_core.sperm import Shape, Sperm
from tasks.segment import read_maps
from tasks.store.artifacts import Failure, Files
from tasks.store.corrections import kept_masks
from tasks.store.masks import MASKS, add_masks
from tasks.store.stack import StackWriter
from tasks.work import FieldWork, StageRun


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
    # Only workers pay for importing scikit-learn.
    from sperm_core.untangle.untangle import untangle

    maps = read_maps(work)
    if work.labels:
        return kept_masks(work.job.store, work.labels), maps.field_shape
    return untangle(maps, work.job.settings.untangle), maps.field_shape
