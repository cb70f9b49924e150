"""The parts of an image that show no slide: around an eyepiece, a border, an unscanned region."""

import cv2
import numpy as np

from sperm_core.base.lit_area import LitOutline
from sperm_core.base.sperm import Shape
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.quantile import quantile

_UM_PER_PX = 0.106
_DARK_SHARE = 0.3
_LARGER_THAN_A_HEAD_PX = 81
_LEAST_STEP = 8
"""In grey levels, from a filled region to the glass beside it."""
_RING_PX, _MOST_RINGS = 3, 14
_LEVELLED_OFF = 0.04


def find_lit_area(image: np.ndarray, um_per_px: float, field_shape: Shape) -> LitOutline:
    """Outline the lit area, less the rim where the light fades. None if all is lit, or nothing.

    The outline is in the pixels of the field, of which `image` may be a smaller copy.
    """
    small = resize(image, scaled_shape(image.shape[:2], um_per_px, _UM_PER_PX))
    red, green, blue = cv2.split(small)
    brightness = cv2.max(cv2.max(red, green), blue)
    dark = _wide(brightness < _DARK_SHARE * quantile(brightness[::4, ::4], 0.95))
    unlit = dark | _filled(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY), dark)
    if not unlit.any():
        return None
    distance = _distance(unlit)
    lit = distance > _rim_px(brightness, distance)
    return _outline(lit, field_shape) if lit.any() else None


def unlit_pixels(lit: str, field_shape: Shape, shape: Shape) -> np.ndarray:
    """Mark what lies outside the lit area, on a picture of the field that has this `shape`."""
    import shapely

    scale = np.divide(shape, field_shape)[::-1]
    rings = shapely.get_rings(shapely.get_parts(shapely.from_wkt(lit)))
    corners = [(shapely.get_coordinates(ring) + 0.5) * scale - 0.5 for ring in rings]
    sixteenths = [np.rint(16 * ring).astype(np.int32) for ring in corners]
    return cv2.fillPoly(np.zeros(shape, np.uint8), sixteenths, 1, shift=4) == 0


def _wide(mask: np.ndarray, beyond: bool = True) -> np.ndarray:
    """Keep the regions that no head could fill. `beyond` says if they go on outside the image."""
    # Such a region covers a corner, or a whole side of the square lies along one of these lines.
    lines = mask[::_LARGER_THAN_A_HEAD_PX], mask[-1], mask[:, 0], mask[:, -1]
    has_side = any(b"\1" * _LARGER_THAN_A_HEAD_PX in line.tobytes() for line in lines)
    if not has_side and not mask[[0, 0, -1, -1], [0, -1, 0, -1]].any():
        return np.zeros_like(mask)
    # An opening by a square. Counting pixels takes a third of the time that OpenCV's does.
    reach = _LARGER_THAN_A_HEAD_PX // 2
    centres = _count_around(np.pad(~mask, reach, constant_values=not beyond)) == 0
    return _count_around(centres)[reach:-reach, reach:-reach] > 0


def _count_around(mask: np.ndarray) -> np.ndarray:
    square = (_LARGER_THAN_A_HEAD_PX,) * 2
    return cv2.boxFilter(
        mask.view(np.uint8), cv2.CV_16U, square, normalize=False, borderType=cv2.BORDER_CONSTANT
    )


def _filled(brightness: np.ndarray, dark: np.ndarray) -> np.ndarray:
    """Find what software has filled with one colour. Clipped glass is as even, but has no step."""
    even = _wide(cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, None) == 0) & ~dark
    # A few pixels in a corner are often even by chance.
    if np.count_nonzero(even) >= _LARGER_THAN_A_HEAD_PX:
        distance, rest = _distance(even), _wide(~even & ~dark, beyond=False)
        beside = brightness[(distance > 2 * _RING_PX) & (distance <= 4 * _RING_PX) & rest]
        if len(beside) and abs(np.median(beside) - np.median(brightness[even])) >= _LEAST_STEP:
            return even
    return np.zeros_like(even)


def _distance(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)


def _rim_px(brightness: np.ndarray, distance: np.ndarray) -> int:
    """Find how far in the light levels off. Whole rings are compared, so no sperm has a say."""
    rings = np.ceil(distance / _RING_PX)
    inner = 0.0
    for ring in range(1, _MOST_RINGS):
        pixels = brightness[rings == ring]
        outer, inner = inner, float(np.median(pixels)) if len(pixels) else inner
        if abs(inner - outer) <= _LEVELLED_OFF * inner:
            break
    return (ring - 1) * _RING_PX


def _outline(lit: np.ndarray, field_shape: Shape) -> str:
    import shapely

    # Where the light reaches the image's edge, the outline passes outside it.
    padded = np.pad(lit, 2, mode="edge").view(np.uint8)
    contours, _ = cv2.findContours(padded, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    scale = np.divide(field_shape, lit.shape)[::-1]
    area = shapely.Polygon()
    for contour in contours:
        if len(contour) > 2:
            ring = shapely.Polygon((contour[:, 0] - 1.5) * scale - 0.5).simplify(scale[0])
            area = area.symmetric_difference(ring.buffer(0))
    return shapely.to_wkt(area, rounding_precision=1)
