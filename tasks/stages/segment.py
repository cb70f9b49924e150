"""Segment: the engine's maps of each field."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from sperm_core.base.errors import InputError
from sperm_core.base.segmentation import PRECISION, Segmentation, StainedField
from sperm_core.engines.feeding import segment_in_batches
from sperm_core.preprocess.illumination import with_glass_outside
from tasks.stages.preprocess import image_of, preprocessed_of
from tasks.stages.work import FieldWork, Job, Slide
from tasks.storage.stack import Packed, pack, stack_files
from tasks.store.artifacts import Artifacts, Files
from tasks.store.stacks import read_details, read_field
from tasks.store.store import Store

NAME = "segment"
_MAPS = "maps"

_Result = tuple[Packed, float]
"""The maps, and their pixel size."""


def run_field(work: FieldWork) -> _Result:
    (maps,) = _segment(work.job, [stained_field(work)])
    # The next stage gets what it would have read from the store.
    work.in_memory.segmentation = replace(maps, details=json.loads(json.dumps(maps.details)))
    return _packed(maps)


def run_together(works: Sequence[FieldWork]) -> list[Future[_Result]]:
    """Segment on a GPU, which is quicker than one thread can feed it."""
    return segment_in_batches(works, stained_field, partial(_segment, works[0].job), _packed)


def files(slide: Slide, fields: dict[int, _Result]) -> Files:
    um_per_px = fields[min(fields)][1] if fields else slide.um_per_px
    maps = {index: packed for index, (packed, _) in fields.items()}
    return stack_files(_MAPS, maps, len(slide.images), um_per_px)


def segmentation_of(work: FieldWork) -> Segmentation:
    if work.in_memory.segmentation:
        return work.in_memory.segmentation
    channels, about = read_field(work.job.store, work.artifacts[NAME], _MAPS, work.index)
    height, width = about["field_shape"]
    return Segmentation(channels, (height, width), work.um_per_px, about["details"])


def from_slide(slide: Slide) -> object:
    return slide.grade_settings.stain if slide.job.engine.reads_stain else None


def read_precision(store: Store, artifacts: Artifacts, index: int) -> str:
    return read_details(store, artifacts[NAME], _MAPS, index)["details"].get(PRECISION, "float32")


def stained_field(work: FieldWork) -> StainedField:
    field = preprocessed_of(work)
    image = with_glass_outside(image_of(work), field.glass, field.lit)
    return StainedField(image, field.glass, work.um_per_px, work.stain, work.core)


def _segment(job: Job, fields: Sequence[StainedField]) -> Sequence[Segmentation]:
    try:
        return job.engine.segmenter().segment(fields, job.settings.segment, job.device)
    except InputError as error:
        # The fault is this worker's, so it must not be cached as the field's.
        raise RuntimeError(error) from error


def _packed(maps: Segmentation) -> _Result:
    return pack(maps.channels, field_shape=maps.field_shape, details=maps.details), maps.um_per_px
