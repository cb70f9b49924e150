from pydantic import Field

from sperm_core.section import Section


class PreprocessSettings(Section):
    glass_window_um: float = Field(20.0, ge=10, le=100)
    """The width over which the colour of bare glass is estimated. Keep it several heads wide."""
    max_blur_um: float = Field(0.35, gt=0, le=5)
    """A field whose edges are blurred by a larger σ is flagged `out_of_focus`. Well-focused fields
    have 0.13 to 0.25 µm."""
