"""How a set of results was made: as data, and as a paragraph that a paper can quote."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from sperm_core.base.wording import counted
from tasks.results.published import with_summaries
from tasks.storage.parquet import Row
from tasks.store.analyses import name_of
from tasks.store.runs import RunRecord, find_run_of, now
from tasks.store.slides import SlideRecord
from tasks.store.store import Store

_COUNTING = (
    "Grading follows the strict criteria of the WHO laboratory manual for the examination and "
    "processing of human semen; limits for which the manual gives no number are the software's "
    "own. A sperm was normal if no defect was found in any part. Percentages count only the sperm "
    "whose head, midpiece and tail could all be judged, and have exact (Clopper-Pearson) 95% "
    "intervals. The slides of one sample were pooled by adding their counts. The software is for "
    "research use, and has not been validated clinically."
)


@dataclass
class _Group:
    """The slides of one `analysis_id`."""

    run: RunRecord | None
    engine: str
    counts: Counter[str] = field(default_factory=Counter)
    pixel_sizes: set[float] = field(default_factory=set)
    stains: set[str] = field(default_factory=set)
    calibrations: set[str] = field(default_factory=set)


def describe_provenance(store: Store, slides: Iterable[SlideRecord]) -> dict[str, Any]:
    groups: dict[str, _Group] = {}
    versions = {}
    for record, rows in with_summaries(store, slides):
        for row in rows:
            if record.analysis_id not in groups:
                groups[record.analysis_id] = _Group(find_run_of(store, record), row["engine"])
            _add(groups[record.analysis_id], record, row)
            versions[record.slide_id] = {
                name: row[name] for name in ("analysis_id", "result_id", "analysed_at")
            }
    return {
        "exported_at": now(),
        "exported_by": f"spermflow {version('spermflow')}",
        "analysis": name_of(store),
        "methods": " ".join([*(_methods(*group) for group in groups.items()), _COUNTING]),
        "analyses": {analysis_id: _facts(group) for analysis_id, group in groups.items()},
        "slides": versions,
    }


def _add(group: _Group, record: SlideRecord, row: Row) -> None:
    group.counts.update(
        n_slides=1,
        n_fields=row["n_fields"],
        n_fields_failed=row["n_fields_failed"],
        n_fields_corrected=sum(field.corrected for field in record.fields),
        n_reviewed=row["n_reviewed"] or 0,
    )
    group.pixel_sizes.add(row["um_per_px"])
    group.stains.add(row["stain"])
    if (calibration := row["calibration_id"]) and "calibration_outdated" not in row["flags"]:
        group.calibrations.add(calibration)


def _facts(group: _Group) -> dict[str, Any]:
    run = group.run
    return {
        **group.counts,
        "engine": group.engine,
        "um_per_px": sorted(group.pixel_sizes),
        "stains": sorted(group.stains),
        "calibration_ids": sorted(group.calibrations),
        **(run.analysis.model_dump() if run and run.analysis else {}),
        "versions": run.versions if run else None,
    }


def _methods(analysis_id: str, group: _Group) -> str:
    counts, run = group.counts, group.run
    software = f"spermflow {run.versions['spermflow']}" if run else "spermflow"
    finest, coarsest = min(group.pixel_sizes), max(group.pixel_sizes)
    size = f"{finest:g}" if finest == coarsest else f"{finest:g} to {coarsest:g}"
    sentences = [
        f"Sperm morphology was assessed on {counted(counts['n_slides'], 'slide')} "
        f"({counted(counts['n_fields'], 'field')} at {size} µm per pixel) with {software} (engine "
        f"'{group.engine}', analysis {analysis_id}), which outlines, measures and grades each "
        f"sperm. Stain profile: {', '.join(sorted(group.stains))}."
    ]
    if run and run.analysis:
        # A path would mean nothing to a reader, and may name a person.
        given = {
            name: f"sha256 {run.analysis.weights[name][:12]}"
            if name in run.analysis.weights
            else value
            for name, value in run.analysis.given.items()
            if name not in ("grade.stain", "grade.calibration")
        }
        chosen = ", ".join(f"{name} = {value}" for name, value in given.items())
        sentences.append(
            f"These settings were chosen, and the rest left at their defaults: {chosen}."
            if chosen
            else "The other settings were the defaults."
        )
    if group.calibrations:
        calibrations = ", ".join(sorted(group.calibrations))
        sentences.append(f"The cut-off was the laboratory's own (calibration {calibrations}).")
    events = {
        "n_fields_failed": "{} of the fields could not be analysed.",
        "n_fields_corrected": "In {} of the fields the outlines were imported from label files.",
        "n_reviewed": "For {} sperm a person's verdict was used in place of the software's.",
    }
    sentences += [text.format(counts[name]) for name, text in events.items() if counts[name]]
    return " ".join(sentences)
