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
    own_settings: tuple[str, ...]
    """Those that mean nothing to an engine that does not list them too."""
    methods: tuple[str, ...] = ()
    """The values of `untangle.method` that it takes, besides `auto`."""
    reads_stain: bool = False
    """Whether a slide's stain profile changes its segmentation."""
    takes_batches: bool = False
    """Whether a GPU gains from being given many fields at once."""

    def segmenter(self) -> Segmenter:
        return cast(Segmenter, import_module(self.segment_module))

    def untangler(self) -> Untangler:
        return cast(Untangler, import_module(self.untangle_module))

    def weights_file(self, settings: SegmentSettings) -> Path | None:
        """None if the weights are fetched by name."""
        return Path(settings.weights) if settings.weights else self.shipped_weights


_CLUSTERINGS = ("con2dis", "kmeans", "agglomerative", "lsa", "spectral")
ENGINES: dict[str, Engine] = {
    "parts": Engine(
        "sperm_core.segment.predict",
        "sperm_core.untangle.untangle",
        SHIPPED_WEIGHTS,
        own_settings=("segment.tile_px", "untangle.splice_distance_um"),
        methods=("joins", *_CLUSTERINGS),
        takes_batches=True,
    ),
    "speheatal": Engine(
        "sperm_core.speheatal.segment",
        "sperm_core.speheatal.untangle",
        shipped_weights=None,
        own_settings=(
            "segment.sam",
            "segment.prompts",
            "segment.shape_threshold",
            "segment.colour_threshold",
            "segment.head_hue_from_deg",
            "segment.head_hue_to_deg",
            "untangle.splice_distance_um",
        ),
        methods=_CLUSTERINGS,
        reads_stain=True,
    ),
    "attention": Engine(
        "sperm_core.attention.segment",
        "sperm_core.attention.untangle",
        Path(__file__).parent / "attention" / "weights" / "attention.safetensors",
        own_settings=("segment.tile_px", "segment.refine"),
    ),
}


def engine_named(name: str, segment: SegmentSettings, untangle: UntangleSettings) -> Engine:
    """Refuses a setting that the engine would ignore, since the user expects it to act."""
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
