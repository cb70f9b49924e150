"""What depends on the stain.

docs/grading.md and docs/research/speheatal.md say what the numbers rest on.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StainProfile:
    head_area_um2: tuple[float, float]
    """The limits of a normal head."""
    head_hue_deg: tuple[float, float]
    """The hues of a head, once the glass is white: 120 is green, 240 blue and 300 magenta."""


STAIN_PROFILES = {
    "diff-quik": StainProfile(head_area_um2=(7.8, 15.6), head_hue_deg=(210, 330)),
    "papanicolaou": StainProfile(head_area_um2=(6.5, 13.0), head_hue_deg=(200, 360)),
}
# Shorr's stain is a short form of Papanicolaou's, and is fixed in alcohol likewise.
STAIN_PROFILES["shorr"] = STAIN_PROFILES["papanicolaou"]
