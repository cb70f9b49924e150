"""The segment stage on a GPU, from JPEG bytes to maps. It needs `sperm_core` alone.

python -m benchmarks.gpu [--device cuda] [--fields 256]
"""

import argparse
import io
import time
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.markdown_table import print_table
from benchmarks.speed.yardstick import yardstick_s
from sperm_core.base.segmentation import StainedField
from sperm_core.engines.device import choose_device
from sperm_core.engines.feeding import BATCH_SIZE, segment_in_batches
from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.parts.model import cached_model
from sperm_core.engines.parts.runtimes.model import Model
from sperm_core.engines.parts.runtimes.pytorch import pytorch_model
from sperm_core.engines.parts.runtimes.weights import read_weights
from sperm_core.engines.parts.segment import first_look, predict_fields
from sperm_core.engines.parts.untangle import find_sperm
from sperm_core.measure.measure import measure_sperm
from sperm_core.preprocess.preprocess import preprocess
from sperm_core.settings import Settings
from sperm_core.synthetic import random_smear

_UM_PER_PX = 0.053
_FIELDS_PER_CALL = 32
_SETTINGS = Settings()

File = tuple[bytes, np.ndarray]
"""A JPEG, and the glass that the preprocess stage found in it."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--fields", type=int, default=256)
    given = parser.parse_args()
    device = choose_device(given.device)
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", torch.__version__)
    distinct = [_file(seed) for seed in range(min(given.fields, 8))]
    files = [distinct[number % len(distinct)] for number in range(given.fields)]
    plain = pytorch_model(read_weights(SHIPPED_WEIGHTS), device, torch.float)
    fast = cached_model(SHIPPED_WEIGHTS, device)

    unit_s = yardstick_s(device)
    ways = {
        "float32, a field at a time": partial(_in_turn, plain),
        "half precision": partial(_in_turn, fast),
        "and decoding on threads": partial(_overlapped, fast, 1),
        f"and batches of {BATCH_SIZE}": partial(_overlapped, fast, BATCH_SIZE),
    }
    rates = {name: len(files) / _seconds(partial(way, files)) for name, way in ways.items()}
    rates = {"Mask R-CNN, the yardstick": 1 / unit_s} | rates
    rows = [[name, f"{rate:.1f}", f"{rate * unit_s:.1f}×"] for name, rate in rates.items()]
    print_table(["Segmenting", "Fields a second", "Against the yardstick"], rows)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        _overlapped(fast, BATCH_SIZE, files[:_FIELDS_PER_CALL])
        print(f"Peak of tensors on the GPU: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")
    _print_network_alone(fast, distinct[0])
    cpu_s = _other_stages_s(fast, distinct)
    cores = cpu_s * [*rates.values()][-1]
    print(f"The other stages take {1e3 * cpu_s:.0f} ms a field: {cores:.0f} cores to keep up.")


def _file(seed: int) -> File:
    image, file = random_smear(seed).image, io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=90)
    return file.getvalue(), preprocess(image, _UM_PER_PX, _SETTINGS.preprocess).glass


def _decoded(file: File) -> StainedField:
    return StainedField(np.asarray(Image.open(io.BytesIO(file[0]))), file[1], _UM_PER_PX)


def _in_turn(model: Model, files: list[File]) -> None:
    for file in files:
        predict_fields(model, [_decoded(file)])


def _overlapped(model: Model, batch_size: int, files: list[File]) -> None:
    segment = partial(predict_fields, model)
    for first in range(0, len(files), _FIELDS_PER_CALL):
        call = files[first : first + _FIELDS_PER_CALL]
        for outcome in segment_in_batches(call, _decoded, segment, lambda _: None, batch_size):
            outcome.result()


def _seconds(work: Callable[[], object]) -> float:
    """The better of two, since the first warms up."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _print_network_alone(model: Model, file: File) -> None:
    density, passes = first_look(model, _decoded(file))[1], 10
    seconds = _seconds(lambda: [model.field(density) for _ in range(passes)])
    print(f"The field network, with its copies, takes {1e3 * seconds / passes:.2f} ms a field.")


def _other_stages_s(model: Model, files: list[File]) -> float:
    each_maps = predict_fields(model, [_decoded(file) for file in files])

    def work() -> None:
        for file, maps in zip(files, each_maps, strict=True):
            preprocess(_decoded(file).image, _UM_PER_PX, _SETTINGS.preprocess)
            for sperm in find_sperm(maps, _SETTINGS.untangle):
                measure_sperm(sperm, maps.field_shape, _UM_PER_PX, _SETTINGS.measure)

    with threadpool_limits(1):
        cv2.setNumThreads(1)
        return _seconds(work) / len(files)


if __name__ == "__main__":
    main()
