"""Train the head network alone, with SMIDS to teach it what is not a sperm.

python -m sperm_core.training.head_network DATA OUT    # DATA has parsing/train and smids
"""

import sys
from pathlib import Path

from sperm_core.training.heads.recipe import HeadsRecipe
from sperm_core.training.trainer import train

_UM_PER_PX, _STEPS = 0.053, 13_000

if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    recipe = HeadsRecipe(smids=str(data / "smids"))
    for step, loss in train(recipe, data / "parsing" / "train", out, _UM_PER_PX, _STEPS):
        if step % 500 == 0:
            print(f"step {step}: loss {loss:.3f}")
