"""Fit the classifier of head shapes to HuSHeM (Shaker et al. 2017), outlined by the engine.

python -m sperm_core.training.head_shape HUSHEM_FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from sklearn.linear_model import LogisticRegression

from sperm_core.field_analysis import analyse
from sperm_core.formats.images import decode_image
from sperm_core.measure.head.shape import LEARNED_SHAPES, WEIGHTS_FILE, shape_features
from sperm_core.measure.measurements import Measurements

_UM_PER_PX = 0.09
_CENTRAL_UM = 2.7


def central_heads(folder: Path, held_out: bool) -> Iterator[tuple[str, Measurements | None]]:
    """The class and the central head of every second crop: one half to fit, the other to score."""
    for shapes in sorted(folder.glob("0*")):
        for file in sorted(shapes.iterdir())[held_out::2]:
            image = decode_image(file)
            centre = complex(image.shape[1], image.shape[0]) / 2
            heads = {
                abs(complex(measured.head_x_px or 0, measured.head_y_px or 0) - centre)
                * _UM_PER_PX: measured
                for measured in analyse(image, _UM_PER_PX).measurements
            }
            nearest = min(heads, default=np.inf)
            yield (
                shapes.name.split("_")[1].lower(),
                heads[nearest] if nearest < _CENTRAL_UM else None,
            )


def main(folder: Path) -> None:
    rows, classes = [], []
    for shape, head in central_heads(folder, held_out=False):
        if head and head.head_ellipticity and head.head_width_profile:
            measures = head.head_ellipticity, head.head_taper or 0, head.head_asymmetry or 0
            rows.append(shape_features(*measures, head.head_width_profile))
            classes.append(LEARNED_SHAPES.index(shape))
    mean, spread = np.mean(rows, axis=0), np.std(rows, axis=0)
    model = LogisticRegression(C=3, class_weight="balanced").fit((rows - mean) / spread, classes)
    slopes = np.ascontiguousarray(model.coef_ / spread)
    WEIGHTS_FILE.write_bytes(save({"slopes": slopes, "offsets": model.intercept_ - slopes @ mean}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
