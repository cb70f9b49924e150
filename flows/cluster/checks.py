"""What a worker must show before it gets any field. Each raises InputError with the cause."""

from sperm_core.base.errors import InputError
from tasks.stages.work import Job
from tasks.storage.digests import file_digest
from tasks.storage.locations import check_reach
from tasks.store.layout import MARKER


def check_store(job: Job) -> None:
    check_reach(job.store.root)
    if job.store.size(MARKER) is None:
        raise InputError(f"It does not see the store at {job.store.root}.")


def load_stages(job: Job) -> None:
    """Import the science now, so that no field's time-out has to cover those seconds."""
    import sperm_core.field_analysis
    import sperm_core.overlap.duplicates  # noqa: F401
    import tasks.runner.slides  # noqa: F401

    job.engine.untangler()


def check_model(job: Job) -> None:
    engine = job.engine
    engine.segmenter().check(job.settings.segment, job.device)
    file = engine.weights_file(job.settings.segment)
    if file and file_digest(file) != job.analysis.weights["segment.weights"]:
        raise InputError(f"Its {file} holds other weights than the run's.")


def try_gpu(job: Job) -> bool:
    """Segment a blank field, since weights load even on a GPU that cannot run them.

    Returns False if PyTorch sees no GPU.
    """
    import numpy as np

    from sperm_core.base.segmentation import StainedField
    from sperm_core.engines.device import choose_device
    from sperm_core.preprocess.preprocess import preprocess

    if choose_device(job.device) != "cuda":
        return False
    blank, um_per_px = np.full((256, 256, 3), 200, np.uint8), 0.1
    glass = preprocess(blank, um_per_px, job.settings.preprocess).glass
    field = StainedField(blank, glass, um_per_px)
    job.engine.segmenter().segment([field], job.settings.segment, job.device)
    return True
