"""Finding and reading the labelled fields in a folder."""

import hashlib
import json
from pathlib import Path

import numpy as np

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Sperm
from sperm_core.formats.images import IMAGE_SUFFIXES, decode_image
from sperm_core.formats.labelme import decode_labelme
from sperm_core.formats.labels import PROVENANCE_FILE
from sperm_core.formats.parsing import as_written, group_masks, read_masks

LabelledFields = dict[Path, list[Path]]
"""Each image, with its parsing masks or its one LabelMe file."""


def is_held_out(field_id: str) -> bool:
    """Tell by its name alone whether a field is the one in eight that is never trained on."""
    return hashlib.sha256(field_id.encode()).digest()[0] % 8 == 0


def labelled_fields(folder: Path) -> LabelledFields:
    """List those in `images/` and `parsing/` if it has these, else every LabelMe file below it."""
    if masks := group_masks((folder / "parsing").glob("*")):
        images = _images(folder / "images")
        fields = {image: masks[image.stem] for image in images if image.stem in masks}
    else:
        fields = {}
        for file in sorted(folder.rglob("[!.]*.json")):
            if file.name == PROVENANCE_FILE:
                continue
            first, *_ = fields.setdefault(_image_of(file, folder), [file])
            if first != file:
                raise InputError(f"{first} and {file} label the same image. Keep one.")
    if not fields:
        raise InputError(
            f"{folder} holds no labelled fields. Give a folder of LabelMe files, or one with "
            "images/ and, in parsing/, a mask per sperm named <image stem>-<k>.png."
        )
    return fields


def read_field(image_file: Path, label_files: list[Path]) -> tuple[np.ndarray, list[Sperm]]:
    try:
        image = decode_image(image_file.read_bytes())
    except InputError as error:
        raise InputError(f"{image_file}: {error}") from error
    first = label_files[0]
    if first.suffix != ".json":
        return image, [as_written(cell) for cell in read_masks(label_files, image.shape[:2])]
    labels = decode_labelme(first.read_bytes(), str(first), image.shape[:2])
    if labels.warnings:
        # The network would learn that the part is background.
        raise InputError(labels.warnings[0])
    return image, [as_written(cell) for cell in labels.sperm]


def content_digest(fields: LabelledFields) -> str:
    digest = hashlib.sha256()
    for image, labels in fields.items():
        for file in (image, *labels):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _image_of(file: Path, root: Path) -> Path:
    """Find the image of its name beside it, the one that it points to, or the one in `images/`."""
    try:
        named = file.parent / json.loads(file.read_bytes())["imagePath"].replace("\\", "/")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is not a LabelMe file. Move it out of {root}.") from error
    beside, apart = (
        [image for image in _images(folder) if image.stem == file.stem]
        for folder in (file.parent, root / "images")
    )
    for image in (*beside, named, *apart):
        if image.is_file():
            return image.resolve()
    raise InputError(f"The image of {file} is not at {named}. Put it beside that file.")


def _images(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("*")) if file.suffix.lower() in IMAGE_SUFFIXES]
