"""The preprocess stage for one field."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from sperm_core.base.flags import raised
from sperm_core.base.sperm import Shape
from sperm_core.preprocess.focus import edge_blur_um
from sperm_core.preprocess.illumination import estimate_glass
from sperm_core.preprocess.settings import PreprocessSettings
from sperm_core.preprocess.thumbnail import thumbnail

# A tail is about 5% darker than glass: below this level that is lost in rounding and noise.
_DARK_GLASS = 60
_CLIPPED_GLASS = 254


class ImageFlag(StrEnum):
    """Doubts about a field that its image alone shows."""

    UNDEREXPOSED = "underexposed"
    OVEREXPOSED = "overexposed"
    OUT_OF_FOCUS = "out_of_focus"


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
        ImageFlag.UNDEREXPOSED: colour.max() < _DARK_GLASS,
        ImageFlag.OVEREXPOSED: colour.min() >= _CLIPPED_GLASS,
        ImageFlag.OUT_OF_FOCUS: (edge_blur_um(image, um_per_px) or 0) > settings.max_blur_um,
    }
    flags = raised(doubts)
    return Preprocessed(image.shape[:2], glass, thumbnail(image, glass, um_per_px), flags)
