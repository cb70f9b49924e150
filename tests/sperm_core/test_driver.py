import pytest
import torch

from sperm_core.engines import driver


def test_the_cuda_version_is_read_as_pytorch_gives_it():
    assert driver._cuda_of_torch() == int(float(torch.version.cuda or 0))


@pytest.mark.parametrize(("supported", "is_too_old"), [(0, False), (12, True), (13, False)])
def test_only_an_older_driver_is_named(monkeypatch, supported, is_too_old):
    monkeypatch.setattr(driver, "_cuda_of_torch", lambda: 13)
    monkeypatch.setattr(driver, "_cuda_of_driver", lambda: supported)
    assert ("Update the NVIDIA driver" in str(driver.why_gpu_is_unused())) == is_too_old
