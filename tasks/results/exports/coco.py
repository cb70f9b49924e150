"""COCO instance annotations: one for each sperm, and one for each of its parts."""

import json
from typing import Any

import numpy as np

from sperm_core.base.sperm import LEARNED_PARTS, Part, Shape, numbered
from sperm_core.geometry.pose import pixels_of
from tasks.results.exports.placement import as_stored, placement_of
from tasks.results.exports.target import Target
from tasks.results.published import published_fields
from tasks.storage.names import file_stem, slide_folder
from tasks.store.slides import SlideRecord
from tasks.store.store import Store

_CATEGORIES = {
    **{int(part): (part.name.lower(), [part]) for part in LEARNED_PARTS},
    6: ("sperm", [*Part]),
    7: ("cytoplasm", [Part.CYTOPLASM]),
}


def export_coco(store: Store, slide: SlideRecord, target: Target) -> None:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for field, sperm, shape in published_fields(store, slide):
        placement = placement_of(field, target)
        # Pillow and OpenCV both turn a TIFF upright by themselves.
        sperm, shape = as_stored(sperm, shape, 1 if placement.is_tiff else placement.orientation)
        names = {"id": len(images) + 1, "file_name": field.file_name, "field_id": field.field_id}
        if field.tile:
            # Its masks do not fit the scan, but the picture that the LabelMe export writes.
            names["file_name"] = f"{file_stem(field.field_id)}.png"
        images.append(names | {"plane": field.plane, "height": shape[0], "width": shape[1]})
        for sperm_id, cell in numbered(sperm):
            for category, (_, parts) in _CATEGORIES.items():
                if len(pixels := pixels_of(cell, *parts)):
                    ids = {
                        "id": len(annotations) + 1,
                        "image_id": len(images),
                        "category_id": category,
                    }
                    about = {"sperm_id": sperm_id, "score": cell.confidence, "iscrowd": 0}
                    annotations.append(ids | about | _geometry(pixels, shape))
    categories = [
        {"id": category, "name": name, "supercategory": "sperm"}
        for category, (name, _) in _CATEGORIES.items()
    ]
    content = {"info": {"description": slide.slide_id}, "licenses": [], "categories": categories}
    with target.new_file(slide_folder(target.root, slide.slide_id) / "coco.json") as file:
        file.write_text(json.dumps(content | {"images": images, "annotations": annotations}))


def _geometry(pixels: np.ndarray, shape: Shape) -> dict[str, Any]:
    """Run lengths keep a looped tail's hole, which COCO's polygons cannot."""
    x, y = pixels.T
    position = np.sort(x * shape[0] + y)
    gaps = np.flatnonzero(np.diff(position) > 1)
    starts, stops = position[[0, *(gaps + 1)]], position[[*gaps, -1]] + 1
    edges = [0, *np.column_stack([starts, stops]).ravel(), shape[0] * shape[1]]
    return {
        "segmentation": {"size": list(shape), "counts": np.diff(edges).tolist()},
        "area": len(position),
        "bbox": np.array([x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1]).tolist(),
    }
