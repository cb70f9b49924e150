"""Settings of the measure stage."""

from typing import Self

from pydantic import Field, model_validator

from sperm_core.base.section import Section


class MeasureSettings(Section):
    border_margin_um: float = Field(0.15, ge=0, le=5)
    """A part this close to the edge of the field may go on outside it."""
    tip_margin_um: float = Field(0.6, ge=0, le=10)
    """So may a tail whose tip is this close, since masks often stop short of the edge."""
    max_gap_um: float = Field(8.0, ge=0, le=30)
    """The longest gap in a tail that is bridged, as where it passes under a head."""
    smoothing_um: float = Field(0.2, ge=0.05, le=2)
    """Wiggles of the centreline shorter than about six times this are taken for noise."""
    curvature_smoothing_um: float = Field(0.5, ge=0, le=5)
    """The same for curvature, which is more sensitive to noise."""
    bend_chord_um: float = Field(1.0, ge=0.25, le=5)
    """The length of the two chords between which a bend's angle is measured."""
    edge_min_cosine: float = Field(0.9, ge=0, le=1)
    """How parallel the two edges beside a centre point must be (Chen et al., Eq. 5)."""
    endpoint_momentum: float = Field(0.9, ge=0, le=1)
    """The share of its direction that a rebuilt end keeps at each step (Chen et al., Eq. 6)."""
    head_margin_um: float = Field(0.03, ge=0, le=0.07)
    """What a mask adds to the length and width of the outline that a person drew, and the engine
    has learned to add. It is taken off again. Set 0 for masks that are exact."""
    vacuole_min_area_um2: float = Field(0.03, ge=0, le=5)
    """Smaller specks are not counted as vacuoles."""
    head_min_ellipticity: float = Field(1.25, ge=1, le=5)
    """A head below this is `round`, if not misshapen. The manual's 1.5 is the normal median."""
    head_max_ellipticity: float = Field(1.9, ge=1, le=5)
    """A head above this is `tapered`, if not misshapen."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.head_min_ellipticity >= self.head_max_ellipticity:
            raise ValueError("head_min_ellipticity must be less than head_max_ellipticity")
        return self
