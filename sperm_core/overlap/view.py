"""What is compared between two fields."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from sperm_core.base.sperm import Shape
from sperm_core.measure.measurements import Measurements

Place = tuple[int, int]
"""Of a sperm: its field's position in the list, and its own in that field."""

HEAD_RADIUS_UM = 3.2
"""Holds nearly any head, and the blur around it."""
SAME_CUT_HEAD_UM = 2.6
"""How far the centre of a head that the border cuts may lie from its true one."""


@dataclass(frozen=True, eq=False)
class View:
    """One field."""

    sperm: Sequence[Measurements]
    shape: Shape
    thumbnail: np.ndarray
    by_person: Collection[int] = ()
    """The positions of the sperm whose masks a person drew or corrected."""

    @cached_property
    def heads(self) -> np.ndarray:
        """x and y in pixels. NaN for a sperm with no head."""
        return np.array([(cell.head_x_px, cell.head_y_px) for cell in self.sperm], float).reshape(
            -1, 2
        )

    @cached_property
    def detail(self) -> np.ndarray:
        picture = self.thumbnail.astype(np.float32)
        return picture - cv2.GaussianBlur(picture, (0, 0), 2)

    @cached_property
    def shrink(self) -> np.ndarray:
        """Thumbnail pixels per pixel of the field, in x and y."""
        return np.divide(self.thumbnail.shape[::-1], self.shape[::-1])

    def sharpness(self, number: int) -> float:
        """Measure the fine detail around a head, to compare it with other views of that head."""
        patch, _ = self.patch(self.heads[number], 8)
        return float(np.linalg.norm(cv2.Laplacian(patch, -1)[1:-1, 1:-1])) if patch.size else 0.0

    def patch(self, centre: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut out the detail within `reach` thumbnail pixels of a place, with its corner."""
        x, y = (centre * self.shrink).astype(int)
        corner = np.maximum([x - reach, y - reach], 0)
        return self.detail[corner[1] : y + reach + 1, corner[0] : x + reach + 1], corner
