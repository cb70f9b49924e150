"""Reading a map at points in µm. Beyond the field, the nearest edge is read."""

import numpy as np
from scipy import ndimage

from sperm_core.base.lit_area import edge_distance_px
from sperm_core.base.segmentation import Segmentation


def interpolate(image: np.ndarray, points: np.ndarray, um_per_px: float) -> np.ndarray:
    pixels = np.stack([points.imag, points.real]) / um_per_px
    return ndimage.map_coordinates(image, pixels, np.float32, order=1, mode="nearest")


def border_distance_um(maps: Segmentation, points: np.ndarray) -> np.ndarray:
    """Measure to the outermost lit pixels of the maps. It is negative beyond them."""
    # The maps' first pixel is this far from the field's, in both directions.
    inset_um = (maps.um_per_px - maps.field_um_per_px) / 2
    pixels = (np.asarray(points) + inset_um * (1 + 1j)) / maps.field_um_per_px
    return edge_distance_px(pixels, maps.field_shape, maps.lit) * maps.field_um_per_px - inset_um
