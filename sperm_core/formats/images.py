"""Micrographs, from the bytes of a file to RGB as a viewer shows it."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sperm_core.errors import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff"})
MAX_MEGAPIXELS = 100

# Our own limit is checked from the header, and gives a better message than Pillow's.
Image.MAX_IMAGE_PIXELS = None


def decode_image(data: bytes) -> np.ndarray:
    """Height x width x 3, uint8. The format is told by content, never by the file's name."""
    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "BMP", "TIFF")) as image:
            check_size(image.height, image.width)
            if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                raise InputError("The TIFF has several pages. Save each field as its own file.")
            upright = ImageOps.exif_transpose(image)
            is_deep = upright.mode.startswith(("I", "F"))
            return as_rgb(np.asarray(upright if is_deep else upright.convert("RGB")))
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError("The file is not a JPEG, PNG, BMP or TIFF image.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise InputError(f"The image is damaged: {error}.") from error


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Grey, RGB or RGBA of any depth as uint8 RGB."""
    if pixels.ndim == 2:
        pixels = np.stack([pixels] * 3, axis=-1)
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.size == 0:
        raise InputError(f"An image is height x width, or x 3 for RGB, not {pixels.shape}.")
    pixels = pixels[..., :3]
    if pixels.dtype != np.uint8:
        if not np.isfinite(pixels).all():
            raise InputError("The image holds values that are not finite numbers.")
        # Only brightness relative to the glass matters, so 12 bits in 16 need no special case.
        brightest = float(np.percentile(pixels, 99.9)) or 1.0
        pixels = np.clip(pixels * (240 / brightest), 0, 255).round().astype(np.uint8)
    return np.ascontiguousarray(pixels)


def check_size(height: float, width: float, when: str = "") -> None:
    megapixels = height * width / 1e6
    if megapixels > MAX_MEGAPIXELS:
        raise InputError(
            f"The image has {megapixels:.0f} megapixels{when}, and the limit is "
            f"{MAX_MEGAPIXELS}. Cut it into smaller fields."
        )
