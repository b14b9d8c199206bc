"""The simulator's truth must be exact, because every other test and every network leans on it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import regionprops

from rbc_nb.classes import MORPHOLOGIES, SHAPE_OF
from rbc_nb.data.microscope import Look
from rbc_nb.data.morphology import draw_cell, random_cell
from rbc_nb.data.simulate import PLATELET, WHITE_CELL, simulate_cells, simulate_field
from rbc_nb.errors import InputError

IDEAL = Look(background=(1, 1, 1), mottle=0, glare=0, uneven_light=0, blur=0, noise=0)
RED_CELLS_ONLY = {"white_cells": 0, "platelets": 0, "debris": 0}


def median_of(morphology, measure):
    images, masks = simulate_cells([morphology] * 25, neighbours=0, look=IDEAL)
    density = -np.log(images[..., 1] / 255)
    return np.median([measure(regionprops(m.astype(int), d)[0]) for m, d in zip(masks, density, strict=True)])


def test_a_seed_decides_every_byte():
    first, again, other = (simulate_field(seed=seed, shape=(96, 128)) for seed in (1, 1, 2))
    assert np.array_equal(first.image, again.image)
    pd.testing.assert_frame_equal(first.cells, again.cells)
    assert not np.array_equal(first.image, other.image)


def test_a_crop_does_not_depend_on_the_others():
    assert np.array_equal(
        simulate_cells(["normal", "sickle"])[0][1], simulate_cells(["target", "sickle", "other"])[0][1]
    )


def test_a_look_changes_the_photo_and_not_the_cells():
    plain, hollow = (simulate_field(look=look) for look in (Look(), Look(hollow=0.8, rim=2)))
    assert np.array_equal(plain.mask, hollow.mask)
    assert not np.array_equal(plain.image, hollow.image)


@pytest.mark.parametrize("morphology", MORPHOLOGIES)
def test_a_crop_holds_its_whole_cell_in_one_piece(morphology):
    images, masks = simulate_cells([morphology] * 30)
    assert images.shape == (30, 80, 80, 3) and images.dtype == np.uint8
    assert not masks[:, [0, -1]].any() and not masks[:, :, [0, -1]].any()
    assert all(ndimage.label(mask, np.ones((3, 3)))[1] == 1 for mask in masks)


def test_shapes_have_the_proportions_of_their_names():
    def aspect(cell):
        return cell.axis_major_length / cell.axis_minor_length

    assert median_of("normal", aspect) < 1.2 < median_of("ovalocyte", aspect) < 2 < median_of("elliptocyte", aspect)
    assert median_of("sickle", aspect) > 2.5
    assert median_of("acanthocyte", lambda cell: cell.solidity) < median_of("echinocyte", lambda cell: cell.solidity)
    assert median_of("schistocyte", lambda cell: cell.area) < median_of("normal", lambda cell: cell.area) / 2


def test_only_some_cells_are_pale_in_the_middle():
    def middle(cell):
        return cell.image_intensity[tuple(np.rint(cell.centroid_local).astype(int))] / cell.intensity_max

    assert max(median_of(name, middle) for name in ("normal", "stomatocyte")) < 0.6
    assert min(median_of(name, middle) for name in ("spherocyte", "acanthocyte", "target")) > 0.7


def test_size_and_colour_labels_show_in_the_pixels():
    rng = np.random.default_rng(0)
    cells = [random_cell("normal", rng, odd_size=0.6, hypochromia=0.5) for _ in range(90)]
    patches = [draw_cell(cell, 0, 40) for cell in cells]
    area = pd.Series([patch.mask.sum() for patch in patches]).groupby([cell.size for cell in cells])
    assert area.max()["microcyte"] < area.min()["normal"] < area.max()["normal"] < area.min()["macrocyte"]
    colour = pd.Series([p.thickness[p.mask].mean() for p in patches]).groupby([c.hypochromic for c in cells]).mean()
    assert colour[True] < 0.75 * colour[False]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(60, 130), st.integers(60, 130)),
    diameter=st.floats(8, 60),
    crowding=st.floats(0, 1),
    overlaps=st.floats(0, 0.5),
    rouleaux=st.floats(0, 0.5),
)
def test_table_and_masks_agree(**options):
    field = simulate_field(**options)
    regions = regionprops(field.mask)
    assert [region.label for region in regions] == list(field.cells.cell) == list(range(1, len(regions) + 1))
    rim = ~ndimage.binary_erosion(field.lit, np.ones((3, 3)))
    for region, row in zip(regions, field.cells.itertuples(), strict=True):
        whole = field.whole_mask(row.cell)
        assert field.mask[row.y, row.x] == row.cell
        assert region.bbox == (row.y_min, row.x_min, row.y_max, row.x_max)
        assert whole[field.mask == row.cell].all() and field.mask[whole].all()
        assert row.status == "border" or not (whole & rim).any()
        assert row.status != "counted" or region.area >= 0.75 * whole.sum()
        assert row.shape == SHAPE_OF[row.morphology]


def test_the_mask_is_where_the_photo_is_dark():
    field = simulate_field(mix={"spherocyte": 1, "acanthocyte": 1}, look=IDEAL, **RED_CELLS_ONLY)
    dark, cells = field.image[..., 1] < 200, field.mask > 0
    assert (dark & cells).sum() / (dark | cells).sum() > 0.95


def test_the_mix_is_followed():
    cells = simulate_field(shape=(400, 400), diameter=12, mix={"normal": 3, "sickle": 1}).cells
    assert set(cells.morphology) == {"normal", "sickle"}
    assert len(cells) > 255
    assert (cells.morphology == "sickle").mean() == pytest.approx(0.25, abs=0.05)


def test_overlaps_and_rouleaux_make_cells_overlap():
    def overlapping(**options):
        return (simulate_field(**options).cells.status == "overlap").mean()

    assert overlapping(overlaps=0) == 0
    assert min(overlapping(overlaps=0.5), overlapping(rouleaux=0.5)) > 0.2


def test_white_cells_and_platelets_are_not_red_cells():
    field = simulate_field(crowding=0, white_cells=0.1, platelets=0.3)
    assert set(np.unique(field.others)) == {0, WHITE_CELL, PLATELET}
    assert field.cells.empty and not field.mask.any()
    assert field.cells.dtypes.equals(simulate_field().cells.dtypes)


def test_nothing_is_labelled_outside_the_eyepiece():
    field = simulate_field(look=Look(eyepiece=0.9))
    assert field.image[:20, :20].max() < 50
    assert not field.mask[~field.lit].any() and not field.others[~field.lit].any()
    assert (field.cells.status == "border").any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate_cells(["normal", "burr"]), "burr"),
        (lambda: simulate_cells("sickle"), "list"),
        (lambda: simulate_cells(["normal"], size=10), "diameter"),
        (lambda: simulate_field(mix={"burr": 1}), "burr"),
        (lambda: simulate_field(mix={}), "weights"),
        (lambda: simulate_field(mix={"normal": 2, "sickle": -1}), "weights"),
        (lambda: simulate_field(crowding=-1), "crowding"),
        (lambda: simulate_field().whole_mask(0), "no cell 0"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, message):
    with pytest.raises(InputError, match=message):
        call()
