"""Running the network over a field of any size and pixel size."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from sperm_core.preprocess.illumination import optical_density
from sperm_core.resample import resize, scaled_shape
from sperm_core.segment.maps import N_CHANNELS, PartMaps
from sperm_core.segment.model import Model, cached_model, load_model
from sperm_core.segment.network import STRIDE, to_maps
from sperm_core.segment.settings import SegmentSettings
from sperm_core.segmentation import StainedField

_MARGIN_PX = 10 * STRIDE
"""More than the network sees to one side, so that tiles give the same maps as the whole."""


def check(settings: SegmentSettings, device: str) -> None:
    load_model(settings.weights_file, device)


def segment(
    fields: Sequence[StainedField], settings: SegmentSettings, device: str
) -> list[PartMaps]:
    model = cached_model(settings.weights_file, device)
    return [
        predict_maps(model, field.image, field.glass, field.um_per_px, settings.tile_px)
        for field in fields
    ]


def predict_maps(
    model: Model, image: np.ndarray, glass: np.ndarray, um_per_px: float, tile_px: int = 1024
) -> PartMaps:
    """`tile_px` bounds memory, and is a multiple of the network's stride."""
    field_shape = image.shape[:2]
    height, width = scaled_shape(field_shape, um_per_px, model.um_per_px)
    density = optical_density(resize(image, (height, width)), glass)
    density = np.pad(density, ((0, -height % STRIDE), (0, -width % STRIDE), (0, 0)))

    channels = np.zeros((N_CHANNELS, *density.shape[:2]), np.int8)
    for top, left in product(range(0, height, tile_px), range(0, width, tile_px)):
        above, before = min(top, _MARGIN_PX), min(left, _MARGIN_PX)
        reach = tile_px + _MARGIN_PX
        maps = _forward(model, density[top - above : top + reach, left - before : left + reach])
        kept = maps[:, above : above + tile_px, before : before + tile_px]
        tile = PartMaps.quantised(kept, field_shape, um_per_px)
        channels[:, top : top + tile_px, left : left + tile_px] = tile.channels
    return PartMaps(channels[:, :height, :width], field_shape, um_per_px)


@torch.inference_mode()
def _forward(model: Model, density: np.ndarray) -> np.ndarray:
    batch = torch.from_numpy(np.ascontiguousarray(density))[None].permute(0, 3, 1, 2)
    return to_maps(model.network(batch.to(model.device)))[0].cpu().numpy()
