"""A set of millions of paths, in 8 bytes each."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterable

import numpy as np


class Fingerprints:
    """Among ten million members, one stranger in 10^12 passes for one."""

    def __init__(self, members: Iterable[Hashable]) -> None:
        self._hashes = array("q", map(hash, members))
        np.frombuffer(self._hashes, np.int64).sort()

    def __contains__(self, item: Hashable) -> bool:
        wanted = hash(item)
        at = bisect_left(self._hashes, wanted)
        return at < len(self._hashes) and self._hashes[at] == wanted
