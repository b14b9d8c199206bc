"""Preprocessing, morphology, segmentation and the scoring of detections."""

import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from skimage import morphology

from rbc_nb.classes import MORPHOLOGIES
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.data.tiles import BOX, central_point
from rbc_nb.errors import InputError
from rbc_nb.imaging.detection import boxes_of, match_boxes
from rbc_nb.imaging.morphology import closing, dilation, erosion, opening
from rbc_nb.imaging.preprocess import gaussian_filter, mean_filter, median_filter, preprocess, to_grey
from rbc_nb.imaging.segment import otsu_threshold, segment_crop, segment_field, stages, watershed

quick = settings(derandomize=True, deadline=None, max_examples=25)
sides = st.tuples(st.integers(1, 24), st.integers(1, 24))
Y, X = np.mgrid[:80, :80]


def disc(x, y, radius):
    return np.hypot(X - x, Y - y) < radius


def photo(stain):
    """Render an amount of stain, 1 for a normal cell, as an RGB picture."""
    return (220 - gaussian_filter(stain.astype(np.float32))[..., None] * (50, 90, 70)).astype(np.uint8)


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def boxes(*rows):
    return pd.DataFrame(list(rows), columns=BOX)


def f1(field, labels):
    matches = match_boxes(field.cells, boxes_of(labels), labels.shape)
    hits = (matches.label == matches.predicted).sum()
    return 2 * hits / (hits + len(matches))


@pytest.mark.parametrize("smooth", [mean_filter, median_filter, gaussian_filter])
def test_filters_leave_an_even_grey_alone(smooth):
    assert (smooth(np.full((9, 7), 131, np.uint8)) == 131).all()


@pytest.mark.parametrize("step", [preprocess, segment_field, segment_crop])
@pytest.mark.parametrize("image", [np.zeros((8, 8, 3)), np.zeros((8, 8, 4), np.uint8), np.zeros((0, 8, 3), np.uint8)])
def test_other_arrays_than_pictures_are_refused(step, image):
    with pytest.raises(InputError, match="uint8 picture"):
        step(image)


@quick
@given(arrays(bool, sides), st.integers(1, 3))
def test_morphology_agrees_with_scikit_image(mask, radius):
    for ours in (dilation, erosion, closing, opening):
        theirs = getattr(morphology, ours.__name__)(mask, morphology.disk(radius), mode="ignore")
        assert (ours(mask, radius=radius) == theirs).all()


@pytest.mark.parametrize("seed", range(5))
def test_otsu_maximises_the_variance_between_classes(seed):
    values = np.random.default_rng(seed).integers(0, 256, 200, dtype=np.uint8)

    def between(threshold):
        dark = values <= threshold
        return dark.mean() * (~dark).mean() * (values[dark].mean() - values[~dark].mean()) ** 2

    assert between(otsu_threshold(values)) == pytest.approx(max(map(between, np.unique(values)[:-1])))


def test_watershed_cuts_touching_discs_at_their_neck():
    labels = watershed(disc(25, 40, 18) | disc(54, 40, 18))
    assert labels.max() == 2
    assert np.bincount(labels.ravel())[1:] == pytest.approx((labels > 0).sum() / 2, rel=0.03)


@pytest.mark.parametrize("degrees", range(0, 180, 25))
def test_watershed_keeps_a_long_cell_whole(degrees):
    cell = cv2.ellipse(np.zeros((80, 80), np.uint8), (40, 40), (35, 8), degrees, 0, 360, 1, -1) > 0
    assert (watershed(cell, slender=28) == cell).all()


@pytest.mark.parametrize(
    ("diameter", "look"),
    [(16, Look()), (30, Look()), (70, Look()), (23, Look(uneven_light=0.15)), (23, Look(eyepiece=0.95))],
)
def test_a_field_is_segmented_at_any_scale_and_in_any_light(diameter, look):
    field = simulate_field(seed=4, shape=(9 * diameter, 11 * diameter), diameter=diameter, look=look)
    labels = segment_field(field.image)
    assert (labels.dtype, labels.shape) == (np.int32, field.mask.shape)
    assert np.unique(labels).tolist() == list(range(labels.max() + 1))
    assert f1(field, labels) > 0.8


def test_edges_close_a_rim_that_the_threshold_misses():
    rim = (disc(40, 40, 20) & ~disc(40, 40, 14)) * np.interp(X, (25, 55), (1, 0.3))
    steps = stages(photo(np.hstack([rim, disc(40, 40, 20)])), diameter=40)
    assert not ndimage.binary_fill_holes(steps["otsu"])[40, 40]
    assert iou(steps["regions"][:, :80] > 0, disc(40, 40, 20)) > 0.85


@pytest.mark.parametrize(("level", "noise", "slope"), [(0, 0, 0), (255, 0, 0), (200, 5, 0), (200, 2, 0.3)])
def test_a_blank_field_has_no_cells(level, noise, slope):
    image = np.random.default_rng(0).normal(level, noise, (150, 200, 3)) - slope * np.arange(200)[:, None]
    assert not segment_field(image.astype(np.uint8)).any()


def test_a_wrong_diameter_is_refused():
    with pytest.raises(InputError, match="diameter"):
        segment_field(photo(disc(40, 40, 20)), diameter=-1)


def test_a_grey_field_is_segmented_too():
    field = simulate_field(seed=4, look=Look())
    assert f1(field, segment_field(to_grey(field.image))) > 0.8


@quick
@given(arrays(np.uint8, sides.map(lambda shape: (*shape, 3))))
def test_any_picture_gets_a_mask_of_its_own_size(image):
    assert segment_field(image).shape == segment_crop(image).shape == image.shape[:2]


@pytest.mark.parametrize(
    ("cell", "hole"),
    [(disc(40, 40, 20), disc(40, 40, 12)), (disc(40, 25, 30) & ~disc(40, 5, 36), False)],
    ids=["pallor", "crescent"],
)
def test_a_crop_loses_its_neighbours_and_keeps_its_cell(cell, hole):
    neighbour, platelet = disc(66, 70, 20), disc(14, 62, 4)
    assert iou(segment_crop(photo((cell ^ hole) + 1.5 * ((neighbour | platelet) & ~cell))), cell) > 0.88


def test_crops_of_every_morphology_match_their_true_masks():
    crops, masks = simulate_cells([*MORPHOLOGIES] * 4, seed=1)
    assert np.mean([iou(segment_crop(crop), mask) for crop, mask in zip(crops, masks, strict=True)]) > 0.88


def test_each_box_is_matched_once():
    truth = boxes((10, 10, 20, 20), (40, 0, 50, 10))
    found = boxes((10, 10, 20, 20), (11, 10, 21, 20), (90, 30, 100, 40))
    assert match_boxes(truth, found, (60, 100)).to_numpy().tolist() == [
        ["cell", "cell", False],
        ["cell", "background", True],
        ["background", "cell", False],
        ["background", "cell", True],
    ]


def test_matching_makes_more_pairs_than_taking_the_best_first():
    truth, found = boxes((10, 5, 20, 9), (13, 5, 23, 9)), boxes((10, 5, 20, 9), (7, 5, 17, 9))
    assert match_boxes(truth, found, (50, 50)).predicted.tolist() == ["cell", "cell"]


def test_matching_copes_with_no_boxes():
    nothing, one = boxes_of(np.zeros((9, 9), int)), boxes((2, 2, 5, 5))
    assert match_boxes(nothing, nothing, (9, 9)).empty
    assert match_boxes(one, nothing, (9, 9)).predicted.tolist() == ["background"]
    assert match_boxes(nothing, one, (9, 9)).label.tolist() == ["background"]


def test_the_watershed_is_the_same_in_every_process_and_on_any_number_of_threads():
    script = """
import sys, zlib, cv2, numpy
from rbc_nb.data.simulate import simulate_field
from rbc_nb.imaging.segment import segment_field
cv2.setNumThreads(int(sys.argv[1]))
field, clutter = simulate_field(seed=1, shape=(301, 333)).image, []
for size in range(1, 3000, 500):
    clutter.append(numpy.zeros(size, numpy.uint8))  # moves the next arrays in memory
    print(zlib.crc32(segment_field(field)))
"""
    runs = [subprocess.check_output([sys.executable, "-c", script, threads]) for threads in "12"]
    assert len(set(b" ".join(runs).split())) == 1


@settings(derandomize=True, deadline=None)
@given(arrays(bool, (5, 5)).filter(np.any), st.integers(1, 6), st.integers(1, 6))
def test_a_central_point_lies_deep_in_any_mask(blocks, down, across):
    mask = blocks.repeat(down, 0).repeat(across, 1).view(np.uint8)
    x, y = central_point(mask)
    depth = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)
    assert depth[y + 1, x + 1] >= 0.6 * depth.max()
