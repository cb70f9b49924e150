"""Train the cytoplasm network on one CPU core, and write it as an ONNX graph.

python -m sperm_core.training.cytoplasm $SPERMFLOW_DATA benchmarks/grade/model_labelled.csv OUT.onnx
"""

import argparse
from pathlib import Path

import pandas as pd

from sperm_core.training.cytoplasm.fit import export, fit
from sperm_core.training.cytoplasm.necks import drawn_necks, real_necks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("listed", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=6000)
    arguments = parser.parse_args()
    necks = [*real_necks(arguments.data, pd.read_csv(arguments.listed)), *drawn_necks()]
    export(fit(necks, arguments.steps), arguments.out)


main()
