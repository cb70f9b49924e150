"""A field's sperm in the store: label layers, and what is known of each mask."""

from dataclasses import replace

from sperm_core.layers import from_layers, to_layers
from sperm_core.sperm import Shape, Sperm
from tasks.store.artifacts import Artifact
from tasks.store.stack import Packed, pack, read_field
from tasks.store.store import Store

MASKS = "masks"


def pack_masks(sperm: list[Sperm], shape: Shape) -> Packed:
    about = [
        {"confidence": float(one.confidence), "flags": one.flags, "source": one.source}
        for one in sperm
    ]
    return pack(to_layers(sperm, shape), is_labels=True, sperm=about)


def read_masks(store: Store, artifact: Artifact, index: int) -> tuple[list[Sperm], Shape]:
    """A field's sperm in the order of their ids, and its shape."""
    layers, details = read_field(store, artifact, MASKS, index)
    sperm = [
        replace(one, **(about | {"flags": tuple(about["flags"])}))
        for one, about in zip(from_layers(layers), details["sperm"], strict=True)
    ]
    return sperm, layers.shape[1:]
