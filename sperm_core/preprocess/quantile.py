"""A quantile that is quick on small arrays."""

import numpy as np


def quantile(values: np.ndarray, share: float = 0.5) -> float:
    """Give what `np.quantile` does, which spends most of its time on its options."""
    # NumPy sorts floats with vector instructions, but not bytes.
    ordered = np.sort(values.astype(np.result_type(values, np.float32), copy=False), axis=None)
    below, fraction = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[int(below) + (fraction > 0)]
    return float(low + fraction * (high - low))
