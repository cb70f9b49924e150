"""Fields that Nikon's NIS-Elements saved as ND2."""

from typing import Any, BinaryIO, cast

import numpy as np

from sperm_core.base.errors import InputError
from sperm_core.formats.damage import TruncatedError
from sperm_core.formats.pixels import as_rgb, check_size
from sperm_core.formats.tiff import Plane, check_count

ND2_MAGIC = b"\xda\xce\xbe\x0a"


class Nd2:
    """Fields: one for each position and time, in one or more depths of focus."""

    def __init__(self, file: BinaryIO) -> None:
        from nd2 import ND2File

        self._reader = reader = ND2File(cast(Any, file))
        sizes = reader.sizes
        self.n_pixels = sizes["X"] * sizes["Y"]
        check_size(self.n_pixels)
        if "C" in sizes:
            raise InputError("It has several channels. Export it as one RGB image.")
        check_count(reader.attributes.sequenceCount)
        self.planes = [_plane(place) for place in reader.loop_indices]
        self.is_grey = not reader.is_rgb
        channels = reader.metadata.channels or ()
        sizes_um = [c.volume.axesCalibration[0] for c in channels if c.volume.axesCalibrated[0]]
        self.um_per_px = float(f"{sizes_um[0]:.6g}") if sizes_um else None

    def read(self, number: int) -> np.ndarray:
        pixels = self._reader.read_frame(number)
        # The library gives zeros for a frame that the file lacks.
        if not pixels.any():
            raise TruncatedError
        # The file has blue first. The copy frees it from the file's memory map.
        return as_rgb(np.array(pixels if self.is_grey else pixels[..., 2::-1]))


def _plane(place: dict[str, int]) -> Plane:
    field = tuple(index for axis, index in place.items() if axis != "Z")
    return Plane(place.get("P", 0), (), field, place.get("Z", 0), place.get("T", 0))
