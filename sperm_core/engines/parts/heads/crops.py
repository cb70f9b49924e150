"""A head and its neck, cut out along their axis, with the stain's hue and strength taken out."""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.sperm import HEAD, Part
from sperm_core.geometry.curves import unit

CROP_SHAPE = (64, 112)
HEAD_AT = complex(39.5, 31.5)
"""Where the head's centre lies in a crop, as x + iy. The neck is to its right."""

_NECK_REACH_PX = 35
_LEVEL_BOX = np.s_[22:42, 24:60]
_FAINTEST_HEAD = 0.08


@dataclass(frozen=True)
class Pose:
    """Where a head lies, as x + iy in the network's pixels."""

    centre: complex
    backwards: complex
    """The unit vector along the long axis, towards the neck."""

    def to_field(self) -> np.ndarray:
        """Give the affine map from the pixels of the crop to those of the field."""
        x, origin = self.backwards, self.centre - HEAD_AT * self.backwards
        return np.array([[x.real, -x.imag, origin.real], [x.imag, x.real, origin.imag]])


def find_pose(parts: np.ndarray, pixels: np.ndarray) -> Pose:
    """Orient the head at `pixels` (rows and columns), by a map of each `Part` in percent."""
    points = pixels @ [1j, 1]
    centre = complex(points.mean())
    offsets = (points - centre) / (np.mean(abs(points - centre) ** 2) ** 0.5 + 1)
    _, acrosome, nucleus = (parts[part][*pixels.T] / 100 for part in HEAD)
    pull = np.mean((nucleus - acrosome) * offsets)

    top, left = (max(0, round(at) - _NECK_REACH_PX) for at in (centre.imag, centre.real))
    side = 2 * _NECK_REACH_PX
    midpiece = parts[Part.MIDPIECE, top : top + side, left : left + side]
    rows, columns = np.nonzero(midpiece)
    rays = unit(complex(left, top) + columns + 1j * rows - centre)
    pull += midpiece[rows, columns] / 100 @ rays / len(points)

    # A round head has no long axis, and then the pull alone decides.
    axis = np.exp(0.5j * np.angle(np.mean(offsets**2) + 0.08 * unit(pull) ** 2))
    return Pose(centre, complex(axis if (pull / axis).real >= 0 else -axis))


def cut_crop(density: np.ndarray, pose: Pose) -> np.ndarray:
    """Cut a head out of a field's optical density. Beyond the field there is bare glass."""
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(density, pose.to_field(), CROP_SHAPE[::-1], flags=flags)


def relative_density(crop: np.ndarray) -> np.ndarray:
    """Average the colours of a crop, and divide by the density of the head's darkest part."""
    grey = crop @ np.full(3, 1 / 3, np.float32)
    inside = np.sort(grey[_LEVEL_BOX], axis=None)
    return grey / max(inside[-len(inside) // 4 :].mean(), np.float32(_FAINTEST_HEAD))
