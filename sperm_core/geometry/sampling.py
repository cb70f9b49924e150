"""Reading a map at points in µm. Beyond the field, the nearest edge is read."""

import numpy as np
from scipy import ndimage

from sperm_core.base.segmentation import Segmentation


def interpolate(image: np.ndarray, points: np.ndarray, um_per_px: float) -> np.ndarray:
    pixels = np.stack([points.imag, points.real]) / um_per_px
    return ndimage.map_coordinates(image, pixels, np.float32, order=1, mode="nearest")


def border_distance_um(maps: Segmentation, points: np.ndarray) -> np.ndarray:
    """To the nearest of the outermost pixel centres, and negative beyond them."""
    bottom, right = (np.array(maps.channels.shape[1:]) - 1) * maps.um_per_px
    return np.min([points.real, points.imag, right - points.real, bottom - points.imag], axis=0)
