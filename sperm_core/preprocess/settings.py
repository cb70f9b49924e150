from pydantic import Field

from sperm_core.section import Section


class PreprocessSettings(Section):
    glass_window_um: float = Field(20.0, ge=10, le=100)
    """The width over which the colour of bare glass is estimated. Keep it several heads wide."""
