import pytest

from sperm_core.formats.parsing import encode_mask, mask_name
from sperm_core.training import trainer
from tests.support import SHAPE, small_smear, write_field


@pytest.fixture
def labelled(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_WARM_UP_STEPS", 2)
    monkeypatch.setattr(trainer, "_CHECKPOINT_S", 0)
    write_field(tmp_path / "images" / "f.png", 0)
    (tmp_path / "parsing").mkdir()
    for number, one in enumerate(small_smear(0).sperm, 1):
        (tmp_path / "parsing" / mask_name("f", number)).write_bytes(encode_mask(one, SHAPE))
    return tmp_path
