"""The preprocess stage for one field."""

from dataclasses import dataclass

import numpy as np

from sperm_core.preprocess.focus import edge_blur_um
from sperm_core.preprocess.illumination import estimate_glass
from sperm_core.preprocess.settings import PreprocessSettings
from sperm_core.preprocess.thumbnail import thumbnail
from sperm_core.sperm import Shape

# A tail is about 5% darker than glass: below this level that is lost in rounding and noise.
_DARK_GLASS = 60
_CLIPPED_GLASS = 254


@dataclass(frozen=True, eq=False)
class Preprocessed:
    shape: Shape
    glass: np.ndarray
    thumbnail: np.ndarray
    flags: tuple[str, ...]


def preprocess(image: np.ndarray, um_per_px: float, settings: PreprocessSettings) -> Preprocessed:
    # Quarter grey levels are finer than the noise, and compress well.
    glass = np.round(estimate_glass(image, um_per_px, settings.glass_window_um) * 4) / 4
    colour = np.median(glass, axis=(0, 1))
    doubts = {
        "underexposed": colour.max() < _DARK_GLASS,
        "overexposed": colour.min() >= _CLIPPED_GLASS,
        "out_of_focus": (edge_blur_um(image, um_per_px) or 0) > settings.max_blur_um,
    }
    flags = tuple(flag for flag in doubts if doubts[flag])
    return Preprocessed(image.shape[:2], glass, thumbnail(image, glass, um_per_px), flags)
