"""Files that were cut short, but that their decoder would take for whole.

A copy that is interrupted often leaves a file of full size, whose end is still zeros.
"""

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image

from sperm_core.base.errors import InputError

_CHUNK_BYTES = 1 << 16
_MOST_ZEROS_COMPRESSED = 256
"""No encoder ends its stream with a longer run."""
_PIXEL_BYTES = 8
"""A row may itself end in so many zeros: an empty colour, or padding."""
END_OF_JPEG, _START_OF_JPEG_DATA = b"\xff\xd9", b"\xff\xda"
_NOT_READ = re.compile(
    r"Unsupported (transfer|photometric|TIFF comp)|Attribute \w+ value|COMPRESSION|No pyramid"
)
_SURELY_DAMAGED = re.compile("Short read|Not enough data|Corrupt JPEG|Not a JPEG|Premature end")


class TruncatedError(InputError):
    def __init__(self) -> None:
        super().__init__("The image is damaged: the file is truncated. Copy it again.")


class DoubtfulError(OSError):
    """The file or its disk is at fault. Like any OSError, it is never cached."""

    def __init__(self, cause: object) -> None:
        super().__init__(errno.EIO, f"{cause}. If that recurs, the file is damaged")


@contextmanager
def faults_in_doubt(kind: type[Exception]) -> Iterator[None]:
    """Call a C library that opens files itself, and whose errors have no errno."""
    try:
        yield
    except kind as error:
        if _SURELY_DAMAGED.search(str(error)) or _NOT_READ.search(str(error)):
            raise
        raise DoubtfulError(error) from error


@contextmanager
def faults_as_damage(what: str) -> Iterator[None]:
    """Raise a fault of the file as an InputError. A fault of the disk stays an OSError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        # Decoders raise every kind of error on a damaged file, but never with an errno.
        if getattr(error, "errno", None):
            raise
        if _NOT_READ.search(str(error)):
            raise InputError(
                f"The {what} is stored in a way that is not read: {error}. Export it as an RGB "
                "TIFF, with JPEG or LZW compression."
            ) from error
        raise InputError(f"The {what} is damaged: {error}. Copy it again.") from error


def start_of_final_zeros(file: BinaryIO) -> int:
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(0, end - _CHUNK_BYTES))
        if kept := len(file.read(end - start).rstrip(b"\0")):
            return start + kept
        end = start
    return 0


def check_compressed_end(zeros_from: int, data_end: int) -> None:
    if data_end - zeros_from > _MOST_ZEROS_COMPRESSED:
        raise TruncatedError


def check_raw_end(
    file: BinaryIO, zeros_from: int, data: range, row_bytes: int, least_zeros: int
) -> None:
    """Tell an unfinished copy from a picture whose last rows are black.

    A black bar is narrow, and begins where a row of picture ends. An eyepiece's disc narrows
    before it ends. `data` is where the pixels lie. It ends with a row.
    """
    n_zeros = data.stop - zeros_from
    if n_zeros < least_zeros:
        return
    if zeros_from - data.start >= row_bytes:
        file.seek(zeros_from - row_bytes)
        last_row = np.frombuffer(file.read(row_bytes), np.uint8)
        is_disc = np.count_nonzero(last_row) < 0.4 * row_bytes
        # In a black frame, the row above ends in as many zeros as the last row of picture does.
        right_margin = last_row[: max(0, n_zeros % row_bytes - _PIXEL_BYTES)]
        is_bar = not right_margin.any() and n_zeros < len(data) / 4
        if is_disc or is_bar:
            return
    raise TruncatedError


def check_end(file: BinaryIO, image: Image.Image) -> None:
    """Check a file that Pillow has opened and not yet decoded."""
    zeros_from, size = start_of_final_zeros(file), file.seek(0, io.SEEK_END)
    if zeros_from == size:
        return
    tiles = getattr(image, "tile", None)
    if image.format in ("JPEG", "MPO"):
        # Cameras pad their files with zeros, but after the end of the picture.
        file.seek(0)
        data = file.read(zeros_from)
        if data.rfind(END_OF_JPEG) < data.rfind(_START_OF_JPEG_DATA):
            raise TruncatedError
    elif tiles and tiles[0].codec_name in ("raw", "ppm"):
        start = tiles[0].offset
        if row_bytes := (size - start) // image.height:
            pixels = range(start, start + row_bytes * image.height)
            check_raw_end(file, zeros_from, pixels, row_bytes, row_bytes)
    elif image.format == "PNG":
        file.seek(max(0, zeros_from - 8))
        if file.read(4) != b"IEND":
            check_compressed_end(zeros_from, size)
    else:
        check_compressed_end(zeros_from, size)


def check_not_filled(jpeg: np.ndarray) -> None:
    """Recovery tools close a cut file properly, and the decoder fills in the rest with mid grey."""
    if (jpeg[-4:] == 128).all() and (jpeg[:4] != 128).any():
        raise TruncatedError
