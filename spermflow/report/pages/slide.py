"""A slide's page: its summary, and the lists that slide.js pages through."""

from collections import Counter, defaultdict
from typing import Any

from sperm_core.base.wording import counted, listed
from sperm_core.grade.results import SlideFlag
from spermflow.console.words import term
from spermflow.report.pages.charts import histograms
from spermflow.report.pages.fields import Pictures
from spermflow.report.pages.notes import Note, Slide, method_of, natural_order, notes_on
from spermflow.report.scan_map import ScanMap
from spermflow.report.templating import render
from spermflow.report.verdicts import VERDICTS, doubts, verdict, who_judged
from tasks.storage.parquet import Row

PARTS = ("head", "midpiece", "tail", "cytoplasm")
_GROUPS = {"": "Verdict", "defect": "Defect", "ungraded": "Not graded", "sperm": "Flag"}
_PLAIN_KINDS = VERDICTS | {
    "person": "Judged by a person",
    "unjudged": "Not judged by a person",
    "failed": "Failed",
    "labels": "Corrected masks",
}
_MOST_FAILURES = 5


def slide_page(
    slide: Slide,
    tables: dict[str, list[Row]],
    pictures: Pictures,
    digest: str,
    scan_map: ScanMap | None,
    reader: str = "",
) -> bytes:
    fields = dict(enumerate(tables["fields"], 1))
    in_order = sorted(fields, key=lambda number: natural_order(fields[number]["field_id"]))
    sperm_by_field = defaultdict(list)
    for row in tables["sperm"]:
        sperm_by_field[row["field_id"]].append(row)
    items: dict[str, list[tuple[Any, ...]]] = {
        "fields": [(_field_kinds(fields[number]), number) for number in in_order],
        "sperm": [
            (_sperm_kinds(row), number, row["sperm_id"], *_head_at(row))
            for number in in_order
            for row in sperm_by_field[fields[number]["field_id"]]
        ],
    }
    # Many items are of the same kinds, so each gives only the index of its list of them.
    indices: dict[tuple[str, ...], int] = {}
    data: dict[str, Any] = {
        name: [[indices.setdefault(kinds, len(indices)), *place] for kinds, *place in of_list]
        for name, of_list in items.items()
    }
    names = {row["field_id"]: number for number, row in fields.items()}
    assessed = [row for row in tables["sperm"] if row["fully_assessed"]]
    limits = slide.thresholds | dict.fromkeys(slide.origin.limits_off)
    has_figure = slide.row["percent_normal"] is not None
    return render(
        "slide.html",
        digest,
        reader,
        slide=slide,
        scan_map=scan_map,
        notes=_notes(slide, [fields[number] for number in in_order], pictures),
        defects=_defects_by_part(slide.row),
        histograms=histograms(assessed, limits) if has_figure else [],
        method=method_of(slide, pictures.n_corrected_fields),
        filters={name: _filters([kinds for kinds, *_ in items[name]]) for name in items},
        data=data | {"kinds": list(indices), "digest": pictures.digest, "names": names},
    )


def _head_at(row: Row) -> tuple[int, int]:
    return round(row["head_x_px"] or 0), round(row["head_y_px"] or 0)


def _sperm_kinds(row: Row) -> tuple[str, ...]:
    """Name the filters that show a sperm. Defects and reasons count as in the summary."""
    if row["duplicate_of"]:
        return ("ungraded.duplicate",)
    return (
        verdict(row),
        *(["person"] if who_judged(row) else ["unjudged"] if row["fully_assessed"] else []),
        *(["labels"] if row["mask_source"] == "labels" else []),
        *(f"defect.{name}" for name in row["defects"] if row["fully_assessed"]),
        *([f"ungraded.{row['ungraded_reason']}"] if row["ungraded_reason"] else []),
        *(f"sperm.{name}" for name in doubts(row)),
    )


def _field_kinds(row: Row) -> tuple[str, ...]:
    return (
        *(["failed"] if row["status"] != "ok" else []),
        *(["labels"] if row["mask_source"] == "labels" else []),
        *(f"field.{name}" for name in row["flags"]),
    )


def _filters(kinds_of_items: list[tuple[str, ...]]) -> dict[str, list[tuple[str, str, int]]]:
    """Give each filter's value, text and count, by the heading of its group."""
    counts = Counter(kind for kinds in kinds_of_items for kind in kinds)
    groups: dict[str, list[tuple[str, str, int]]] = {title: [] for title in _GROUPS.values()}
    for kind, title in _PLAIN_KINDS.items():
        if kind in counts:
            groups["Verdict" if kind in (*VERDICTS, "person", "unjudged") else "Flag"].append(
                (kind, title, counts.pop(kind))
            )
    for kind, count in counts.most_common():
        group, name = kind.split(".")
        groups[_GROUPS.get(group, "Flag")].append((kind, term(group, name).title, count))
    return groups


def _defects_by_part(row: Row) -> list[tuple[str, str, list[tuple[str, int]]]]:
    """List each part with its share of defective sperm and its defects, the commonest first."""
    counts = defaultdict(list)
    found: Counter[str] = +Counter(row["defect_counts"])
    for name, count in found.most_common():
        part = term("defect", name).part
        counts["head" if part in ("acrosome", "vacuole") else part].append((name, count))
    shares = {part: row.get(f"percent_{part}_defects") for part in PARTS}
    parts = [
        (part, "not assessed" if share is None else f"{share:.1f}", counts[part])
        for part, share in shares.items()
    ]
    return [*parts, ("other", "", counts[""])] if counts[""] else parts


def _notes(slide: Slide, fields: list[Row], pictures: Pictures) -> list[Note]:
    """Name the failed and flagged fields, in place of the flags that sum them up."""
    summed_up = (SlideFlag.FAILED_FIELDS, SlideFlag.FLAGGED_FIELDS)
    notes = [note for note in notes_on(slide) if note.name not in summed_up]
    failed = [row for row in fields if row["status"] != "ok"]
    remedies = {problem["field_id"]: problem["remedy"] for problem in slide.problems}
    for row in failed[:_MOST_FAILURES]:
        remedy = remedies.get(row["field_id"]) or ""
        title = f"{row['file_name']} could not be analysed"
        notes.append(Note("failed", title, row["error"], "" if remedy in row["error"] else remedy))
    if more := failed[_MOST_FAILURES:]:
        title = f"{counted(len(more), 'more field')} failed"
        notes.append(Note("failed", title, "", "The list of fields says why."))
    for flag in dict.fromkeys(flag for row in fields for flag in row["flags"]):
        if flag not in slide.row["flags"]:
            entry = term("field", flag)
            files = listed([row["file_name"] for row in fields if flag in row["flags"]])
            notes.append(Note(flag, f"{entry.title}: {files}", entry.meaning, entry.action))
    if pictures.missing_files:
        title = f"Images missing: {listed(pictures.missing_files)}"
        text = "These files have moved or changed, so only their outlines are shown."
        notes.append(Note("missing", title, text, "Run the slide again from where it is now."))
    return notes
