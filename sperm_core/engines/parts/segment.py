"""Running the network over fields of any size and pixel size, on a CPU or a GPU."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sperm_core.base.errors import InputError
from sperm_core.base.segmentation import PRECISION, StainedField
from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.parts.heads.second_look import look_again
from sperm_core.engines.parts.maps import (
    LEAST_STAINED,
    LEVELS,
    N_CHANNELS,
    PARTS,
    PartMaps,
    in_percent,
)
from sperm_core.engines.parts.model import Model, cached_model
from sperm_core.engines.parts.network import STRIDE, to_maps
from sperm_core.engines.parts.transfer import download, upload, within_memory
from sperm_core.engines.settings import SegmentSettings
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.illumination import attenuation

_MARGIN_PX = 10 * STRIDE
"""More than the network sees to one side, so that tiles give the same maps as the whole."""
_LEAST_LEAD = math.log((LEAST_STAINED - 1) / LEVELS / (PARTS.stop - 1))
"""Where no part's logit is this far above that of background, all together stay too unlikely."""


def check(settings: SegmentSettings, device: str) -> None:
    _model(settings, device)


def segment(
    fields: Sequence[StainedField], settings: SegmentSettings, device: str
) -> list[PartMaps]:
    return predict_fields(_model(settings, device), fields, settings.tile_px)


def _model(settings: SegmentSettings, device: str) -> Model:
    return cached_model(Path(settings.weights or SHIPPED_WEIGHTS), device)


def predict_maps(
    model: Model, image: np.ndarray, glass: np.ndarray, um_per_px: float, tile_px: int = 1024
) -> PartMaps:
    return predict_fields(model, [StainedField(image, glass, um_per_px)], tile_px)[0]


def predict_fields(
    model: Model, fields: Sequence[StainedField], tile_px: int = 1024
) -> list[PartMaps]:
    """Neighbours of one size make a batch. `tile_px` is a multiple of the network's stride."""
    alike = groupby(fields, lambda field: (field.image.shape, field.glass.shape, field.um_per_px))
    predict = partial(_predict_batch, model, tile_px)
    found = []
    for _, batch in alike:
        for maps, density in within_memory(predict, list(batch)):
            look_again(maps, density, partial(_head_logits, model))
            found.append(maps)
    return found


def first_look(
    model: Model, image: np.ndarray, glass: np.ndarray, um_per_px: float
) -> tuple[PartMaps, np.ndarray]:
    """Give the field network's own maps, and the optical density that it saw."""
    return _predict_batch(model, 1024, [StainedField(image, glass, um_per_px)])[0]


@torch.inference_mode()
def _predict_batch(
    model: Model, tile_px: int, fields: Sequence[StainedField]
) -> list[tuple[PartMaps, np.ndarray]]:
    field_shape, um_per_px = fields[0].image.shape[:2], fields[0].um_per_px
    height, width = scaled_shape(field_shape, um_per_px, model.um_per_px)
    images = upload([resize(field.image, (height, width)) for field in fields], model.device)
    glass = upload([field.glass for field in fields], model.device)
    exact_density = _optical_density(images, glass)
    density = exact_density.to(model.precision)
    if height % STRIDE or width % STRIDE:
        density = functional.pad(density, (0, -width % STRIDE, 0, -height % STRIDE))

    channels = density.new_zeros((len(fields), N_CHANNELS, height, width), dtype=torch.int8)
    corners = product(range(0, height, tile_px), range(0, width, tile_px))
    # The network takes the fields in turn. cuDNN picks its kernels by the size of a batch, and
    # they round differently: a field's measurements would depend on the fields beside it.
    for (top, left), number in product(corners, range(len(fields))):
        above, before = min(top, _MARGIN_PX), min(left, _MARGIN_PX)
        reach = tile_px + _MARGIN_PX
        seen = density[number, :, top - above : top + reach, left - before : left + reach]
        logits = model.network(seen.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2))[0]
        tile = channels[number, :, top : top + tile_px, left : left + tile_px]
        _quantise(logits[:, above : above + tile.shape[1], before : before + tile.shape[2]], tile)
    details = {PRECISION: str(model.precision).removeprefix("torch.")}
    found = [PartMaps(maps, field_shape, um_per_px, details) for maps in download(channels)]
    return list(zip(found, download(exact_density.permute(0, 2, 3, 1).contiguous()), strict=True))


@torch.inference_mode()
def _head_logits(model: Model, crops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    parts, is_sperm = model.network.head(torch.from_numpy(crops).to(model.device, model.precision))
    return parts.float().cpu().numpy(), is_sperm.float().cpu().numpy()


def _optical_density(images: Tensor, glass: Tensor) -> Tensor:
    """As `illumination.optical_density`, for a batch. The channels move to the second axis."""
    images, glass = images.permute(0, 3, 1, 2), glass.permute(0, 3, 1, 2).float()
    lamp = functional.interpolate(glass, images.shape[2:], mode="bilinear")
    return attenuation(images.float(), lamp).log_()


def _quantise(logits: Tensor, channels: Tensor) -> None:
    """Fill in zeroed `channels` from the logits, skipping what is surely glass."""
    lead = logits[1 : PARTS.stop].permute(1, 2, 0).amax(dim=2) - logits[0]
    if not lead.isfinite().all():
        raise InputError("The network's output overflows. Use --device cpu, or other weights.")
    rows, columns = torch.nonzero(lead > _LEAST_LEAD, as_tuple=True)
    maps = to_maps(logits.permute(1, 2, 0)[rows, columns].float())
    channels[:, rows, columns] = in_percent(maps.T).to(torch.int8)
