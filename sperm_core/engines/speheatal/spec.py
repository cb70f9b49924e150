"""What the `speheatal` engine takes and needs."""

from sperm_core.engines.extra import require_extra
from sperm_core.engines.settings import SegmentSettings
from sperm_core.engines.spec import CLUSTERINGS, Engine, Needs, Segmenter, Untangler


def _segmenter() -> Segmenter:
    require_extra("The speheatal engine")
    from sperm_core.engines.speheatal import segment

    return segment


def _untangler() -> Untangler:
    require_extra("The speheatal engine")
    from sperm_core.engines.speheatal import untangle

    return untangle


def _needs(settings: SegmentSettings) -> Needs:
    # A checkpoint of the user's may be of any size.
    is_large = settings.weights or settings.sam != "vit-b"
    worker_bytes, gpu_bytes = (5e9, 9e9) if is_large else (2e9, 5e9)
    return Needs(worker_bytes, gpu_bytes, call_s=600, field_s=1800, gains_from_threads=True)


SPEHEATAL = Engine(
    package="sperm_core.engines.speheatal",
    segmenter=_segmenter,
    untangler=_untangler,
    needs=_needs,
    own_settings=(
        "segment.sam",
        "segment.prompts",
        "segment.shape_threshold",
        "segment.colour_threshold",
        "segment.head_hue_from_deg",
        "segment.head_hue_to_deg",
        "untangle.splice_distance_um",
    ),
    methods=CLUSTERINGS,
    reads_stain=True,
)
