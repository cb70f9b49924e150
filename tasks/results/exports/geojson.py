"""GeoJSON as QuPath imports it: an annotation for each sperm, and a detection for each part."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import cv2
import numpy as np
import shapely

from sperm_core.base.sperm import Part, Sperm, numbered
from sperm_core.measure.measurements import CENTRELINE_COLUMNS
from tasks.results.exports.placement import as_stored, placement_of
from tasks.results.exports.target import Target
from tasks.results.published import published_fields, published_tables
from tasks.storage.names import slide_folder
from tasks.storage.parquet import Row, each_row
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


def export_geojson(store: Store, slide: SlideRecord, target: Target) -> None:
    sperm = each_row(published_tables(store, slide)["sperm"].drop_columns(CENTRELINE_COLUMNS))
    rows = {(row["field_id"], row["sperm_id"]): row for row in sperm}
    folder = slide_folder(target.root, slide.slide_id)
    of_fields = _by_field(store, slide, rows, target)
    # QuPath opens a scan as one image, so its tiles share a file.
    for name, group in groupby(of_fields, lambda pair: pair[0]):
        features = (feature for _, of_field in group for feature in of_field)
        # One by one, since those of a whole smear would not fit into memory.
        with target.new_file(folder / f"{name}.geojson") as file, file.open("w") as text:
            text.write('{"type": "FeatureCollection", "features": [')
            for place, feature in enumerate(features):
                text.write((", " if place else "") + json.dumps(feature))
            text.write("]}")


def _by_field(
    store: Store, slide: SlideRecord, rows: dict[tuple[str, int], Row], target: Target
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Give each field's features, after the name of the image that they belong on."""
    for field, sperm, shape in published_fields(store, slide):
        placement = placement_of(field, target)
        sperm, _ = as_stored(sperm, shape, placement.orientation)
        name, tile = field.field_id, ""
        if field.tile:
            name, (x, y) = name.rpartition("#")[0], field.tile.box[:2]
            tile = f" of tile {field.tile.number}"
            sperm = [replace(cell, left=cell.left + x, top=cell.top + y) for cell in sperm]
        features = [
            feature
            for sperm_id, cell in numbered(sperm)
            for feature in _features(
                cell, rows[field.field_id, sperm_id], f"sperm {sperm_id}{tile}"
            )
        ]
        if placement.z or placement.t:
            for feature in features:
                feature["geometry"]["plane"] = {"c": -1, "z": placement.z, "t": placement.t}
        yield name, features


def _features(sperm: Sperm, row: Row, name: str) -> list[dict[str, Any]]:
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
        if sperm.mask(part).any()
    ]
    return [
        {"type": "Feature", "geometry": _geometry(sperm, parts), "properties": properties}
        for parts, properties in [([*Part], whole), *detections]
    ]


def _geometry(sperm: Sperm, parts: list[Part]) -> dict[str, Any]:
    """Follow the edges of the pixels, which is valid and exact whatever the mask."""
    mask = sperm.mask(*parts).view(np.uint8)
    left, top, width, height = cv2.boundingRect(mask)
    # At twice the size, each outermost pixel stands for one corner of a pixel of the mask.
    doubled = mask[top : top + height, left : left + width].repeat(2, axis=1).repeat(2, axis=0)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    corner = np.array([sperm.left + left, sperm.top + top])
    rings = [_without_repeats((contour[:, 0] + 1) // 2) + corner for contour in contours]
    parents = hierarchy[0, :, 3]
    polygons = [
        shapely.Polygon(rings[outer], [rings[hole] for hole in np.flatnonzero(parents == outer)])
        for outer in np.flatnonzero(parents < 0)
    ]
    area = polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)
    if not area.is_valid:
        # A ring touches itself where two pixels meet at a corner.
        area = shapely.make_valid(area)
    return json.loads(shapely.to_geojson(shapely.orient_polygons(area)))


def _without_repeats(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
