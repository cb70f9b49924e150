"""What runs on a worker. The scheduler imports this too, so it imports little."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sperm_core.base.errors import InputError
from tasks.processes.time_limit import ending_if_hung
from tasks.storage.digests import file_digest, folder_digest

if TYPE_CHECKING:
    from tasks.stages.work import Job

_CODE = ("sperm_core/**/*.py", "sperm_core/**/weights/*", "tasks/**/*.py", "flows/cluster/*.py")

# Taken on import: an upgrade changes the files, but not what a running worker has loaded.
_DIGEST = folder_digest(Path(__file__).parents[2], *_CODE)
_INSTALLATION = f"spermflow {version('spermflow')} (code {_DIGEST[:12]})"


def installation() -> str:
    return _INSTALLATION


@dataclass(frozen=True, repr=False)
class Sealed:
    """A call that Dask cannot look into. It would log arguments, and pickles that fail to load."""

    pickled: bytes
    timeout_s: float
    installation: str


@dataclass(frozen=True, repr=False)
class Answer:
    """An error travels as a value too: Dask logs exceptions, and their text may name a patient."""

    value: Any = None
    error: bytes | None = None

    def open(self) -> Any:
        if self.error:
            raise pickle.loads(self.error)
        return self.value


def seal(function: Callable[[Any], Any], item: Any, timeout_s: float) -> Sealed:
    return Sealed(pickle.dumps((function, item)), timeout_s, installation())


def run_sealed(call: Sealed, before: Answer | None = None) -> Answer:
    """Call the function on its item, or on what the call before it has left on this worker."""
    try:
        if call.installation != installation():
            raise InputError(
                f"It has {installation()}, and this run {call.installation}. Install the same, "
                "and restart it."
            )
        with ending_if_hung(call.timeout_s):
            function, item = pickle.loads(call.pickled)
            return Answer(function(before.open() if before else item))
    except Exception as error:
        return Answer(error=_pickled(error))


def _pickled(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        # As with the storage library's errors.
        from tasks.storage.locations import cause

        return pickle.dumps(OSError(cause(error)))
    return pickled


def check_worker(job: "Job") -> None:
    """Raise InputError with the cause, if this worker may not have any of the run's work."""
    from tasks.runner.slides import load_stages
    from tasks.storage.locations import check_reach
    from tasks.store.layout import MARKER

    check_reach(job.store.root)
    if job.store.size(MARKER) is None:
        raise InputError(f"It does not see the store at {job.store.root}.")
    load_stages(job)


def check_network(job: "Job") -> bool:
    """Raise an error if this worker cannot segment, and tell whether it would use a GPU."""
    import numpy as np

    from sperm_core.base.segmentation import StainedField
    from sperm_core.engines.device import choose_device
    from sperm_core.preprocess.preprocess import preprocess

    check_worker(job)
    segmenter, settings = job.engine.segmenter(), job.settings.segment
    segmenter.check(settings, job.device)
    file = job.engine.weights_file(settings)
    if file and file_digest(file) != job.analysis.weights["segment.weights"]:
        raise InputError(f"Its {file} holds other weights than the run's.")
    if choose_device(job.device) != "cuda":
        return False
    # Weights load even on a GPU that cannot run them.
    blank, um_per_px = np.full((256, 256, 3), 200, np.uint8), 0.1
    glass = preprocess(blank, um_per_px, job.settings.preprocess).glass
    segmenter.segment([StainedField(blank, glass, um_per_px)], settings, job.device)
    return True
