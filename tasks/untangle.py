"""Untangle: one mask per sperm, from the maps or from a person's labels."""

from sperm_core.engines import ENGINES
from tasks.segment import segmentation_of
from tasks.store.artifacts import Files
from tasks.store.corrections import kept_masks
from tasks.store.masks import MASKS, pack_masks
from tasks.store.stack import Packed, stack_files
from tasks.work import FieldWork, Slide


def run_field(work: FieldWork) -> Packed:
    job, segmentation = work.job, segmentation_of(work)
    if work.labels:
        sperm = kept_masks(job.store, work.labels)
    else:
        untangler = ENGINES[job.analysis.engine].untangler()
        sperm = untangler.find_sperm(segmentation, job.settings.untangle)
    work.in_hand["untangle"] = sperm, segmentation.field_shape
    return pack_masks(sperm, segmentation.field_shape)


def files(slide: Slide, fields: dict[int, Packed]) -> Files:
    return stack_files(MASKS, fields, len(slide.images), slide.um_per_px, is_labels=True)
