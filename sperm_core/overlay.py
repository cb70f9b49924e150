"""A field with its masks drawn on it, to check by eye."""

import cv2
import numpy as np

from sperm_core.sperm import FLAGELLUM, HEAD, Part, Sperm

# Okabe and Ito's colours, which colour-blind viewers can tell apart.
_COLOURS = np.array(
    [(230, 159, 0), (0, 158, 115), (213, 94, 0), (0, 114, 178), (204, 121, 167), (86, 180, 233)]
)


def draw_overlay(image: np.ndarray, sperm: list[Sperm]) -> np.ndarray:
    """Each sperm has a colour and its id. Tails are tinted, and the other parts outlined."""
    canvas = image.copy()
    for sperm_id, one in enumerate(sperm, 1):
        colour = _COLOURS[(sperm_id - 1) % len(_COLOURS)]
        box, flagellum = canvas[one.box], one.mask(*FLAGELLUM)
        box[flagellum] = 0.5 * box[flagellum] + 0.5 * colour
        for part in (*HEAD, Part.MIDPIECE):
            mask = one.mask(part).view(np.uint8)
            contours, _ = cv2.findContours(
                mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE, offset=(one.left, one.top)
            )
            cv2.drawContours(canvas, contours, -1, colour.tolist(), 2)
        rows, columns = np.nonzero(one.mask(*HEAD) if one.mask(*HEAD).any() else one.parts)
        place = (one.left + int(columns.max()) + 4, max(16, one.top + int(rows.min())))
        cv2.putText(canvas, str(sperm_id), place, cv2.FONT_HERSHEY_SIMPLEX, 0.8, colour.tolist(), 2)
    return canvas
