import numpy as np
import pytest
import torch

from sperm_core.preprocess.illumination import estimate_glass
from sperm_core.segment.model import load_model
from sperm_core.segment.predict import predict_maps
from sperm_core.segment.settings import SHIPPED_WEIGHTS
from sperm_core.synthetic import random_smear


def channels(device="cpu", tile_px=1024):
    image = random_smear(0, shape=(300, 601), um_per_px=0.106).image
    model = load_model(SHIPPED_WEIGHTS, device)
    return predict_maps(model, image, estimate_glass(image, 0.106), 0.106, tile_px).channels


def share_that_differs(first, second):
    assert first.any()
    return np.mean(abs(first.astype(int) - second) > 1)


def test_tiled_equals_whole():
    assert share_that_differs(channels(tile_px=208), channels()) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_agrees_with_the_cpu():
    assert share_that_differs(channels("cuda"), channels()) < 1e-3
