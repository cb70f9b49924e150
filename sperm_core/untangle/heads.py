"""A head as untangling sees it, and the trace of its tail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sperm_core.geometry.pose import ellipse_of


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
        centre, axis, *variances = ellipse_of(mask)
        # A pixel's own variance is 1/12.
        half_length, half_width = (2 * (variance + 1 / 12) ** 0.5 for variance in variances)
        box = slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1])
        centre = (centre + complex(left, top)) * um_per_px
        return cls(box, mask, centre, axis, half_length * um_per_px, half_width * um_per_px)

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
