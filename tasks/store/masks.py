"""Sperm as label images. A pixel holds 10 x `sperm_id` + its part, and 0 is background."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import find_objects

from sperm_core.sperm import Shape, Sperm
from tasks.store.artifacts import Artifact
from tasks.store.stack import StackWriter, read_field
from tasks.store.store import Store

MASKS = "masks"


def add_masks(stack: StackWriter, index: int, sperm: list[Sperm], shape: Shape) -> None:
    """Each sperm goes on the first layer where it overlaps no other."""
    layers = [np.zeros(shape, np.uint32)]
    for sperm_id, one in enumerate(sperm, 1):
        inside = one.parts > 0
        layer = next((layer for layer in layers if not layer[one.box][inside].any()), None)
        if layer is None:
            layers.append(layer := np.zeros(shape, np.uint32))
        layer[one.box][inside] = one.parts[inside] + np.uint32(10 * sperm_id)
    about = [
        {"confidence": float(one.confidence), "flags": one.flags, "source": one.source}
        for one in sperm
    ]
    stack.add(index, np.stack(layers), sperm=about)


def read_masks(store: Store, artifact: Artifact, index: int) -> tuple[list[Sperm], Shape]:
    """A field's sperm in the order of their ids, and its shape."""
    layers, details = read_field(store, artifact, MASKS, index)
    found = {}
    for layer in layers:
        ids = layer // 10
        for position, box in enumerate(find_objects(ids)):
            if box:
                parts = np.where(ids[box] == position + 1, layer[box] % 10, 0).astype(np.uint8)
                found[position] = Sperm(box[0].start, box[1].start, parts)
    sperm = [
        replace(found[position], **(about | {"flags": tuple(about["flags"])}))
        for position, about in enumerate(details["sperm"])
    ]
    return sperm, layers.shape[1:]
