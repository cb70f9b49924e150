"""Time and memory for one large field, against a usual one.

python -m benchmarks.large_field
"""

import resource
import time

import sperm_core
from benchmarks.markdown_table import print_table
from sperm_core.synthetic import random_smear


def main() -> None:
    rows, usual_s = [], 0.0
    sperm_core.analyse(random_smear(0).image, 0.053)
    for area in (1, 10, 20):
        shape = round(1024 * area**0.5), round(1280 * area**0.5)
        smear = random_smear(1, n_sperm=6 * area, shape=shape)
        start = time.process_time()
        found = sperm_core.analyse(smear.image, smear.um_per_px).sperm
        seconds = time.process_time() - start
        usual_s = usual_s or seconds
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        counts = f"{len(found)} of {len(smear.sperm)}"
        rows.append([f"{area}×", counts, f"{seconds / usual_s:.1f}×", f"{peak_gb:.1f}"])
    print_table(["Area", "Sperm found", "CPU time", "Peak memory, GB"], rows)


if __name__ == "__main__":
    main()
