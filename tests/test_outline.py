"""The segmenter, with the weights that ship, on simulated fields."""

import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from rbc_nb.analysis.outline import outline
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.data.tiles import BOX
from rbc_nb.errors import InputError
from rbc_nb.imaging.detection import boxes_of, match_boxes
from rbc_nb.inference import tracing
from rbc_nb.inference.tracing import SEGMENTERS
from rbc_nb.models.store import MODEL_FORMAT, load_model

PLAIN = Look()


def f1(truth, outlines):
    rows = match_boxes(truth, outlines.cells, outlines.labels.shape).query("not on_edge")
    matched = (rows.label == rows.predicted).sum()
    return 2 * matched / (matched + len(rows))


@pytest.fixture(scope="module")
def field():
    return simulate_field(seed=5, shape=(420, 520), diameter=26, white_cells=0.02, look=Look(scale_bar=True))


@pytest.fixture(scope="module")
def found(field):
    return outline(field.image)


@pytest.mark.parametrize("segmenter", SEGMENTERS)
@settings(derandomize=True, deadline=None, max_examples=6)
@given(seed=st.integers(0, 999), height=st.integers(90, 200), width=st.integers(90, 200))
def test_the_table_describes_the_mask(segmenter, seed, height, width):
    result = outline(simulate_field(seed=seed, shape=(height, width)).image, segmenter=segmenter)
    labels, cells = result.labels, result.cells
    assert labels.shape == (height, width) and labels.dtype == np.int32
    assert cells.cell.tolist() == list(range(1, labels.max() + 1))
    assert (labels[cells.y, cells.x] == cells.cell).all()
    assert (boxes_of(labels)[BOX].to_numpy() == cells[BOX].to_numpy()).all()
    on_edge = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    assert (cells.status[cells.cell.isin(on_edge)] == "border").all()


@pytest.mark.parametrize("diameter", [12, 17, 35, 70, 140, 250])
def test_the_scale_is_found(diameter):
    field = simulate_field(seed=diameter, shape=(6 * diameter, 7 * diameter), diameter=diameter, look=PLAIN)
    result = outline(field.image)
    assert result.diameter == pytest.approx(diameter, rel=0.12)
    assert f1(field.cells, result) > 0.88


def test_a_few_cells_far_from_the_middle_are_found():
    patch = simulate_field(seed=1, shape=(150, 150), diameter=30, look=PLAIN)
    image = np.full((1200, 1600, 3), np.percentile(patch.image, 80, axis=(0, 1)), np.uint8)
    image[:150, :150] = patch.image
    assert len(outline(image).cells) == pytest.approx(len(patch.cells), abs=3)


@pytest.mark.parametrize("mode", ["L", "P", "CMYK"])
def test_colour_does_not_matter(field, found, mode):
    picture = Image.fromarray(field.image)
    copy = picture.quantize() if mode == "P" else picture.convert(mode)
    assert len(outline(np.asarray(copy.convert("RGB"))).cells) == pytest.approx(len(found.cells), rel=0.03)


def test_resolution_does_not_matter(field, found):
    large = outline(cv2.resize(field.image, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC))
    assert large.diameter == pytest.approx(4 * found.diameter, rel=0.03)
    for count in (len, lambda cells: (cells.status == "counted").sum()):
        assert count(large.cells) == pytest.approx(count(found.cells), rel=0.03)


def test_tiles_neither_lose_nor_double_cells(field, found, monkeypatch):
    monkeypatch.setattr(tracing, "_TILE", 150)
    tiled = outline(field.image)
    assert f1(found.cells, tiled) > 0.98
    assert (tiled.cells.status == "border").sum() == pytest.approx((found.cells.status == "border").sum(), abs=2)


def test_white_cells_and_platelets_get_no_row(field, found):
    assert (field.others > 0).sum() > 1000
    assert (found.labels[(field.others > 0) & (field.mask == 0)] > 0).mean() < 0.08


@pytest.mark.parametrize(("morphology", "least"), [("sickle", 0.9), ("schistocyte", 0.9)])
def test_long_and_small_cells_are_kept(morphology, least):
    field = simulate_field(seed=3, shape=(320, 320), diameter=30, mix={"normal": 1, morphology: 1}, look=PLAIN)
    rows = match_boxes(field.cells, outline(field.image).cells, field.image.shape)[: len(field.cells)]
    odd = (field.cells.morphology == morphology) & (field.cells.status == "counted")
    assert (rows.predicted[odd] == "cell").mean() >= least


def test_outlines_are_finer_than_the_network():
    field = simulate_field(seed=2, shape=(600, 600), diameter=100, mix={"normal": 1}, overlaps=0, look=PLAIN)
    seen, true = outline(field.image).labels > 0, field.mask > 0
    assert (seen & true).sum() / (seen | true).sum() > 0.97


def test_clumps_are_parted_and_marked():
    tables = []
    for seed in range(6, 11):
        field = simulate_field(seed=seed, shape=(320, 320), diameter=28, crowding=0.8, overlaps=0.3, look=PLAIN)
        result = outline(field.image)
        assert f1(field.cells, result) > 0.92
        status = result.cells.set_index("cell").status.reindex(result.labels[field.cells.y, field.cells.x])
        tables.append(field.cells.assign(given=status.to_numpy()).query("status != 'border'"))
    cells = pd.concat(tables)
    assert (cells.given[cells.shared > 0.35] == "overlap").mean() > 0.8
    assert (cells.given[cells.shared < 0.05] == "counted").mean() > 0.9


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_cells_on_the_eyepiece_rim_are_border(segmenter):
    field = simulate_field(seed=7, shape=(360, 360), diameter=26, look=Look(eyepiece=0.93))
    result = outline(field.image, segmenter=segmenter)
    status = result.cells.set_index("cell").status.reindex(result.labels[field.cells.y, field.cells.x]).to_numpy()
    cut = field.cells.status == "border"
    assert cut.sum() > 8 and (status[cut] == "counted").mean() < 0.2
    assert field.lit[result.cells.y, result.cells.x].all()


def printed_page():
    page = Image.new("RGB", (600, 400), "white")
    ImageDraw.Draw(page).multiline_text(
        (10, 10), "Blood film 0086, good colour, 100x oil\n" * 14, "black", font_size=22
    )
    return np.asarray(page)


NO_SMEARS = {
    "white": np.full((300, 400, 3), 255, np.uint8),
    "black": np.zeros((300, 400, 3), np.uint8),
    "one pixel": np.zeros((1, 1, 3), np.uint8),
    "one row": np.full((1, 900, 3), 200, np.uint8),
    "noise": np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8),
    "dirty glass": simulate_field(seed=0, crowding=0, white_cells=0, look=PLAIN).image,
    "print": printed_page(),
}


@pytest.mark.parametrize("name", NO_SMEARS)
def test_no_smear_no_cells(name):
    result = outline(NO_SMEARS[name])
    assert result.cells.empty and not result.labels.any() and result.diameter == 0


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.onnx", "cut short", "damaged"),
        ("card.json", "[1, 2", "damaged"),
        ("card.json", "[]", "damaged"),
        ("card.json", json.dumps({"format": MODEL_FORMAT + 1}), "Upgrade"),
    ],
)
def test_a_spoilt_model_is_refused(tmp_path, file, content, message):
    folder = shutil.copytree(SHIPPED / "unet", tmp_path / "model")
    assert load_model(folder).checksum == load_model("unet").checksum
    (folder / file).write_text(content)
    with pytest.raises(InputError, match=message):
        load_model(folder)


def test_a_missing_model_names_the_shipped_ones(tmp_path):
    with pytest.raises(InputError, match="unet"):
        load_model(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_one_cell_that_fills_the_picture_is_found(seed):
    [image], [mask] = simulate_cells(["normal"], seed=seed, size=120, diameter=90, neighbours=0, look=Look())
    labels = outline(image).labels
    assert labels.max() == 1 and ((labels > 0) & mask).sum() > 0.9 * ((labels > 0) | mask).sum()


def test_a_blue_body_with_the_look_of_a_red_cell_gets_no_row(field, found):
    cell = found.cells.query("status == 'counted'").iloc[10]
    image = field.image.copy()
    image[found.labels == cell.cell] = image[found.labels == cell.cell].dot(np.diag([0.55, 1.25, 1.3])).clip(0, 255)
    assert outline(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)).labels[cell.y, cell.x]
    assert not outline(image).labels[cell.y, cell.x]
