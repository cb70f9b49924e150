"""A sperm's head and neck, cut out along their axis, in grey and relative to the head's stain."""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.base.segmentation import StainedField
from sperm_core.base.sperm import FLAGELLUM, HEAD, Part, Sperm
from sperm_core.geometry.curves import from_xy
from sperm_core.geometry.pose import pixels_of, towards_tail
from sperm_core.preprocess.illumination import DARK_OFFSET

UM_PER_PX = 0.2
SHAPE = (48, 64)
HEAD_AT = complex(21.5, 23.5)
"""Where the head's centre lies in a crop, as x + iy. The neck is to its right."""

_NECK_REACH_UM = 3.0
_LEVEL_BOX = np.s_[18:30, 11:33]
_FAINTEST_HEAD = 0.08
_FAINT_GAIN = 12
_GREY = np.full(3, 1 / 3, np.float32)


@dataclass(frozen=True)
class Frame:
    """Where a crop lies in a picture. Points are x + iy."""

    origin: complex
    step: complex
    """From one pixel of the crop to the next on its right."""

    def affine(self) -> np.ndarray:
        """Give the map from the crop's pixels to the picture's."""
        x, origin = self.step, self.origin
        return np.array([[x.real, -x.imag, origin.real], [x.imag, x.real, origin.imag]])

    def scaled(self, factor: float) -> "Frame":
        """Cover the same area with pixels that are `factor` times as large."""
        return Frame(self.origin + self.step * (factor - 1) * (0.5 + 0.5j), self.step * factor)

    def moved(self, by: complex) -> "Frame":
        return Frame(self.origin + by, self.step)

    def cut(self, picture: np.ndarray, shape: tuple[int, int], beyond: object = 0) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(picture, self.affine(), shape[::-1], None, flags, 0, beyond)


def neck_frame(sperm: Sperm, um_per_px: float) -> Frame | None:
    """Lay a crop along the head's axis. None if the sperm has no head."""
    left, top, width, height = cv2.boundingRect(cv2.inRange(sperm.parts, 1, int(max(HEAD))))
    reach, stride = round(_NECK_REACH_UM / um_per_px), max(1, int(UM_PER_PX / um_per_px))
    rows = slice(max(0, top - reach), top + height + reach, stride)
    columns = slice(max(0, left - reach), left + width + reach, stride)
    near = Sperm(0, 0, np.ascontiguousarray(sperm.parts[rows, columns]))
    head, flagellum = pixels_of(near, *HEAD), pixels_of(near, *FLAGELLUM)
    if len(head) < 3:
        return None
    if not len(flagellum) and len(nucleus := pixels_of(near, Part.NUCLEUS)):
        # A droplet may hide the neck. Then the nucleus shows which end is the rear.
        flagellum = nucleus.mean(axis=0, keepdims=True)
    step = complex(*towards_tail(head, flagellum, um_per_px * stride)) * UM_PER_PX / um_per_px
    corner = complex(sperm.left + columns.start, sperm.top + rows.start)
    centre = complex(from_xy(head).sum()) / len(head)
    return Frame(corner + stride * centre - HEAD_AT * step, step)


def cut_density(field: StainedField, frame: Frame, shape: tuple[int, int] = SHAPE) -> np.ndarray:
    """Cut out the optical density, averaged over the colours. Beyond the field it is 0."""
    height, width = shape
    middle = frame.origin + frame.step * complex(width / 3, height / 2)
    last_y, last_x = (side - 1 for side in field.image.shape[:2])
    x, y = min(max(middle.real, 0), last_x), min(max(middle.imag, 0), last_y)
    glass = field.glass_at(complex(x, y)).ravel()
    # Four samples to a pixel, so that a thin tail is not missed between them.
    fine = frame.scaled(0.5).cut(field.image, (2 * height, 2 * width), glass.tolist())
    light = cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA)
    log_light = np.log(light.reshape(-1, 3) + np.float32(DARK_OFFSET)).dot(_GREY)
    return np.log(glass + np.float32(DARK_OFFSET)).dot(_GREY) - log_light.reshape(shape)


def head_level(density: np.ndarray) -> float:
    """Give the density of the darkest part of a crop's head."""
    inside = np.sort(density[_LEVEL_BOX], axis=None)
    darkest = inside[-len(inside) // 4 :]
    return max(float(darkest.sum()) / len(darkest), _FAINTEST_HEAD)


def network_input(density: np.ndarray) -> np.ndarray:
    """Take out haze and the stain's strength. A second channel brings out what is faint."""
    sample = np.sort(density[::3, ::3], axis=None)
    clear = density - sample[len(sample) // 3]
    relative = clear / np.float32(head_level(clear))
    return np.array([relative, np.arcsinh(_FAINT_GAIN * relative) / 2])
