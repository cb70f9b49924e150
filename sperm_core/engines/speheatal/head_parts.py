"""Acrosome, nucleus and vacuoles of a head, from its stain alone. The paper stops at the head."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from sperm_core.engines.speheatal.enhance import UM_PER_PX, blurred, disc

_RIM_UM = 0.25
"""Blur makes any head pale this far in from its edge."""
_SMOOTH_UM = 0.25
_NUCLEUS_LEVEL = 0.47
"""How far from the palest stain to the darkest the nucleus begins, on a log scale."""
_MIN_CONTRAST = 1.5
_CLEAR_CONTRAST = 2.0
_AS_DARK = 0.7
_WIDEST_VACUOLE_UM = 1.5
_VACUOLE_SCALE_UM = 0.15
_PIT, _SURE_PIT = 0.02, 0.012
_MIN_VACUOLE_UM2 = 0.07


@dataclass(frozen=True, eq=False)
class HeadStain:
    """The maps cover the head's box, and go on smoothly past its edge."""

    nucleus: np.ndarray
    """Positive in the nucleus, negative in the acrosome."""
    vacuoles: np.ndarray
    palest: float
    darkest: float
    backwards: complex
    """From the head's centre to that of its stain, in µm."""

    @property
    def has_two_parts(self) -> bool:
        return self.darkest >= _MIN_CONTRAST * self.palest

    def is_all_nucleus(self, field: list["HeadStain"]) -> bool:
        """Tell whether an even head lacks its acrosome. The stain must show those of others."""
        nuclei = [head.darkest for head in field if head.darkest >= _CLEAR_CONTRAST * head.palest]
        return 2 * len(nuclei) >= len(field) and bool(self.palest >= _AS_DARK * np.median(nuclei))


def read_stain(head: np.ndarray, density: np.ndarray) -> HeadStain:
    depth_um = ndimage.distance_transform_edt(np.pad(head, 1))[1:-1, 1:-1] * UM_PER_PX
    core = depth_um > min(_RIM_UM, depth_um.max() / 2)
    nearest = ndimage.distance_transform_edt(~core, return_distances=False, return_indices=True)
    inner = np.maximum(density[tuple(nearest)], 0.01)
    no_vacuoles = cv2.morphologyEx(
        blurred(np.log(inner), UM_PER_PX), cv2.MORPH_CLOSE, disc(_WIDEST_VACUOLE_UM)
    )
    smooth = blurred(no_vacuoles, _SMOOTH_UM)
    pale, dark = np.percentile(smooth[core], [10, 90])
    points = np.argwhere(core) @ [1j, 1] * UM_PER_PX
    return HeadStain(
        nucleus=smooth - (pale + _NUCLEUS_LEVEL * (dark - pale)),
        vacuoles=_vacuoles(density * head, core),
        palest=float(np.exp(pale)),
        darkest=float(np.exp(dark)),
        backwards=complex(np.average(points, weights=inner[core]) - points.mean()),
    )


def _vacuoles(density: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Find pits in the stain: it curves upwards in every direction, which it does at no edge."""
    # The share of light absorbed, unlike density, is not noisy in a nearly black nucleus.
    smooth = blurred(np.log(1.1 - np.exp(-density.clip(0))), _VACUOLE_SCALE_UM)
    scale = (_VACUOLE_SCALE_UM / UM_PER_PX) ** 2 / 4
    xx, xy, yy = (cv2.Sobel(smooth, -1, 2 - n, n, scale=scale) for n in range(3))
    least_curvature = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    pits = ndimage.label(core & (least_curvature > 0) & (xx + yy > _PIT))[0]
    large = np.bincount(pits.ravel()) * UM_PER_PX**2 >= _MIN_VACUOLE_UM2
    sure = np.isin(pits, pits[least_curvature > _SURE_PIT]) & (pits > 0)
    return ndimage.binary_dilation(sure & large[pits])
