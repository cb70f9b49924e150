"""One head and its trace, drawn as a mask at the field's resolution."""

import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.engines.parts.heads.draw import draw_head
from sperm_core.engines.parts.maps import FLAGELLUM_PARTS, LEVELS, PartMaps
from sperm_core.geometry.canvas import Canvas
from sperm_core.geometry.tubes import Tube, midpiece_pixels
from sperm_core.untangle.con2dis.restore import GAMMA_UM, restore
from sperm_core.untangle.heads import Head

_HEAD_MARGIN_UM = 0.3


def assemble(
    maps: PartMaps,
    head: Head,
    head_numbers: np.ndarray,
    number: int,
    tube: Tube | None,
    restored: bool = False,
) -> Sperm | None:
    """Draw one sperm's mask, or give None if its head falls between the pixels of the field.

    The flagellum is the tube itself or, if `restored`, what CON2DIS restores around its axis.
    """
    rows, columns = head.box
    corners = np.array([columns.start + 1j * rows.start, columns.stop + 1j * rows.stop])
    corners *= maps.um_per_px
    head_canvas = Canvas.around(maps, corners, _HEAD_MARGIN_UM)
    head_parts = draw_head(head_canvas, head_numbers, number)
    if not head_parts.any():
        return None
    if tube is None:
        return Sperm.cropped(head_parts, head_canvas.top, head_canvas.left)

    margin_um = _HEAD_MARGIN_UM + tube.radius_um.max()
    canvas = Canvas.around(maps, np.concatenate([corners, tube.points]), margin_um)
    parts = (_restored if restored else _drawn)(canvas, tube)
    if tube.n_midpiece:
        midpiece = midpiece_pixels(canvas, tube, GAMMA_UM if restored else 0)
        parts.put(midpiece[parts.take(midpiece) > 0], Part.MIDPIECE)
    np.copyto(parts[head_canvas.within(canvas)], head_parts, where=head_parts > 0)
    return Sperm.cropped(parts, canvas.top, canvas.left)


def draw_tail(maps: PartMaps, tube: Tube) -> Sperm:
    """Draw a tube alone, all as tail."""
    canvas = Canvas.around(maps, tube.points, tube.radius_um.max())
    return Sperm(canvas.top, canvas.left, _drawn(canvas, tube))


def _drawn(canvas: Canvas, tube: Tube) -> np.ndarray:
    parts = np.zeros(canvas.shape, np.uint8)
    parts.ravel()[canvas.discs(tube.points, tube.radius_um)] = Part.TAIL
    return parts


def _restored(canvas: Canvas, tube: Tube) -> np.ndarray:
    percent = canvas.maps.channels[FLAGELLUM_PARTS, *canvas.map_box()].sum(axis=0)
    stained = canvas.upsample(percent) > LEVELS / 2
    mask = restore(canvas.local(tube.points), stained, canvas.maps.field_um_per_px)
    return mask * np.uint8(Part.TAIL)
