"""Zeiss CZI scans. All scenes of a file are regions of one smear."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from sperm_core.formats.czi import czi_pixel_sizes, read_czi
from sperm_core.formats.damage import TruncatedError
from sperm_core.scans.scan import LARGEST_CAMERA_PIXELS, Scan, several_planes, square_pixel_um
from sperm_core.scans.tiles import Box

_SIDE_PX = 64


def is_czi_scan(file: BinaryIO) -> bool:
    """Tell from its directory whether a scene is larger than a field. S3 serves that by range."""
    corners: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for axes in _stored_pictures(file):
        scene = axes.get(b"S", (0, 1))[0]
        start, size = np.transpose([axes[b"X"], axes[b"Y"]])
        first, last = corners.get(scene, (start, start))
        corners[scene] = first, last = np.minimum(first, start), np.maximum(last, start + size)
        if np.prod(last - first) > LARGEST_CAMERA_PIXELS:
            return True
    return False


def _stored_pictures(file: BinaryIO) -> Iterator[dict[bytes, tuple[int, int]]]:
    """Give the start and the size of each picture along each of its axes."""

    def read(layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    file.seek(*read("<84xq"))
    kind, n_pictures = read("<16s16xi124x")
    if kind != b"ZISRAWDIRECTORY\0":
        raise TruncatedError
    for _ in range(n_pictures):
        axes = [read("<c3xii8x") for _ in range(*read("<28xi"))]
        yield {axis: (start, size) for axis, start, size in axes}


class CziScan(Scan):
    def __init__(self, reader: Any) -> None:
        self._reader, self._bounds = reader, reader.total_bounding_rectangle
        ranges = reader.total_bounding_box
        if any(end - start > 1 for axis, (start, end) in ranges.items() if axis not in "XY"):
            raise several_planes()
        self.shape = self._bounds.h, self._bounds.w
        self.regions = {
            number + 1: Box(x - self._bounds.x, y - self._bounds.y, width, height)
            for number, (x, y, width, height) in reader.scenes_bounding_rectangle_no_pyramid.items()
        }
        self.um_per_px = square_pixel_um(*czi_pixel_sizes(reader))

    def read(self, box: Box, shrink: float = 1) -> np.ndarray:
        region = self._bounds.x + box.left, self._bounds.y + box.top, box.width, box.height
        # Shrinking skips pixels, so half of it is left to the caller.
        return read_czi(self._reader, roi=region, zoom=min(1.0, 2 / shrink))

    def fingerprint(self) -> bytes:
        height, width = self.shape
        diagonal = np.linspace((0, 0), (width - _SIDE_PX, height - _SIDE_PX), 16).astype(int)
        samples = (self.read(Box(x, y, _SIDE_PX, _SIDE_PX)).tobytes() for x, y in diagonal.tolist())
        return b"".join([self._reader.raw_metadata.encode(), *samples])

    def check_whole(self) -> None:
        """Leave it to the reader, which needs the directory and metadata at the end of the file."""
