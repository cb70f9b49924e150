"""Grades and flags in words."""

from typing import Any

from tasks.storage.parquet import Row

EVIDENCE = {
    "large_head": "{head_area_um2} µm², limit {limit[head_max_area_um2]}",
    "small_head": "{head_area_um2} µm², limit {limit[head_min_area_um2]}",
    "tapered_head": "length / width {head_ellipticity}, taper {head_taper}",
    "pyriform_head": "by its outline; taper {head_taper}",
    "round_head": "length / width {head_ellipticity}",
    "amorphous_head": "by its outline; asymmetry {head_asymmetry}, taper {head_taper}",
    "vacuolated_head": "{vacuole_count} (limit {limit[vacuole_max_count]}), "
    "{vacuole_area_um2} µm², {nucleus_vacuole_count} behind the acrosome",
    "small_acrosome": "{acrosome_fraction} of the head, limit {limit[acrosome_min_fraction]}",
    "large_acrosome": "{acrosome_fraction} of the head, limit {limit[acrosome_max_fraction]}",
    "double_head": "{head_count} heads",
    "asymmetric_insertion": "{midpiece_offset_um} µm off the axis, "
    "limit {limit[midpiece_max_offset_um]}",
    "thick_midpiece": "{midpiece_width_um} µm, limit {limit[midpiece_max_width_um]}",
    "thin_midpiece": "{midpiece_width_um} µm, limit {limit[midpiece_min_width_um]}",
    "bent_midpiece": "{head_midpiece_angle_deg}° at the neck (limit {limit[neck_max_angle_deg]}), "
    "{midpiece_max_angle_deg}° within (limit {limit[midpiece_max_angle_deg]})",
    "short_tail": "{tail_length_um} µm, limit {limit[tail_min_length_um]}",
    "multiple_tails": "{tail_branch_length_um} µm of branches, limit {limit[tail_max_branch_um]}",
    "bent_tail": "{tail_max_angle_deg}°, limit {limit[tail_max_angle_deg]}",
    "coiled_tail": "clumped, or winding {tail_winding_deg}° (limit {limit[tail_max_winding_deg]})",
    "uneven_tail": "variation {tail_width_variation}, limit {limit[tail_max_width_variation]}",
}

FLAG_MEANINGS = {
    "too_few_sperm": "Too few sperm were assessed for a reliable figure.",
    "implausible_scale": "The sperm found contradict the pixel size, so none was graded.",
    "many_free_heads": "Free heads are frequent.",
    "duplicate_slide": "Another slide has exactly these images.",
    "pixel_size_mismatch": "The images' metadata gives another pixel size than the one used.",
    "failed_fields": "Some fields failed, and add nothing to the counts.",
    "flagged_fields": "Some fields are in doubt. They still count.",
}


def verdict(row: Row) -> str:
    if not row["graded"]:
        return "not graded"
    return {True: "normal", False: "abnormal", None: "undecided"}[row["is_normal"]]


def reasons(row: Row, thresholds: dict[str, Any]) -> list[str]:
    """Why a sperm has its grade."""
    if row["duplicate_of"]:
        return [f"counted as {row['duplicate_of']}, a better view of it"]
    if not row["graded"]:
        return [row["ungraded_reason"].replace("_", " ")]
    values = {key: _short(value) for key, value in row.items()}
    lines = [
        f"{defect.replace('_', ' ')}: {EVIDENCE.get(defect, '').format(limit=thresholds, **values)}"
        for defect in row["defects"]
    ]
    unseen = [f"{part} not assessed" for part in row["not_assessed"] if part != "cytoplasm"]
    return (lines or ["no defect found"]) + unseen


def _short(value: Any) -> Any:
    return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else value
