"""How soon `run --watch` counts a new field, while a slide of real fields grows.

python -m benchmarks.speed.watch [FIELDS] [EMPTY_FOLDERS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import pyarrow.parquet as pq

from benchmarks.labelled_data import UM_PER_PX, data_folder

_SLOW_EVERY = 10


def write(file: Path, data: bytes, n_pieces: int) -> None:
    """Close it between the pieces, so that only its content shows that it is unfinished."""
    for piece in range(n_pieces):
        time.sleep(0.7 * bool(piece))
        with file.open("ab") as opened:
            opened.write(data[len(data) * piece // n_pieces : len(data) * (piece + 1) // n_pieces])


def main(n_fields: int = 60, n_folders: int = 0) -> None:
    images = sorted(data_folder("parsing", "train", "images").iterdir())[:n_fields]
    with tempfile.TemporaryDirectory() as temporary:
        slide, store = Path(temporary, "camera", "slide"), Path(temporary, "store")
        for folder in (slide, *(slide.parent / str(number) for number in range(n_folders))):
            folder.mkdir(parents=True)
        command = [sys.executable, "-c", "from spermflow.cli.main import main; main()", "run"]
        command += [str(slide.parent), "--out", str(store), "--um-per-px", str(UM_PER_PX)]
        waits, cpu, n_failed = [], [], 0
        with psutil.Popen([*command, "--watch"], stdout=subprocess.PIPE, text=True) as watch:
            try:
                assert watch.stdout and "Watching" in watch.stdout.readline()
                for number, image in enumerate(images, 1):
                    write(slide / image.name, image.read_bytes(), 1 if number % _SLOW_EVERY else 4)
                    began, used = time.monotonic(), sum(watch.cpu_times()[:2])
                    line = watch.stdout.readline()
                    waits.append(time.monotonic() - began)
                    cpu.append(sum(watch.cpu_times()[:2]) - used)
                    (row,) = pq.read_table(store / "tables" / "slides").to_pylist()
                    assert row["n_fields"] == number and f" {row['n_assessed']} of " in line
                    n_failed += row["n_fields_failed"]
                used = sum(watch.cpu_times()[:2])
                time.sleep(5)
                idle = (sum(watch.cpu_times()[:2]) - used) / 5
            finally:
                watch.terminate()
        for name, times in (("From written to counted", waits), ("CPU", cpu)):
            print(
                f"{name}: first {times[0]:.2f} s, median {median(times):.2f} s, "
                f"median of the last ten {median(times[-10:]):.2f} s, most {max(times):.2f} s"
            )
        n_runs, n_kept = (len(list(store.glob(one))) for one in ("runs/*", "results/*/*.result.*"))
        print(f"{len(images)} fields, {n_failed} failed. Run records: {n_runs}. Results: {n_kept}.")
        print(f"While it waits, it uses {idle:.0%} of a core.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
