"""NDPI, MRXS and DICOM scans, which OpenSlide reads."""

from pathlib import Path

import numpy as np
from openslide import OpenSlide

from sperm_core.scans.scan import Scan, square_pixel_um
from sperm_core.scans.tiles import Box


class OpenSlideScan(Scan):
    def __init__(self, file: Path) -> None:
        self._slide = OpenSlide(file)
        self._about = about = dict(self._slide.properties)
        # MRXS holds the whole glass. QuPath, too, counts pixels from the corner of what is scanned.
        whole = zip(("x", "y", "width", "height"), (0, 0, *self._slide.dimensions), strict=True)
        self._bounds = Box(*(int(about.get(f"openslide.bounds-{name}", n)) for name, n in whole))
        self.shape = self._bounds.height, self._bounds.width
        sizes = (float(about.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        self.um_per_px = square_pixel_um(*sizes)

    def read(self, box: Box, shrink: float = 1) -> np.ndarray:
        level = self._slide.get_best_level_for_downsample(shrink)
        factor = self._slide.level_downsamples[level]
        corner = self._bounds.left + box.left, self._bounds.top + box.top
        size = int(box.width / factor), int(box.height / factor)
        return np.asarray(self._slide.read_region(corner, level, size).convert("RGB"))

    def fingerprint(self) -> bytes:
        return (self._about.get("openslide.quickhash-1") or repr(self._about)).encode()

    def check_whole(self) -> None:
        """Read the last tile of each level, which a file that was cut short lacks."""
        height, width = self.shape
        for factor in self._slide.level_downsamples:
            side = min(round(8 * factor), *self.shape)
            self.read(Box(width - side, height - side, side, side), factor)

    def close(self) -> None:
        self._slide.close()
