"""Preprocess: each field's bare glass, size and exposure."""

from collections.abc import Iterable, Iterator

import numpy as np

from sperm_core.base.sperm import Shape
from sperm_core.formats.images import decode_image
from sperm_core.preprocess.illumination import GLASS_UM_PER_PX
from sperm_core.preprocess.preprocess import preprocess
from sperm_core.preprocess.thumbnail import THUMBNAIL_UM_PER_PX
from tasks.stages.work import FieldWork, Slide
from tasks.storage.stack import Packed, pack, stack_files
from tasks.store.artifacts import Artifact, Files
from tasks.store.stacks import read_details, read_field, read_images
from tasks.store.store import Store

_GLASS, _THUMBNAIL = "glass", "thumbnail"


def run_field(work: FieldWork) -> tuple[Packed, Packed]:
    image = work.read(decode_image)
    field = preprocess(image, work.um_per_px, work.job.settings.preprocess)
    work.in_hand["preprocess"] = image, field.glass
    glass = pack(np.moveaxis(field.glass, 2, 0), field_shape=field.shape, flags=field.flags)
    return glass, pack(field.thumbnail[None])


def files(slide: Slide, fields: dict[int, tuple[Packed, Packed]]) -> Files:
    glass, thumbnails = ({i: pair[which] for i, pair in fields.items()} for which in (0, 1))
    return {
        **stack_files(_GLASS, glass, len(slide.images), GLASS_UM_PER_PX),
        **stack_files(_THUMBNAIL, thumbnails, len(slide.images), THUMBNAIL_UM_PER_PX),
    }


def image_and_glass(work: FieldWork) -> tuple[np.ndarray, np.ndarray]:
    if in_hand := work.in_hand.pop("preprocess", None):
        return in_hand
    glass, _ = read_field(work.job.store, work.artifacts["preprocess"], _GLASS, work.index)
    return work.read(decode_image), np.moveaxis(glass, 0, 2).copy()


def read_shape_and_flags(store: Store, artifact: Artifact, index: int) -> tuple[Shape, list[str]]:
    details = read_details(store, artifact, _GLASS, index)
    height, width = details["field_shape"]
    return (height, width), list(details["flags"])


def read_thumbnails(
    store: Store, artifact: Artifact, indices: Iterable[int]
) -> Iterator[np.ndarray]:
    return (image[0].copy() for image in read_images(store, artifact, _THUMBNAIL, indices))
