"""The segment stage of `speheatal`: SAM finds heads and dye, and what is left is tails."""

from collections.abc import Sequence

import numpy as np
from segment_anything.modeling import Sam

from sperm_core.device import choose_device
from sperm_core.segment.settings import SegmentSettings
from sperm_core.segmentation import Segmentation, StainedField
from sperm_core.speheatal.checkpoint import checkpoint_file
from sperm_core.speheatal.decompose import decompose
from sperm_core.speheatal.enhance import enhance, resampled_density
from sperm_core.speheatal.layers import IS_GREY, QUALITY
from sperm_core.speheatal.masks import sam_masks
from sperm_core.speheatal.sam import architecture, load_sam
from sperm_core.speheatal.sorting import sort_masks


def check(settings: SegmentSettings, device: str) -> None:
    """Fetches SAM if need be, but does not load it: the run may have nothing to do."""
    choose_device(device)
    architecture(checkpoint_file(settings))


def segment(
    fields: Sequence[StainedField], settings: SegmentSettings, device: str
) -> list[Segmentation]:
    sam = load_sam(checkpoint_file(settings), choose_device(device))
    return [_segment_field(sam, field, settings) for field in fields]


def _segment_field(sam: Sam, field: StainedField, settings: SegmentSettings) -> Segmentation:
    density = resampled_density(field)
    is_grey = not np.ptp(field.image, axis=2).any()
    masks = [] if is_grey else sam_masks(sam, enhance(density), settings.prompts)
    heads, dye = sort_masks(masks, density, field.stain, settings)
    details = {QUALITY: [round(head.quality, 3) for head in heads], IS_GREY: is_grey}
    layers = decompose(density, heads, dye)
    return Segmentation(layers, field.image.shape[:2], field.um_per_px, details)
