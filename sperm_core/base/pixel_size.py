"""Every measurement rests on the pixel size, so it is never guessed."""

from sperm_core.base.errors import InputError

MIN_UM_PER_PX, MAX_UM_PER_PX = 0.02, 0.5
HOW_TO_FIND = (
    "It is the camera's pixel pitch in µm divided by the total magnification, such as "
    "5.3 / 100 = 0.053, or `spermflow scale` reads it off a stage micrometer."
)


def checked_um_per_px(um_per_px: float | None) -> float:
    if um_per_px is None:
        raise InputError(f"The pixel size is missing. Give it with --um-per-px. {HOW_TO_FIND}")
    if not MIN_UM_PER_PX <= um_per_px <= MAX_UM_PER_PX:
        raise InputError(
            f"A pixel size of {um_per_px:g} µm is outside {MIN_UM_PER_PX} to {MAX_UM_PER_PX} µm, "
            f"the range in which sperm can be measured. Check --um-per-px. {HOW_TO_FIND}"
        )
    return float(um_per_px)


def same_pixel_size(first: float, second: float) -> bool:
    """Within what rounding a calibration explains."""
    return abs(first / second - 1) <= 0.02
