"""Images with no sperm in them, but with things that might pass for some."""

import string
from typing import Literal

import cv2
import numpy as np

from sperm_core.base.sperm import Shape

Clutter = Literal["noise", "dust", "text", "bars"]
CLUTTER: tuple[Clutter, ...] = ("noise", "dust", "text")


def draw_clutter(kind: Clutter, seed: int, shape: Shape = (512, 640)) -> np.ndarray:
    """RGB. At 0.1 µm per pixel, its blobs and letters come in the size of a head."""
    rng = np.random.default_rng(seed)
    image = np.full((*shape, 3), rng.uniform(190, 235), np.float32)
    if kind == "noise":
        noise = rng.standard_normal((*shape, rng.choice([1, 3])), np.float32)
        noise = np.atleast_3d(cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.5, 12)))
        image += noise / noise.std() * rng.uniform(10, 50) - 25
    else:
        ink = image.astype(np.uint8)
        for x, y in rng.integers(0, shape[::-1], (25, 2)).tolist():
            size = rng.uniform(0.4, 2.2)
            if kind == "dust":
                cv2.circle(ink, (x, y), round(7 * size), [int(rng.integers(0, 170))] * 3, -1)
            elif kind == "bars":
                corner = x + int(rng.integers(30, 160)), y + round(12 * size**2 / 2)
                cv2.rectangle(ink, (x, y), corner, [int(rng.integers(0, 90))] * 3, -1)
            else:
                word = "".join(rng.choice(list(string.ascii_letters + string.digits), 6))
                colour = rng.integers(0, 170, 3).tolist()
                cv2.putText(
                    ink, word, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, colour, round(2 * size)
                )
        image = cv2.GaussianBlur(ink, (0, 0), 1) + rng.normal(0, 1.5, ink.shape)
    return np.clip(image, 0, 255).astype(np.uint8)
