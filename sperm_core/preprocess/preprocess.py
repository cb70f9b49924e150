"""The preprocess stage for one field."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from sperm_core.base.flags import raised
from sperm_core.base.lit_area import LitOutline
from sperm_core.base.sperm import Shape
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.focus import edge_blur_um
from sperm_core.preprocess.illumination import GLASS_UM_PER_PX, estimate_glass, with_glass_outside
from sperm_core.preprocess.settings import PreprocessSettings
from sperm_core.preprocess.thumbnail import thumbnail
from sperm_core.preprocess.unlit import find_lit_area

# A tail is about 5% darker than glass: below this level that is lost in rounding and noise.
_DARK_GLASS = 60
_CLIPPED_GLASS = 254
_MOST_CLIPPED = 0.25
_FINEST_UM_PER_PX = 0.106
"""The flags and the thumbnail need no smaller pixels."""


class ImageFlag(StrEnum):
    """Why an image is too poor to grade from. Its sperm are measured, but not counted."""

    UNDEREXPOSED = "underexposed"
    OVEREXPOSED = "overexposed"
    OUT_OF_FOCUS = "out_of_focus"
    COARSE_PIXELS = "coarse_pixels"


@dataclass(frozen=True, eq=False)
class Preprocessed:
    shape: Shape
    lit: LitOutline
    glass: np.ndarray
    thumbnail: np.ndarray
    flags: tuple[str, ...]


def preprocess(
    image: np.ndarray, um_per_px: float, settings: PreprocessSettings, is_sharp: bool = False
) -> Preprocessed:
    """Find the glass and judge the image. `is_sharp` says that its focus needs no judging."""
    lit = find_lit_area(image, um_per_px)
    # Quarter grey levels are finer than the noise, and compress well.
    glass = np.round(estimate_glass(image, um_per_px, settings.glass_window_um, lit) * 4) / 4
    small_um = max(um_per_px, _FINEST_UM_PER_PX)
    small_shape = scaled_shape(image.shape[:2], um_per_px, small_um)
    small = resize(with_glass_outside(image, glass, lit), small_shape)
    colour = np.median(glass, axis=(0, 1))
    blur_um = None if is_sharp else edge_blur_um(small, small_um)
    doubts = {
        ImageFlag.UNDEREXPOSED: colour.max() < _DARK_GLASS,
        ImageFlag.OVEREXPOSED: _is_clipped(small, small_um),
        ImageFlag.OUT_OF_FOCUS: (blur_um or 0) > settings.max_blur_um,
        ImageFlag.COARSE_PIXELS: um_per_px > settings.max_um_per_px,
    }
    flags = raised(doubts)
    return Preprocessed(image.shape[:2], lit, glass, thumbnail(small, glass, small_um), flags)


def _is_clipped(image: np.ndarray, um_per_px: float) -> bool:
    """Tell whether clipping hides faint stain. Green holds half of it, red and blue the rest."""
    # Averaging first lets glass pass whose noise alone touches the top.
    coarse = resize(image, scaled_shape(image.shape[:2], um_per_px, GLASS_UM_PER_PX))
    red, green, blue = np.moveaxis(coarse >= _CLIPPED_GLASS, 2, 0)
    return bool((green | (red & blue)).mean() > _MOST_CLIPPED)
