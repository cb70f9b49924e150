"""LabelMe files: one JSON file per field, with a `group_id` per sperm."""

import base64
import io
import json
from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any

import cv2
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Part, Shape, Sperm, numbered
from sperm_core.formats.labels import FieldLabels, PackedSperm, Receipt, fingerprint, reconcile
from sperm_core.formats.polygons import Polygon, outline, paint

_TOUCH_PX = 2
_Coordinate = Annotated[float, Field(gt=-1e5, lt=1e5)]


class _Remarks(BaseModel):
    flags: dict[str, Any] | None = None
    description: str | None = None
    # X-AnyLabeling adds these two.
    attributes: dict[str, Any] | None = None
    difficult: bool | None = None

    def remarks(self) -> list[str]:
        marks = (self.flags or {}) | (self.attributes or {}) | {"difficult": self.difficult}
        texts = [self.description, *(name for name, value in marks.items() if value)]
        return [text for text in texts if text]


class _Shape(_Remarks):
    label: str
    points: list[tuple[_Coordinate, _Coordinate]]
    group_id: int | None = None
    shape_type: str | None = "polygon"
    mask: str | None = None


class _File(_Remarks):
    shapes: list[_Shape]
    imageHeight: int | None = None
    imageWidth: int | None = None
    spermflow: Receipt | None = None


def decode_labelme(data: bytes, name: str, shape: Shape) -> FieldLabels:
    """Read the sperm in one file, for a field of this shape. `name` is for messages."""
    try:
        file = _File.model_validate(json.loads(data))
        size = (file.imageWidth or shape[1], file.imageHeight or shape[0])
        if size != shape[::-1]:
            raise ValueError(
                f"it is for an image of {size[0]}x{size[1]} px, but its field is "
                f"{shape[1]}x{shape[0]} px"
            )
        groups: dict[int | None, list[Polygon]] = defaultdict(list)
        for drawn in file.shapes:
            groups[drawn.group_id].append(_polygon(drawn, shape))
        loose = groups.pop(None, [])
        if loose and not groups:
            raise ValueError("no polygon has a group_id. Give each sperm's parts one group_id")
        ordered = [groups[number] for number in sorted(groups, key=lambda number: number or 0)]
        warnings = tuple(f"{name}: {text}" for text in _join_loose(loose, ordered, shape))
        sperm = [painted for group in ordered if (painted := paint(group, shape))]
        remarks = {text: None for entry in [file, *file.shapes] for text in entry.remarks()}
        return replace(reconcile(sperm, file.spermflow, warnings), remarks=tuple(remarks))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(f"{name} is not a LabelMe file: {where}: {first['msg']}.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not valid JSON in UTF-8: {error}.") from error
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from error


def encode_labelme(
    sperm: list[Sperm],
    shape: Shape,
    image_path: str,
    image_digest: str,
    corrected: bool,
    picture: np.ndarray | None = None,
) -> bytes:
    """Write a LabelMe file. `image_path` leads from its folder, and a `picture` is embedded."""
    shapes, packed = [], {}
    for group_id, cell in numbered(sperm):
        polygons = outline(cell)
        painted = paint(polygons, shape)
        assert painted is not None
        packed[fingerprint(painted)] = PackedSperm.of(cell)
        shapes += [
            {
                "label": polygon.part.name.capitalize(),
                "points": polygon.points.tolist(),
                "group_id": group_id,
                "shape_type": "polygon",
                "flags": {},
            }
            for polygon in polygons
        ]
    receipt = Receipt(image_digest=image_digest, corrected=corrected, sperm=packed)
    file = {
        "version": "5.0.1",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": None if picture is None else _embedded(picture),
        "imageHeight": shape[0],
        "imageWidth": shape[1],
        # LabelMe keeps keys that it does not know when it saves.
        "spermflow": receipt.model_dump(),
    }
    return json.dumps(file).encode()


def _embedded(picture: np.ndarray) -> str:
    jpeg = io.BytesIO()
    Image.fromarray(picture).save(jpeg, "JPEG", quality=95)
    return base64.b64encode(jpeg.getvalue()).decode()


def _part(label: str) -> Part:
    if label.strip().upper() not in Part.__members__:
        known = ", ".join(part.name.lower() for part in Part)
        raise ValueError(f"'{label}' is not a part. The parts are {known}")
    return Part[label.strip().upper()]


def _polygon(drawn: _Shape, shape: Shape) -> Polygon:
    if drawn.shape_type != "mask":
        return Polygon(_part(drawn.label), _corners(drawn))
    try:
        png = Image.open(io.BytesIO(base64.b64decode(drawn.mask or "")), formats=["PNG"])
        if png.height > 2 * shape[0] or png.width > 2 * shape[1]:
            raise ValueError
        bitmap = np.asarray(png if png.mode in ("L", "P") else png.convert("L")) > 0
        corner = np.floor(np.min(drawn.points, axis=0))
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"the mask of a '{drawn.label}' is damaged. Draw it again") from error
    return Polygon(_part(drawn.label), np.array([corner, corner + png.size - 1]), bitmap)


def _corners(drawn: _Shape) -> np.ndarray:
    points = np.array(drawn.points)
    match drawn.shape_type or "polygon", len(points):
        case "polygon", count if count >= 3:
            return points
        case "rectangle" | "oriented_rectangle" | "rotation" | "quadrilateral", 4:
            return points
        case "rectangle", 2:
            (left, top), (right, bottom) = points
            return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        case "circle", 2:
            turns = np.linspace(0, 2 * np.pi, 48, endpoint=False)
            radius = np.linalg.norm(points[1] - points[0])
            return points[0] + radius * np.column_stack([np.cos(turns), np.sin(turns)])
    raise ValueError(
        f"a '{drawn.label}' is a {drawn.shape_type} of {len(points)} points, which encloses "
        "nothing. Draw it as a polygon"
    )


def _join_loose(loose: list[Polygon], groups: list[list[Polygon]], shape: Shape) -> list[str]:
    """Add each cluster of ungrouped polygons to the one sperm that it touches, or say why not."""
    if not loose:
        return []
    masks = [_mask([polygon], shape) for polygon in loose]
    reach = np.ones((2 * _TOUCH_PX + 1,) * 2, np.uint8)
    count, clusters = cv2.connectedComponents(cv2.dilate(np.any(masks, axis=0).view("u1"), reach))
    touches = [set(np.unique(clusters[_mask(group, shape)])) for group in groups]
    warnings = []
    for cluster in range(1, count):
        members = [
            shape for shape, mask in zip(loose, masks, strict=True) if cluster in clusters[mask][:1]
        ]
        touched = [group for group, near in zip(groups, touches, strict=True) if cluster in near]
        # A second nucleus is another sperm that happens to lie across this one.
        if len(touched) == 1 and not (_has_nucleus(members) and _has_nucleus(touched[0])):
            touched[0] += members
            continue
        for polygon in members:
            x, y = polygon.points.mean(axis=0)
            warnings.append(
                f"the {polygon.part.name.lower()} at x={x:.0f}, y={y:.0f} has no group_id and "
                "belongs to no one sperm, so it was left out. Give it a group_id."
            )
    return warnings


def _has_nucleus(polygons: list[Polygon]) -> bool:
    return any(polygon.part == Part.NUCLEUS for polygon in polygons)


def _mask(polygons: list[Polygon], shape: Shape) -> np.ndarray:
    painted = paint(polygons, shape)
    return painted.in_field(shape) > 0 if painted else np.zeros(shape, bool)
