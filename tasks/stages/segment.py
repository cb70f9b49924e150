"""Segment: the engine's maps of each field."""

import json
from collections.abc import Sequence
from dataclasses import replace

from sperm_core.base.errors import InputError
from sperm_core.base.segmentation import PRECISION, Segmentation, StainedField
from sperm_core.preprocess.illumination import with_glass_outside
from tasks.stages.preprocess import image_of, preprocessed_of
from tasks.stages.work import FieldWork
from tasks.store.artifacts import Artifacts, Files
from tasks.store.stacks import Picture, read_details, read_picture, stack_files
from tasks.store.store import Store

NAME = "segment"
_MAPS = "maps"


def run_fields(works: Sequence[FieldWork]) -> Sequence[Segmentation]:
    job, fields = works[0].job, [stained_field(work) for work in works]
    try:
        found = job.engine.segmenter().segment(fields, job.settings.segment, job.device)
    except InputError as error:
        # The fault is this worker's, so it must not be cached as the field's.
        raise RuntimeError(error) from error
    for work, maps in zip(works, found, strict=True):
        # The next stage gets what it would have read from the store.
        work.in_memory.segmentation = replace(maps, details=json.loads(json.dumps(maps.details)))
    return found


def files(fields: dict[int, Segmentation], um_per_px: float) -> Files:
    pictures = {
        index: Picture(maps.channels, {"field_shape": maps.field_shape, "details": maps.details})
        for index, maps in fields.items()
    }
    return stack_files(_MAPS, pictures, fields[min(fields)].um_per_px if fields else um_per_px)


def segmentation_of(work: FieldWork) -> Segmentation:
    if work.in_memory.segmentation:
        return work.in_memory.segmentation
    maps = read_picture(work.job.store, work.artifacts[NAME], _MAPS, work.index)
    height, width = maps.details["field_shape"]
    return Segmentation(maps.pixels, (height, width), work.um_per_px, maps.details["details"])


def from_field(work: FieldWork) -> object:
    return work.stain if work.job.engine.reads_stain else None


def read_precision(store: Store, artifacts: Artifacts, index: int) -> str:
    return read_details(store, artifacts[NAME], _MAPS, index)["details"].get(PRECISION, "float32")


def stained_field(work: FieldWork) -> StainedField:
    field = preprocessed_of(work)
    image = with_glass_outside(image_of(work), field.glass, field.lit)
    return StainedField(image, field.glass, work.um_per_px, work.stain, work.core)
