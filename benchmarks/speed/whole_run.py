"""`spermflow run` as a user starts it, watched from outside. It needs Linux."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.labelled_data import UM_PER_PX

_LOOK_S = 0.25
_BESIDE_WORKERS = {
    "spermflow.cli.main": "the command",
    "flows.servers.prefect_server": "Prefect's server",
    "flows.cluster.local": "Dask's scheduler",
}


@dataclass(frozen=True)
class WholeRun:
    seconds: float
    peaks_gb: dict[float, float]
    """By the second of the run, the most memory that any one process has held."""
    cpu_s: dict[str, float]
    """Of each process but the workers."""
    folder: Path
    store_bytes: int
    sperm: pa.Table

    def peak_gb(self, until_s: float) -> float:
        return max(gb for second, gb in self.peaks_gb.items() if second <= until_s)


def whole_run(
    slides: list[list[Path]], n_workers: int, scratch: Path, after: WholeRun | None = None
) -> WholeRun:
    """Into a new store, or that of `after`. Runs with one `scratch` share Prefect's database."""
    folder = after.folder if after else Path(tempfile.mkdtemp(dir=scratch))
    for files in slides:
        slide = folder / "slides" / files[0].stem
        slide.mkdir(parents=True, exist_ok=True)
        for file in files:
            if not (slide / file.name).exists():
                (slide / file.name).write_bytes(file.read_bytes())
    command = [sys.executable, "-c", "from spermflow.cli.main import main; main()", "run"]
    command += [str(folder / "slides"), "--out", str(folder / "store"), "--device", "cpu"]
    command += ["--um-per-px", str(UM_PER_PX), "--workers", str(n_workers)]
    environment = {**os.environ, "XDG_CACHE_HOME": str(scratch)}
    environment.pop("PREFECT_API_URL", None)

    with (folder / "log").open("w") as log:
        start, peaks_gb, cpu_s = time.perf_counter(), {}, dict[str, float]()
        run = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        while run.poll() is None:
            peaks_gb[time.perf_counter() - start] = _look(run.pid, cpu_s)
            with suppress(subprocess.TimeoutExpired):
                run.wait(_LOOK_S)
        seconds = time.perf_counter() - start
    if run.returncode:
        raise SystemExit((folder / "log").read_text())
    size = sum(file.stat().st_size for file in (folder / "store").rglob("*") if file.is_file())
    sperm = pq.read_table(folder / "store" / "tables" / "sperm")
    return WholeRun(seconds, peaks_gb, cpu_s, folder, size, sperm)


def _look(pid: int, cpu_s: dict[str, float]) -> float:
    """Note the CPU times so far, and give the peak of the largest process in GB."""
    peaks_kb = [0]
    with suppress(psutil.Error, OSError):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks_kb += map(int, re.findall(r"VmHWM:\s*(\d+)", status))
            for module, name in _BESIDE_WORKERS.items():
                if module in " ".join(process.cmdline()):
                    cpu_s[name] = sum(process.cpu_times()[:2])
    return max(peaks_kb) * 1024 / 1e9
