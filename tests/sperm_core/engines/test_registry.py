import pytest

from sperm_core.base.errors import InputError
from sperm_core.engines.registry import ENGINES, engine_named
from sperm_core.settings import Settings, make_settings


def choose(engine, given):
    settings = make_settings(given)
    return engine_named(engine, settings.segment, settings.untangle)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_default_may_be_given_to_every_engine(engine):
    assert choose(engine, Settings().flat()) is ENGINES[engine]


@pytest.mark.parametrize(
    ("engine", "key", "value", "remedy"),
    [
        ("speheatal", "untangle.method", "joins", "auto or con2dis"),
        ("attention", "untangle.method", "con2dis", "Set it to auto"),
        ("parts", "segment.sam", "vit-h", "--engine speheatal.*--set segment.sam=vit-b"),
        ("speheatal", "segment.refine", False, "--engine attention.*--set segment.refine=true"),
    ],
)
def test_a_setting_that_the_engine_would_ignore_is_refused(engine, key, value, remedy):
    with pytest.raises(InputError, match=remedy):
        choose(engine, {key: value})
