"""Making a crop look as if another lab had stained and photographed it."""

import cv2
import numpy as np

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.maps import HEAD_CORE

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def restain(density: np.ndarray, heads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Half of all crops keep their hue. The others lose it, or get new ones."""
    draw = rng.random()
    if draw < 0.1:
        grey = -np.log(np.exp(-density) @ _LUMA)
        density = np.dstack([grey] * 3)
    elif draw < 0.25:
        density = density @ _random_dyes(rng)
    elif draw < 0.45:
        # Papanicolaou and Shorr stains give heads one hue, and tails and debris another.
        head = cv2.blur(heads, (3, 3))[..., None]
        head_dyes = _random_dyes(rng) if rng.random() < 0.5 else np.eye(3, dtype=np.float32)
        head_gain, other_gain = rng.uniform(0.4, 1.1), rng.uniform(1, 3)
        others = density @ _random_dyes(rng) * other_gain
        density = head * (density @ head_dyes) * head_gain + (1 - head) * others
    return density * np.exp(rng.normal(0, 0.22) + rng.normal(0, 0.07, 3)).astype(np.float32)


def darken_heads(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Turn the acrosome into nucleus, in the picture and in the target.

    Heads that are dark throughout are abnormal, and rare in the labels. A network that took them
    for dirt would raise every slide's normal forms.
    """
    nucleus, head = target[..., Part.NUCLEUS] > 0.9, target[..., 1 : Part.MIDPIECE].sum(axis=2)
    if nucleus.sum() < 50:
        return
    dark = np.percentile(density[nucleus], 60, axis=0).astype(np.float32)
    dark += rng.random() * (dark.max() * rng.uniform(0.6, 1) - dark)
    cover = cv2.GaussianBlur(head, (0, 0), 0.8)[..., None] ** 2
    density += cover * (dark + 0.15 * (density - dark) - density)
    target[..., Part.NUCLEUS] = head
    target[..., (Part.VACUOLE, Part.ACROSOME)] = 0


def add_droplet(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Lay residual cytoplasm on a midpiece. It is no head, and the midpiece runs on through it."""
    midpiece = np.argwhere(target[..., Part.MIDPIECE] > 0.9)
    if not len(midpiece):
        return
    pixel = rng.choice(midpiece)
    centre, radii = pixel[::-1] + rng.normal(0, 2, 2), rng.uniform(8, 17) * rng.uniform(0.8, 1.3, 2)
    shape = density.shape[:2]
    patch = cv2.ellipse(
        np.zeros(shape, np.float32), (centre, 2 * radii, rng.uniform(0, 180)), 1, -1
    )
    lumps = cv2.resize(rng.uniform(0.5, 1.3, np.floor_divide(shape, 6)), shape[::-1])
    patch = cv2.GaussianBlur(patch * lumps, (0, 0), rng.uniform(1, 2.5))
    colour = density[*pixel].clip(0.02, 0.3) * rng.uniform(0.5, 2.5)
    nucleus = density[target[..., Part.NUCLEUS] > 0.9]
    if len(nucleus) and rng.random() < 0.35:
        # Some stains make it nearly as dark as the head.
        colour = nucleus.mean(axis=0) * rng.uniform(0.15, 0.7)
    head = target[..., 1 : Part.MIDPIECE].sum(axis=2)
    density += (patch * (1 - head))[..., None] * colour


def free_heads(
    density: np.ndarray, target: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rub out every midpiece and tail, and squeeze the heads, which makes some of them round.

    Nearly every labelled head has a tail, and a network would come to rely on that.
    """
    head = target[..., 1 : Part.MIDPIECE].sum(axis=2)
    flagellum = cv2.dilate(target[..., Part.MIDPIECE] + target[..., Part.TAIL], np.ones((9, 9)))
    rubbed = cv2.blur(flagellum, (3, 3)) * (1 - cv2.GaussianBlur(head, (0, 0), 1.2)) ** 3
    noise = 0.004 * rng.standard_normal(density.shape, np.float32)
    density = density + np.minimum(rubbed, 1)[..., None] * (noise - density)
    target[..., Part.MIDPIECE : Part.TAIL + 1] = target[..., HEAD_CORE + 1 :] = 0

    side, squeeze = len(density), rng.uniform(0.65, 1)
    shape = round(side * squeeze), round(side / squeeze**0.3)
    density, target = (
        np.pad(cv2.resize(array, shape[::-1])[:, :side], ((0, side - shape[0]), (0, 0), (0, 0)))
        for array in (density, target)
    )
    return density, target


def _random_dyes(rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet([0.5] * 3, 3).T.astype(np.float32)


def rephotograph(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Contrast, flare, blur, noise and JPEG blocks, applied to light as a camera does."""
    glass = rng.uniform(190, 240)
    light = glass * np.exp(-density)
    if rng.random() < 0.15:
        # Camera software stretches contrast, until a nucleus is plain black.
        light = np.maximum(glass + rng.uniform(1, 1.8) * (light - glass), 4)
    if rng.random() < 0.2:
        # Stray light greys the darkest parts, and sharpening gives them a rim and a halo.
        flare = rng.uniform(20, 80)
        light = np.hypot(light * np.sqrt(1 - (flare / glass) ** 2), flare).astype(np.float32)
        light += rng.uniform(0, 1.2) * (light - cv2.GaussianBlur(light, (0, 0), rng.uniform(1, 3)))
    if rng.random() < 0.2:
        light = cv2.GaussianBlur(light, (0, 0), rng.uniform(0.4, 1.3))
    if rng.random() < 0.2:
        light += rng.uniform(0, 4) * rng.standard_normal(light.shape, np.float32)
    if rng.random() < 0.15:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 95))]
        jpeg = cv2.imencode(".jpg", np.clip(light, 0, 255).round().astype(np.uint8), quality)[1]
        light = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.float32)
    return np.log(glass / np.maximum(light, 2)).astype(np.float32)
