"""Exporting masks as label files, without ever overwriting a person's work."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Shape, Sperm
from sperm_core.formats import parsing
from sperm_core.formats.labelme import encode_labelme
from sperm_core.formats.labels import PackedSperm, Receipt, fingerprint
from tasks.inputs.label_files import read_labels
from tasks.results.exports.target import Target, replace_file
from tasks.results.published import published_fields, source_image
from tasks.storage.locations import stored_location
from tasks.storage.names import slide_folder
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import Store

MaskFormat = Literal["parsing", "labelme"]
_LABELME_OPENS = (".jpg", ".jpeg", ".png", ".bmp")


def export_label_files(form: MaskFormat, store: Store, slide: SlideRecord, target: Target) -> None:
    folder = slide_folder(target.root, slide.slide_id)
    files = _ParsingFolder(folder, slide) if form == "parsing" else _LabelMeFolder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for record, sperm, shape in published_fields(store, slide):
        state = _state(files.files_of(record), record, sperm, shape)
        if state == "free":
            files.write(record, sperm, shape)
        if state == "edited":
            target.skipped.append(
                f"{slide.slide_id}, field {record.field_id}: its files in {folder} were edited, so "
                "they were kept. Import them with --labels, or export elsewhere."
            )
        else:
            target.n_written += 1


def _state(
    files: Sequence[Path], record: FieldRecord, sperm: list[Sperm], shape: Shape
) -> Literal["free", "same", "edited"]:
    """Whether the files may be overwritten, or hold a person's work: these masks, or others."""
    if not files:
        return "free"
    try:
        labels = read_labels(files, record.field_id, shape)
    except InputError:
        return "edited"
    if not labels.by_person and not labels.has_remarks:
        return "free"
    if list(map(fingerprint, labels.sperm)) == list(map(fingerprint, sperm)):
        return "same"
    # An untouched export of a correction gives way to a newer correction, but not to the engine.
    return "free" if record.corrected and not (labels.edited or labels.has_remarks) else "edited"


class _LabelMeFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def files_of(self, record: FieldRecord) -> list[Path]:
        file = self._folder / f"{record.field_id}.json"
        return [file] if file.exists() else []

    def write(self, record: FieldRecord, sperm: list[Sperm], shape: Shape) -> None:
        file = stored_location(record.file)
        is_local = isinstance(file, Path)
        image = os.path.relpath(record.file, self._folder.resolve()) if is_local else file.name
        # LabelMe would open a file's first page, and cannot show every kind of TIFF.
        is_plain = is_local and record.plane is None and file.suffix.lower() in _LABELME_OPENS
        picture = None if is_plain else source_image(record)
        data = encode_labelme(sperm, shape, image, record.digest or "", record.corrected, picture)
        replace_file(self._folder / f"{record.field_id}.json", data)


class _ParsingFolder:
    def __init__(self, folder: Path, slide: SlideRecord) -> None:
        if any(Path(field.file).parent.resolve() == folder.resolve() for field in slide.fields):
            raise InputError(f"{folder} holds the slide's images. Export masks to another folder.")
        self._folder = folder
        self._masks = parsing.group_masks(folder.glob("*"))
        self._receipts = parsing.read_receipts(folder)

    def files_of(self, record: FieldRecord) -> list[Path]:
        receipt = (
            [self._folder / parsing.RECEIPTS_FILE] if record.field_id in self._receipts else []
        )
        return self._masks.get(record.field_id, []) + receipt

    def write(self, record: FieldRecord, sperm: list[Sperm], shape: Shape) -> None:
        masks = {
            self._folder / parsing.mask_name(record.field_id, number): parsing.encode_mask(
                cell, shape
            )
            for number, cell in enumerate(sperm, 1)
        }
        self._receipts[record.field_id] = Receipt(
            image_digest=record.digest or "",
            corrected=record.corrected,
            sperm={fingerprint(cell): PackedSperm.of(cell) for cell in sperm},
        )
        scores = {
            parsing.mask_name(field_id, number): cell.confidence
            for field_id, receipt in self._receipts.items()
            for number, cell in enumerate(receipt.sperm.values(), 1)
        }
        # All is encoded first, so that the field's files disagree for as short a time as can be.
        files = masks | {
            self._folder / parsing.RECEIPTS_FILE: parsing.encode_receipts(self._receipts),
            self._folder / parsing.SCORES_FILE: json.dumps(scores, indent=1).encode(),
        }
        for stale in set(self._masks.get(record.field_id, [])) - set(masks):
            stale.unlink()
        for file, data in files.items():
            replace_file(file, data)
