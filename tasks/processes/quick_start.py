"""Setting up a process that is wholly ours, so that its imports and its work cost less."""

import gc
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    "OPENCV_FOR_THREADS_NUM",
)
WORKER_ENVIRONMENT = dict.fromkeys(THREAD_VARIABLES, "1") | {
    # By default memory is given back so eagerly that the network runs slower.
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    # Dask calls us on a thread, whose own arena would be unmapped after each field regardless.
    "MALLOC_ARENA_MAX": "1",
}


class _WithoutPandas(Loader):
    """PyArrow and Dask import pandas wherever they find it. Only the Python interface needs it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "pandas" else None

    def exec_module(self, module: ModuleType) -> None:
        raise ModuleNotFoundError("pandas is not loaded in this process.", name="pandas")


def start_quickly() -> None:
    """Call this before the heavy imports, and never in a process that runs a user's code."""
    # Imports make many objects and little garbage. By default a tenth of their time goes on it.
    gc.set_threshold(50_000)
    # Fields are worked on side by side, so its own threads would only get in the way.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _WithoutPandas())
