"""Sperm as label images. A pixel holds 10 x the sperm's number + its part, and 0 is background.

Sperm fill little of a field, and of their own boxes, so only their pixels are visited.
"""

from itertools import pairwise

import numpy as np

from sperm_core.base.sperm import Shape, Sperm, numbered


def to_layers(sperm: list[Sperm], shape: Shape) -> np.ndarray:
    """Layer x height x width. Each sperm goes on the first layer where it overlaps no other."""
    highest = max((number for number, _ in numbered(sperm)), default=0)
    dtype = np.uint16 if 10 * (highest + 1) <= 2**16 else np.uint32
    taken: list[np.ndarray] = []
    drawn = []
    for number, cell in numbered(sperm):
        (inside,) = (cell.parts > 0).ravel().nonzero()
        skipped = inside // cell.parts.shape[1] * (shape[1] - cell.parts.shape[1])
        pixels = inside + skipped + (cell.top * shape[1] + cell.left)
        free = (place for place, layer in enumerate(taken) if not layer[pixels].any())
        if (place := next(free, len(taken))) == len(taken):
            taken.append(np.zeros(shape[0] * shape[1], bool))
        taken[place][pixels] = True
        drawn.append((place, pixels, cell.parts.take(inside) + dtype(10 * number)))
    layers = np.zeros((max(len(taken), 1), *shape), dtype)
    for place, pixels, labels in drawn:
        layers[place].ravel()[pixels] = labels
    return layers


def from_layers(layers: np.ndarray) -> list[Sperm]:
    """Give the masks alone, in the order in which they were given."""
    _, height, width = layers.shape
    (pixels,) = (layers.ravel() > 0).nonzero()
    labels = layers.take(pixels)
    order = (labels // 10).argsort(kind="stable")
    pixels, labels = pixels[order], labels[order]
    numbers, rows = labels // 10, pixels // width
    parts, columns = (labels - 10 * numbers).astype(np.uint8), pixels - rows * width
    lasts = (numbers != np.append(numbers[1:], np.uint8(0))).nonzero()[0].tolist()
    sperm = []
    for first, stop in pairwise([0, *(last + 1 for last in lasts)]):
        y, x = rows[first:stop] - rows[first], columns[first:stop]
        left = int(x.min())
        mask = np.zeros((y[-1] + 1, x.max() + 1 - left), np.uint8)
        mask.ravel()[y * mask.shape[1] + (x - left)] = parts[first:stop]
        sperm.append(Sperm(int(rows[first]) % height, left, mask, sperm_id=int(numbers[first])))
    return sperm
