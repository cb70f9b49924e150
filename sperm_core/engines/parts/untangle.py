"""The untangle stage: find the heads, trace a tail from each, draw the masks and judge them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from sperm_core.base.flags import Flag
from sperm_core.base.segmentation import Segmentation
from sperm_core.base.sperm import Sperm
from sperm_core.engines.parts.assemble import assemble, draw_tail
from sperm_core.engines.parts.confidence import confidence, mask_features
from sperm_core.engines.parts.flagellum import fit_tube, tail_doubts
from sperm_core.engines.parts.forms.coil import find_coil
from sperm_core.engines.parts.forms.second_head import second_heads
from sperm_core.engines.parts.forms.second_tail import second_tails
from sperm_core.engines.parts.heads.find import find_heads, number_heads
from sperm_core.engines.parts.joins.costs import Weights
from sperm_core.engines.parts.joins.trace import field_graph, trace_tails
from sperm_core.engines.parts.maps import PartMaps, flagellum_map
from sperm_core.untangle.settings import UntangleSettings

WEIGHTS_FILE = Path(__file__).parent / "weights" / "untangle.safetensors"


def find_sperm(segmentation: Segmentation, settings: UntangleSettings) -> list[Sperm]:
    return untangle(PartMaps(**vars(segmentation)), settings)


def untangle(maps: PartMaps, settings: UntangleSettings) -> list[Sperm]:
    """Find the sperm of one field, in the order of their heads from top to bottom."""
    weights = shipped_weights()
    found = [
        replace(sperm, confidence=confidence(weights, features))
        for sperm, features in candidates(maps, settings, weights)
    ]
    return [sperm for sperm in found if sperm.confidence >= settings.min_confidence]


def candidates(
    maps: PartMaps, settings: UntangleSettings, weights: Weights
) -> Iterator[tuple[Sperm, np.ndarray]]:
    """Draw a mask for every head in or near the core, with the features of its confidence."""
    heads = find_heads(maps, settings.min_head_area_um2)
    if not heads:
        return
    flagellum = flagellum_map(maps)
    by_con2dis = settings.method not in ("auto", "joins")
    free: list[np.ndarray] = []
    if by_con2dis:
        # Importing scikit-learn takes as long as untangling several fields.
        from sperm_core.untangle.con2dis.cluster import cluster_tails
        from sperm_core.untangle.con2dis.splice import splice

        pieces = cluster_tails(flagellum > 0.5, maps.um_per_px, settings.method)
        traces = splice(heads, pieces, settings.splice_distance_um)
    else:
        graph = field_graph(maps, heads, settings.splice_distance_um)
        traces = trace_tails(graph, heads, weights)
        taken = [piece for trace in traces for piece in trace.pieces]
        free = graph.pieces.free_branches(taken) if graph else []

    # The others have claimed their own tails, and need no mask.
    near = [place for place, head in enumerate(heads) if maps.core.is_near(head.centre)]
    far = sorted(set(range(len(heads))) - set(near))
    head_numbers = number_heads(maps, [heads[place] for place in near + far])
    heads, traces = [heads[place] for place in near], [traces[place] for place in near]
    tubes = [
        fit_tube(maps, flagellum, head, trace.points)
        for head, trace in zip(heads, traces, strict=True)
    ]
    masks = [
        assemble(maps, head, head_numbers, number, tube, restored=by_con2dis)
        for number, (head, tube) in enumerate(zip(heads, tubes, strict=True), 1)
    ]
    twins = second_heads(maps, heads, tubes)
    extras = {first: [masks[second]] for second, first in twins.items()}
    for place, tail in second_tails(maps, free, tubes).items():
        extras.setdefault(place, []).append(draw_tail(maps, tail))

    for place, (head, trace, tube, sperm) in enumerate(
        zip(heads, traces, tubes, masks, strict=True)
    ):
        if sperm is None or place in twins:
            continue
        features = mask_features(maps, head, tube, trace.certainty, sperm)
        is_certain = trace.certainty >= settings.min_tail_certainty
        flags = tail_doubts(maps, tube, is_certain, head_numbers, place + 1)
        if coil := find_coil(maps, flagellum, head, tube):
            sperm, flags = sperm.over(coil), (*flags, Flag.TAIL_CLUMPED.value)
        for extra in filter(None, extras.get(place, [])):
            sperm = sperm.over(extra)
        yield replace(sperm, flags=flags), features


@cache
def shipped_weights() -> Weights:
    return load_file(WEIGHTS_FILE)
