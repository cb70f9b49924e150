"""The untangle stage."""

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from sperm_core.resample import resize
from sperm_core.segment.maps import PartMaps
from sperm_core.sperm import Part, Sperm
from sperm_core.untangle.settings import UntangleSettings


def untangle(maps: PartMaps, settings: UntangleSettings) -> list[Sperm]:
    """The sperm of one field, from top to bottom."""
    parts = maps.parts()
    head = parts[1 : Part.MIDPIECE].sum(axis=0)
    cores = ndimage.label((maps.head_core() > 0.5) & (head > 0.5))[0]
    owners = watershed(parts[0], cores, mask=parts[0] < 0.6).astype(np.float32)
    owners = cv2.resize(owners, maps.field_shape[::-1], interpolation=cv2.INTER_NEAREST)
    fine = np.argmax([resize(part, maps.field_shape) for part in parts], axis=0)
    found = []
    for label in range(1, cores.max() + 1):
        mask = np.where(owners == label, fine, 0)
        area_um2 = ((mask > 0) & (mask < Part.MIDPIECE)).sum() * maps.field_um_per_px**2
        confidence = float(np.clip(head[cores == label].mean(), 0, 1))
        if area_um2 >= settings.min_head_area_um2 and confidence >= settings.min_confidence:
            found.append(Sperm.cropped(mask, confidence=confidence))
    return found
