"""GeoJSON as QuPath imports it: an annotation for each sperm, and a detection for each part."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from sperm_core.base.sperm import Part, Shape, Sperm, numbered
from sperm_core.measure.measurements import CENTRELINE_COLUMNS
from sperm_core.scans.tiles import Box
from tasks.results.exports.placement import as_stored, placement_of, scenes_of
from tasks.results.exports.target import Target
from tasks.results.published import published_fields, published_tables
from tasks.storage.names import file_stem, slide_folder
from tasks.storage.parquet import Row, each_row
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import Store


def export_geojson(store: Store, slide: SlideRecord, target: Target) -> None:
    table = each_row(published_tables(store, slide)["sperm"].drop_columns(CENTRELINE_COLUMNS))
    rows = {(row["field_id"], row["sperm_id"]): row for row in table}
    folder = slide_folder(target.root, slide.slide_id)
    scenes = scenes_of(slide, target)
    # QuPath opens a scan, or each of its scenes, as one image. So tiles share a file.
    for name, fields in groupby(published_fields(store, slide), lambda item: _image_of(item[0])):
        with ExitStack() as stack:
            writers = {}
            for number in scenes:
                stem = file_stem(f"{name} - image {number}" if len(scenes) > 1 else name)
                writers[number] = stack.enter_context(_writer(target, folder / f"{stem}.geojson"))
            for field, sperm, shape in fields:
                placement = placement_of(field, target)
                x, y = field.tile.box[:2] if field.tile else (0, 0)
                tile = f" of tile {field.tile.number}" if field.tile else ""
                for sperm_id, cell in numbered(as_stored(sperm, shape, placement.orientation)[0]):
                    row = rows[field.field_id, sperm_id]
                    number = _nearest(scenes, x + cell.left, y + cell.top, cell.parts.shape)
                    left, top = x - scenes[number].left, y - scenes[number].top
                    cell = replace(cell, left=cell.left + left, top=cell.top + top)
                    for feature in _features(cell, row, f"sperm {sperm_id}{tile}"):
                        if placement.z or placement.t:
                            plane = {"c": -1, "z": placement.z, "t": placement.t}
                            feature["geometry"]["plane"] = plane
                        writers[number](feature)


def _image_of(field: FieldRecord) -> str:
    return field.field_id.rpartition("#")[0] if field.tile else field.field_id


def _nearest(scenes: Mapping[int, Box], left: int, top: int, shape: Shape) -> int:
    """Give the scene that holds the middle of a box."""
    middle = shapely.Point(left + shape[1] / 2, top + shape[0] / 2)
    areas = {n: shapely.box(x, y, x + w, y + h) for n, (x, y, w, h) in scenes.items()}
    return min(areas, key=lambda number: areas[number].distance(middle))


@contextmanager
def _writer(target: Target, file: Path) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Take features one by one, since those of a whole smear would not fit into memory."""
    separators = chain([""], repeat(", "))
    with target.new_file(file) as partial, partial.open("w") as text:
        text.write('{"type": "FeatureCollection", "features": [')
        yield lambda feature: text.write(next(separators) + json.dumps(feature))
        text.write("]}")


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
