"""Turning the field network into int8, with ranges that are measured on training crops."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from sperm_core.engines.parts.runtimes.onnx_runtime import INPUT
from sperm_core.training.dataset import is_held_out, labelled_fields, read_field
from sperm_core.training.examples import make_example
from sperm_core.training.parts.crops import random_crop

_N_FIELDS, _N_BATCHES, _BATCH, _CROP_PX = 16, 24, 8, 128
_OPERATORS = ["Conv", "Relu", "Add", "Resize", "Gather", "Transpose", "Reshape"]


def calibration_densities(data: Path, um_per_px: float) -> Iterator[np.ndarray]:
    """Draw strips of crops as training does, so that they have many stains and cameras."""
    fields = [field for field in labelled_fields(data).items() if not is_held_out(field[0].stem)]
    chosen = fields[:: max(1, len(fields) // _N_FIELDS)]
    examples = [make_example(*read_field(*field), um_per_px) for field in chosen]
    rng = np.random.default_rng(0)
    for _ in range(_N_BATCHES):
        yield np.vstack([random_crop(examples, rng, _CROP_PX)[0] for _ in range(_BATCH)])


def quantised(graph: onnx.ModelProto, densities: Iterable[np.ndarray]) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        quantize_static(
            graph,
            file := Path(folder, "graph.onnx"),
            _Reader(densities),
            op_types_to_quantize=_OPERATORS,
            nodes_to_quantize=_integer_nodes(graph),
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            # A CPU without VNNI adds pairs of products in 16 bits, which 8-bit weights overflow.
            reduce_range=True,
            # A strip's usual extremes, not the one darkest speck of all.
            extra_options={"CalibMovingAverage": True},
        )
        return onnx.load(file)


def _integer_nodes(graph: onnx.ModelProto) -> list[str]:
    """List the convolutions and the steps that follow them. The logits need floats."""
    nodes, integers = [], set[str]()
    for node in graph.graph.node:
        if node.op_type == "Conv" or (node.op_type in _OPERATORS and node.input[0] in integers):
            nodes.append(node.name)
            integers.update(node.output)
    return nodes


class _Reader(CalibrationDataReader):
    def __init__(self, densities: Iterable[np.ndarray]) -> None:
        self._inputs = ({INPUT: density} for density in densities)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)
