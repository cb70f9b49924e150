"""Fields as other microscopes would show them. No network trains on these recipes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import tifffile
from skimage.morphology import disk

from benchmarks.labelled_data import UM_PER_PX
from sperm_core.formats.images import decode_image


def _binned(light: np.ndarray) -> np.ndarray:
    return cv2.resize(light, None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA)


def _phone(light: np.ndarray) -> np.ndarray:
    """Off-centre in an eyepiece with a wide, soft rim, with a watermark, as a JPEG."""
    rows, columns = np.indices(light.shape[:2])
    radius = np.hypot(columns - 610, rows - 530) / 640
    light = light * (np.exp(-0.35 * radius**2) / (1 + np.exp((radius - 1) / 0.012)))[..., None]
    pixels = light.astype(np.uint8)
    cv2.putText(pixels, "48MP QUAD CAMERA", (40, 980), cv2.FONT_HERSHEY_SIMPLEX, 1.2, [255] * 3, 3)
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], 1)


LOOKS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "plain": (np.asarray, UM_PER_PX),
    "upside-down": (np.flipud, UM_PER_PX),
    "shifted": (lambda light: np.pad(light, [(5, 0), (5, 0), (0, 0)], "edge")[:-5, :-5], UM_PER_PX),
    "monochrome": (lambda light: cv2.cvtColor(light, cv2.COLOR_RGB2GRAY), UM_PER_PX),
    "washed-out": (lambda light: 255 * (light / 255) ** 0.6, UM_PER_PX),
    "defocused": (lambda light: cv2.filter2D(light, -1, disk(5) / disk(5).sum()), UM_PER_PX),
    "binned": (_binned, UM_PER_PX / 0.4),
    "phone": (_phone, UM_PER_PX),
    "red-clipped": (lambda light: light * [1.3, 1, 1], UM_PER_PX),
    "stated-10%-small": (np.asarray, UM_PER_PX * 0.9),
    "stated-10%-large": (np.asarray, UM_PER_PX * 1.1),
}
"""Each with the pixel size that is stated for it."""


def write_looks(images: Sequence[Path], folder: Path) -> Path:
    """Write a slide for each look, and give their sample sheet."""
    lines = ["slide_id,path,um_per_px"]
    for name, (look, um_per_px) in LOOKS.items():
        (folder / name).mkdir()
        for image in images:
            pixels = look(decode_image(image).astype(np.float32)).round().clip(0, 255)
            # The description keeps equal pictures from being taken for copies of one slide.
            file = folder / name / f"{image.stem}.tif"
            tifffile.imwrite(file, pixels.astype(np.uint8), description=name)
        lines.append(f"{name},{name},{um_per_px}")
    (folder / "sheet.csv").write_text("\n".join(lines))
    return folder / "sheet.csv"
