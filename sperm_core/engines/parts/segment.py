"""Running the networks over fields of any size and pixel size, on a CPU or a GPU."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from sperm_core.base.errors import InputError
from sperm_core.base.segmentation import PRECISION, Core, StainedField
from sperm_core.engines.feeding import N_THREADS
from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.parts.heads.second_look import look_again
from sperm_core.engines.parts.maps import N_CHANNELS, PartMaps, in_percent
from sperm_core.engines.parts.model import cached_model
from sperm_core.engines.parts.runtimes.model import STRIDE, Model
from sperm_core.engines.parts.turning import Turn, standard_turn
from sperm_core.engines.settings import SegmentSettings
from sperm_core.geometry.resample import resize, scaled_shape
from sperm_core.preprocess.illumination import optical_density

_MARGIN_PX = 7 * STRIDE
"""What lies further away has next to no effect, so tiles give the maps of the whole."""


def check(settings: SegmentSettings, device: str) -> None:
    _model(settings, device)


def segment(
    fields: Sequence[StainedField], settings: SegmentSettings, device: str
) -> list[PartMaps]:
    return predict_fields(_model(settings, device), fields, settings.tile_px)


def _model(settings: SegmentSettings, device: str) -> Model:
    return cached_model(Path(settings.weights or SHIPPED_WEIGHTS), device, settings.int8)


def predict_fields(
    model: Model, fields: Sequence[StainedField], tile_px: int = 1024
) -> list[PartMaps]:
    """Map several fields side by side, since a GPU waits for the work around its networks.

    The networks never take a batch of fields. cuDNN picks its kernels by the size of a batch, and
    they round differently: a field's measurements would depend on the fields beside it.
    """
    predict = partial(predict_maps, model, tile_px=tile_px)
    if len(fields) == 1:
        return [predict(fields[0])]
    with ThreadPoolExecutor(N_THREADS) as threads:
        return list(threads.map(predict, fields))


def predict_maps(model: Model, field: StainedField, tile_px: int = 1024) -> PartMaps:
    """Map one field. `tile_px` is a multiple of the network's stride."""
    maps, density = first_look(model, field, tile_px)
    look_again(maps, density, model.heads)
    return maps


def first_look(
    model: Model, field: StainedField, tile_px: int = 1024
) -> tuple[PartMaps, np.ndarray]:
    """Give the field network's own maps, and the optical density that it saw."""
    field_shape = field.image.shape[:2]
    height, width = scaled_shape(field_shape, field.um_per_px, model.um_per_px)
    density = optical_density(resize(field.image, (height, width)), field.glass)
    # A scan's tiles all stay as they lie, or moving their grid would turn some sperm.
    turn = standard_turn(density) if field.core == Core() else Turn()
    turned = turn.of(density)
    channels = np.zeros((N_CHANNELS, height, width), np.int8)
    for rows, columns in product(*(_spans(side, tile_px) for side in turned.shape[:2])):
        y, x, percent = _map_tile(model, turned, rows, columns)
        pixels = turn.flat_indices_before(y, x, (height, width))
        for channel, sign, values in zip(*turn.channels(), percent, strict=True):
            channels[channel].ravel()[pixels] = sign * values
    details = {PRECISION: model.precision}
    return PartMaps(channels, field_shape, field.um_per_px, details, core=field.core), density


def _spans(length: int, tile_px: int) -> list[range]:
    """Cut a side into few and even parts. Those at its ends need only one margin, so are longer."""
    inner = max(1, length - 2 * _MARGIN_PX)
    n_spans = math.ceil(inner / tile_px)
    step = STRIDE * math.ceil(inner / n_spans / STRIDE)
    cuts = [0, *range(_MARGIN_PX + step, _MARGIN_PX + inner, step), length]
    return [range(*ends) for ends in pairwise(cuts)]


def _map_tile(
    model: Model, density: np.ndarray, rows: range, columns: range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give y and x of the tile's pixels that may be stained, and their maps, channel by channel."""
    top, left = max(0, rows.start - _MARGIN_PX), max(0, columns.start - _MARGIN_PX)
    seen = density[top : rows.stop + _MARGIN_PX, left : columns.stop + _MARGIN_PX]
    below, beside = -seen.shape[0] % STRIDE, -seen.shape[1] % STRIDE
    if below or beside:
        seen = np.pad(seen, ((0, below), (0, beside), (0, 0)))
    pixels, maps = model.field(seen)
    if not np.isfinite(maps).all():
        raise InputError("The network's output overflows. Use --device cpu, or other weights.")
    y, x = np.divmod(pixels, seen.shape[1])
    y, x = y + top, x + left
    is_own = (y >= rows.start) & (y < rows.stop) & (x >= columns.start) & (x < columns.stop)
    percent = in_percent(maps.T).astype(np.int8, order="C").compress(is_own, axis=1)
    return y[is_own], x[is_own], percent
