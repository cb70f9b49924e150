"""What the `attention` engine takes and needs."""

from sperm_core.engines.attention import SHIPPED_WEIGHTS
from sperm_core.engines.extra import require_extra
from sperm_core.engines.spec import Engine, Needs, Segmenter, Untangler


def _segmenter() -> Segmenter:
    require_extra("The attention engine")
    from sperm_core.engines.attention import segment

    return segment


def _untangler() -> Untangler:
    from sperm_core.engines.attention import untangle

    return untangle


ATTENTION = Engine(
    package="sperm_core.engines.attention",
    segmenter=_segmenter,
    untangler=_untangler,
    needs=lambda _: Needs(2e9, 3e9, call_s=180, field_s=240, gains_from_threads=True),
    shipped_weights=SHIPPED_WEIGHTS,
    own_settings=("segment.tile_px", "segment.refine"),
)
