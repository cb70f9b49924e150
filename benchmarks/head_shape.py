"""`head_shape` from the engine's masks, on the half of HuSHeM that it was not fitted to.

python -m benchmarks.head_shape
"""

from collections import Counter, defaultdict

import numpy as np

from benchmarks.labelled_data import data_folder
from benchmarks.markdown_table import print_table
from sperm_core.training.head_shape import central_heads

_ANSWERS = ("normal", "tapered", "pyriform", "amorphous", "round", None)


def main() -> None:
    answers: dict[str, Counter] = defaultdict(Counter)
    for truth, head in central_heads(data_folder("hushem"), held_out=True):
        answers[truth][head.head_shape if head else None] += 1
    recalls = {truth: given[truth] / given.total() for truth, given in answers.items()}
    print_table(
        ["HuSHeM class", *(answer or "null" for answer in _ANSWERS), "Right"],
        [
            [truth, *(given[answer] for answer in _ANSWERS), f"{recalls[truth]:.0%}"]
            for truth, given in answers.items()
        ],
    )
    total = sum(answers.values(), Counter())
    print(f"Balanced accuracy: {np.mean([*recalls.values()]):.0%}.")
    print(
        f"The central head was measured in {total.total() - total[None]} of {total.total()} crops."
    )


if __name__ == "__main__":
    main()
