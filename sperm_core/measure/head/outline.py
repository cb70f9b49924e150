"""A head's outline: its length, and how it departs from an ellipse."""

from dataclasses import dataclass

import cv2
import numpy as np

from sperm_core.geometry.curves import arc_lengths, xy

_SMOOTHING_UM = 0.1
_SHAPE_BLUR = 0.08
"""As a share of the head's length."""
_PROFILE_AT = (-0.42, -0.3, -0.15, 0.15, 0.3, 0.42)


@dataclass(frozen=True)
class Outline:
    perimeter_um: float
    taper: float
    asymmetry: float
    widths_px: tuple[float, ...]

    def reversed(self) -> "Outline":
        return Outline(self.perimeter_um, -self.taper, self.asymmetry, self.widths_px[::-1])


def measure_outline(
    solid: np.ndarray, centre: complex, axis: complex, length_px: float, um_per_px: float
) -> Outline:
    """Measure a head, 1 in `solid` with a margin of 0. Taper and widths count along `axis`."""
    sigma_px = max(1.0, _SMOOTHING_UM / um_per_px)
    steps = np.linspace(-0.75, 0.75, 121)
    down = axis * length_px * (steps[1] - steps[0])
    corner = centre + axis * length_px * steps[0] * (1 + 1j)
    upright = cv2.warpAffine(
        cv2.GaussianBlur(solid.astype(np.float32), (0, 0), 0.7),
        xy(np.array([1j * down, down, corner])).T,
        (len(steps), len(steps)),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    # The same blur for any pixel size, or the steps of coarse pixels would pass for shape.
    blur = max(_SHAPE_BLUR**2 - (0.7 / length_px) ** 2, 1e-4) ** 0.5 / (steps[1] - steps[0])
    upright = cv2.GaussianBlur(upright, (0, 0), blur)
    widths = upright.sum(axis=1)
    front, rear = np.interp([-0.25, 0.25], steps, widths)
    profile = np.interp(_PROFILE_AT, steps, widths) * (steps[1] - steps[0]) * length_px
    return Outline(
        perimeter_um=_perimeter_px(solid, sigma_px) * um_per_px,
        taper=float((front - rear) / max(front, rear, 1)),
        asymmetry=float(abs(upright - upright[:, ::-1]).sum() / (2 * upright.sum())),
        widths_px=tuple(profile.tolist()),
    )


def _perimeter_px(solid: np.ndarray, sigma_px: float) -> float:
    """Smoothing takes out the staircase, which would add 5% to the length."""
    contour = max(cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
    points = contour[:, 0] @ [1, 1j]
    blur = (2 * np.pi * np.fft.fftfreq(len(points)) * sigma_px) ** 2 / 2
    # The factor 1 + blur undoes the shrinking that a Gaussian alone causes.
    smooth = np.fft.ifft(np.fft.fft(points) * np.exp(-blur) * (1 + blur))
    # The centres of the outermost pixels lie 0.45 px inside the edge, on average over directions.
    return float(arc_lengths(np.append(smooth, smooth[0]))[-1] + 2 * np.pi * 0.45)
