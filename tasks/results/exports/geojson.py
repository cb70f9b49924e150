"""GeoJSON as QuPath imports it: an annotation for each sperm, and a detection for each part."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import shapely

from sperm_core.base.sperm import Part, Sperm, numbered
from tasks.results.exports.placement import as_stored, placement_of
from tasks.results.exports.target import Target
from tasks.results.published import published_fields, published_rows
from tasks.storage.names import slide_folder
from tasks.storage.parquet import Row
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


def export_geojson(store: Store, slide: SlideRecord, target: Target) -> None:
    rows = {
        (row["field_id"], row["sperm_id"]): row for row in published_rows(store, slide)["sperm"]
    }
    folder = slide_folder(target.root, slide.slide_id)
    of_fields = _by_field(store, slide, rows, target)
    # QuPath opens a scan as one image, so its tiles share a file.
    for name, group in groupby(of_fields, lambda pair: pair[0]):
        features = [feature for _, of_field in group for feature in of_field]
        with target.new_file(folder / f"{name}.geojson") as file:
            file.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _by_field(
    store: Store, slide: SlideRecord, rows: dict[tuple[str, int], Row], target: Target
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Give each field's features, after the name of the image that they belong on."""
    for field, sperm, shape in published_fields(store, slide):
        placement = placement_of(field, target)
        sperm, _ = as_stored(sperm, shape, placement.orientation)
        name = field.field_id
        if field.tile:
            name, (x, y) = name.rpartition("#")[0], field.tile.box[:2]
            sperm = [replace(cell, left=cell.left + x, top=cell.top + y) for cell in sperm]
        features = [
            feature
            for sperm_id, cell in numbered(sperm)
            for feature in _features(cell, rows[field.field_id, sperm_id])
        ]
        if placement.z or placement.t:
            for feature in features:
                feature["geometry"]["plane"] = {"c": -1, "z": placement.z, "t": placement.t}
        yield name, features


def _features(sperm: Sperm, row: Row) -> list[dict[str, Any]]:
    name = f"sperm {row['sperm_id']}"
    no_verdict = "Not graded" if row["ungraded_reason"] else "Undecided"
    verdict = {True: "Normal", False: "Abnormal", None: no_verdict}[row["is_normal"]]
    whole = {
        "objectType": "annotation",
        "name": name,
        "classification": {"name": verdict},
        "measurements": {key: value for key, value in row.items() if type(value) in (int, float)},
        "metadata": {key: " ".join(row[key]) for key in ("defects", "flags")},
    }
    detections = [
        (
            [part],
            {
                "objectType": "detection",
                "name": name,
                "classification": {"name": part.name.capitalize()},
            },
        )
        for part in Part
        if part in sperm.parts
    ]
    return [
        {"type": "Feature", "geometry": _geometry(sperm, parts), "properties": properties}
        for parts, properties in [([*Part], whole), *detections]
    ]


def _geometry(sperm: Sperm, parts: list[Part]) -> dict[str, Any]:
    """The union of each row's runs of pixels, which is valid and exact whatever the mask."""
    rows, columns = np.nonzero(np.diff(sperm.mask(*parts), prepend=False, append=False))
    y, x = rows[::2] + sperm.top, columns + sperm.left
    union = shapely.union_all(shapely.box(x[::2], y, x[1::2], y + 1))
    return dict(shapely.orient_polygons(union.simplify(0)).__geo_interface__)
