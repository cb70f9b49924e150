"""How many fields a second the command can feed to a large cluster, whose workers only sleep.

python -m benchmarks.speed.stand_ins [--workers 16] [--field-ms 40] [--slides 64]

Prefect, Dask's scheduler and the command do all that they do in a real run. The time is from the
first batch to the last slide's publishing.
"""

import argparse
import io
import logging
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from distributed import Client, LocalCluster
from PIL import Image

from benchmarks.labelled_data import UM_PER_PX
from tasks.runner import cache
from tasks.stages import publish as publishing
from tasks.store.artifacts import Artifact

_FIELDS, _PROCESSES = 32, 2
# The stand-ins write no tables for a summary to read.
_MAIN = """
from spermflow.cli.main import main
from spermflow.console import summary
summary.print_summary = lambda _, record, __: print(*record.problems[:1], *record.notes, end="")
main()
"""
_times: list[float] = []


def stand_in(field_s: float) -> None:
    """Make a worker sleep in place of each stage."""

    def artifact(stage, key):
        return Artifact(stage=stage.name, key=key, folder=f"artifacts/{key}", sizes={"file": 1})

    def by_batch(batch, stage, *_):
        _times.append(time.time())
        time.sleep(field_s * stage.share_of_time * len(batch.works))
        made = {stage.name: artifact(stage, batch.works[0].digest)}
        return replace(batch, artifacts={**batch.artifacts, **made}, seconds={stage.name: 1})

    def publish(slide, artifacts, run_id):
        _times.append(time.time())
        return publishing.describe_result(slide, artifacts), True

    cache._find_or_compute = by_batch
    cache.find_artifact = lambda _, stage, key: Artifact(stage=stage, key=key)
    publishing.publish = publish


def write_archive(folder: Path, n_slides: int) -> None:
    picture = io.BytesIO()
    Image.new("RGB", (4, 4)).save(picture, "BMP")
    for number in range(n_slides * _FIELDS):
        file = folder / f"slide-{number // _FIELDS}" / f"{number}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(picture.getvalue()[:-8] + number.to_bytes(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--field-ms", type=float, default=40)
    parser.add_argument("--slides", type=int, default=64)
    given = parser.parse_args()
    cluster = LocalCluster(
        n_workers=_PROCESSES,
        threads_per_worker=given.workers // _PROCESSES,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with tempfile.TemporaryDirectory() as scratch, cluster, Client(cluster) as client:
        from benchmarks.speed import stand_ins

        client.run(stand_ins.stand_in, given.field_ms / 1000)
        write_archive(Path(scratch, "archive"), given.slides)
        command = [sys.executable, "-c", _MAIN, "run", f"{scratch}/archive"]
        command += ["--out", f"{scratch}/store", "--um-per-px", str(UM_PER_PX)]
        subprocess.run([*command, "--scheduler", cluster.scheduler_address], check=True)
        times = [one for each in client.run(lambda: stand_ins._times).values() for one in each]
    rate = given.slides * _FIELDS / (max(times) - min(times))
    most = 1000 * given.workers / given.field_ms
    print(f"{rate:.0f} fields a second, of the {most:.0f} that these workers could do.")


if __name__ == "__main__":
    main()
