from pathlib import Path

from pydantic import Field

from sperm_core.section import Section

SHIPPED_WEIGHTS = Path(__file__).parent / "weights" / "parts.safetensors"


class SegmentSettings(Section):
    weights: str = ""
    """A file made by `spermflow train`. Empty means the shipped weights."""
    tile_px: int = Field(1024, ge=128, le=4096, multiple_of=16)
    """The side of the tiles, at the model's pixel size, that bound memory on large images."""
    refine: bool = True
    """`attention` only. False gives the preliminary masks, which are cut off at their boxes."""

    @property
    def weights_file(self) -> Path:
        return Path(self.weights) if self.weights else SHIPPED_WEIGHTS
