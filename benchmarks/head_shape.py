"""`head_shape` from the engine's masks, against the classes of HuSHeM.

python -m benchmarks.head_shape

The thresholds were chosen on the first, third, fifth... crop of each class. This scores the others.
"""

from collections import Counter
from pathlib import Path

import numpy as np

import sperm_core
from benchmarks.labelled_data import data_folder
from benchmarks.markdown_table import print_table
from sperm_core.formats.images import decode_image

_UM_PER_PX = 0.09
_ANSWERS = ("normal", "tapered", "pyriform", "amorphous", "round", None)


def central_head_shape(file: Path) -> str | None:
    image = decode_image(file.read_bytes())
    centre = complex(image.shape[1], image.shape[0]) / 2
    heads = {
        abs(complex(one.head_x_px, one.head_y_px) - centre): one.head_shape
        for one in sperm_core.analyse(image, um_per_px=_UM_PER_PX).measurements
        if one.head_x_px is not None and one.head_y_px is not None
    }
    return heads[min(heads)] if heads else None


def main() -> None:
    rows, recalls = [], []
    for folder in sorted(data_folder("hushem").glob("0*")):
        truth = folder.name.split("_")[1].lower()
        answers = Counter(map(central_head_shape, sorted(folder.iterdir())[1::2]))
        recalls.append(answers[truth] / answers.total())
        rows.append([truth, *(answers[answer] for answer in _ANSWERS), f"{recalls[-1]:.0%}"])
    print_table(["HuSHeM class", *(answer or "null" for answer in _ANSWERS), "Right"], rows)
    print(f"Balanced accuracy: {np.mean(recalls):.0%}.")


if __name__ == "__main__":
    main()
