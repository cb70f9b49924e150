"""Whether the sperm that were found fit the stated pixel size."""

from collections.abc import Sequence
from statistics import median

from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements


def scale_is_implausible(sperm: Sequence[Measurements], settings: GradeSettings) -> bool:
    sizes = [
        (one.head_length_um * one.head_width_um) ** 0.5
        for one in sperm
        if one.head_length_um and one.head_width_um
    ]
    if not sizes:
        return False
    return not settings.scale_min_head_size_um <= median(sizes) <= settings.scale_max_head_size_um
