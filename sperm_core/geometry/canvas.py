"""A window of the field at full resolution, in which one sperm is drawn."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.segmentation import Segmentation


@dataclass(frozen=True, eq=False)
class Canvas:
    maps: Segmentation
    top: int
    left: int
    shape: tuple[int, int]

    @classmethod
    def around(cls, maps: Segmentation, points: np.ndarray, margin_um: float) -> Canvas:
        """Take the part of the field within a margin of these points' bounding box."""
        pixels = _to_field(maps, points)
        margin = margin_um / maps.field_um_per_px + 1
        last = np.array(maps.field_shape) - 1
        low = np.clip(np.floor(pixels.min(axis=0) - margin), 0, last).astype(int)
        high = np.clip(np.ceil(pixels.max(axis=0) + margin), 0, last).astype(int)
        height, width = (high + 1 - low).tolist()
        return cls(maps, int(low[0]), int(low[1]), (height, width))

    def within(self, outer: Canvas) -> tuple[slice, slice]:
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.shape[0]), slice(left, left + self.shape[1])

    def map_box(self) -> tuple[slice, slice]:
        """Give the pixels of the maps that `upsample` needs."""
        scale = _scale(self.maps)
        low = np.maximum(np.array([self.top, self.left]) / scale - 2, 0).astype(int)
        high = (np.add([self.top, self.left], self.shape) / scale + 3).astype(int)
        return slice(low[0], high[0]), slice(low[1], high[1])

    def upsample(self, crop: np.ndarray) -> np.ndarray:
        """Sample a map, cropped to `map_box`, at each pixel of the canvas."""
        rows, columns = self.map_box()
        y_scale, x_scale = _scale(self.maps)
        to_crop = [
            [1 / x_scale, 0, (self.left + 0.5) / x_scale - 0.5 - columns.start],
            [0, 1 / y_scale, (self.top + 0.5) / y_scale - 0.5 - rows.start],
        ]
        return cv2.warpAffine(
            crop.astype(np.float32),
            np.array(to_crop),
            self.shape[::-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def local(self, points: np.ndarray) -> np.ndarray:
        """Give points of the maps as x + iy in µm from the centre of the canvas's first pixel."""
        pixels = _to_field(self.maps, points) - (self.top, self.left)
        return pixels @ [1j, 1] * self.maps.field_um_per_px

    def discs(self, points: np.ndarray, radius_um: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the rows and columns of the pixels within the radius of any point.

        Every point gets its nearest pixel, so a line stays unbroken however coarse the field is.
        """
        radius = radius_um / self.maps.field_um_per_px
        y, x = (_to_field(self.maps, points) - (self.top, self.left)).T
        reach = int(radius.max(initial=0) + 0.5)
        # A disc is one run of pixels in each of its rows.
        rows = np.rint(y) + np.arange(-reach, reach + 1)[:, None]
        room = radius**2 - (rows - y) ** 2
        half = np.sqrt(np.maximum(room, 0)) - (room < 0)
        half[reach] = np.maximum(half[reach], abs(np.rint(x) - x))
        height, width = self.shape
        starts, stops = np.ceil(x - half).clip(0), (np.floor(x + half) + 1).clip(max=width)
        is_run = (starts < stops) & (rows >= 0) & (rows < height)
        starts, stops = ((rows * width + ends)[is_run].astype(int) for ends in (starts, stops))
        return np.divmod(_in_runs(starts, stops), width)


def _in_runs(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """List each number once that lies in any of these ranges."""
    # Sorted apart, the two ends still cover the same numbers, and no range holds another.
    starts, stops = np.sort(starts), np.sort(stops)
    lengths = np.minimum(stops - starts, np.diff(stops, prepend=0))
    return np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())


def _scale(maps: Segmentation) -> np.ndarray:
    return np.divide(maps.field_shape, maps.channels.shape[1:])


def _to_field(maps: Segmentation, points: np.ndarray) -> np.ndarray:
    """Convert to rows and columns of the field, not rounded."""
    return (np.column_stack([points.imag, points.real]) / maps.um_per_px + 0.5) * _scale(maps) - 0.5
