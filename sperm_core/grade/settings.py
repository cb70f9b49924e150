"""Settings of the grade stage: every threshold, and whose it is."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sperm_core.base.section import Section
from sperm_core.base.stains import STAIN_PROFILES


class GradeSettings(Section):
    stain: Literal["diff-quik", "papanicolaou", "shorr"] = "diff-quik"
    """The profile that sets the two limits of head area, unless they are given, and the hue of
    heads for `speheatal`."""
    head_min_area_um2: float = Field(7.8, ge=0, le=100)
    """A smaller head is small. Ours; 6.5 for `papanicolaou`."""
    head_max_area_um2: float = Field(15.6, ge=0, le=100)
    """A larger head is large. Ours; 13.0 for `papanicolaou`."""
    acrosome_min_fraction: float = Field(0.4, ge=0, le=1)
    """An acrosome that covers less of the head is small. The manual's."""
    acrosome_max_fraction: float = Field(0.7, ge=0, le=1)
    """An acrosome that covers more of the head is large. The manual's."""
    vacuole_max_count: int = Field(2, ge=0)
    """A head with more vacuoles is vacuolated. The manual's."""
    vacuole_max_fraction: float = Field(0.2, ge=0, le=1)
    """So is a head of which vacuoles cover more. The manual's."""
    nucleus_vacuole_max_count: int = Field(0, ge=0)
    """So is a head with more vacuoles behind the acrosome. The manual's."""
    midpiece_min_width_um: float = Field(0.4, ge=0, le=5)
    """A narrower midpiece is thin. Ours."""
    midpiece_max_width_um: float = Field(1.0, ge=0, le=5)
    """A wider midpiece is thick. Ours."""
    midpiece_max_offset_um: float = Field(0.7, ge=0, le=5)
    """A midpiece that starts further from the head's axis is inserted asymmetrically. Ours."""
    neck_max_angle_deg: float = Field(45.0, ge=0, le=180)
    """A midpiece at a larger angle to the head is bent. Ours."""
    midpiece_max_angle_deg: float = Field(45.0, ge=0, le=180)
    """So is a midpiece with a sharper turn in it. Ours."""
    tail_min_length_um: float = Field(20.0, ge=0, le=100)
    """A whole tail that is shorter is short. Ours."""
    tail_max_angle_deg: float = Field(70.0, ge=0, le=180)
    """A tail with a sharper turn is bent. Ours."""
    tail_max_winding_deg: float = Field(360.0, ge=0, le=3600)
    """A tail that winds further is coiled. The manual's."""
    tail_max_width_variation: float = Field(0.3, ge=0, le=5)
    """A tail whose width varies more is uneven. Ours."""
    tail_max_branch_um: float = Field(10.0, ge=0, le=100)
    """Side branches longer than this are a second tail. Ours."""
    min_sperm: int = Field(200, ge=1)
    """A summary that rests on fewer sperm is flagged `too_few_sperm`. The manual's."""
    max_free_heads_per_100: float = Field(20.0, ge=0)
    """A slide with more free heads per 100 sperm is flagged `many_free_heads`. The manual's."""
    scale_min_head_size_um: float = Field(2.6, gt=0, le=20)
    """A head whose √(length × width) is below this speaks against the pixel size. Ours."""
    scale_max_head_size_um: float = Field(4.8, gt=0, le=20)
    """So does one above this. Ours."""
    scale_min_head_share: float = Field(0.65, ge=0, le=1)
    """If a smaller share of the heads is within those limits, the scale is implausible. Ours."""
    scale_min_sperm_share: float = Field(0.5, ge=0, le=1)
    """So it is if a smaller share of the sperm has every part of a human size. Ours."""

    @model_validator(mode="before")
    @classmethod
    def _apply_stain(cls, given: Any) -> Any:
        if isinstance(given, dict) and (profile := STAIN_PROFILES.get(str(given.get("stain")))):
            least, most = profile.head_area_um2
            return {"head_min_area_um2": least, "head_max_area_um2": most} | given
        return given

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        values = dict(self)
        for low in values:
            high = low.replace("_min_", "_max_")
            if high != low and high in values and values[low] >= values[high]:
                raise ValueError(f"{low} ({values[low]}) must be below {high} ({values[high]})")
        return self
