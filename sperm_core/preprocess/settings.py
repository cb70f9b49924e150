from typing import Literal

from pydantic import Field

from sperm_core.base.section import Section


class PreprocessSettings(Section):
    tiff_pages: Literal["auto", "fields", "focus"] = "auto"
    """What the pages of a TIFF are: a field each, or one field in different `focus`, of which the
    sharpest is used. `auto` goes by whether they show the same scene. With `fields`, files that
    show the same scene are all used too."""
    glass_window_um: float = Field(20.0, ge=10, le=100)
    """The width over which the colour of bare glass is estimated. Keep it several heads wide."""
    max_blur_um: float = Field(0.3, gt=0, le=5)
    """A field whose edges are blurred by a larger σ is `out_of_focus`, and its sperm are not
    counted. Well-focused fields have 0.13 to 0.25 µm."""
    max_um_per_px: float = Field(0.22, gt=0, le=0.5)
    """A field with larger pixels has `coarse_pixels`, and its sperm are not counted."""
