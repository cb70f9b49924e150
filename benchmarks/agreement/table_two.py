"""The four sperm of Chen et al. (2024), Table II."""

from collections.abc import Sequence
from typing import NamedTuple

from sperm_core.measure.measurements import Measurements

TABLE_FIELD = "Image__2023-04-06__22-29-35"


class PaperSperm(NamedTuple):
    head_px: complex
    head_length_um: float
    head_width_um: float
    tail_length_um: float | None
    """None where the tail leaves the field."""

    def find_in(self, field: Sequence[Measurements]) -> Measurements:
        return min(
            field,
            key=lambda one: abs(complex(one.head_x_px or 0, one.head_y_px or 0) - self.head_px),
        )


TABLE_TWO = (
    PaperSperm(546 + 116j, 4.67, 2.69, 31.38),
    PaperSperm(861 + 602j, 5.05, 2.57, None),
    PaperSperm(520 + 684j, 5.08, 2.67, None),
    PaperSperm(1135 + 342j, 4.47, 2.61, 41.95),
)
