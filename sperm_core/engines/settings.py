"""Settings of the segment stage."""

from typing import Literal

from pydantic import Field

from sperm_core.base.section import Section


class SegmentSettings(Section):
    weights: str = ""
    """A file made by `spermflow train`. Empty means the shipped weights. For `speheatal` it is a
    checkpoint of SAM, and empty means the one that `sam` names."""
    tile_px: int = Field(1024, ge=128, le=4096, multiple_of=16)
    """The side of the tiles, at the model's pixel size, that bound memory on large images."""
    int8: bool = True
    """`parts` only. On a CPU, the shipped networks compute in 8-bit integers. False runs them in
    float32, as fine-tuned weights always do, and a run takes 1.5 times as long."""
    refine: bool = True
    """`attention` only. False gives the preliminary masks, which are cut off at their boxes."""
    sam: Literal["vit-b", "vit-l", "vit-h"] = "vit-b"
    """`speheatal` only. The SAM to fetch from Hugging Face: 0.4, 1.2 or 2.6 GB."""
    prompts: Literal["blobs", "everything"] = "blobs"
    """`speheatal` only. Whether SAM is prompted at stained blobs or, as published, everywhere."""
    shape_threshold: float = Field(0.25, gt=0, lt=1)
    """`speheatal` only: α. A mask that fills no more of its enclosing circle is a tail."""
    colour_threshold: float = Field(0.4, gt=0, lt=1)
    """`speheatal` only: β. A clump is a head if more of it has the head's hue, else it is dye."""
    head_hue_from_deg: float = Field(0, ge=0, le=360)
    """`speheatal` only. Where the head's hues begin: 120 is green, 240 blue and 300 magenta."""
    head_hue_to_deg: float = Field(0, ge=0, le=360)
    """Where they end, which may be past red. If both are 0, `grade.stain` sets them."""
