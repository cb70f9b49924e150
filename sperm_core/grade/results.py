"""The grade of one sperm and the summary of one slide. docs/grading.md gives the rules."""

from dataclasses import dataclass
from enum import StrEnum

from sperm_core.base.columns import column


class Ungraded(StrEnum):
    """Why a sperm was not graded."""

    IMPLAUSIBLE_SCALE = "implausible_scale"
    MIXED_MAGNIFICATION = "mixed_magnification"
    STRETCHED_IMAGE = "stretched_image"
    POOR_IMAGE = "poor_image"
    NO_HEAD = "no_head"
    HEAD_OUT_OF_VIEW = "head_out_of_view"
    MIDPIECE_OUT_OF_VIEW = "midpiece_out_of_view"
    FREE_HEAD = "free_head"
    DUPLICATE = "duplicate"
    NOT_SPERM = "not_sperm"


class FieldFlag(StrEnum):
    """Doubts about a field, besides those of `ImageFlag`."""

    CROWDED = "crowded"
    PIXEL_SIZE_MISMATCH = "pixel_size_mismatch"
    DUPLICATE_FIELD = "duplicate_field"
    UNGROUPED_POLYGON = "ungrouped_polygon"
    LABELS_OUTDATED = "labels_outdated"


class SlideFlag(StrEnum):
    TOO_FEW_SPERM = "too_few_sperm"
    IMPLAUSIBLE_SCALE = "implausible_scale"
    MIXED_MAGNIFICATION = "mixed_magnification"
    STRETCHED_IMAGE = "stretched_image"
    POOR_IMAGE = "poor_image"
    MANY_FREE_HEADS = "many_free_heads"
    DUPLICATE_SLIDE = "duplicate_slide"
    PIXEL_SIZE_MISMATCH = "pixel_size_mismatch"
    FAILED_FIELDS = "failed_fields"
    FLAGGED_FIELDS = "flagged_fields"
    UNMATCHED_VERDICTS = "unmatched_verdicts"
    CALIBRATION_OUTDATED = "calibration_outdated"


WITHHOLDING = tuple(flag for flag in SlideFlag if flag.name in Ungraded.__members__)
"""The flags that keep sperm from being graded. Each is also the reason of those sperm."""

_NONE_ASSESSED = "`n_assessed` is 0, or most of the slide is in poor images"
_NONE_ABNORMAL = "no assessed sperm has a known defect, or most of the slide is in poor images"


@dataclass(frozen=True, kw_only=True)
class Grade:
    graded: bool = column("Whether the sperm was judged: its head and midpiece are in view.")
    ungraded_reason: str | None = column("Why it was not.", "it was graded")
    fully_assessed: bool = column(
        "Whether head, midpiece and tail could all be judged. The slide's figures count only these."
    )
    normality: float | None = column(
        "From 0 to 1: how like those of normal sperm the head and neck are. 0.5 is the cut-off.",
        "the head was not measured, the image is poor, or its scale is wrong",
    )
    is_normal: bool | None = column(
        "False if there is a defect; true if there is none and the sperm was fully assessed.",
        "it was not graded, or has no defect but was not fully assessed",
    )
    defects: tuple[str, ...] = column("The defects found; empty if the sperm was not graded.")
    defect_reasons: tuple[str, ...] = column(
        "For each of `defects`, sentences with what was measured, and any limit that it missed."
    )
    not_assessed: tuple[str, ...] = column(
        "Which of `head`, `midpiece`, `tail` and `cytoplasm` were not judged."
    )


@dataclass(frozen=True, kw_only=True)
class SlideSummary:
    n_sperm: int = column("Sperm found, graded or not. Rows with `duplicate_of` are left out.")
    n_graded: int = column("Sperm that were graded.")
    n_assessed: int = column("Graded sperm that were fully assessed: the base of every percentage.")
    n_normal: int = column("Fully assessed sperm with no defect.")
    n_whole_tails: int = column("Graded sperm whose tail was measured from end to end.")
    n_free_heads: int = column("Heads with no midpiece or tail, away from the border.")
    ungraded_counts: dict[str, int] = column("The number of ungraded sperm for each reason.")
    percent_normal: float | None = column("100 × `n_normal` / `n_assessed`.", _NONE_ASSESSED)
    percent_normal_low: float | None = column(
        "Lower end of its exact (Clopper-Pearson) 95% interval.", _NONE_ASSESSED
    )
    percent_normal_high: float | None = column("Upper end of that interval.", _NONE_ASSESSED)
    n_effective: float | None = column(
        "For a scan, whose tiles may differ: how many independent sperm `n_assessed` is worth. The "
        "interval and the test of replicates use this number.",
        "the slide has no figure, or is not a scan of several tiles",
    )
    percent_head_defects: float | None = column(
        "Share of fully assessed sperm with a head defect.", _NONE_ASSESSED
    )
    percent_midpiece_defects: float | None = column(
        "Share of fully assessed sperm with a midpiece defect.", _NONE_ASSESSED
    )
    percent_tail_defects: float | None = column(
        "Share of fully assessed sperm with a tail defect.", _NONE_ASSESSED
    )
    percent_cytoplasm_defects: float | None = column(
        "Share of fully assessed sperm with excess cytoplasm.",
        f"{_NONE_ASSESSED}, or it was analysed by a release that did not look for cytoplasm",
    )
    median_tail_seen_um: float | None = column(
        "Median `tail_visible_length_um` of the fully assessed sperm: what a verdict rests on.",
        "no tail was measured",
    )
    n_normal_little_tail: int | None = column(
        "Of `n_normal`, those with the flag `little_tail_seen`: under 15 µm of tail is in view.",
        "no tail was measured",
    )
    defect_counts: dict[str, int] | None = column(
        "For each named defect, the number of fully assessed sperm that have it.", _NONE_ASSESSED
    )
    tzi: float | None = column(
        "Teratozoospermia index: defective parts per abnormal sperm, cytoplasm included, 1 to 4.",
        _NONE_ABNORMAL,
    )
    sdi: float | None = column(
        "Sperm deformity index: each head defect, and at most one each for midpiece, tail and "
        "cytoplasm, per fully assessed sperm.",
        _NONE_ASSESSED,
    )
    mai: float | None = column(
        "Multiple anomalies index: defects of head, midpiece and tail per abnormal sperm.",
        _NONE_ABNORMAL,
    )
    free_heads_per_100: float | None = column(
        "Free heads per 100 graded sperm.", "no sperm was graded"
    )
    flags: tuple[str, ...] = column("Warnings about the slide.")
