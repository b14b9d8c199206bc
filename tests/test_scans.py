"""Pictures that are worked on in tiles, made small by lowering the size at which that starts."""

import io
import json

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from rbc_nb.analysis import outline
from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.pipeline import RunSettings, examine, examine_field
from rbc_nb.data import images, tiles
from rbc_nb.data.images import Scan, open_image, read_image
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_field
from rbc_nb.data.tiles import BOX
from rbc_nb.errors import InputError
from rbc_nb.imaging.detection import boxes_of, match_boxes
from rbc_nb.imaging.features import FEATURES, measure
from rbc_nb.imaging.regions import regions_of
from rbc_nb.inference import tracing
from rbc_nb.results import drawing, masks
from rbc_nb.results.schema import unpack

quick = settings(derandomize=True, deadline=None, max_examples=30)


@pytest.fixture(scope="module")
def field():
    """Round and long cells. In so clean a picture, the U-Net finds angular ones at some scales only."""
    mix = {"normal": 6, "sickle": 2, "elliptocyte": 1, "teardrop": 1}
    return simulate_field(seed=4, shape=(500, 620), diameter=26, mix=mix, look=Look())


def measured(image):
    _, cells, quality = examine_field(image, RunSettings())
    return pd.DataFrame(cells.measurements), quality


@pytest.fixture(scope="module")
def whole(field):
    return analyze(field.image, quiet=True).cells


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "PHOTO_PIXELS", 100_000)
    monkeypatch.setattr(tracing, "_TILE", 220)
    monkeypatch.setattr(tracing, "_PROBE", 300)
    monkeypatch.setattr(masks, "_MASK_TILE", 128)


def save(path, samples, **options):
    tifffile.imwrite(path, samples, **{"tile": (64, 96)} | options)
    return path


@quick
@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.floats(5, 100), st.integers(0, 30))
def test_each_pixel_lies_in_one_core(shape, side, margin):
    covered = np.zeros(shape, int)
    for tile in tiles.tiles(shape, side, margin):
        covered[tile.core] += 1
        assert max(covered[tile.core].shape) <= np.ceil(side)
    assert (covered == 1).all()


@quick
@given(st.integers(0, 499), st.integers(0, 619), st.integers(1, 200))
def test_regions_are_sliced_like_labels(field, top, left, side):
    window = np.s_[top : top + side, left : left + side]
    assert np.array_equal(regions_of(field.mask)[window], field.mask[window])


def dim_half(image):
    """12-bit samples whose left half would pass for 10-bit ones."""
    return image.astype(np.uint16) * np.where(np.arange(image.shape[1]) < 400, 3, 16).astype(np.uint16)[:, None]


LAYOUTS = {
    "tiles": (np.asarray, {"compression": "zlib", "predictor": True}),
    "JPEG tiles": (np.asarray, {"compression": "jpeg"}),
    "strips": (np.asarray, {"tile": None, "rowsperstrip": 7, "compression": "lzw"}),
    "planes": (lambda image: np.moveaxis(image, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
    "grey": (lambda image: image[..., 1], {}),
    "12 bits": (dim_half, {"byteorder": ">"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scan_is_sliced_like_the_picture(layout, field, small_tiles, tmp_path):
    prepare, options = LAYOUTS[layout]
    scan = open_image(path := save(tmp_path / "scan.tif", prepare(field.image), **options))
    assert isinstance(scan, Scan) and scan.shape == field.image.shape
    for window in (np.s_[:, :], np.s_[63:129, 95:300], np.s_[499:900, 600:]):
        assert np.array_equal(scan[window], read_image(path)[window])


def test_a_turned_scan_is_read_whole(field, small_tiles, tmp_path):
    path = save(tmp_path / "scan.tif", field.image, extratags=[(274, "H", 1, 3, True)])
    assert np.array_equal(open_image(path), field.image[::-1, ::-1])


def test_a_scan_that_is_too_large_cut_short_or_damaged_fails(field, small_tiles, tmp_path, monkeypatch):
    content = (path := save(tmp_path / "scan.tif", field.image, compression="zlib")).read_bytes()
    for spoilt in (content[:-999], content[:-999] + bytes(999)):
        path.write_bytes(spoilt)
        assert "is damaged" in examine([path], RunSettings())[0]
    monkeypatch.setattr(images, "MAX_SCAN_PIXELS", 200_000)
    with pytest.raises(InputError, match="2,000 megapixels"):
        open_image(path)


def test_no_cell_is_lost_or_doubled_at_a_seam(field, whole, small_tiles, tmp_path):
    result = analyze(save(tmp_path / "scan.tif", field.image), tmp_path / "out")
    cells, labels = result.cells, result.mask()
    rows = match_boxes(whole, cells, labels.shape).query("not on_edge")
    assert len(rows) > 150 and (rows.label != rows.predicted).sum() <= 2
    assert (cells.status == "counted").sum() == pytest.approx((whole.status == "counted").sum(), rel=0.03)
    assert (labels[cells.y, cells.x] == cells.cell).all() and boxes_of(labels).equals(cells[["cell", *BOX]])
    assert np.allclose(cells[FEATURES], measure(field.image, labels)[FEATURES], atol=1e-4)
    assert result.images.quality.tolist() == ["ok"]
    with tifffile.TiffFile(tmp_path / "out" / "masks" / "scan.tif.tif") as mask:
        assert mask.pages[0].is_tiled


def test_the_watershed_takes_scans_too(field, small_tiles, monkeypatch):
    tiled = outline.outline(field.image, segmenter="watershed").cells
    monkeypatch.undo()
    assert len(tiled) == pytest.approx(len(outline.outline(field.image, segmenter="watershed").cells), rel=0.03)


def test_cells_far_from_the_middle_give_the_scale(field, small_tiles):
    image = np.full((700, 900, 3), np.percentile(field.image, 80, axis=(0, 1)), np.uint8)
    image[:200, :200] = field.image[:200, :200]
    cells, quality = measured(image)
    assert (
        len(cells) == pytest.approx(len(field.cells.query("x < 200 and y < 200")), rel=0.15) and quality.verdict == "ok"
    )


def test_the_cells_of_a_blurred_part_are_not_counted(field, small_tiles):
    image = field.image.copy()
    image[:, 340:][250:] = cv2.GaussianBlur(image, (0, 0), 2.6)[250:, 340:]
    cells, quality = measured(image)
    blurred = cells.query("x > 430 and y > 350")
    assert quality.verdict == "ok" and len(blurred) > 5 and "counted" not in set(blurred.status)
    assert (cells.query("y < 150").status == "counted").mean() > 0.6


def test_a_blank_scan_has_a_verdict_a_mask_and_a_picture(small_tiles, tmp_path):
    [found] = examine([save(tmp_path / "glass.tif", np.full((330, 350, 3), 230, np.uint8))], RunSettings())
    assert json.loads(found.facts)["verdict"] == "no cells" and not len(unpack(found.measurements)) and found.jpeg
    assert np.array_equal(tifffile.imread(io.BytesIO(found.mask)), np.zeros((330, 350)))


def test_a_scan_is_shrunk_like_the_picture(field, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_LONGEST", 200)
    scan = Scan(save(tmp_path / "scan.tif", field.image), field.image.shape)
    parts, one = (imagecodecs.jpeg8_decode(drawing.sketch(picture, [], 26).jpeg) for picture in (scan, field.image))
    assert np.abs(parts.astype(int) - one).mean() < 4
