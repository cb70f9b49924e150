import sys

import pytest
import torch

from sperm_core.base.errors import InputError
from sperm_core.engines import driver
from sperm_core.engines.device import choose_device
from sperm_core.engines.registry import ENGINES, engine_named
from sperm_core.engines.settings import SegmentSettings
from sperm_core.untangle.settings import UntangleSettings


def test_the_cuda_version_is_read_as_pytorch_gives_it():
    assert driver._cuda_of_torch() == int(float(torch.version.cuda or 0))


@pytest.mark.parametrize(("supported", "is_too_old"), [(0, False), (12, True), (13, False)])
def test_only_an_older_driver_is_named(monkeypatch, supported, is_too_old):
    monkeypatch.setattr(driver, "_cuda_of_torch", lambda: 13)
    monkeypatch.setattr(driver, "_cuda_of_driver", lambda: supported)
    assert ("Update the NVIDIA driver" in str(driver.why_gpu_is_unused())) == is_too_old


@pytest.fixture
def light_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(driver, "_cuda_of_torch", lambda: 0)


def test_a_gpu_without_pytorch_is_unused_and_the_command_is_named(monkeypatch, light_install):
    monkeypatch.setattr(driver, "_cuda_of_driver", lambda: 13)
    assert choose_device("auto") == "cpu"
    assert 'pip install ".[torch]"' in driver.why_gpu_is_unused()


@pytest.mark.parametrize(
    "ask",
    [
        ENGINES["attention"].segmenter,
        ENGINES["speheatal"].segmenter,
        lambda: choose_device("cuda"),
        lambda: engine_named("parts", SegmentSettings(), UntangleSettings(method="con2dis")),
    ],
)
def test_what_needs_pytorch_names_the_command(light_install, ask):
    with pytest.raises(InputError, match=r'pip install "\.\[torch\]"'):
        ask()
