"""The untangle stage of `speheatal`: cluster the tails, splice them to heads, split off parts."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from sperm_core.base.errors import InputError
from sperm_core.base.flags import Flag, raised
from sperm_core.base.segmentation import Segmentation
from sperm_core.base.sperm import Sperm
from sperm_core.engines.speheatal.draw import draw_sperm
from sperm_core.engines.speheatal.flagellum import finished, restore_flagellum
from sperm_core.engines.speheatal.head_parts import read_stain
from sperm_core.engines.speheatal.layers import HEADS, QUALITY, REFUSAL, STAIN, STAIN_STEP, TAILS
from sperm_core.untangle.con2dis.cluster import cluster_tails
from sperm_core.untangle.con2dis.splice import splice
from sperm_core.untangle.heads import Head
from sperm_core.untangle.settings import UntangleSettings

_COARSEST_UM_PER_PX = 0.2
"""A vacuole is about 0.5 µm across, and coarser pixels do not show it."""
_NO_TAIL_CONFIDENCE = 0.4


def find_sperm(segmentation: Segmentation, settings: UntangleSettings) -> list[Sperm]:
    if refusal := segmentation.details[REFUSAL]:
        raise InputError(refusal)
    layers, um_per_px = segmentation.channels, segmentation.um_per_px
    found = _heads(segmentation, settings.min_head_area_um2)
    if not found:
        return []
    density = layers[STAIN] * np.float32(STAIN_STEP)
    stains = [read_stain(head.mask, density[head.box]) for head in found]
    heads = list(found)
    rears = [stain.backwards if stain.has_two_parts else 0 for stain in stains]
    method = "con2dis" if settings.method == "auto" else settings.method
    pieces = cluster_tails(layers[TAILS] > 0, um_per_px, method)
    traces = splice(heads, pieces, settings.splice_distance_um, rears)

    thin_stain = density * (layers[HEADS] == 0)
    sperm = []
    for head, stain, trace in zip(heads, stains, traces, strict=True):
        flagellum, is_tip_seen = None, True
        if len(trace.points):
            line, is_tip_seen = finished(segmentation, trace.points)
            is_tip_seen &= trace.certainty == 1
            flagellum = restore_flagellum(thin_stain, line)
        is_clear = segmentation.field_um_per_px <= _COARSEST_UM_PER_PX and (
            stain.has_two_parts or stain.is_all_nucleus(stains)
        )
        doubts = {
            Flag.UNCERTAIN_TAIL: trace.certainty < settings.min_tail_certainty,
            Flag.MIDPIECE_END_UNSEEN: flagellum is not None,
            Flag.TAIL_TIP_UNSEEN: not is_tip_seen,
            Flag.HEAD_PARTS_UNCLEAR: not is_clear,
        }
        sperm.append(
            replace(
                draw_sperm(segmentation, head, stain if is_clear else None, flagellum),
                confidence=found[head] * (trace.certainty if flagellum else _NO_TAIL_CONFIDENCE),
                flags=raised(doubts),
            )
        )
    return [cell for cell in sperm if cell.confidence >= settings.least_confidence()]


def _heads(segmentation: Segmentation, min_area_um2: float) -> dict[Head, float]:
    """List each head with its quality, from top to bottom."""
    numbers, um_per_px = segmentation.channels[HEADS], segmentation.um_per_px
    heads = {}
    for index, box in enumerate(ndimage.find_objects(numbers)):
        if box and (mask := numbers[box] == index + 1).sum() * um_per_px**2 >= min_area_um2:
            head = Head.from_mask(mask, box[0].start, box[1].start, um_per_px)
            heads[head] = min(segmentation.details[QUALITY][index], 1.0)
    return dict(sorted(heads.items(), key=lambda item: (item[0].centre.imag, item[0].centre.real)))
