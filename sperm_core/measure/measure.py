"""Measuring one sperm."""

from typing import Any

from sperm_core.measure.head import find_head, head_columns
from sperm_core.measure.measurements import Flag, Measurements
from sperm_core.measure.settings import MeasureSettings
from sperm_core.sperm import Shape, Sperm


def measure_sperm(
    sperm: Sperm, field_shape: Shape, um_per_px: float, settings: MeasureSettings
) -> Measurements:
    """Every column of Chen et al. (2024), Table II. What cannot be measured is null and flagged."""
    columns: dict[str, Any] = {}
    flags = list(sperm.flags)
    head = find_head(sperm, um_per_px)
    if head is None:
        flags.append(Flag.NO_HEAD.value)
    elif head.is_degenerate:
        flags.append(Flag.DEGENERATE_HEAD.value)
    else:
        columns |= {"head_x_px": head.centre.real, "head_y_px": head.centre.imag}
        columns |= head_columns(head, um_per_px, settings)
    return Measurements(**columns, flags=tuple(flags))
