"""A drawn stage micrometer, whose spacing is known exactly."""

import numpy as np
from scipy import ndimage

from sperm_core.base.sperm import Shape


def draw_micrometer(
    shape: Shape,
    spacing_px: float,
    angle_deg: float,
    *,
    n_lines: int = 101,
    line_share: float = 0.2,
    blur_px: float = 1.5,
    noise: float = 4,
    seed: int = 0,
) -> np.ndarray:
    """Draw dark lines, of which every fifth is longer, in uneven light and with dust."""
    random = np.random.default_rng(seed)
    y, x = np.indices(shape, np.float32) - np.array(shape, np.float32)[:, None, None] / 2
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    along = (x * cos + y * sin) / spacing_px + (n_lines - 1) / 2 + random.uniform(-0.3, 0.3)
    across = (y * cos - x * sin) / spacing_px
    number = np.rint(along)
    length = np.where(number % 10 == 0, 3.5, np.where(number % 5 == 0, 2.5, 1.5))
    ink = np.clip((line_share / 2 - np.abs(along - number)) * spacing_px + 0.5, 0, 1)
    ink *= (number >= 0) & (number < n_lines) & (across > -1) & (across < length)
    for speck_y, speck_x in random.uniform(-0.5, 0.5, (12, 2)) * shape:
        ink[np.hypot(y - speck_y, x - speck_x) < random.uniform(2, 9)] = 0.8
    light = 225 * (1 - 0.8 * (x**2 + y**2) / np.hypot(*shape) ** 2 + 0.1 * x / shape[1])
    grey = light * (1 - 0.8 * ndimage.gaussian_filter(ink, blur_px))
    grey += random.normal(0, noise, shape)
    return np.clip(grey[..., None] * [1, 0.97, 0.9], 0, 255).astype(np.uint8)
