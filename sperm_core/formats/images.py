"""Micrographs, from a file to RGB as a viewer shows it. Its content tells the format."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sperm_core.base.errors import InputError
from sperm_core.formats.focus_stacks import PagesAre, choose_planes
from sperm_core.formats.pixels import as_rgb, check_size, turned_upright
from sperm_core.formats.tiff import Tiff

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".btf", ".tf8"})
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_AT = 24
_ORIENTATION_TAG = 274

# Our own limit is checked from the header, and gives a better message than Pillow's.
Image.MAX_IMAGE_PIXELS = None


@dataclass(frozen=True)
class Contents:
    n_pixels: int
    """Of its largest picture."""
    planes: tuple[int | None, ...] = (None,)
    """One for each field, for `decode_image`. None if the file holds just one picture."""
    um_per_px: float | None = None
    note: str | None = None


def inspect_image(source: Path | bytes, pages_are: PagesAre = "auto") -> Contents:
    """From the header alone, unless the file has several pages."""
    with _opened(source) as image:
        if not isinstance(image, Tiff):
            return Contents(image.height * image.width)
        if len(image.planes) == 1:
            return Contents(image.n_pixels, um_per_px=image.um_per_px())
        planes, note = choose_planes(image, pages_are)
        return Contents(image.n_pixels, planes, image.um_per_px(), note)


def metadata_um_per_px(source: Path | BinaryIO) -> float | None:
    with _opened(source) as image:
        return image.um_per_px() if isinstance(image, Tiff) else None


def decode_image(source: Path | bytes, plane: int | None = None) -> np.ndarray:
    """Height x width x 3, uint8. Without a plane, the file must hold one field."""
    with _opened(source) as image:
        if isinstance(image, Tiff):
            if plane is None and len(image.planes) > 1:
                (plane, *others), _ = choose_planes(image, "auto")
                if others:
                    raise InputError("The TIFF holds several fields. Give one page, as an array.")
            return image.read(plane or 0)
        data = source if isinstance(source, bytes) else source.read_bytes()
        if image.format == "PNG" and data[_PNG_DEPTH_AT] == 16:
            # Pillow keeps only the high byte of colour, and so 4 bits of a 12-bit camera's.
            deep = imagecodecs.png_decode(data)
            deep = deep[..., 0] if deep.shape[2:] == (2,) else deep
            return as_rgb(turned_upright(deep, image.getexif().get(_ORIENTATION_TAG, 1)))
        if image.format in ("JPEG", "MPO") and _ends_in_grey(image):
            raise InputError("The image is damaged: the file is truncated.")
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _ends_in_grey(jpeg: Image.Image) -> bool:
    """Recovery tools close a cut file properly, and the decoder fills in the rest with mid grey."""
    top, bottom = (np.asarray(jpeg.crop((0, y, jpeg.width, y + 4))) for y in (0, jpeg.height - 4))
    return bool((bottom == 128).all() and (top != 128).any())


@contextmanager
def _opened(source: Path | bytes | BinaryIO) -> Iterator[Tiff | Image.Image]:
    """A fault of the file is an InputError. A fault of the disk stays an OSError."""
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    with source.open("rb") if isinstance(source, Path) else source as file:
        is_tiff = file.read(4) in _TIFF_MAGIC
        file.seek(0)
        try:
            if is_tiff:
                yield Tiff(file)
            else:
                image = Image.open(file, formats=("JPEG", "PNG", "BMP"))
                check_size(image.height * image.width)
                yield image
        except UnidentifiedImageError as error:
            raise InputError("The file is not a JPEG, PNG, BMP or TIFF image.") from error
        except (InputError, MemoryError):
            raise
        except Exception as error:
            # Decoders raise every kind of error on a damaged file, but never with an errno.
            if getattr(error, "errno", None):
                raise
            raise InputError(f"The image is damaged: {error}.") from error
