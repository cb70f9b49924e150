"""The preprocess stage for one field."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from sperm_core.base.flags import raised
from sperm_core.base.lit_area import LitOutline
from sperm_core.base.sperm import Shape
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.focus import edge_blur_um
from sperm_core.preprocess.illumination import (
    GLASS_UM_PER_PX,
    estimate_glass,
    optical_density,
    with_glass_outside,
)
from sperm_core.preprocess.quantile import quantile
from sperm_core.preprocess.settings import PreprocessSettings
from sperm_core.preprocess.thumbnail import thumbnail
from sperm_core.preprocess.unlit import find_lit_area, unlit_pixels

# A tail is about 5% darker than glass: below this level that is lost in rounding and noise.
_DARK_GLASS = 60
_CLIPPED_GLASS = 254
_MOST_CLIPPED = 0.25
_FINEST_UM_PER_PX = 0.106
"""The flags and the thumbnail need no smaller pixels."""
_NUCLEUS_PX, _LEAST_STAIN = 6, 0.05
"""So many pixels of the coarse image fit in a nucleus. Bare glass stays below that density."""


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
    blur_um: float | None
    glass_level: float
    stain_density: float | None


def preprocess(
    image: np.ndarray, um_per_px: float, settings: PreprocessSettings, is_sharp: bool = False
) -> Preprocessed:
    """Find the glass and judge the image. `is_sharp` says that its focus needs no judging."""
    shape, small_um = image.shape[:2], max(um_per_px, _FINEST_UM_PER_PX)
    small = resize(image, scaled_shape(shape, um_per_px, small_um))
    coarse = resize(image, scaled_shape(shape, um_per_px, GLASS_UM_PER_PX))
    lit = find_lit_area(small, small_um, shape)
    unlit = unlit_pixels(lit, shape, coarse.shape[:2]) if lit else None
    glass = estimate_glass(coarse, GLASS_UM_PER_PX, settings.glass_window_um, unlit)
    # Quarter grey levels are finer than the noise, and compress well.
    glass = np.round(glass * 4) / 4
    if lit:
        small = resize(with_glass_outside(image, glass, lit), small.shape[:2])
        coarse = resize(small, coarse.shape[:2])
    brightest = max(quantile(glass[..., colour]) for colour in range(3))
    blur_um = None if is_sharp else edge_blur_um(small, small_um)
    doubts = {
        ImageFlag.UNDEREXPOSED: brightest < _DARK_GLASS,
        ImageFlag.OVEREXPOSED: _is_clipped(coarse),
        ImageFlag.OUT_OF_FOCUS: (blur_um or 0) > settings.max_blur_um,
        ImageFlag.COARSE_PIXELS: um_per_px > settings.max_um_per_px,
    }
    quality = blur_um, brightest, _stain_density(coarse, glass)
    picture = thumbnail(small, glass, small_um)
    return Preprocessed(shape, lit, glass, picture, raised(doubts), *quality)


def _stain_density(coarse: np.ndarray, glass: np.ndarray) -> float | None:
    """Give the optical density of the darkest nucleus, or None if the field is bare."""
    density = optical_density(coarse, glass) @ np.full(3, 1 / 3, np.float32)
    darkest = float(np.sort(density, axis=None)[-_NUCLEUS_PX:].mean())
    return darkest if darkest > _LEAST_STAIN else None


def _is_clipped(coarse: np.ndarray) -> bool:
    """Tell whether clipping hides faint stain. Green holds half of it, red and blue the rest."""
    # In the coarse image, glass passes whose noise alone touches the top.
    red, green, blue = np.moveaxis(coarse >= _CLIPPED_GLASS, 2, 0)
    return bool((green | (red & blue)).mean() > _MOST_CLIPPED)
