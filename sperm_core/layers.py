"""Sperm as label images. A pixel holds 10 x the sperm's number + its part, and 0 is background."""

import numpy as np
from scipy.ndimage import find_objects

from sperm_core.sperm import Shape, Sperm


def to_layers(sperm: list[Sperm], shape: Shape) -> np.ndarray:
    """Layer x height x width. Each sperm goes on the first layer where it overlaps no other."""
    layers = [np.zeros(shape, np.uint32)]
    for number, one in enumerate(sperm, 1):
        inside = one.parts > 0
        layer = next((layer for layer in layers if not layer[one.box][inside].any()), None)
        if layer is None:
            layers.append(layer := np.zeros(shape, np.uint32))
        layer[one.box][inside] = one.parts[inside] + np.uint32(10 * number)
    return np.stack(layers)


def from_layers(layers: np.ndarray) -> list[Sperm]:
    """The masks alone, in the order in which they were given."""
    found = {}
    for layer in layers:
        numbers = layer // 10
        for number, box in enumerate(find_objects(numbers), 1):
            if box:
                parts = np.where(numbers[box] == number, layer[box] % 10, 0).astype(np.uint8)
                found[number] = Sperm(box[0].start, box[1].start, parts)
    return [found[number] for number in sorted(found)]
