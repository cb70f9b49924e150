"""Freeze a small store of the current format: python -m tests.stores.make

Do it once for each format version. Later code must open every one of them.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from PIL import Image

from tasks.store.store import FORMAT_VERSION
from tests.support import UM_PER_PX, small_smear

# The store records where its input lay, so that is a place that says nothing of this machine.
PLACE = Path("/tmp/spermflow-frozen")
FIELDS = {"plain/f1": 1, "plain/f2": 2, "corrected/f1": 3, "removed/f1": 4}


def spermflow(*arguments, expect=0):
    command = [sys.executable, "-c", "from spermflow.cli.main import main; main()"]
    assert subprocess.run([*command, *map(str, arguments)]).returncode == expect


def make(archive, labels, store):
    for name, seed in FIELDS.items():
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(small_smear(seed).image).save(archive / f"{name}.jpg", quality=85)
    (archive / "plain" / "broken.jpg").write_text("not an image")
    drawn = small_smear(FIELDS["corrected/f1"])
    (labels / "corrected").mkdir(parents=True)
    mask = drawn.sperm[0].in_field(drawn.image.shape[:2])
    Image.fromarray(mask).save(labels / "corrected" / "f1-1.png")
    options = "--um-per-px", UM_PER_PX, "--labels", labels, "--direct"
    spermflow("run", archive, "--out", store, *options, expect=3)
    trial = "--analysis", "trial", "--set", "grade.min_sperm=1"
    spermflow("run", archive, "--out", store, *options, *trial, expect=3)
    spermflow("prune", store, "--slide", "removed", "--yes")


if __name__ == "__main__":
    PLACE.mkdir()
    try:
        make(PLACE / "archive", PLACE / "labels", PLACE / "store")
        frozen = Path(__file__).with_name(f"format-{FORMAT_VERSION}.zip")
        with ZipFile(frozen, "w", ZIP_DEFLATED) as file:
            for one in sorted(one for one in PLACE.rglob("*") if one.is_file()):
                file.write(one, one.relative_to(PLACE))
    finally:
        shutil.rmtree(PLACE)
