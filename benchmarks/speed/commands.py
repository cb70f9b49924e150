"""Each command from launch to exit, on one slide of 36 fields. It keeps to two cores of Linux.

python -m benchmarks.speed.commands [--before CHECKOUT] [--rounds 3]

CHECKOUT is a copy of release 0.1.0, which needs the `torch` extra. It fails if an aim is missed.
"""

import argparse
import compileall
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.labelled_data import UM_PER_PX, data_folder
from benchmarks.markdown_table import print_table

_ROOT = Path(__file__).parents[2]
_N_FIELDS, _CORES = 36, 2
_UNIT, _BEFORE = "Python with pyarrow", "`run` in 0.1.0"
_AIMS = {
    "`run`": (_BEFORE, 1 / 2),
    "`run --direct`": (_BEFORE, 1 / 3),
    **dict.fromkeys(["`--help`", "`status`", "`run` with nothing to do"], (_UNIT, 3)),
}
_OF_A_STORE = (
    "import gc; gc.disable(); import cyclopts, rich.console, obstore, pyarrow.parquet, pydantic; "
    "pydantic.create_model('Any')"
)
_LIBRARIES = {
    "and the libraries of the command line and the store": _OF_A_STORE,
    "and those that read images": f"{_OF_A_STORE}; import cv2, PIL.Image, tifffile",
}
"""What a run with nothing to do imports, without any code of ours."""
_FORMATS = ("csv", "xlsx", "coco", "geojson", "labelme", "crops")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        commands = _commands(scratch, given.before)
        for number in range(given.rounds):
            for name, (code, arguments) in commands.items():
                if number == 0 and name in ("`run`", _BEFORE):
                    # The first run of all also makes Prefect's database.
                    times[f"{name}, the first time"].append(_timed(code, arguments, scratch, "new"))
                times[name].append(_timed(code, arguments, scratch, f"round-{number}"))

    wall_s = {name: median(wall for wall, _ in each) for name, each in times.items()}
    rows, missed = [], []
    for name, each in times.items():
        unit, most = _AIMS.get(name, (_UNIT, None))
        rows.append([name, f"{wall_s[name]:.2f}", f"{median(cpu for _, cpu in each):.2f}", "", ""])
        if most and unit in wall_s:
            ratio = wall_s[name] / wall_s[unit]
            rows[-1][3:] = f"{ratio:.2f} × {unit}", f"{most:.2g}"
            if ratio > most:
                missed.append(name)
    print_table(["", "Seconds", "CPU seconds", "Ratio", "Aim"], rows)
    if missed:
        raise SystemExit(f"Missed: {', '.join(missed)}.")


def _commands(scratch: Path, before: Path | None) -> dict[str, tuple[Path, list[str]]]:
    """Give each one's code and Python's arguments. The later ones read the store of `run`."""
    (slide := scratch / "slide").mkdir()
    for file in sorted(data_folder("parsing", "train", "images").iterdir())[:_N_FIELDS]:
        shutil.copy(file, slide)
    run = ["run", str(slide), "--um-per-px", str(UM_PER_PX), "--device", "cpu", "--out"]
    verbs = {
        "`--help`": ["--help"],
        "`run`": [*run, "store"],
        "`run --direct`": [*run, "direct", "--direct"],
        "`run` with nothing to do": [*run, "store"],
        "`status`": ["status", "store"],
        "`report`": ["report", "store"],
    }
    for name in _FORMATS:
        verbs[f"`export` to {name}"] = ["export", "store", "--format", name, "--to", name]
    launch = ["-c", "from spermflow.cli.main import main; main()"]
    code = _compiled(_ROOT, scratch / "now")
    commands = {_UNIT: (code, ["-c", "import pyarrow"])}
    commands |= {name: (code, ["-c", script]) for name, script in _LIBRARIES.items()}
    commands |= {name: (code, launch + arguments) for name, arguments in verbs.items()}
    commands["`open(...).sperm`"] = code, ["-c", "import spermflow; spermflow.open('store').sperm"]
    if before:
        launch = ["-c", "from flows.cli.main import main; main()"]
        commands[_BEFORE] = _compiled(before, scratch / "before"), [*launch, *run, "old"]
    return commands


def _compiled(checkout: Path, copy: Path) -> Path:
    """Copy the code and compile it, as pip does."""
    for package in ("sperm_core", "tasks", "flows", "spermflow"):
        if (checkout / package).is_dir():
            shutil.copytree(checkout / package, copy / package)
    compileall.compile_dir(copy, quiet=1)
    return copy


def _timed(code: Path, arguments: list[str], scratch: Path, folder: str) -> tuple[float, float]:
    """Give the seconds of wall time and of CPU time. Dask's workers are not in the second."""
    (scratch / folder).mkdir(exist_ok=True)
    environment = {**os.environ, "PYTHONPATH": str(code), "XDG_CACHE_HOME": f"{code}-cache"}
    environment.pop("PREFECT_API_URL", None)
    start, cpu_s = time.perf_counter(), _children_cpu_s()
    subprocess.run(
        [sys.executable, *arguments],
        cwd=scratch / folder,
        env=environment,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start, _children_cpu_s() - cpu_s


def _children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    main()
