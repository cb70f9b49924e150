"""One training crop: a neck, moved and restained, with or without a painted droplet."""

import cv2
import numpy as np

from sperm_core.cytoplasm.crops import HEAD_AT, SHAPE, UM_PER_PX, Frame, head_level, network_input
from sperm_core.training.cytoplasm import painting
from sperm_core.training.cytoplasm.necks import CENTRE, Neck
from sperm_core.training.cytoplasm.painting import Rng, log_uniform

_DROPLET_SHARE = 0.5
_PALE_DROPLET = 0.2
_DECOY_SHARES = {
    painting.touching_debris: 0.12,
    painting.faint_halo: 0.1,
    painting.specks: 0.12,
    painting.haze: 0.07,
    painting.crossing_tail: 0.15,
}


def draw_lesson(neck: Neck, neighbour: Neck, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Give the network's input, and how much of each pixel is cytoplasm."""
    frame = _jittered(rng)
    layers = np.dstack([neck.density, neck.head, neck.cytoplasm])
    density, head, cover = cv2.split(_warped(frame.cut(layers, SHAPE), rng))
    level = head_level(density)
    density /= level
    if cover.any():
        # Few real droplets are outlined, so the dark ones also stand for paler ones.
        most_fading = 1 - _PALE_DROPLET / float(np.average(density, weights=cover))
        fading = np.clip(rng.uniform(-0.6, 0.7), 0, max(0, most_fading))
        density *= 1 - cv2.GaussianBlur(cover, (0, 0), 0.8) * fading
    elif rng.random() < 0.4:
        # Some stains colour necks, tails and debris nearly as strongly as heads.
        outside = 1 - cv2.GaussianBlur(cv2.dilate(head, None), (0, 0), 1)
        density += (log_uniform(rng, 0.6, 2.4) - 1) * outside * np.tanh(density * 4) / 4
    if len(neck.path):
        path = (neck.path - frame.origin) / frame.step
        if not neck.is_hard:
            density, cover = _with_swelling(density, head, path, rng)
        for paint, share in _DECOY_SHARES.items():
            if rng.random() < share:
                density += paint(path, rng) * (1 - density.clip(0, 1))
    if not cover.any() and rng.random() < 0.15:
        density = np.maximum(density, _second_sperm(neighbour, head, rng))
    crop = network_input(_photographed(density, level, rng))
    return (crop[:, ::-1], cover[::-1]) if rng.random() < 0.5 else (crop, cover)


def _jittered(rng: Rng) -> Frame:
    """Place the crop as an engine would whose head is a little off, or takes in the droplet."""
    step = complex(np.exp(complex(rng.normal(0, 0.07), rng.normal(0, 0.13))))
    shift_um = complex(*rng.normal(0, 0.2, 2)) + (rng.uniform(0, 2) if rng.random() < 0.25 else 0)
    return Frame(CENTRE + shift_um / UM_PER_PX - HEAD_AT * step, step)


def _warped(layers: np.ndarray, rng: Rng) -> np.ndarray:
    """Bend a crop a little, so that no neck can be learnt by heart."""
    reach_px = rng.uniform(0, 0.9)
    x = painting.GRID.real + reach_px * painting.noise(rng, 6)
    y = painting.GRID.imag + reach_px * painting.noise(rng, 6)
    return cv2.remap(layers, x, y, cv2.INTER_LINEAR)


def _with_swelling(
    density: np.ndarray, head: np.ndarray, path: np.ndarray, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    choice, cover = rng.random(), np.zeros(SHAPE, np.float32)
    if choice < _DROPLET_SHARE:
        cover, paint = painting.droplet(path, rng)
    elif choice < _DROPLET_SHARE + 0.1:
        paint = painting.thick_midpiece(path, rng)
    elif choice < _DROPLET_SHARE + 0.15:
        paint = painting.coil(path, rng)
    else:
        return density, cover
    # The midpiece shows through some droplets, and is lost in others.
    shown = rng.random() * np.minimum(density, paint) * (1 - head) * (1 - paint.clip(0, 1))
    painted = density + np.maximum(paint - density.clip(0), 0) + shown
    return painted, (cover * (1 - head)).astype(np.float32)


def _second_sperm(other: Neck, head: np.ndarray, rng: Rng) -> np.ndarray:
    """Lay another sperm so that its head touches the neck, or comes near it."""
    place = HEAD_AT + rng.uniform(3.5, 6.5) / UM_PER_PX * np.exp(1j * rng.normal(0, 0.6))
    step = complex(np.exp(2j * np.pi * rng.random()))
    density = Frame(CENTRE - place * step, step).cut(other.density, SHAPE)
    return density * (rng.uniform(0.8, 1.2) / float(other.density[other.head > 0.5].max()))


def _photographed(density: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    """Show a density, in which the head has about 1, through another stain and other optics."""
    density = density.astype(np.float32)
    if rng.random() < 0.4:
        density *= (abs(density) + 0.05) ** (log_uniform(rng, 0.7, 1.45) - 1)
    light = np.exp(density * -min(level * log_uniform(rng, 0.45, 1.7), 2.8))
    if rng.random() < 0.45:
        light = cv2.GaussianBlur(light, (0, 0), rng.uniform(0.3, 1.2))
    if rng.random() < 0.15:
        light += rng.uniform(0.2, 1) * (light - cv2.GaussianBlur(light, (0, 0), 1.2))
    light += rng.uniform(0, 0.008) * painting.noise(rng, 0)
    light += rng.uniform(0, 0.006) * painting.noise(rng, 3)
    return -np.log(light.clip(0.03))
