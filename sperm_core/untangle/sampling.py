"""Reading a map at points in µm. Beyond the field, the nearest edge is read."""

import numpy as np
from scipy import ndimage

from sperm_core.segment.maps import LEVELS, PartMaps
from sperm_core.segmentation import Segmentation
from sperm_core.sperm import Part


def flagellum_map(maps: PartMaps) -> np.ndarray:
    """The probability of midpiece or tail."""
    return maps.channels[Part.MIDPIECE : Part.TAIL + 1].sum(axis=0, dtype=np.float32) / LEVELS


def channels_at(maps: PartMaps, points: np.ndarray) -> np.ndarray:
    """Every channel at the nearest pixel, as a fraction: channels x the shape of `points`."""
    _, height, width = maps.channels.shape
    nearest = [np.rint(side / maps.um_per_px).astype(int) for side in (points.imag, points.real)]
    pixels = np.ravel_multi_index(nearest, (height, width), mode="clip")
    return maps.channels.reshape(-1, height * width).take(pixels, axis=1) / np.float32(LEVELS)


def interpolate(image: np.ndarray, points: np.ndarray, um_per_px: float) -> np.ndarray:
    pixels = np.stack([points.imag, points.real]) / um_per_px
    return ndimage.map_coordinates(image, pixels, np.float32, order=1, mode="nearest")


def border_distance_um(maps: Segmentation, points: np.ndarray) -> np.ndarray:
    """To the nearest of the outermost pixel centres, and negative beyond them."""
    bottom, right = (np.array(maps.channels.shape[1:]) - 1) * maps.um_per_px
    return np.min([points.real, points.imag, right - points.real, bottom - points.imag], axis=0)
