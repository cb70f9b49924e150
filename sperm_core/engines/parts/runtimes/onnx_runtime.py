"""The networks in ONNX Runtime, which needs no PyTorch.

The float graphs hold no weights. They take those of any weights file when they are loaded.
The int8 graphs are the shipped networks alone. `sperm_core.training.graphs` makes them all.
"""

import os
from functools import partial
from pathlib import Path

# Its wheels report to their makers, unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.parts.runtimes.model import Model, Network
from sperm_core.engines.parts.runtimes.weights import NetworkWeights, read_weights

FIELD_GRAPH = SHIPPED_WEIGHTS.with_name("field.onnx")
HEAD_GRAPH = SHIPPED_WEIGHTS.with_name("head.onnx")
FIELD_INT8_GRAPH = SHIPPED_WEIGHTS.with_name("field-int8.onnx")
HEAD_INT8_GRAPH = SHIPPED_WEIGHTS.with_name("head-int8.onnx")
INPUT = "density"
_ERRORS_ONLY = 3


def onnx_model(weights: NetworkWeights, int8: bool) -> Model:
    """Load both networks. `int8` counts only if they are the shipped ones."""
    given, shipped = weights.tensors, read_weights(SHIPPED_WEIGHTS).tensors
    int8 = int8 and all(np.array_equal(given[name], shipped[name]) for name in shipped)
    if int8:
        field, heads = load_graph(FIELD_INT8_GRAPH, {}), load_graph(HEAD_INT8_GRAPH, {})
    else:
        field = load_graph(FIELD_GRAPH, _tensors_of("field.", weights))
        heads = load_graph(HEAD_GRAPH, _tensors_of("head.", weights))
    precision = "int8" if int8 else "float32"
    return Model(field=field, heads=heads, um_per_px=weights.um_per_px, precision=precision)


def _tensors_of(network: str, weights: NetworkWeights) -> dict[str, np.ndarray]:
    return {
        name: tensor.astype(np.float32)
        for name, tensor in weights.tensors.items()
        if name.startswith(network) and not name.endswith("num_batches_tracked")
    }


def load_graph(file: Path, tensors: dict[str, np.ndarray]) -> Network:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # Cores are better spent on a field each.
    options.intra_op_num_threads = 1
    # It would keep a block for each shape of input, and a large field has nine.
    options.enable_mem_pattern = False
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(tensor) for tensor in tensors.values()]
    if tensors:
        options.add_external_initializers(list(tensors), values)
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return partial(_run, session)


def _run(session: onnxruntime.InferenceSession, array: np.ndarray) -> list[np.ndarray]:
    return session.run(None, {INPUT: np.ascontiguousarray(array, np.float32)})
