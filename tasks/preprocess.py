"""Preprocess: each field's bare glass, size and exposure."""

import numpy as np

from sperm_core.formats.images import decode_image
from sperm_core.preprocess.illumination import GLASS_UM_PER_PX
from sperm_core.preprocess.preprocess import Preprocessed, preprocess
from sperm_core.preprocess.thumbnail import THUMBNAIL_UM_PER_PX
from tasks.stage_run import StageRun
from tasks.store.artifacts import Artifact, Files
from tasks.store.stack import StackWriter, read_field
from tasks.store.store import Store
from tasks.work import FieldWork

_GLASS, _THUMBNAIL = "glass", "thumbnail"


def run(stage: StageRun) -> Files:
    stack = StackWriter(_GLASS, len(stage.slide.images))
    thumbnails = StackWriter(_THUMBNAIL, len(stage.slide.images))
    for index, field in stage.each_field(_preprocess):
        stack.add(index, np.moveaxis(field.glass, 2, 0), field_shape=field.shape, flags=field.flags)
        thumbnails.add(index, field.thumbnail[None])
    return {**stack.files(GLASS_UM_PER_PX), **thumbnails.files(THUMBNAIL_UM_PER_PX)}


def read_preprocessed(store: Store, artifact: Artifact, index: int) -> Preprocessed:
    glass, details = read_field(store, artifact, _GLASS, index)
    (thumbnail,), _ = read_field(store, artifact, _THUMBNAIL, index)
    height, width = details["field_shape"]
    return Preprocessed(
        (height, width), np.moveaxis(glass, 0, 2).copy(), thumbnail, tuple(details["flags"])
    )


def _preprocess(work: FieldWork) -> Preprocessed:
    image = work.read(decode_image)
    return preprocess(image, work.um_per_px, work.job.settings.preprocess)
