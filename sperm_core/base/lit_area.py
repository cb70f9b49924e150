"""Where a field ends: at the edge of its image, or at that of the lit area inside it."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from sperm_core.base.sperm import Shape

if TYPE_CHECKING:
    from shapely import Geometry

LitOutline = str | None
"""The lit area as WKT, in the field's pixels. None if the whole image is lit."""


def edge_distance_px(points: np.ndarray, shape: Shape, lit: LitOutline = None) -> np.ndarray:
    """Measure from points, x + iy, to the outermost lit pixels. It is negative beyond them."""
    x, y = points.real, points.imag
    distance = np.minimum(np.minimum(x, shape[1] - 1 - x), np.minimum(y, shape[0] - 1 - y))
    if lit is None:
        return distance
    # Few fields need Shapely, and every command imports this module.
    import shapely

    area, edge = _area_and_edge(lit)
    to_edge = shapely.distance(edge, shapely.points(x, y))
    return np.minimum(distance, np.where(shapely.contains_xy(area, x, y), to_edge, -to_edge))


@lru_cache(maxsize=8)
def _area_and_edge(lit: str) -> tuple["Geometry", "Geometry"]:
    import shapely

    area = shapely.from_wkt(lit)
    shapely.prepare(area)
    return area, area.boundary
