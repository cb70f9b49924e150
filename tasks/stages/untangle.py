"""Untangle: one mask per sperm, from the maps or from a person's labels."""

from dataclasses import replace

from sperm_core.base.layers import from_layers, to_layers
from sperm_core.base.sperm import Shape, Sperm
from sperm_core.engines.registry import ENGINES
from tasks.stages.segment import segmentation_of
from tasks.stages.work import FieldWork, Slide
from tasks.storage.stack import Packed, pack, stack_files
from tasks.store.artifacts import Artifact, Files
from tasks.store.corrections import kept_masks
from tasks.store.stacks import read_field
from tasks.store.store import Store

MASKS = "masks"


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


def pack_masks(sperm: list[Sperm], shape: Shape) -> Packed:
    about = [
        {"confidence": float(cell.confidence), "flags": cell.flags, "source": cell.source}
        for cell in sperm
    ]
    return pack(to_layers(sperm, shape), is_labels=True, sperm=about)


def read_masks(store: Store, artifact: Artifact, index: int) -> tuple[list[Sperm], Shape]:
    """A field's sperm in the order of their ids, and its shape."""
    layers, details = read_field(store, artifact, MASKS, index)
    sperm = [
        replace(cell, **(about | {"flags": tuple(about["flags"])}))
        for cell, about in zip(from_layers(layers), details["sperm"], strict=True)
    ]
    return sperm, layers.shape[1:]
