"""Reading a map at points in µm. Beyond the field, the nearest edge is read."""

import cv2
import numpy as np

from sperm_core.base.lit_area import edge_distance_px
from sperm_core.base.segmentation import Segmentation


def interpolate(image: np.ndarray, points: np.ndarray, um_per_px: float) -> np.ndarray:
    """Read an image bilinearly, in its own type, at a 1-D or 2-D array of points."""
    x, y = (np.atleast_2d(side / um_per_px) for side in (points.real, points.imag))
    # OpenCV takes no image with a side above 32,767, and float32 is precise only near 0.
    left = min(max(0, int(x.min())), image.shape[1] - 1)
    top = min(max(0, int(y.min())), image.shape[0] - 1)
    box = image[top : max(0, int(y.max())) + 2, left : max(0, int(x.max())) + 2]
    x, y = (x - left).astype(np.float32), (y - top).astype(np.float32)
    values = cv2.remap(box, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(points.shape + image.shape[2:])


def border_distance_um(maps: Segmentation, points: np.ndarray) -> np.ndarray:
    """Measure to the outermost lit pixels of the maps. It is negative beyond them."""
    # The maps' first pixel is this far from the field's, in both directions.
    inset_um = (maps.um_per_px - maps.field_um_per_px) / 2
    pixels = (np.asarray(points) + inset_um * (1 + 1j)) / maps.field_um_per_px
    return edge_distance_px(pixels, maps.field_shape, maps.lit) * maps.field_um_per_px - inset_um
