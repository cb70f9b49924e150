"""The named defects of each part, after the WHO manual (5th and 6th editions)."""

from sperm_core.base.flags import Flag
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements

DEFECTS = {
    "head": (
        "large_head",
        "small_head",
        "tapered_head",
        "pyriform_head",
        "round_head",
        "amorphous_head",
        "vacuolated_head",
        "small_acrosome",
        "large_acrosome",
        "double_head",
    ),
    "midpiece": ("asymmetric_insertion", "thick_midpiece", "thin_midpiece", "bent_midpiece"),
    "tail": ("short_tail", "multiple_tails", "bent_tail", "coiled_tail", "uneven_tail"),
}


def find_defects(sperm: Measurements, settings: GradeSettings) -> dict[str, list[str]]:
    """The defects of each part that could be assessed. Other parts have no entry."""
    checks = {}
    if sperm.head_area_um2 is not None:
        checks["head"] = _check_head(sperm, sperm.head_area_um2, settings)
    if sperm.midpiece_width_um is not None:
        checks["midpiece"] = _check_midpiece(sperm, settings)
    if _tail_is_assessable(sperm):
        checks["tail"] = _check_tail(sperm, settings)
    return {part: [name for name in DEFECTS[part] if found[name]] for part, found in checks.items()}


def _check_head(sperm: Measurements, area_um2: float, limits: GradeSettings) -> dict[str, bool]:
    return {
        "large_head": area_um2 > limits.head_max_area_um2,
        "small_head": area_um2 < limits.head_min_area_um2,
        "tapered_head": sperm.head_shape == "tapered",
        "pyriform_head": sperm.head_shape == "pyriform",
        "round_head": sperm.head_shape == "round",
        "amorphous_head": sperm.head_shape == "amorphous",
        "vacuolated_head": _above(sperm.vacuole_count, limits.vacuole_max_count)
        or _above(sperm.vacuole_area_um2, limits.vacuole_max_fraction * area_um2)
        or _above(sperm.nucleus_vacuole_count, limits.nucleus_vacuole_max_count),
        "small_acrosome": _below(sperm.acrosome_fraction, limits.acrosome_min_fraction),
        "large_acrosome": _above(sperm.acrosome_fraction, limits.acrosome_max_fraction),
        "double_head": _above(sperm.head_count, 1),
    }


def _check_midpiece(sperm: Measurements, limits: GradeSettings) -> dict[str, bool]:
    return {
        "asymmetric_insertion": _above(sperm.midpiece_offset_um, limits.midpiece_max_offset_um),
        "thick_midpiece": _above(sperm.midpiece_width_um, limits.midpiece_max_width_um),
        "thin_midpiece": _below(sperm.midpiece_width_um, limits.midpiece_min_width_um),
        "bent_midpiece": _above(sperm.head_midpiece_angle_deg, limits.neck_max_angle_deg)
        or _above(sperm.midpiece_max_angle_deg, limits.midpiece_max_angle_deg),
    }


def _tail_is_assessable(sperm: Measurements) -> bool:
    """Clumped and uncertain tails are judged too: abnormal sperm have more than their share."""
    return sperm.tail_visible_length_um is not None or Flag.TAIL_CLUMPED in sperm.flags


def _check_tail(sperm: Measurements, limits: GradeSettings) -> dict[str, bool]:
    return {
        "short_tail": _below(sperm.tail_length_um, limits.tail_min_length_um),
        "multiple_tails": _above(sperm.tail_branch_length_um, limits.tail_max_branch_um),
        "bent_tail": _above(sperm.tail_max_angle_deg, limits.tail_max_angle_deg),
        "coiled_tail": _above(sperm.tail_winding_deg, limits.tail_max_winding_deg)
        or Flag.TAIL_CLUMPED in sperm.flags,
        "uneven_tail": _above(sperm.tail_width_variation, limits.tail_max_width_variation),
    }


def _above(value: float | None, limit: float) -> bool:
    return value is not None and value > limit


def _below(value: float | None, limit: float) -> bool:
    return value is not None and value < limit
