"""What an engine says about itself. A spec imports no network, so it costs nothing to read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sperm_core.base.segmentation import Segmentation, StainedField
from sperm_core.base.sperm import Sperm
from sperm_core.engines.settings import SegmentSettings
from sperm_core.untangle.settings import UntangleSettings

CLUSTERINGS = ("con2dis", "kmeans", "agglomerative", "lsa", "spectral")


class Segmenter(Protocol):
    def check(self, settings: SegmentSettings, device: str) -> None:
        """Raise InputError if `segment` could not run here, whatever the field."""

    def segment(
        self, fields: Sequence[StainedField], settings: SegmentSettings, device: str
    ) -> Sequence[Segmentation]:
        """Segment each field. Its result does not depend on the fields beside it."""


class Untangler(Protocol):
    def find_sperm(self, segmentation: Segmentation, settings: UntangleSettings) -> list[Sperm]:
        """Find the sperm, in the order of their heads from top to bottom."""


@dataclass(frozen=True)
class Needs:
    """Of a worker. The times are far above those of a slow core: they only tell a hang."""

    worker_bytes: float
    gpu_bytes: float
    """What one worker takes of a GPU's memory, with its CUDA context."""
    call_s: float
    field_s: float
    gains_from_threads: bool


@dataclass(frozen=True, kw_only=True)
class Engine:
    package: str
    """It has a module `segment` and a module `untangle`."""
    segmenter: Callable[[], Segmenter]
    untangler: Callable[[], Untangler]
    """Both import their module when they are called."""
    needs: Callable[[SegmentSettings], Needs]
    shipped_weights: Path | None = None
    own_settings: tuple[str, ...]
    """Those that mean nothing to an engine that does not list them too."""
    methods: tuple[str, ...] = ()
    """The values of `untangle.method` that it takes, besides `auto`."""
    reads_stain: bool = False
    """Whether a slide's stain profile changes its segmentation."""

    def weights_file(self, settings: SegmentSettings) -> Path | None:
        """Give the file that `segment` loads, or None if it fetches its weights by name."""
        return Path(settings.weights) if settings.weights else self.shipped_weights
