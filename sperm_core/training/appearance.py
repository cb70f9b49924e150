"""Making a crop look as if another lab had stained and photographed it."""

import cv2
import numpy as np

from sperm_core.base.sperm import Part
from sperm_core.engines.parts.maps import HEAD_CORE

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_WARP_PX = 60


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


def counterstain(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stain as Papanicolaou and Shorr do: heads blue to deep red, and all else green or blue.

    Tails then show far more strongly than in the labelled lab, and so does debris.
    """
    grey, head = density @ np.full(3, 1 / 3, np.float32), _heads(target)
    shape, level = grey.shape, max(float(np.percentile(grey[::3, ::3], 99.7)), 0.6)
    in_head = cv2.GaussianBlur(cv2.dilate(head, np.ones((3, 3))), (0, 0), 1)
    nuclear = (grey.clip(0) / level) ** rng.uniform(0.75, 1.5) * np.exp(rng.uniform(-0.6, 0.6))
    nuclear *= _mottle(shape, 60, 0.3, rng) * in_head

    flagellum = cv2.dilate(target[..., Part.MIDPIECE] + target[..., Part.TAIL], np.ones((5, 5)))
    gain = rng.uniform(0.7, 2) + rng.uniform(0.5, 4) * cv2.blur(flagellum, (5, 5))
    other = np.tanh(grey * gain / 0.7) * 0.7 * (1 - in_head)
    neck = target[..., Part.MIDPIECE] * _mottle(shape, 10, 0.5, rng)
    other += rng.uniform(0, 0.5) * cv2.GaussianBlur(neck, (0, 0), rng.uniform(1, 2))
    debris, centres = np.zeros(shape, np.float32), np.argwhere(head > 0.5)
    for _ in range(rng.integers(9)):
        centre, radius = rng.uniform(0, shape), np.exp(rng.uniform(1.3, 3.6))
        if len(centres) and rng.random() < 0.3:
            centre = rng.choice(centres) + rng.normal(0, 6, 2)
        blob = _blob(shape, centre[::-1], radius * rng.uniform(0.75, 1.3, 2), rng)
        debris = np.maximum(debris, blob * np.exp(rng.uniform(-2.3, 0.5)))
    other += debris * (1 - rng.uniform(0.3, 1) * in_head)

    nuclear_hue = np.array([rng.uniform(0.3, 1.05), 1, rng.uniform(0.25, 0.8)])
    other_hue = np.array([1, rng.uniform(0.4, 0.78), rng.uniform(0.4, 0.9)])
    stained = np.dstack([nuclear, other]) @ np.array([nuclear_hue, other_hue])
    return cv2.GaussianBlur(stained.astype(np.float32), (0, 0), rng.uniform(0.3, 1.5))


def reshape_heads(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Make each head smaller, rounder or lumpy, or now and then larger, with the tail still on."""
    _, cores = cv2.connectedComponents((target[..., HEAD_CORE] > 0.5).view(np.uint8))
    for number in range(1, cores.max() + 1):
        points = np.argwhere(cores == number) @ [1j, 1]
        centre = points.mean()
        axis = np.exp(0.5j * np.angle(np.mean((points - centre) ** 2)))
        box = tuple(
            slice(max(0, round(at) - _WARP_PX), round(at) + _WARP_PX)
            for at in (centre.imag, centre.real)
        )
        y, x = np.indices(cores[box].shape, np.float32)
        offsets = (x + box[1].start + 1j * (y + box[0].start) - centre) / axis
        size = rng.uniform(-0.35, 0.5)
        moved = (size + rng.uniform(-0.1, 0.8)) * offsets.real + 1j * size * offsets.imag
        lumps = [_mottle(y.shape, 14, 1, rng) - 1 for _ in range(2)]
        moved += rng.uniform(0, 3.5) * (lumps[0] + 1j * lumps[1])
        moved *= axis * np.exp(-(abs(offsets / (0.42 * _WARP_PX)) ** 2))
        x, y = x + moved.real.astype(np.float32), y + moved.imag.astype(np.float32)
        for layers in (density[box], *np.split(target[box], 4, axis=2)):
            layers[:] = cv2.remap(layers.copy(), x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def darken_heads(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Turn the acrosome into nucleus, in the picture and in the target.

    Heads that are dark throughout are abnormal, and rare in the labels. A network that took them
    for dirt would raise every slide's normal forms.
    """
    nucleus, head = target[..., Part.NUCLEUS] > 0.9, _heads(target)
    if nucleus.sum() < 50:
        return
    dark = np.percentile(density[nucleus], 60, axis=0).astype(np.float32)
    dark += rng.random() * (dark.max() * rng.uniform(0.6, 1) - dark)
    cover = cv2.GaussianBlur(head, (0, 0), 0.8)[..., None] ** 2
    density += cover * (dark + rng.uniform(0.05, 0.35) * (density - dark) - density)
    target[..., Part.NUCLEUS] = head
    target[..., (Part.VACUOLE, Part.ACROSOME)] = 0


def add_droplet(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Lay residual cytoplasm on a midpiece. It is no head, and the midpiece runs on through it."""
    midpiece = np.argwhere(target[..., Part.MIDPIECE] > 0.9)
    if not len(midpiece):
        return
    pixel = rng.choice(midpiece)
    centre, radii = pixel[::-1] + rng.normal(0, 2, 2), rng.uniform(8, 17) * rng.uniform(0.8, 1.3, 2)
    patch = _blob(density.shape[:2], centre, radii, rng)
    colour = density[*pixel].clip(0.02, 0.3) * rng.uniform(0.5, 2.5)
    nucleus = density[target[..., Part.NUCLEUS] > 0.9]
    if len(nucleus) and rng.random() < 0.35:
        # Some stains make it nearly as dark as the head.
        colour = nucleus.mean(axis=0) * rng.uniform(0.15, 0.7)
    density += (patch * (1 - _heads(target)))[..., None] * colour


def free_heads(density: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
    """Rub out every midpiece and tail. A network would come to rely on a head's having them."""
    flagellum = cv2.dilate(target[..., Part.MIDPIECE] + target[..., Part.TAIL], np.ones((9, 9)))
    rubbed = cv2.blur(flagellum, (3, 3)) * (1 - cv2.GaussianBlur(_heads(target), (0, 0), 1.2)) ** 3
    noise = 0.004 * rng.standard_normal(density.shape, np.float32)
    density += np.minimum(rubbed, 1)[..., None] * (noise - density)
    target[..., Part.MIDPIECE : Part.TAIL + 1] = target[..., HEAD_CORE + 1 :] = 0


def _heads(target: np.ndarray) -> np.ndarray:
    return target[..., Part.VACUOLE] + target[..., Part.ACROSOME] + target[..., Part.NUCLEUS]


def _blob(
    shape: tuple[int, ...], centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a soft, lumpy oval about x and y."""
    oval = cv2.ellipse(np.zeros(shape, np.float32), (centre, 2 * radii, rng.uniform(0, 180)), 1, -1)
    lumps = _mottle(shape, int(rng.integers(4, 14)), rng.uniform(0.1, 0.7), rng)
    return cv2.GaussianBlur(oval * lumps, (0, 0), rng.uniform(1, 2.5))


def _mottle(
    shape: tuple[int, ...], grain_px: int, depth: float, rng: np.random.Generator
) -> np.ndarray:
    coarse = rng.uniform(1 - depth, 1 + depth, np.floor_divide(shape, grain_px) + 2)
    return cv2.resize(coarse.astype(np.float32), shape[::-1])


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
