"""Finding heads in the maps, and splitting those that touch."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from sperm_core.segment.maps import HEAD_CORE, LEVELS, PartMaps
from sperm_core.sperm import Part

_MIN_CORE_UM2 = 0.6


@dataclass(frozen=True, eq=False)
class Head:
    """A head's pixels, and the ellipse of the same moments. Points are x + iy in µm."""

    box: tuple[slice, slice]
    mask: np.ndarray
    centre: complex
    axis: complex
    """The unit vector along the major axis, either way round."""
    half_length_um: float
    half_width_um: float

    @classmethod
    def from_mask(cls, mask: np.ndarray, top: int, left: int, um_per_px: float) -> Head:
        """From a mask that is not empty, and whose corner lies at (`top`, `left`)."""
        points = (np.argwhere(mask) + np.array([top, left])) @ [1j, 1] * um_per_px
        offsets = points - points.mean()
        spread, stretch = np.mean(abs(offsets) ** 2) + um_per_px**2 / 6, np.mean(offsets**2)
        return cls(
            (slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1])),
            mask,
            complex(points.mean()),
            complex(np.exp(0.5j * np.angle(stretch))),
            float(np.sqrt(2 * (spread + abs(stretch)))),
            float(np.sqrt(2 * (spread - abs(stretch)))),
        )

    def rim(self, towards: np.ndarray) -> np.ndarray:
        """Where the ellipse meets the rays from its centre through these points."""
        ray = np.exp(1j * np.angle((towards - self.centre) / self.axis))
        reach = 1 / np.hypot(ray.real / self.half_length_um, ray.imag / self.half_width_um)
        return self.centre + ray * self.axis * reach


def find_heads(maps: PartMaps, min_area_um2: float) -> list[Head]:
    """From top to bottom."""
    percent = maps.channels[1 : Part.MIDPIECE].sum(axis=0, dtype=np.int16)
    _, blobs, stats, _ = cv2.connectedComponentsWithStats((percent > LEVELS // 2).view(np.uint8))
    min_area_px = min_area_um2 / maps.um_per_px**2
    heads = []
    for label in 1 + np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area_px):
        left, top, width, height, _ = stats[label].tolist()
        box = slice(top, top + height), slice(left, left + width)
        blob = ndimage.binary_fill_holes(blobs[box] == label)
        shares = _split(blob, maps.channels[HEAD_CORE][box], maps.um_per_px)
        for number, (rows, columns) in enumerate(ndimage.find_objects(shares), 1):
            mask = shares[rows, columns] == number
            if mask.sum() >= min_area_px:
                corner = top + rows.start, left + columns.start
                heads.append(Head.from_mask(mask, *corner, maps.um_per_px))
    return sorted(heads, key=lambda head: (head.centre.imag, head.centre.real))


def _split(blob: np.ndarray, core_percent: np.ndarray, um_per_px: float) -> np.ndarray:
    """Number the pixels of a blob from 1, by the core that they belong to."""
    cores = ndimage.label(blob & (core_percent > LEVELS / 2))[0]
    large = np.bincount(cores.ravel()) * um_per_px**2 >= _MIN_CORE_UM2
    large[0] = False
    if large.sum() < 2:
        return blob.astype(np.int32)
    cores = (np.cumsum(large) * large)[cores]
    return watershed(ndimage.distance_transform_edt(cores == 0), cores, mask=blob, connectivity=2)
