"""The base of each stage's settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Typed, frozen and closed to unknown keys. The docstring under a setting goes in the docs."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
