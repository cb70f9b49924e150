"""Sperm as label images. A pixel holds 10 x the sperm's number + its part, and 0 is background.

Sperm fill little of a field, and of their own boxes, so only their pixels are visited.
"""

import numpy as np

from sperm_core.base.sperm import Shape, Sperm, numbered


def to_layers(sperm: list[Sperm], shape: Shape) -> np.ndarray:
    """Layer x height x width. Each sperm goes on the first layer where it overlaps no other."""
    highest = max((number for number, _ in numbered(sperm)), default=0)
    dtype = np.uint16 if 10 * (highest + 1) <= 2**16 else np.uint32
    taken: list[np.ndarray] = []
    drawn = []
    for number, cell in numbered(sperm):
        rows, columns = np.divmod(inside := np.flatnonzero(cell.parts > 0), cell.parts.shape[1])
        pixels = (rows + cell.top) * shape[1] + columns + cell.left
        free = (place for place, layer in enumerate(taken) if not layer[pixels].any())
        if (place := next(free, len(taken))) == len(taken):
            taken.append(np.zeros(shape[0] * shape[1], bool))
        taken[place][pixels] = True
        drawn.append((place, pixels, cell.parts.take(inside) + dtype(10 * number)))
    layers = np.zeros((max(len(taken), 1), *shape), dtype)
    for place, pixels, labels in drawn:
        layers[place].put(pixels, labels)
    return layers


def from_layers(layers: np.ndarray) -> list[Sperm]:
    """Give the masks alone, in the order in which they were given."""
    _, rows, columns = labelled = _where(layers)
    numbers, parts = np.divmod(layers[labelled], 10)
    order = np.argsort(numbers, kind="stable")
    sperm = []
    for own in np.split(order, np.unique(numbers[order], return_index=True)[1])[1:]:
        top, left = int(rows[own].min()), int(columns[own].min())
        mask = np.zeros((rows[own].max() + 1 - top, columns[own].max() + 1 - left), np.uint8)
        mask[rows[own] - top, columns[own] - left] = parts[own]
        sperm.append(Sperm(top, left, mask, sperm_id=int(numbers[own[0]])))
    return sperm


def _where(image: np.ndarray) -> tuple[np.ndarray, ...]:
    """Do what `np.nonzero` does, which is several times slower but on flat booleans."""
    return np.unravel_index(np.flatnonzero(image > 0), image.shape)
