"""Every measurement rests on the pixel size, so it is never guessed."""

from sperm_core.errors import InputError

MIN_UM_PER_PX, MAX_UM_PER_PX = 0.02, 0.5
_HOW = (
    "It is the camera's pixel pitch in µm divided by the total magnification, such as "
    "5.3 / 100 = 0.053, or can be read off a stage micrometer."
)


def checked_um_per_px(um_per_px: float | None) -> float:
    if um_per_px is None:
        raise InputError(f"The pixel size is missing. Give it with --um-per-px. {_HOW}")
    if not MIN_UM_PER_PX <= um_per_px <= MAX_UM_PER_PX:
        raise InputError(
            f"A pixel size of {um_per_px:g} µm is outside {MIN_UM_PER_PX} to {MAX_UM_PER_PX} µm, "
            f"the range in which sperm can be measured. Check --um-per-px. {_HOW}"
        )
    return float(um_per_px)
