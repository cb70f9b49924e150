"""The name of a head's shape, by a linear classifier on its outline and its acrosome."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from sperm_core.measure.settings import MeasureSettings

LEARNED_SHAPES = ("normal", "tapered", "pyriform", "amorphous")
_PEAR_TAPER, _REAR_HEAVY_TAPER = 0.12, -0.05
_UNEVEN_ASYMMETRY, _LOPSIDED_ASYMMETRY = 0.016, 0.04
_FULL_ACROSOME = 0.5
WEIGHTS_FILE = Path(__file__).parent / "weights" / "head_shape.safetensors"
Weights = dict[str, np.ndarray]


def shape_features(head: Mapping[str, Any]) -> np.ndarray:
    """Pick from a head's columns. Most heads that experts call amorphous have little acrosome."""
    share = head["acrosome_fraction"]
    return np.array(
        [
            np.log(head["head_ellipticity"]),
            head["head_taper"],
            head["head_asymmetry"],
            *head["head_width_profile"],
            _FULL_ACROSOME if share is None else min(share, _FULL_ACROSOME),
        ]
    )


def classify_shape(
    head: Mapping[str, Any], settings: MeasureSettings, weights: Weights | None = None
) -> str:
    """Name the shape. The classifier chooses only among those that the outline could show."""
    weights = weights or _weights()
    ratio, taper, asymmetry = head["head_ellipticity"], head["head_taper"], head["head_asymmetry"]
    if ratio < settings.head_min_ellipticity and asymmetry < _LOPSIDED_ASYMMETRY:
        return "round"
    is_uneven = asymmetry > _UNEVEN_ASYMMETRY or taper < _REAR_HEAVY_TAPER
    odds = weights["slopes"] @ shape_features(head) + weights["offsets"]
    could_be = [True, True, taper > _PEAR_TAPER, is_uneven]
    shape = LEARNED_SHAPES[np.argmax(np.where(could_be, odds, -np.inf))]
    if shape in ("pyriform", "amorphous"):
        return shape
    # The classifier saw few heads that are round or much wider at the rear.
    if ratio < settings.head_min_ellipticity or taper < 2 * _REAR_HEAVY_TAPER:
        return "amorphous"
    return "tapered" if ratio > settings.head_max_ellipticity else "normal"


@cache
def _weights() -> Weights:
    return load_file(WEIGHTS_FILE)
