"""A slide's result, named but not yet written: enough to tell whether the store has it."""

from collections.abc import Callable

from tasks.code_digest import code_digest
from tasks.stages import stage_key
from tasks.store.analysis import CACHED_STAGES
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import digest_of
from tasks.store.tables import TABLES, table_path
from tasks.work import Slide

Has = Callable[[str, int], bool]
"""Whether the store has an object of this path and size."""


def describe_result(slide: Slide) -> SlideRecord:
    """For a slide that has all its artifacts."""
    fields = [_with_outcome(slide, field) for field in slide.fields]
    content = [field.model_dump(exclude={"file"}) | {"name": field.file_name} for field in fields]
    result_id = digest_of(
        slide.slide_id,
        content,
        [(one.field_id, bool(one.warnings)) for _, one in sorted(slide.corrections.items())],
        slide.is_duplicate,
        slide.metadata,
        slide.artifacts["grade"].key,
        [code_digest(module) for module in ("tasks.publish", "tasks.store.tables")],
    )
    return SlideRecord(
        slide_id=slide.slide_id,
        location=str(slide.location),
        um_per_px=slide.um_per_px,
        stain=slide.stain,
        metadata=slide.metadata,
        thresholds=slide.grade_settings.model_dump(),
        analysis_id=slide.job.analysis.id,
        result_id=result_id[:16],
        fields=fields,
        artifacts=dict(slide.artifacts),
        table_sizes={},
    )


def finished_result(slide: Slide, has: Has) -> SlideRecord | None:
    """The stored record, if a run would neither compute nor write anything for this slide."""
    if (stored := slide.stored) is None or slide.has_new_labels:
        return None
    for stage in CACHED_STAGES:
        slide.artifacts[stage] = stored.artifacts[stage]
        if stored.artifacts[stage].key != stage_key(slide, stage):
            return None
    if stored.model_copy(update={"table_sizes": {}}) != describe_result(slide):
        return None
    objects = [(table_path(name, slide.key), stored.table_sizes.get(name, -1)) for name in TABLES]
    objects += [one for artifact in stored.artifacts.values() for one in artifact.objects]
    return stored if all(has(*one) for one in objects) else None


def _with_outcome(slide: Slide, field: FieldRecord) -> FieldRecord:
    if field.index is None:
        return field
    is_image = field.index not in slide.artifacts["preprocess"].failures
    failure = field.failure or slide.artifacts["grade"].failures.get(field.index)
    return field.model_copy(update={"is_image": is_image, "failure": failure})
