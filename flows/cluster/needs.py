"""The memory and time that each engine needs of a worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sperm_core.engines.settings import SegmentSettings

PLAIN_CALL_S, PLAIN_FIELD_S = 900, 5
"""The time-out of what no engine changes: reading files of unknown size, and grading a slide."""
_USUAL_PIXELS, _USUAL_UM_PER_PX = 1280 * 1024, 0.053
_MOST_BYTES = 8e9
"""For a local run, or for each of its GPUs, unless the user asks for more workers."""
_GPU_WORKER_BYTES = 2.5e9
_BYTES_BESIDE_WORKERS = 1e9


@dataclass(frozen=True)
class Needs:
    """The times are far above those of a slow core: they only tell a hang from hard work."""

    worker_bytes: float
    call_s: float
    field_s: float
    gains_from_threads: bool

    def default_workers(self, n_cores: int, memory_bytes: float, n_gpus: int = 0) -> int:
        room = min(memory_bytes, _MOST_BYTES * max(1, n_gpus))
        room -= _BYTES_BESIDE_WORKERS + n_gpus * _GPU_WORKER_BYTES
        return max(1, min(n_cores, int(room / self.worker_bytes)))

    def threads(self, n_cores: int, n_workers: int) -> int:
        return max(1, n_cores // n_workers) if self.gains_from_threads else 1

    def timeout_s(self, n_usual_fields: float) -> float:
        return self.call_s + self.field_s * n_usual_fields


NEEDS = {
    "parts": Needs(1.1e9, call_s=120, field_s=30, gains_from_threads=False),
    "attention": Needs(2e9, call_s=180, field_s=240, gains_from_threads=True),
    "speheatal": Needs(2e9, call_s=600, field_s=1800, gains_from_threads=True),
    "large SAM": Needs(5e9, call_s=600, field_s=1800, gains_from_threads=True),
}


def model_of(engine: str, settings: "SegmentSettings") -> str:
    """Its name in NEEDS. A checkpoint of the user's may be of any size."""
    is_large = engine == "speheatal" and (settings.weights or settings.sam != "vit-b")
    return "large SAM" if is_large else engine


def in_usual_fields(n_pixels: int, um_per_px: float) -> float:
    """Decoding costs by the pixel, and the networks by the area of glass."""
    return n_pixels / _USUAL_PIXELS * max(1, (um_per_px / _USUAL_UM_PER_PX) ** 2)
