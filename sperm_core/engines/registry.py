"""The table of engines."""

from typing import Literal

from sperm_core.base.errors import InputError
from sperm_core.engines.attention.spec import ATTENTION
from sperm_core.engines.parts.spec import PARTS
from sperm_core.engines.settings import SegmentSettings
from sperm_core.engines.spec import Engine
from sperm_core.engines.speheatal.spec import SPEHEATAL
from sperm_core.untangle.settings import UntangleSettings

EngineName = Literal["parts", "speheatal", "attention"]
DEFAULT_ENGINE: EngineName = "parts"


ENGINES: dict[str, Engine] = {"parts": PARTS, "speheatal": SPEHEATAL, "attention": ATTENTION}


def engine_named(name: str, segment: SegmentSettings, untangle: UntangleSettings) -> Engine:
    """Find the engine. Refuse a setting that it would ignore, since the user expects it to act."""
    if name not in ENGINES:
        raise InputError(f"'{name}' is not an engine. Use one of {', '.join(ENGINES)}.")
    engine, method = ENGINES[name], untangle.method
    if method not in (methods := ("auto", *engine.methods)):
        raise InputError(
            f"The {name} engine has no untangle.method={method}. Set it to {' or '.join(methods)}."
        )
    sections = {"segment": segment, "untangle": untangle}
    for owner, other in ENGINES.items():
        for key in other.own_settings:
            stage, field = key.split(".")
            default = getattr(type(sections[stage])(), field)
            if key not in engine.own_settings and getattr(sections[stage], field) != default:
                raise InputError(
                    f"{key} does nothing in the {name} engine. Use --engine {owner}, or go back "
                    f"to the default with --set {key}={str(default).lower()}."
                )
    return engine
