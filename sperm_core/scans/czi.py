"""Zeiss CZI scans. All scenes of a file are regions of one smear."""

from typing import Any

import numpy as np

from sperm_core.formats.czi import czi_pixel_sizes, czi_rgb
from sperm_core.scans.scan import LARGEST_CAMERA_PIXELS, Scan, several_planes, square_pixel_um
from sperm_core.scans.tiles import Box

_SIDE_PX = 64


def is_czi_scan(reader: Any) -> bool:
    scenes = [*reader.scenes_bounding_rectangle.values()] or [reader.total_bounding_rectangle]
    return any(scene.w * scene.h > LARGEST_CAMERA_PIXELS for scene in scenes)


class CziScan(Scan):
    def __init__(self, reader: Any) -> None:
        self._reader, self._bounds = reader, reader.total_bounding_rectangle
        ranges = reader.total_bounding_box
        if any(end - start > 1 for axis, (start, end) in ranges.items() if axis not in "XY"):
            raise several_planes()
        self.shape = self._bounds.h, self._bounds.w
        self.um_per_px = square_pixel_um(*czi_pixel_sizes(reader))

    def read(self, box: Box, shrink: float = 1) -> np.ndarray:
        region = self._bounds.x + box.left, self._bounds.y + box.top, box.width, box.height
        # Shrinking skips pixels, so half of it is left to the caller.
        return czi_rgb(self._reader.read(roi=region, zoom=min(1.0, 2 / shrink)))

    def fingerprint(self) -> bytes:
        height, width = self.shape
        diagonal = np.linspace((0, 0), (width - _SIDE_PX, height - _SIDE_PX), 16).astype(int)
        samples = (self.read(Box(x, y, _SIDE_PX, _SIDE_PX)).tobytes() for x, y in diagonal.tolist())
        return b"".join([self._reader.raw_metadata.encode(), *samples])

    def check_whole(self) -> None:
        """Leave it to the reader, which needs the directory and metadata at the end of the file."""
