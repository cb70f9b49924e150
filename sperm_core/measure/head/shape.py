"""The name of a head's shape, by a linear classifier on its outline."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from sperm_core.measure.settings import MeasureSettings

LEARNED_SHAPES = ("normal", "tapered", "pyriform", "amorphous")
_MIN_TAPER = -0.1
WEIGHTS_FILE = Path(__file__).parent / "weights" / "head_shape.safetensors"


def shape_features(
    ellipticity: float, taper: float, asymmetry: float, profile: Sequence[float]
) -> np.ndarray:
    return np.array([np.log(ellipticity), taper, asymmetry, *profile])


def classify_shape(
    ellipticity: float,
    taper: float,
    asymmetry: float,
    profile: Sequence[float],
    settings: MeasureSettings,
) -> str:
    """Name the shape. Limits come on top: the classifier saw few round or rear-heavy heads."""
    weights, features = _weights(), shape_features(ellipticity, taper, asymmetry, profile)
    shape = LEARNED_SHAPES[np.argmax(weights["slopes"] @ features + weights["offsets"])]
    if shape != "normal":
        return shape
    if ellipticity < settings.head_min_ellipticity:
        return "round"
    if taper < _MIN_TAPER:
        return "amorphous"
    return "tapered" if ellipticity > settings.head_max_ellipticity else "normal"


@cache
def _weights() -> dict[str, np.ndarray]:
    return load_file(WEIGHTS_FILE)
