"""What a worker must show before it gets any field. Each raises InputError with the cause."""

import pickle
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module

from sperm_core.base.errors import InputError
from sperm_core.engines.registry import ENGINES
from sperm_core.engines.settings import SegmentSettings
from tasks.errors import REFUSED, ServiceError
from tasks.stages.work import Job
from tasks.storage.digests import file_digest
from tasks.storage.locations import check_reach
from tasks.store.analysis import CACHED_STAGES
from tasks.store.store import MARKER


def check_store(job: Job) -> None:
    check_reach(job.store.root)
    if job.store.size(MARKER) is None:
        raise InputError(f"It does not see the store at {job.store.root}.")


def load_stages(job: Job) -> None:
    """Now, so that no field's time-out has to cover the seconds that it takes."""
    for stage in ("ingest", *CACHED_STAGES):
        import_module(f"tasks.stages.{stage}")
    ENGINES[job.analysis.engine].untangler()


def check_model(job: Job) -> None:
    engine = ENGINES[job.analysis.engine]
    engine.segmenter().check(job.settings.segment, job.device)
    file = engine.weights_file(job.settings.segment)
    if file and file_digest(file) != job.analysis.weights["segment.weights"]:
        raise InputError(f"Its {file} holds other weights than the run's.")


def try_gpu(job: Job) -> bool:
    """False if PyTorch sees none. Weights load on a GPU that is too old or too full to run them."""
    import numpy as np

    from sperm_core.base.segmentation import StainedField
    from sperm_core.engines.device import choose_device
    from sperm_core.preprocess.preprocess import preprocess

    if choose_device(job.device).type != "cuda":
        return False
    blank, um_per_px = np.full((256, 256, 3), 200, np.uint8), 0.1
    glass = preprocess(blank, um_per_px, job.settings.preprocess).glass
    field = StainedField(blank, glass, um_per_px)
    ENGINES[job.analysis.engine].segmenter().segment([field], job.settings.segment, job.device)
    return True


def check_model_here(engine: str, settings: SegmentSettings, device: str) -> None:
    """In a process of its own, so that the command keeps neither the model nor a GPU's memory."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((engine, settings, device)),
        stdout=subprocess.PIPE,
    )
    if child.returncode == REFUSED:
        raise InputError(child.stdout.decode(errors="replace"))
    if child.returncode:
        raise ServiceError("Loading the model crashed, perhaps for lack of memory.")


def _check_given_model() -> None:
    engine, settings, device = pickle.load(sys.stdin.buffer)
    try:
        with redirect_stdout(sys.stderr):
            ENGINES[engine].segmenter().check(settings, device)
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(REFUSED)
    except KeyboardInterrupt:
        sys.exit(1)


if __name__ == "__main__":
    _check_given_model()
