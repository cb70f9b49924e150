"""Another lab's stain, in which a nucleus can be told by its colour alone."""

import cv2
import numpy as np
from skimage.measure import label, regionprops
from skimage.segmentation import clear_border

import sperm_core
from sperm_core.base.sperm import HEAD
from sperm_core.formats.images import decode_image
from sperm_core.preprocess.illumination import estimate_glass, optical_density

UM_PER_PX = 0.085


def purple_nuclei(image):
    density = optical_density(image, estimate_glass(image, UM_PER_PX))
    red, green, _ = cv2.split(cv2.GaussianBlur(density, (0, 0), 1.2))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))
    purple = cv2.morphologyEx((green > red.clip(0.45)).view(np.uint8), cv2.MORPH_OPEN, disc)
    regions = regionprops(clear_border(label(purple)))
    return [region.coords.T for region in regions if 3 <= region.area * UM_PER_PX**2 <= 20]


def test_few_purple_nuclei_have_no_head(data):
    is_missed = []
    for file in sorted((data / "green-crowds").iterdir()):
        image = decode_image(file)
        heads = np.zeros(image.shape[:2], bool)
        for sperm in sperm_core.analyse(image, UM_PER_PX).sperm:
            heads[sperm.box] |= sperm.mask(*HEAD)
        is_missed += [heads[*nucleus].mean() < 0.3 for nucleus in purple_nuclei(image)]
    assert len(is_missed) > 1300
    assert np.mean(is_missed) <= 0.04
