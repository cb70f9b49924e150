"""What is measured on one sperm. docs/research/measuring.md gives the methods."""

from dataclasses import dataclass

from sperm_core.base.columns import column

_NO_HEAD = "the head is missing, degenerate or cut by the border"
_NO_PARTS = f"{_NO_HEAD}, or its parts cannot be told apart"
_NO_MIDPIECE = "the midpiece is missing, degenerate or cut by the border"
_NO_AXES = "the head or midpiece was not measured, or the head is too round to have a long axis"
_NO_TAIL = "the tail is missing, degenerate or nothing but a clump"
_NO_BEND = f"{_NO_TAIL}, or too little of it is seen"


@dataclass(frozen=True, kw_only=True)
class Measurements:
    head_x_px: float | None = column(
        "Centroid of the visible head; 0 is the centre of the leftmost pixel of its field or scan.",
        "there is no head",
    )
    head_y_px: float | None = column(
        "Centroid of the visible head; 0 is the centre of the top pixel.", "there is no head"
    )
    head_count: int | None = column(
        "Heads in the mask, apart or parted by a notch. Other head columns describe the largest.",
        _NO_HEAD,
    )
    head_length_um: float | None = column(
        "L: long axis of the ellipse of equal second moments, less `measure.head_margin_um`.",
        _NO_HEAD,
    )
    head_width_um: float | None = column(
        "W: short axis of that ellipse, less the same margin.", _NO_HEAD
    )
    head_ellipticity: float | None = column("L / W.", _NO_HEAD)
    head_axis_deg: float | None = column(
        "Direction of the long axis, from -90 to 90: 0 is along x, and clockwise is positive.",
        _NO_HEAD,
    )
    head_area_um2: float | None = column("A: area inside the head's outline.", _NO_HEAD)
    head_perimeter_um: float | None = column(
        "P: length of the outline, smoothed over 0.1 µm.", _NO_HEAD
    )
    head_elongation: float | None = column("(L - W) / (L + W).", _NO_HEAD)
    head_roughness: float | None = column("4πA / P²; 1 for a circle.", _NO_HEAD)
    head_regularity: float | None = column("πLW / 4A; 1 for an ellipse.", _NO_HEAD)
    head_taper: float | None = column(
        "(front - rear) / wider of the widths L/4 from the centre; 0 for an ellipse.", _NO_HEAD
    )
    head_asymmetry: float | None = column(
        "Share of the head that its mirror image in the long axis does not cover.", _NO_HEAD
    )
    head_width_profile: tuple[float, ...] | None = column(
        "Width / W at 8, 20, 35, 65, 80 and 92% of L, from front to rear.", _NO_HEAD
    )
    head_shape: str | None = column(
        "`normal`, `tapered`, `pyriform`, `round` or `amorphous`.", _NO_HEAD
    )
    acrosome_area_um2: float | None = column(
        "Area of the acrosome, with the vacuoles in it.", _NO_PARTS
    )
    acrosome_fraction: float | None = column("Acrosome area / A.", _NO_PARTS)
    nucleus_area_um2: float | None = column(
        "Area of the head behind the acrosome, with the vacuoles in it.", _NO_PARTS
    )
    vacuole_count: int | None = column("Separate vacuoles in the head.", _NO_PARTS)
    vacuole_area_um2: float | None = column("Their total area; 0 if there are none.", _NO_PARTS)
    vacuole_largest_area_um2: float | None = column("That of the largest; 0 if none.", _NO_PARTS)
    nucleus_vacuole_count: int | None = column(
        "Vacuoles whose rim is more nucleus than acrosome.", _NO_PARTS
    )
    head_midpiece_angle_deg: float | None = column(
        "Angle between the head's long axis and the line joining the midpiece's ends; 0 in line.",
        _NO_AXES,
    )
    midpiece_offset_um: float | None = column(
        "Distance from the head's long axis to where the midpiece starts.", _NO_AXES
    )
    midpiece_length_um: float | None = column(
        "Length of the rectangle fitted to the midpiece, straightened along its centreline.",
        f"{_NO_MIDPIECE}, or its end is not seen",
    )
    midpiece_width_um: float | None = column(
        "Width of that rectangle, whose area is the midpiece's.", _NO_MIDPIECE
    )
    midpiece_max_angle_deg: float | None = column(
        "Largest turn between two successive 1 µm chords that meet in the midpiece.",
        f"{_NO_MIDPIECE}, or is too short",
    )
    cytoplasm_area_um2: float | None = column(
        "Area of residual cytoplasm, with the stretch of midpiece that it wraps; 0 if none.",
        "the head was not measured, or no neck is in view",
    )
    tail_length_um: float | None = column(
        "Length of the centreline from midpiece to tip, bridged gaps included.",
        "the tail is missing, degenerate, clumped or partly traced, reaches the border, or its "
        "tip is not seen",
    )
    tail_visible_length_um: float | None = column(
        "Length of the centreline that was traced inside the field.", _NO_TAIL
    )
    tail_branch_length_um: float | None = column(
        "Length of the side branches that the centreline does not follow; 0 if none.", _NO_TAIL
    )
    tail_width_um: float | None = column(
        "Mean width along the normal, away from ends, gaps and crossings.", _NO_TAIL
    )
    tail_width_variation: float | None = column(
        "Standard deviation of the width about an even taper, over the mean width.", _NO_TAIL
    )
    tail_max_angle_deg: float | None = column(
        "Largest turn between two successive 1 µm chords that meet in the tail. The last 4.5 µm of "
        "a tail of over 20 µm are its limp end piece, and are left out.",
        _NO_BEND,
    )
    tail_mean_curvature_per_um: float | None = column(
        "Mean of the absolute curvature along the visible tail; 1/r for an arc.", _NO_BEND
    )
    tail_winding_deg: float | None = column(
        "Largest net turn between any two places on the tail; 360 for a full circle.", _NO_BEND
    )
    tail_break_um: float | None = column(
        "Longest stretch of bare glass between two well-stained stretches of the tail; 0 if none.",
        f"{_NO_TAIL}, is too short or faint for a break to show, or is flagged `uncertain_tail`",
    )
    tail_loop_um: float | None = column(
        "Length of the loop that the tip closes, on the tail itself or on the head, or of a ring "
        "at the neck.",
        "there is no such loop, or it is the eye of a hairpin",
    )
    tail_fold_gap_um: float | None = column(
        "Least distance between two straight 3 µm stretches that run in opposite directions.",
        f"{_NO_TAIL}, or never runs back within 5 µm of itself",
    )
    centreline_x_px: tuple[float, ...] | None = column(
        "The tail's centreline from midpiece to tip, at even steps of about 0.5 µm.", _NO_TAIL
    )
    centreline_y_px: tuple[float, ...] | None = column("The same points' y.", _NO_TAIL)
    centreline_width_um: tuple[float, ...] | None = column(
        "Width at each point, interpolated at ends, gaps and crossings.", _NO_TAIL
    )
    centreline_curvature_per_um: tuple[float, ...] | None = column(
        "Curvature at each point; positive where the tail turns clockwise on screen.", _NO_TAIL
    )
    flags: tuple[str, ...] = column("Why measurements are null, and doubts about the mask.")


CENTRELINE_COLUMNS = [name for name in Measurements.__annotations__ if "centreline" in name]
"""They are most of a row's size, and no grade or summary reads them."""
