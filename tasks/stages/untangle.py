"""Untangle: one mask per sperm, from the maps or from a person's labels."""

from dataclasses import replace

from sperm_core.base.layers import from_layers, to_layers
from sperm_core.base.sperm import Shape, Sperm
from sperm_core.scans.seams import belongs_to
from tasks.stages.preprocess import preprocessed_of
from tasks.stages.segment import segmentation_of, stained_field
from tasks.stages.work import FieldWork, Slide
from tasks.storage.stack import Packed, pack, stack_files
from tasks.store.artifacts import Artifact, Failure, Files
from tasks.store.people.corrections import kept_masks
from tasks.store.stacks import read_field
from tasks.store.store import Store

NAME = "untangle"
MASKS = "masks"


def run_field(work: FieldWork) -> Packed:
    from sperm_core.cytoplasm.find import with_cytoplasm

    job, segmentation = work.job, segmentation_of(work)
    if work.labels:
        sperm = kept_masks(job.store, work.labels, work.sperm_ids)
    else:
        segmentation = replace(segmentation, lit=preprocessed_of(work).lit, core=work.core)
        sperm = job.engine.untangler().find_sperm(segmentation, job.settings.untangle)
        sperm = with_cytoplasm(sperm, stained_field(work))
    if work.tile:
        sperm = [cell for cell in sperm if belongs_to(cell, work.tile)]
    work.in_memory.masks = sperm, segmentation.field_shape
    return pack_masks(sperm, segmentation.field_shape)


def files(slide: Slide, fields: dict[int, Packed]) -> Files:
    return stack_files(MASKS, fields, len(slide.images), slide.um_per_px, is_labels=True)


def from_slide(slide: Slide) -> object:
    return [
        (slide.labels_of(image), slide.sperm_ids_of(image), bool(image.failure))
        for image in slide.images
    ]


def rejected_labels(slide: Slide) -> dict[int, Failure]:
    # The real cause names a file, so it stays out of the artifact.
    failure = Failure(message="Its labels were rejected.")
    return {index: failure for index, image in enumerate(slide.images) if image.failure}


def masks_of(work: FieldWork) -> tuple[list[Sperm], Shape]:
    return work.in_memory.masks or read_masks(work.job.store, work.artifacts[NAME], work.index)


def pack_masks(sperm: list[Sperm], shape: Shape) -> Packed:
    about = [
        {"confidence": float(cell.confidence), "flags": cell.flags, "source": cell.source}
        for cell in sperm
    ]
    return pack(to_layers(sperm, shape), is_labels=True, sperm=about)


def read_masks(store: Store, artifact: Artifact, index: int) -> tuple[list[Sperm], Shape]:
    """Read a field's sperm in the order of their ids, and its shape."""
    layers, details = read_field(store, artifact, MASKS, index)
    sperm = [
        replace(cell, **(about | {"flags": tuple(about["flags"])}))
        for cell, about in zip(from_layers(layers), details["sperm"], strict=True)
    ]
    return sperm, layers.shape[1:]
