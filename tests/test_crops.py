"""Drawn boxes, crops at one scale and in one stain, and the five-morphology cells."""

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbc_nb.data.drawn_boxes import recover_boxes, uganda_boxes
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.errors import InputError
from rbc_nb.imaging.crops import CELL_WIDTH, CROP_SIZE, cut_out, lone_cells, normal_diameter, normalise
from rbc_nb.imaging.segment import segment_crop
from rbc_nb.study.five_morphologies import CONTROL, field_cells, real_morphologies, spread

few = settings(derandomize=True, deadline=None, max_examples=12)
GLASS, STAIN = (220, 215, 210), (190, 120, 140)


def draw_boxes(picture, boxes):
    marked = picture.copy()
    for x_min, y_min, x_max, y_max in boxes:
        cv2.rectangle(marked, (x_min - 2, y_min - 2), (x_max + 1, y_max + 1), (0, 0, 0), 2)
    return marked


def draw_cells(*ellipses, side=200, glass=GLASS, stain=STAIN, thickness=cv2.FILLED):
    """A field of ellipses, each given as x, y and its two half axes."""
    field = np.full((side, side, 3), glass, np.uint8)
    for x, y, *axes in ellipses:
        cv2.ellipse(field, (x, y), axes, 0, 0, 360, stain, thickness)
    return cv2.GaussianBlur(field, (0, 0), 0.7)


def overlap(a, b):
    return (a & b).sum() / (a | b).sum()


@pytest.fixture(scope="module")
def clean():
    return simulate_field(seed=0).image


@few
@given(x=st.integers(10, 100), y=st.integers(10, 100), shift=st.integers(25, 70), side=st.integers(200, 500))
def test_overlapping_boxes_are_recovered_at_any_size(clean, x, y, shift, side):
    boxes = np.array([x, y, x + 60, y + 50]) + [[0], [shift]]
    marked = cv2.resize(draw_boxes(clean, boxes), (side, side), interpolation=cv2.INTER_AREA)
    found = recover_boxes(marked, clean).to_numpy()
    assert found.shape == (2, 4) and np.abs(found - boxes).max() <= 2


def test_compression_draws_no_boxes(clean):
    copy = cv2.imdecode(cv2.imencode(".jpg", clean, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], cv2.IMREAD_COLOR)
    assert recover_boxes(copy, clean).empty


def test_a_box_may_run_into_the_dark_surround(clean):
    photo = clean * (np.arange(256) < 200)[:, None].astype(np.uint8)
    assert recover_boxes(draw_boxes(photo, [(140, 40, 220, 90)]), photo).to_numpy().tolist() == [[140, 40, 200, 90]]


def test_a_cropped_copy_is_refused(clean):
    with pytest.raises(InputError, match="proportions"):
        recover_boxes(clean[:200], clean)


def test_diameter_goes_by_area_and_ignores_platelets():
    cells = [(50 + 75 * i, 50 + 100 * j, 28, 14) for i in range(5) for j in range(2)]
    platelets = [(20 + 25 * i, 300 + 40 * j, 5, 5) for i in range(14) for j in range(2)]
    assert normal_diameter(lone_cells(draw_cells(*cells, *platelets, side=400))) == pytest.approx(40.5, abs=1.5)


def test_a_blank_field_has_no_scale_and_no_cells():
    marks = pd.DataFrame({"cell": [1], "label": "normal", "x": 50, "y": 50, "width": np.inf, "height": np.inf})
    assert np.isnan(normal_diameter(lone_cells(draw_cells())))
    assert field_cells(draw_cells(), marks, controls=2).empty


@few
@given(radius=st.integers(12, 50), dx=st.floats(-0.5, 0.5), dy=st.floats(-0.5, 0.5))
def test_crops_are_centred_and_share_a_scale(radius, dx, dy):
    crop, cover = cut_out(draw_cells((100, 100, radius, radius)), 100 + dx * radius, 100 + dy * radius, 2 * radius + 1)
    mask = segment_crop(crop)
    assert crop.shape == (CROP_SIZE, CROP_SIZE, 3) and overlap(mask, cover > 0.5) > 0.9
    assert np.argwhere(mask).mean(axis=0) == pytest.approx([39.5, 39.5], abs=1.5)
    assert 2 * np.sqrt(cover.sum() / np.pi) == pytest.approx(CELL_WIDTH, abs=2)


@pytest.mark.parametrize(
    ("cells", "point", "box"),
    [
        pytest.param([], (100, 100), (np.inf, np.inf), id="bare glass"),
        pytest.param([(8, 100, 18, 18)], (8, 100), (np.inf, np.inf), id="cut by the edge"),
        pytest.param([(100, 100, 5, 5)], (100, 100), (np.inf, np.inf), id="platelet"),
        pytest.param([(100, 100, 34, 34)], (100, 100), (np.inf, np.inf), id="clump"),
        pytest.param([(128, 100, 18, 18)], (100, 100), (np.inf, np.inf), id="beside the point"),
        pytest.param([(100, 100, 32, 9)], (100, 100), (30, 70), id="outside the box"),
    ],
)
def test_marks_without_a_single_cell_are_left_out(cells, point, box):
    assert cut_out(draw_cells(*cells), *point, 36, box=box) is None


def test_a_hollow_cell_is_whole_and_its_neighbour_is_blanked():
    field = draw_cells((100, 100, 30, 8), (100, 130, 16, 16), thickness=2)
    mask = segment_crop(normalise(*cut_out(field, 100, 100, 36, box=(80, 50))))
    assert overlap(mask, segment_crop(draw_cells((40, 40, 31, 9), side=80))) > 0.8


@pytest.mark.parametrize(("x", "diameter"), [(500, 36), (100, np.nan), (100, 0)])
def test_impossible_marks_are_refused(x, diameter):
    with pytest.raises(InputError):
        cut_out(draw_cells(), x, 100, diameter)


@few
@given(glass=st.tuples(*[st.integers(120, 250)] * 3), passed=st.tuples(*[st.floats(0.5, 0.9)] * 3))
def test_normalising_removes_lamp_and_stain(glass, passed):
    cell = (40, 40, 24, 12)
    other = draw_cells(cell, side=80, glass=glass, stain=np.multiply(glass, passed).tolist())
    assert np.abs(normalise(other).astype(int) - normalise(draw_cells(cell, side=80))).mean() < 0.5


@pytest.mark.parametrize("diameter", [36, 50])
def test_normalising_keeps_the_cell(diameter):
    morphologies = ["normal", "sickle", "elliptocyte", "teardrop", "acanthocyte"] * 6
    crops, masks = simulate_cells(morphologies, diameter=diameter)
    kept = [overlap(segment_crop(normalise(crop)), mask) for crop, mask in zip(crops, masks, strict=True)]
    assert np.quantile(kept, 0.2) > 0.8


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("shape", [(80, 80, 3), (9, 30, 3), (1, 1, 3)])
def test_a_blank_crop_becomes_bare_glass(level, shape):
    redrawn = normalise(np.full(shape, level, np.uint8))
    assert redrawn.shape == shape and (redrawn == normalise(draw_cells())[0, 0]).all()


def test_controls_lie_outside_the_boxes():
    field = draw_cells(*[(50 + 75 * i, 200, 18, 18) for i in range(5)], side=400)
    marks = pd.DataFrame({"cell": [1], "label": "sickle", "x": 50, "y": 200, "width": 60, "height": 60})
    cells = field_cells(field, marks, controls=9)
    assert sorted(cells.x[cells.label == CONTROL].round()) == [125, 200, 275, 350]
    assert cells.cell.is_unique


def test_spread_caps_each_label_and_reaches_every_group():
    cells = pd.DataFrame({"label": ["a"] * 30 + ["b"] * 2, "group": [0] * 27 + [1, 2, 3, 0, 0]})
    drawn = spread(cells, 4)
    assert drawn.group.tolist() == [0, 1, 2, 3, 0, 0]
    assert drawn.equals(spread(cells, 4))


@pytest.mark.real
def test_real_morphologies(monkeypatch):
    boxes = uganda_boxes()
    assert 587 <= len(boxes) <= 620 and boxes.image.str.contains("Unlabelled").all()
    monkeypatch.setattr("rbc_nb.study.five_morphologies.uganda_boxes", lambda: boxes.head(40))
    table = real_morphologies(per_class=10, controls=5).table
    assert set(table.label) == {"normal", "sickle", "elliptocyte", "teardrop", "spiculated", CONTROL}
    assert not table.duplicated(["source", "image", "cell"]).any()
