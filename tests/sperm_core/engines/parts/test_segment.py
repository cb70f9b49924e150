"""The GPU runs the same code as these tests. Those in tests/gpu/ need a real one."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from sperm_core.base.errors import InputError
from sperm_core.base.segmentation import StainedField
from sperm_core.engines.device import choose_device
from sperm_core.engines.feeding import segment_in_batches
from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.parts import segment as predict
from sperm_core.engines.parts.maps import in_percent
from sperm_core.engines.parts.model import cached_model, for_inference, load_model
from sperm_core.engines.parts.network import to_maps
from sperm_core.engines.parts.segment import first_look, predict_fields
from sperm_core.preprocess.illumination import estimate_glass, optical_density
from sperm_core.synthetic import random_smear


@pytest.fixture(scope="module")
def model():
    return cached_model(SHIPPED_WEIGHTS, "cpu")


@cache
def field(seed, shape=(128, 192)):
    image = random_smear(seed, n_sperm=1, shape=shape, um_per_px=0.106).image
    return StainedField(image, estimate_glass(image, 0.106), 0.106)


def channels(model, fields, tile_px=1024):
    return [maps.channels for maps in predict_fields(model, fields, tile_px)]


def share_that_differs(first, second):
    assert first.any()
    return np.mean(abs(first.astype(int) - second) > 1)


def test_tiled_equals_whole(model):
    wide = [field(0, (200, 901))]
    assert share_that_differs(*channels(model, wide, 320), *channels(model, wide)) < 1e-5


def test_the_fast_path_equals_the_network_as_it_was_trained(model):
    one = field(0)
    density = torch.from_numpy(optical_density(one.image, one.glass)).permute(2, 0, 1)
    maps = to_maps(load_model(SHIPPED_WEIGHTS, "cpu").network(density[None]))[0].numpy()
    plain = in_percent(maps)
    assert plain.any()
    assert np.mean(plain != first_look(model, one.image, one.glass, 0.106)[0].channels) < 1e-4
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.network.modules())


def test_half_precision_moves_the_maps_by_little(model):
    half = for_inference(model, torch.half)
    assert share_that_differs(*channels(half, [field(0)]), *channels(model, [field(0)])) < 2e-3


def test_a_network_that_overflows_is_an_error_not_an_empty_field(model):
    broken = replace(model, network=lambda density: model.network(density) * torch.inf)
    with pytest.raises(InputError, match="overflows"):
        channels(broken, [field(0)])


def test_a_field_does_not_depend_on_its_batch(model):
    fields = [field(0), field(1), field(2, (101, 150)), field(3)]
    for one, together in zip(fields, channels(model, fields), strict=True):
        assert np.array_equal(together, *channels(model, [one]))


def test_a_batch_that_does_not_fit_is_split(model, monkeypatch):
    fields, upload = [field(seed) for seed in range(5)], predict.upload
    expected = channels(model, fields)

    def cramped(arrays, device):
        if len(arrays) > room:
            raise torch.OutOfMemoryError
        return upload(arrays, device)

    monkeypatch.setattr(predict, "upload", cramped)
    room = 2
    assert np.array_equal(channels(model, fields), expected)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        channels(model, fields)


def test_a_field_that_cannot_be_loaded_fails_alone_in_its_batch(model):
    seeds, sizes = [0, "corrupt", 1, 2, 3], []

    def segment(fields):
        sizes.append(len(fields))
        return predict_fields(model, fields)

    outcomes = segment_in_batches(seeds, field, segment, lambda maps: maps.channels, batch_size=3)
    assert outcomes.pop(1).exception()
    assert sizes == [2, 2]
    expected = channels(model, [field(seed) for seed in range(4)])
    assert np.array_equal([one.result() for one in outcomes], expected)


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="no CUDA GPU"):
        cached_model(SHIPPED_WEIGHTS, "cuda")
