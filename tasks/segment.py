"""Segment: the network's maps of each field."""

from sperm_core.errors import InputError
from sperm_core.formats.images import decode_image
from sperm_core.segment.maps import PartMaps
from tasks.preprocess import read_preprocessed
from tasks.store.artifacts import Files
from tasks.store.stack import StackWriter, read_field
from tasks.work import FieldWork, StageRun

_MAPS = "maps"


def run(stage: StageRun) -> Files:
    stack = StackWriter(_MAPS, len(stage.slide.images))
    um_per_px = stage.slide.um_per_px
    for index, maps in stage.each_field(_segment):
        stack.add(index, maps.channels, field_shape=maps.field_shape)
        um_per_px = maps.um_per_px
    return stack.files(um_per_px)


def read_maps(work: FieldWork) -> PartMaps:
    channels, details = read_field(work.job.store, work.artifacts["segment"], _MAPS, work.index)
    height, width = details["field_shape"]
    return PartMaps(channels, (height, width), work.um_per_px)


def _segment(work: FieldWork) -> PartMaps:
    # Only workers pay for importing PyTorch.
    from sperm_core.segment.model import cached_model
    from sperm_core.segment.predict import predict_maps

    job, settings = work.job, work.job.settings.segment
    try:
        model = cached_model(settings.weights_file, job.device)
    except InputError as error:
        # The fault is this worker's, so it must not be cached as the field's.
        raise RuntimeError(error) from error
    glass = read_preprocessed(job.store, work.artifacts["preprocess"], work.index).glass
    return predict_maps(model, work.read(decode_image), glass, work.um_per_px, settings.tile_px)
