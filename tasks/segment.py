"""Segment: the engine's maps of each field."""

from sperm_core.engines import ENGINES
from sperm_core.errors import InputError
from sperm_core.formats.images import decode_image
from sperm_core.segmentation import Segmentation, StainedField
from tasks.preprocess import read_preprocessed
from tasks.stage_run import StageRun
from tasks.store.artifacts import Files
from tasks.store.stack import StackWriter, read_field
from tasks.work import FieldWork

_MAPS = "maps"


def run(stage: StageRun) -> Files:
    stack = StackWriter(_MAPS, len(stage.slide.images))
    um_per_px = stage.slide.um_per_px
    for index, maps in stage.each_field(_segment):
        stack.add(index, maps.channels, field_shape=maps.field_shape, details=maps.details)
        um_per_px = maps.um_per_px
    return stack.files(um_per_px)


def read_segmentation(work: FieldWork) -> Segmentation:
    channels, about = read_field(work.job.store, work.artifacts["segment"], _MAPS, work.index)
    height, width = about["field_shape"]
    return Segmentation(channels, (height, width), work.um_per_px, about["details"])


def _segment(work: FieldWork) -> Segmentation:
    job = work.job
    glass = read_preprocessed(job.store, work.artifacts["preprocess"], work.index).glass
    field = StainedField(work.read(decode_image), glass, work.um_per_px, work.stain)
    try:
        segmenter = ENGINES[job.analysis.engine].segmenter()
        return segmenter.segment([field], job.settings.segment, job.device)[0]
    except InputError as error:
        # The fault is this worker's, so it must not be cached as the field's.
        raise RuntimeError(error) from error
