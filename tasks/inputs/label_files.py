"""Matching the files in a labels folder to fields, and reading them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Shape
from sperm_core.base.wording import listed
from sperm_core.formats.labelme import decode_labelme
from sperm_core.formats.labels import PROVENANCE_FILE, FieldLabels, reconcile
from sperm_core.formats.parsing import (
    RECEIPTS_FILE,
    SCORES_FILE,
    group_masks,
    read_masks,
    read_receipts,
)
from tasks.inputs.sources import Sources
from tasks.storage.locations import local_only
from tasks.storage.names import as_text, slide_folder

LabelFiles = dict[str, tuple[Path, ...]]
"""By field."""


def match_labels(
    root: Path,
    field_ids: Mapping[str, Collection[str]],
    images: Collection[Path],
    known_as: Mapping[str, str | None],
) -> tuple[dict[str, LabelFiles], list[str]]:
    """Give the label files of each slide, and a note on any that match no field.

    `field_ids` is by slide. `images` may lie among the labels, and are not taken for masks.
    A slide that is `known_as` another id was exported under that one.
    """
    if not local_only(root, "--labels").is_dir():
        raise InputError(f"The labels folder {root} does not exist. Check --labels.")
    root = root.resolve()
    matched: dict[str, LabelFiles] = {}
    for slide_id, wanted in field_ids.items():
        folders = [root] if len(field_ids) == 1 else []
        folders.append(slide_folder(root, slide_id))
        if (alias := known_as.get(slide_id)) and alias not in field_ids:
            folders.append(slide_folder(root, alias))
        matched[slide_id] = {}
        for folder in folders:
            for stem, files in files_by_field(folder, images).items():
                field_id = stem if _file_of(stem, wanted) else unquote(stem)
                if _file_of(field_id, wanted):
                    matched[slide_id][field_id] = matched[slide_id].get(field_id, ()) + files

    used = {file for slide in matched.values() for files in slide.values() for file in files}
    unmatched = [
        file.relative_to(root).as_posix()
        for file in sorted(root.rglob("*"))
        if file.suffix.lower() in (".json", ".png") and file not in used and file not in images
        if not file.name.startswith(".") and file.name not in (RECEIPTS_FILE, SCORES_FILE)
        if not _is_labelled(file) and file != root / PROVENANCE_FILE
    ]
    if not used:
        slide_id = next(iter(field_ids))
        found = f" It holds {listed(unmatched)}." if unmatched else ""
        raise InputError(
            f"No file in {root} matches a field.{found} Labels belong in a folder per slide, such "
            f"as {slide_folder(root, slide_id)}, and are named <field_id>.json or "
            "<field_id>-<k>.png."
        )
    note = f"These label files match no field: {listed(unmatched, 20)}."
    return matched, [note] if unmatched else []


def attach_labels(sources: Sources, root: Path, known_as: Mapping[str, str | None]) -> Sources:
    inside = root.resolve()
    field_ids: dict[str, set[str]] = {}
    images: set[Path] = set()
    for slide in sources.slides:
        # A whole archive's names would not fit in memory, and few of its slides have labels.
        ids = filter(None, (slide.slide_id, known_as.get(slide.slide_id)))
        has_folder = len(sources.slides) == 1 or any(
            slide_folder(root, name).is_dir() for name in ids
        )
        field_ids[slide.slide_id] = {file.field_id for file in slide.fields if has_folder}
        files = [file.image for file in slide.fields if isinstance(file.image, Path)]
        real = {folder: folder.resolve() for folder in {file.parent for file in files}}
        images |= {
            real[file.parent] / file.name
            for file in files
            if has_folder or real[file.parent].is_relative_to(inside)
        }
    matched, notes = match_labels(root, field_ids, images, known_as)
    slides = []
    for slide in sources.slides:
        by_file: dict[str | None, LabelFiles] = defaultdict(dict)
        for field_id, own in matched[slide.slide_id].items():
            by_file[_file_of(field_id, field_ids[slide.slide_id])][field_id] = own
        fields = (replace(file, labels=by_file[file.field_id]) for file in slide.fields)
        slides.append(replace(slide, fields=tuple(fields)) if by_file else slide)
    return replace(sources, slides=slides, notes=sources.notes + notes)


def _is_labelled(file: Path) -> bool:
    """Tell whether a PNG is the picture of a LabelMe file beside it, and so no mask."""
    return file.suffix.lower() == ".png" and file.with_suffix(".json").exists()


def _file_of(field_id: str, stems: Collection[str]) -> str | None:
    """Find a field's file. Its pages are not known yet, so any `stem#<page>` may be one."""
    return next((s for s in (field_id, re.sub(r"#\d+$", "", field_id)) if s in stems), None)


def files_by_field(folder: Path, images: Collection[Path] = ()) -> LabelFiles:
    files = [f for f in sorted(folder.glob("[!.]*")) if f not in images and not _is_labelled(f)]
    by_field = defaultdict(list, {as_text(k): v for k, v in group_masks(files).items()})
    for file in files:
        if file.suffix.lower() == ".json" and file.name not in (RECEIPTS_FILE, SCORES_FILE):
            by_field[as_text(file.stem)].append(file)
    # A field of our export whose masks were all deleted has been emptied, not left unlabelled.
    for field_id in read_receipts(folder):
        by_field[field_id].append(folder / RECEIPTS_FILE)
    return {field_id: tuple(files) for field_id, files in by_field.items()}


def read_labels(files: Sequence[Path], field_id: str, shape: Shape) -> FieldLabels:
    """Read a field's labels. Of several exported forms, only one may hold a person's work."""
    forms: dict[Path, FieldLabels] = {}
    parsing: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        if file.suffix.lower() == ".json" and file.name != RECEIPTS_FILE:
            forms[file] = decode_labelme(file.read_bytes(), as_text(file.name), shape)
        else:
            parsing[file.parent].append(file)
    for folder, members in parsing.items():
        masks = read_masks([file for file in members if file.name != RECEIPTS_FILE], shape)
        forms[members[0]] = reconcile(masks, read_receipts(folder).get(field_id))

    edited = [as_text(file.name) for file, labels in forms.items() if labels.edited]
    if len(edited) > 1:
        raise InputError(f"{' and '.join(edited)} both label this field. Remove one.")
    return max(forms.values(), key=lambda labels: (labels.edited, labels.by_person))
