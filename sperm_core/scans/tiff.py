"""SVS and other TIFF scans. Only the stored tiles under a region are read, so S3 serves ranges."""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from sperm_core.base.errors import InputError
from sperm_core.formats.damage import TruncatedError, check_compressed_end, start_of_final_zeros
from sperm_core.formats.pixels import MAX_MEGAPIXELS, as_rgb
from sperm_core.formats.tiff_metadata import TiffMetadata
from sperm_core.scans.scan import LARGEST_CAMERA_PIXELS, Scan, several_planes, square_pixel_um
from sperm_core.scans.tiles import Box

_LEAST_PYRAMID_PIXELS = 4096**2
_UM_PER_RESOLUTION_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
_TILES_IN_FINGERPRINT = 16
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


def is_tiff_scan(file: BinaryIO) -> bool:
    """Tell a scan from a camera's field, which may be tiled too, by its size."""
    tiff = TiffFile(file, name="image", _multifile=False)
    first = tiff.pages.first
    n_pixels = first.imagelength * first.imagewidth
    if not first.is_tiled:
        return n_pixels > MAX_MEGAPIXELS * 1e6
    if n_pixels > LARGEST_CAMERA_PIXELS or (tiff.is_svs and len(tiff.pages) > 1):
        return True
    return n_pixels >= _LEAST_PYRAMID_PIXELS and bool(first.subifds or tiff.series[0].is_pyramidal)


class TiffScan(Scan):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tiff = tiff = TiffFile(file, name="image", _multifile=False)
        # The label and the overview are series of their own, and smaller.
        self._series: Any = max(tiff.series, key=lambda series: series.keyframe.size)
        first, pages = self._series.keyframe, self._series.pages
        if any(page is None for page in pages):
            raise TruncatedError
        are_colours = len(pages) == 3 and first.samplesperpixel == 1 and "C" in self._series.axes
        if (len(pages) > 1 and not are_colours) or first.imagedepth > 1:
            raise several_planes()
        is_decoded_to_rgb = first.photometric == PHOTOMETRIC.YCBCR and first.compression in _JPEG
        if not (
            is_decoded_to_rgb or first.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
        ):
            raise InputError("The scan's colour model is not read. Export it as RGB.")
        if not _is_plain(first) and math.prod(first.chunks) > 3e6 * MAX_MEGAPIXELS:
            raise InputError("The image is too large to read in one piece. Save it as tiled TIFF.")
        metadata, number = TiffMetadata(tiff), tiff.series.index(self._series)
        self._colours = np.argsort(metadata.channel_order(number))
        self.shape = first.imagelength, first.imagewidth
        self.um_per_px = square_pixel_um(*(metadata.sizes_of(number) or self._tagged_sizes()))

    def read(self, box: Box, shrink: float = 1) -> np.ndarray:
        factors = {
            self.shape[1] / level.keyframe.imagewidth: level for level in self._series.levels
        }
        factor = max(factor for factor in factors if factor <= shrink)
        box = Box(*(int(value / factor) for value in box))
        channels = [self._read_page(page, box) for page in factors[factor].pages]
        pixels = channels[0] if len(channels) == 1 else np.concatenate(channels, axis=2)
        if pixels.shape[2] < 3:
            return as_rgb(pixels[..., 0])
        return as_rgb(pixels if [*self._colours] == [0, 1, 2] else pixels[..., self._colours])

    def fingerprint(self) -> bytes:
        page = self._series.pages[0]
        sizes = np.array(page.databytecounts, "<u8")
        spread = np.linspace(0, len(sizes) - 1, _TILES_IN_FINGERPRINT).astype(int)
        # These show the most.
        largest = np.argsort(sizes, kind="stable")[-_TILES_IN_FINGERPRINT:]
        parts = [sizes.tobytes()]
        for index in sorted({*spread, *largest}):
            parts.append(self._bytes(page.dataoffsets[index], min(int(sizes[index]), 1 << 20)))
        return b"".join(parts)

    def check_whole(self) -> None:
        tiff, size = self._tiff, self._tiff.filehandle.size
        pages = [*tiff.pages, *(page for level in self._series.levels for page in level.pages)]
        if any(self._bytes(tiff.pages.next_page_offset or 0, tiff.tiff.offsetsize)):
            raise TruncatedError
        if not all(page is not None and page.shape and page.dataoffsets for page in pages):
            raise TruncatedError
        end = max(int(np.add(page.dataoffsets, page.databytecounts).max()) for page in pages)
        first = self._series.keyframe
        if max([end, *(first.subifds or ())]) > size:
            raise TruncatedError
        zeros_from = start_of_final_zeros(self._file)
        if first.compression != COMPRESSION.NONE:
            check_compressed_end(zeros_from, end)
        elif zeros_from < 0.9 * end:
            raise TruncatedError

    def _tagged_sizes(self) -> tuple[float, float]:
        first = self._series.keyframe
        if stated := re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", first.description):
            return float(stated[1].replace(",", ".")), 0
        unit_um = _UM_PER_RESOLUTION_UNIT.get(first.tags.valueof("ResolutionUnit", 2), 0)
        resolutions = (first.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
        x_um, y_um = (unit_um * units / pixels if pixels else 0 for pixels, units in resolutions)
        return x_um, y_um

    def _read_page(self, page: Any, box: Box) -> np.ndarray:
        first = page.keyframe
        pixels = np.zeros((box.height, box.width, first.samplesperpixel), first.dtype)
        pieces = self._rows(page, box) if _is_plain(first) else self._stored_tiles(page, box)
        for piece, sample, top, left in pieces:
            piece = piece[max(0, box.top - top) :, max(0, box.left - left) :]
            target = pixels[max(0, top - box.top) :, max(0, left - box.left) :, sample:]
            shared = tuple(map(slice, np.minimum(piece.shape, target.shape)))
            target[shared] = piece[shared]
        return pixels

    def _stored_tiles(self, page: Any, box: Box) -> Iterator[tuple[np.ndarray, int, int, int]]:
        """Decode the tiles or strips under a box, each with its first sample, top and left."""
        first = page.keyframe
        height, width = first.tilelength or first.rowsperstrip, first.tilewidth or first.imagewidth
        n_rows, n_columns = -(-first.imagelength // height), -(-first.imagewidth // width)
        rows = range(box.top // height, min(-(-(box.top + box.height) // height), n_rows))
        columns = range(box.left // width, min(-(-(box.left + box.width) // width), n_columns))
        for sample, row, column in product(range(first.shaped[0]), rows, columns):
            index = (sample * n_rows + row) * n_columns + column
            if page.databytecounts[index]:
                data = self._bytes(page.dataoffsets[index], page.databytecounts[index])
                if first.compression in _JPEG and b"\xff\xd9" not in data[-16:]:
                    # The decoder would fill in the rest with grey.
                    raise InputError("This part of the scan is damaged. Copy the file again.")
                piece = first.decode(data, index, jpegtables=page.jpegtables)[0][0]
                yield piece, sample, row * height, column * width

    def _rows(self, page: Any, box: Box) -> Iterator[tuple[np.ndarray, int, int, int]]:
        """Read from pixels that are stored as they are, often in one strip."""
        first = page.keyframe
        n_planes, _, height, width, n_samples = first.shaped
        dtype = first.dtype.newbyteorder(self._tiff.byteorder)
        pixel_bytes = n_samples * dtype.itemsize
        for sample, row in product(range(n_planes), range(box.top, box.top + box.height)):
            start = page.dataoffsets[0] + ((sample * height + row) * width + box.left) * pixel_bytes
            data = self._bytes(start, box.width * pixel_bytes)
            yield np.frombuffer(data, dtype).reshape(1, -1, n_samples), sample, row, box.left

    def _bytes(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


def _is_plain(page: Any) -> bool:
    return bool(page.is_final and not page.is_tiled)
