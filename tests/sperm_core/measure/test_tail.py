import cv2
import numpy as np
import pytest
from pytest import approx

from benchmarks.tail_geometry.drawn_tails import KINDS, UM_PER_PX, DrawnTail, random_tail
from sperm_core.base.sperm import Part, Sperm
from sperm_core.synthetic import SpermGeometry

FIELD = (1400, 1400)


def drawn(*stretches, width_px=9.0, heading=0.4):
    """From (length in px, turn in degrees) pairs. A stretch of no length is a kink."""
    turns = np.concatenate(
        [np.full(n := max(1, round(4 * px)), np.radians(turn) / n) for px, turn in stretches]
    )
    steps = 0.25 * np.exp(1j * (heading + np.cumsum(turns)))
    points = 1500 + 1500j + np.append(0, np.cumsum(steps))
    return DrawnTail(points, width_px, abs(turns).mean() * 4)


def length_um(tail):
    return tail.length_px * UM_PER_PX


@pytest.mark.parametrize("kind", KINDS)
def test_mean_errors_on_drawn_tails(measure, kind):
    rng = np.random.default_rng(7)
    tails = [random_tail(kind, rng) for _ in range(12)]
    found = [(tail, measure(tail.rasterise())) for tail in tails]
    assert np.mean([abs(m.tail_length_um / length_um(t) - 1) for t, m in found]) < 0.01
    assert np.mean([abs(m.tail_width_um / UM_PER_PX / t.width_px - 1) for t, m in found]) < 0.03
    curvature = np.array([m.tail_mean_curvature_per_um for _, m in found])
    truth = np.array([tail.mean_curvature_per_px / UM_PER_PX for tail in tails])
    if kind == "straight":
        assert curvature.mean() < 0.005
    else:
        assert abs(curvature / truth - 1).mean() < 0.05


def test_centreline_lies_on_the_arc_with_its_width_and_signed_curvature(measure):
    geometry = SpermGeometry(30, 30, 0.3, tail_length_um=25, tail_curvature_per_um=(1 / 7.95,))
    found = measure(geometry.rasterise(FIELD, UM_PER_PX))
    curve, arc = geometry.flagellum()
    truth = curve[arc >= geometry.midpiece_length_um] @ [1, 1j] / UM_PER_PX
    points = np.array(found.centreline_x_px) + 1j * np.array(found.centreline_y_px)
    assert abs(points[0] - truth[0]) < 1
    assert np.median(abs(points[:, None] - truth).min(axis=1)) < 0.3
    assert abs(np.diff(points)) * UM_PER_PX == approx(0.5, rel=0.02)
    assert np.median(found.centreline_curvature_per_um) == approx(1 / 7.95, rel=0.02)
    assert found.centreline_width_um[3:-3] == approx(np.linspace(0.48, 0.32, 51)[3:-3], abs=0.06)
    # About half a micrometre at each end has no curvature of its own.
    assert found.tail_winding_deg == approx(np.degrees(24 / 7.95), rel=0.03)
    assert found.tail_width_variation < 0.06


@pytest.mark.parametrize("gaps", [((200, 215),), ((100, 130), (160, 175), (400, 490))])
def test_gaps_are_bridged_and_flagged(measure, gaps):
    tail = drawn((600, 170))
    found = measure(tail.rasterise(gaps))
    assert found.tail_length_um == approx(length_um(tail), rel=0.01)
    assert found.tail_width_um == approx(9 * UM_PER_PX, rel=0.03)
    assert found.tail_mean_curvature_per_um == approx(np.radians(170) / length_um(tail), rel=0.05)
    assert "tail_gap_bridged" in found.flags


def test_a_piece_beyond_the_longest_gap_makes_the_length_null(measure):
    found = measure(drawn((700, 40)).rasterise(((400, 620),)))
    assert found.tail_length_um is None
    assert found.tail_branch_length_um == 0
    assert "tail_partly_traced" in found.flags


@pytest.mark.parametrize(
    "stretches",
    [
        pytest.param([(200, 0), (170, 280), (200, 0)], id="loop"),
        pytest.param([(300, 0), (70, 200), (260, 0)], id="shallow crossing"),
        pytest.param([(150, 0), (150, 270), (130, 0), (150, -270), (150, 0)], id="two loops"),
        pytest.param([(250, 0), (0, 168), (200, 0)], id="merged hairpin"),
    ],
)
def test_a_tail_that_meets_itself_is_followed(measure, stretches):
    tail = drawn(*stretches)
    assert measure(tail.rasterise()).tail_length_um == approx(length_um(tail), rel=0.025)


def with_head(parts, tail):
    """A head, painted over the tail, whose rear pole is where the tail starts."""
    backwards = (tail.points[1] - tail.points[0]) * 4
    centre = tail.points[0] - 43 * backwards
    ellipse = ((centre.real, centre.imag), (86, 52), np.degrees(np.angle(backwards)))
    return Sperm.cropped(cv2.ellipse(parts, ellipse, int(Part.NUCLEUS), -1))


def test_a_tail_that_passes_under_its_own_head(measure):
    radius_px = 110
    tail = drawn((radius_px - 43, 0), (1.5 * np.pi * radius_px, 270), (260, 0))
    found = measure(with_head(tail.rasterise().in_field((3000, 3000)), tail))
    assert found.tail_length_um == approx(length_um(tail), rel=0.01)


def test_a_fork_is_reported_and_not_added_to_the_length(measure):
    trunk, branch = drawn((600, 10)), drawn((200, 3.3), (0, 40), (300, 0))
    parts = trunk.rasterise().in_field((3000, 3000)) | branch.rasterise().in_field((3000, 3000))
    found = measure(with_head(parts, trunk))
    assert found.tail_length_um is None
    assert found.tail_visible_length_um == approx(length_um(trunk), rel=0.02)
    assert found.tail_branch_length_um == approx(300 * UM_PER_PX, rel=0.15)


def test_a_tail_that_leaves_the_field_has_only_a_visible_length(measure):
    found = measure(SpermGeometry(10, 20, 0.0).rasterise((800, 600), UM_PER_PX), (800, 600))
    assert found.tail_length_um is None
    assert found.tail_visible_length_um == approx(599.5 * UM_PER_PX - 10 - 2.3 - 4, rel=0.01)
    assert found.flags == ("tail_leaves_field",)


def test_the_stretch_outside_the_field_is_not_visible_length(measure):
    geometry = SpermGeometry(14, 10, 0.0, tail_length_um=30, tail_curvature_per_um=(1 / 8,))
    shape = (800, 470)
    found = measure(geometry.rasterise(shape, UM_PER_PX), shape)
    points, arc = geometry.flagellum()
    inside = (points[:, 0] < 469.5 * UM_PER_PX) & (arc > 4)
    assert found.tail_length_um is None
    assert found.tail_visible_length_um == approx(inside.sum() * arc[1], rel=0.04)
    assert found.tail_mean_curvature_per_um == approx(1 / 8, rel=0.1)


def test_max_angle_is_the_turn_between_chords(measure):
    radius_um = 2.0
    arc = drawn((100, 0), (np.pi * radius_um / UM_PER_PX, 180), (100, 0))
    assert measure(arc.rasterise()).tail_max_angle_deg == approx(np.degrees(1 / radius_um), abs=2)
    assert measure(drawn((500, 0)).rasterise()).tail_max_angle_deg < 4
    # Smoothing rounds a corner off, so a kink reads lower than it is.
    assert 70 < measure(drawn((250, 0), (0, 95), (250, 0)).rasterise()).tail_max_angle_deg < 95
