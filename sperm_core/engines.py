"""The engines. Each is two modules, imported only when they are used."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, cast

from sperm_core.errors import InputError
from sperm_core.segment.settings import SHIPPED_WEIGHTS, SegmentSettings
from sperm_core.segmentation import Segmentation, StainedField
from sperm_core.sperm import Sperm
from sperm_core.untangle.settings import UntangleSettings

EngineName = Literal["parts", "speheatal", "attention"]
DEFAULT_ENGINE: EngineName = "parts"


class Segmenter(Protocol):
    def check(self, settings: SegmentSettings, device: str) -> None:
        """Raises InputError if `segment` could not run here, whatever the field."""

    def segment(
        self, fields: Sequence[StainedField], settings: SegmentSettings, device: str
    ) -> list[Segmentation]:
        """A field's result does not depend on the fields beside it."""


class Untangler(Protocol):
    def find_sperm(self, segmentation: Segmentation, settings: UntangleSettings) -> list[Sperm]:
        """In the order of their heads, from top to bottom."""


@dataclass(frozen=True)
class Engine:
    segment_module: str
    untangle_module: str
    shipped_weights: Path | None
    reads_stain: bool = False
    """Whether a slide's stain profile changes its segmentation."""

    def segmenter(self) -> Segmenter:
        return cast(Segmenter, import_module(self.segment_module))

    def untangler(self) -> Untangler:
        return cast(Untangler, import_module(self.untangle_module))

    def weights_file(self, settings: SegmentSettings) -> Path | None:
        """None if the weights are fetched by name."""
        return Path(settings.weights) if settings.weights else self.shipped_weights


ENGINES: dict[str, Engine] = {
    "parts": Engine("sperm_core.segment.predict", "sperm_core.untangle.untangle", SHIPPED_WEIGHTS),
    "speheatal": Engine(
        "sperm_core.speheatal.segment", "sperm_core.speheatal.untangle", None, reads_stain=True
    ),
    "attention": Engine(
        "sperm_core.attention.segment",
        "sperm_core.attention.untangle",
        Path(__file__).parent / "attention" / "weights" / "attention.safetensors",
    ),
}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"'{name}' is not an engine. Use one of {', '.join(ENGINES)}.")
    return ENGINES[name]
