"""What the `parts` engine takes and needs."""

from sperm_core.engines.parts import SHIPPED_WEIGHTS
from sperm_core.engines.spec import CLUSTERINGS, Engine, Needs, Segmenter, Untangler


def _segmenter() -> Segmenter:
    from sperm_core.engines.parts import segment

    return segment


def _untangler() -> Untangler:
    from sperm_core.engines.parts import untangle

    return untangle


PARTS = Engine(
    package="sperm_core.engines.parts",
    segmenter=_segmenter,
    untangler=_untangler,
    needs=lambda _: Needs(1.1e9, 1.5e9, call_s=120, field_s=30, gains_from_threads=False),
    shipped_weights=SHIPPED_WEIGHTS,
    own_settings=("segment.tile_px", "segment.int8", "untangle.splice_distance_um"),
    methods=("joins", *CLUSTERINGS),
)
