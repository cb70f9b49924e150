"""What the store knows of a slide that is a scan. The tiles that were analysed are its fields."""

from pydantic import BaseModel

from sperm_core.base.sperm import Shape
from sperm_core.scans.tiles import Box

DEFAULT_SPERM = 1000


class ScanRecord(BaseModel):
    shape: Shape
    stamp: str = ""
    """Of its files, and of the rules that chose its tiles."""
    sperm_wanted: int | None = 0
    """None stands for all."""
    n_tiles: int = 0
    n_looked_at: int = 0
    """The first so many tiles are either fields or skipped."""
    skipped: dict[str, dict[int, Box]] = {}
    """The cores of tiles, by the reason and their number."""

    def has_sperm(self, wanted: int | None) -> bool:
        return self.sperm_wanted is None or (wanted is not None and self.sperm_wanted >= wanted)
