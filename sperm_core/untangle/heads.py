"""A head as untangling sees it, and the trace of its tail."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True, eq=False)
class Head:
    """A head's pixels, and the ellipse of the same moments. Points are x + iy in µm."""

    box: tuple[slice, slice]
    mask: np.ndarray
    centre: complex
    axis: complex
    """The unit vector along the major axis, either way round."""
    half_length_um: float
    half_width_um: float

    @classmethod
    def from_mask(cls, mask: np.ndarray, top: int, left: int, um_per_px: float) -> Head:
        """Make a head from a mask that is not empty, and whose corner lies at (`top`, `left`)."""
        moments = cv2.moments(mask.astype(np.uint8))
        xx, yy, xy, x, y = (
            moments[name] / moments["m00"] for name in ("mu20", "mu02", "mu11", "m10", "m01")
        )
        spread, stretch = xx + yy + 1 / 6, complex(xx - yy, 2 * xy)
        return cls(
            (slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1])),
            mask,
            complex(left + x, top + y) * um_per_px,
            cmath.rect(1, cmath.phase(stretch) / 2),
            math.sqrt(2 * (spread + abs(stretch))) * um_per_px,
            math.sqrt(2 * (spread - abs(stretch))) * um_per_px,
        )

    def rim(self, towards: np.ndarray) -> np.ndarray:
        """Find where the ellipse meets the rays from its centre through these points."""
        ray = (towards - self.centre) * self.axis.conjugate() + 1e-30
        radii = np.hypot(ray.real / self.half_length_um, ray.imag / self.half_width_um)
        return self.centre + ray * (self.axis / radii)


@dataclass(frozen=True, eq=False)
class Trace:
    """The centreline of one head's midpiece and tail."""

    points: np.ndarray
    """From neck to tip. Empty if the head has no tail."""
    certainty: float
    """How likely it is that this is the head's own tail, from 0 to 1."""
    pieces: Sequence[int] = ()
    """Those of the field's graph that it runs through, if it was found in one."""
