"""Between part masks and the polygons that people draw."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image, ImageDraw

from sperm_core.base.sperm import LABELS, Part, Shape, Sperm

PAINT_ORDER = (Part.CYTOPLASM, Part.TAIL, Part.ACROSOME, Part.NUCLEUS, Part.MIDPIECE, Part.VACUOLE)
"""Where polygons of one sperm overlap, the later part wins, as in the published labels."""

_TOLERANCES_PX = (1.0, 0.8, 0.6, 0.45)


@dataclass(frozen=True, eq=False)
class Polygon:
    part: Part
    points: np.ndarray
    """x and y in the field."""
    bitmap: np.ndarray | None = None
    """If there is one, it is painted, and the points are its top left and bottom right corners."""


def paint(polygons: list[Polygon], shape: Shape) -> Sperm | None:
    """Fill one sperm's polygons, edges included as in LabelMe. None if all lie off the field."""
    if not polygons:
        return None
    points = np.concatenate([polygon.points for polygon in polygons])
    left, top = np.clip(np.floor(points.min(axis=0)), 0, shape[::-1]).astype(int).tolist()
    right, bottom = np.clip(points.max(axis=0) + 2, 0, shape[::-1]).astype(int).tolist()
    canvas = Image.new("L", (right - left, bottom - top))
    for polygon in sorted(polygons, key=lambda polygon: PAINT_ORDER.index(polygon.part)):
        corners = (np.floor(polygon.points) - (left, top)).ravel().tolist()
        value = int(polygon.part)
        if polygon.bitmap is None:
            ImageDraw.Draw(canvas).polygon(corners, fill=value, outline=value)
        else:
            canvas.paste(value, (int(corners[0]), int(corners[1])), Image.fromarray(polygon.bitmap))
    parts = np.asarray(canvas)
    return replace(Sperm.cropped(parts, top, left), source=LABELS) if parts.any() else None


def outline(sperm: Sperm) -> list[Polygon]:
    """Trace polygons with few enough corners to edit by hand, within a pixel of the mask."""
    polygons = []
    for part in PAINT_ORDER:
        left, top, width, height = cv2.boundingRect(sperm.mask(part).view(np.uint8))
        box = Sperm(0, 0, sperm.parts[top : top + height, left : left + width])
        mask = box.mask(part)
        if part in (Part.ACROSOME, Part.NUCLEUS) and (vacuoles := box.mask(Part.VACUOLE)).any():
            # Only exports need SciPy, and every run imports this module.
            from scipy.ndimage import binary_fill_holes

            # Vacuoles are painted on top, so the head needs no holes for them.
            mask |= binary_fill_holes(mask) & vacuoles
        for contour in _without_holes(mask) if mask.size else ():
            points = _simplified(contour, part, mask.shape).points
            polygons.append(Polygon(part, points + np.array([sperm.left + left, sperm.top + top])))
    return polygons


def _simplified(contour: np.ndarray, part: Part, shape: Shape) -> Polygon:
    """Cutting corners shrinks a part, so cut only as many as keep its area."""

    def polygon(corners: np.ndarray) -> Polygon:
        return Polygon(part, np.resize(corners, (max(3, len(corners)), 2)).astype(float))

    def area(corners: np.ndarray) -> int:
        painted = paint([polygon(corners)], shape)
        return int(np.count_nonzero(painted.parts)) if painted else 0

    exact = area(contour)
    simpler = (cv2.approxPolyDP(contour, tolerance, closed=True) for tolerance in _TOLERANCES_PX)
    return polygon(next((ring for ring in simpler if abs(area(ring) / exact - 1) <= 0.01), contour))


def _without_holes(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Cut a tail's loop in two, since a polygon cannot have a hole."""
    contours, hierarchy = cv2.findContours(
        mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    holes = [contour for i, contour in enumerate(contours) if hierarchy[0, i, 3] >= 0]
    if not holes:
        yield from contours
        return
    cut = (holes[0][:, 0, 1].min() + holes[0][:, 0, 1].max()) // 2
    rows = np.arange(len(mask))[:, None]
    yield from _without_holes(mask & (rows <= cut))
    yield from _without_holes(mask & (rows > cut))
