"""Each export, read back by a reader of its format."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import roifile
import shapely
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools.coco import COCO
from scipy.ndimage import binary_fill_holes
from test_analyze import contents, field, rbc, save

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.export import FORMATS, export
from rbc_nb.data.cells import read_class_folders
from rbc_nb.data.file_names import safe_names
from rbc_nb.data.images import read_image, upright
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.errors import InputError
from rbc_nb.results.formats import boundary
from rbc_nb.results.stored_cells import FoundCells

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Two fields, a blank and a bad file. One cell is renamed, and one is removed."""
    folder = tmp_path_factory.mktemp("exports")
    smears = save(folder / "in", {"p1/a.png": 0, "p2/a.png": 1, "p2/blank.png": np.full((90, 90, 3), 230, np.uint8)})
    (smears / "empty.png").touch()
    result = analyze(smears, folder / "out", quiet=True)
    rows = result.cells.query("status == 'counted'")[:2].assign(morphology=["teardrop", "not_a_cell"])
    rows[["image", "x", "y", "morphology"]].to_csv(result.folder / "corrections.csv", index=False)
    return result


def covered(polygon, shape):
    """The pixels whose centres lie in a polygon."""
    y, x = np.indices(shape) + 0.5
    return shapely.contains_xy(polygon, x, y)


def is_cell(pixels, mask, cell):
    return (pixels ^ binary_fill_holes(mask == cell)).sum() <= 0.02 * pixels.sum()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(bool, (6, 7)).filter(np.any))
def test_any_mask_gives_a_valid_polygon_within_it(mask):
    polygon = shapely.Polygon(boundary(mask))
    pixels = covered(polygon, mask.shape)
    assert polygon.is_valid and pixels.sum() == polygon.area and not (pixels & ~binary_fill_holes(mask)).any()


def test_qupath(result, tmp_path):
    files = export(result.folder, "qupath", tmp_path)
    assert files.file.tolist() == ["p1/a.png.geojson", "p2/a.png.geojson", "p2/blank.png.geojson"]
    for name, image, count in files.itertuples(index=False):
        text, rows, mask = (tmp_path / name).read_text(), result.cells[result.cells.image == image], result.mask(image)
        polygons, features = shapely.from_geojson(text).geoms, json.loads(text)["features"]
        assert len(polygons) == count == len(rows) and "NaN" not in text
        assert [feature["properties"]["classification"]["name"] for feature in features] == rows.morphology.tolist()
        for polygon, cell in zip(polygons, rows.cell, strict=True):
            assert polygon.is_valid and is_cell(covered(polygon, mask.shape), mask, cell)


def test_imagej(result, tmp_path):
    files = export(result, "imagej", tmp_path)
    assert files.file.tolist() == ["p1/a.png.zip", "p2/a.png.zip"]
    rois, mask = roifile.roiread(tmp_path / "p1/a.png.zip"), result.mask("p1/a.png")
    for roi, row in zip(rois, result.cells.query("image == 'p1/a.png'").itertuples(), strict=True):
        assert roi.name.split()[:2] == [f"{row.cell:04}", row.morphology] and ("corrected" in roi.name) == row.corrected
        assert is_cell(covered(shapely.Polygon(roi.coordinates()), mask.shape), mask, row.cell)


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    """One field in every EXIF orientation, as `1.jpg` to `8.jpg`, and sideways in two more formats."""
    folder = tmp_path_factory.mktemp("turned")
    for name in [*(f"{turn}.jpg" for turn in range(1, 9)), "6.png", "8.tif"]:
        exif = Image.Exif()
        exif[0x0112] = int(name[0])
        picture = Image.fromarray(field(0).image)
        picture.save(folder / name, exif=exif, **({"quality": 95} if "jpg" in name else {}))
    return analyze(folder, folder / "out", jobs=1, quiet=True)


def lies_on_cells(polygons, cells):
    pixels = np.any([covered(polygon, cells.shape) for polygon in polygons], axis=0)
    return (pixels & cells).sum() > 0.85 * (pixels | cells).sum()


def test_each_tool_gets_a_turned_photo_in_the_frame_that_it_shows(turned, tmp_path):
    for format in ("imagej", "qupath", "coco"):
        export(turned, format, tmp_path)
    coco, stored = COCO(tmp_path / "coco.json"), field(0).mask > 0
    assert len(coco.imgs) == 10
    for number, about in coco.imgs.items():
        name = about["file_name"]
        rois = roifile.roiread(tmp_path / f"{name}.zip")
        assert lies_on_cells([shapely.Polygon(roi.coordinates()) for roi in rois], stored)
        assert lies_on_cells(shapely.from_geojson((tmp_path / f"{name}.geojson").read_text()).geoms, stored)
        polygons = [shapely.Polygon(np.reshape(cell["segmentation"], (-1, 2))) for cell in coco.imgToAnns[number]]
        assert lies_on_cells(polygons, upright(stored, int(name[0])))


def test_earlier_results_take_the_orientation_from_the_photo(turned, tmp_path, monkeypatch, caplog):
    export(turned, "imagej", tmp_path / "new")
    facts = FoundCells.facts
    monkeypatch.setattr(FoundCells, "facts", lambda *own: facts(*own) | {"orientation": None})
    export(turned, "imagej", tmp_path / "old")
    assert (tmp_path / "old/6.jpg.zip").read_bytes() == (tmp_path / "new/6.jpg.zip").read_bytes() and not caplog.text
    export(turned, "imagej", tmp_path / "old", source={"another": field(1).image})
    assert "any photo that EXIF turns" in caplog.text


IMAGEJ = Path("/usr/share/java/ij.jar")
MEASURE_IN_IMAGEJ = """
import ij.*;
import java.io.*;
import java.util.zip.*;

public class Measure {
    public static void main(String[] paths) throws Exception {
        for (int at = 0; at < paths.length; at += 2) {
            ImagePlus picture = IJ.openImage(paths[at]);
            ZipInputStream zip = new ZipInputStream(new FileInputStream(paths[at + 1]));
            while (zip.getNextEntry() != null) {
                ij.gui.Roi roi = ij.io.RoiDecoder.openFromByteArray(zip.readAllBytes());
                double green = 0, area = 0;
                for (java.awt.Point point : roi) {
                    green += picture.getPixel(point.x, point.y)[1];
                    area++;
                }
                System.out.println(roi.getName() + "," + area + "," + green / area);
            }
        }
        System.exit(0);
    }
}
"""


@pytest.mark.skipif(not (IMAGEJ.exists() and shutil.which("java")), reason="needs Debian's imagej")
def test_imagej_itself_finds_each_cell_under_its_roi(turned, tmp_path):
    files, command = export(turned, "imagej", tmp_path), ["java", "-Djava.awt.headless=true", "-cp", IMAGEJ]
    (tmp_path / "Measure.java").write_text(MEASURE_IN_IMAGEJ)
    paths = [path for row in files.itertuples() for path in (turned.folder.parent / row.image, tmp_path / row.file)]
    done = subprocess.run([*command, tmp_path / "Measure.java", *paths], capture_output=True, text=True, check=True)
    for line, row in zip(done.stdout.splitlines(), turned.cells.itertuples(), strict=True):
        name, area, green = line.split(",")
        cell = turned.mask(row.image) == row.cell
        pixels = read_image(turned.folder.parent / row.image)[covered(shapely.Polygon(boundary(cell)), cell.shape)]
        assert name.startswith(f"{row.cell:04} {row.morphology}")
        assert float(area) == len(pixels) and float(green) == pytest.approx(pixels[:, 1].mean(), abs=0.1)


def test_coco(result, tmp_path):
    assert rbc("export", result.folder, "coco", "--out", tmp_path).exit_code == 0
    coco = COCO(tmp_path / "coco.json")
    assert len(coco.imgs) == 3
    for cell, row in zip(coco.loadAnns(coco.getAnnIds()), result.cells.itertuples(), strict=True):
        assert (coco.imgs[cell["image_id"]]["file_name"], coco.cats[cell["category_id"]]["name"]) == (
            row.image,
            row.morphology,
        )
        assert cell["bbox"] == [row.x_min, row.y_min, row.x_max - row.x_min, row.y_max - row.y_min]
        assert is_cell(coco.annToMask(cell) > 0, result.mask(row.image), row.cell)


def test_overlays_are_the_originals_with_outlines(result, tmp_path):
    export(result, "overlays", tmp_path)
    mask = result.mask("p2/a.png")
    drawn, legend = np.split(read_image(tmp_path / "p2/a.png.jpg"), [len(mask)])
    assert np.median(legend) > 250 and legend.min() < 50
    changed = np.abs(drawn - field(1).image.astype(int)).max(axis=2) > 40
    rims = np.hypot(*np.gradient((mask > 0).astype(float))) > 0
    assert changed[rims].mean() > 0.3 and changed[rims].mean() > 3 * changed[~rims].mean()


def test_crops_lie_in_class_folders_and_move_when_they_are_relabelled(result, tmp_path):
    results, out = shutil.copytree(result.folder, tmp_path / "results"), tmp_path / "crops"
    export(results, "coco", out)
    files, counted = export(results, "crops", out), result.cells.query("status == 'counted'")
    assert sorted(read_class_folders(out).table.label) == sorted(counted.morphology)
    for name, row in zip(files.file, counted.itertuples(), strict=True):
        crop, picture = read_image(out / name), read_image(f"{result.run['input']}/{row.image}")
        middle = picture[(row.y_min + row.y_max) // 2, (row.x_min + row.x_max) // 2]
        assert 40 < len(crop) < 64 and np.array_equal(crop[len(crop) // 2, len(crop) // 2], middle)
    (results / "corrections.csv").write_text((results / "corrections.csv").read_text().replace("teardrop", "other"))
    again = export(results, "crops", out)
    assert again.file[0].startswith("other/") and {*again.file, "coco.json"} == {
        name for name in contents(out) if name[0] != "."
    }


@pytest.mark.parametrize("format", FORMATS)
def test_analysed_crops_are_exported_too(format, tmp_path):
    crops = dict(zip(["a", "p/b"], simulate_cells(["normal", "sickle"], look=Look())[0], strict=True))
    files = export(analyze(crops, crops=True, quiet=True), format, tmp_path, source=crops)
    assert files.cells.sum() == 2 and all((tmp_path / name).stat().st_size for name in files.file)


def test_what_is_not_ours_is_never_overwritten(result, tmp_path):
    export(result, "qupath", tmp_path)
    before = contents(tmp_path / "p1")
    export(result, "qupath", tmp_path)
    (tmp_path / "p2/a.png.geojson").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        export(result, "qupath", tmp_path)
    assert (tmp_path / "p2/a.png.geojson").read_text() == "mine" and contents(tmp_path / "p1") == before


def test_wrong_calls(result, tmp_path):
    other = save(tmp_path / "other", {"p1/a.png": 2})
    for format, out, source, message in [
        ("svg", tmp_path, None, "no format"),
        ("coco", result.folder, None, "holds results"),
        ("crops", f"{result.run['input']}/crops", None, "lies in the input"),
        ("overlays", tmp_path / "out", other, "has changed"),
        ("overlays", tmp_path / "out", other / "p1", "Cannot find"),
    ]:
        with pytest.raises(InputError, match=message):
            export(result, format, out, source=source)


def test_file_names_are_safe_on_every_system():
    names = ["../up", "C:\\x", "a?", "a*", "aux.png", "A.png", "a.png", "é" * 200, "end.", ".hidden", "__MACOSX"]
    paths = list(safe_names(names, flat=True).values())
    assert len({path.casefold() for path in paths}) == len(names) and "A.png" in paths
    for path in paths:
        assert not set(path) & set("/\\:?*") and len(path.encode()) < 230 and "." not in path[0] + path[-1]
        assert path.split(".")[0] != "aux"


def test_crops_of_two_magnifications_get_one_scale(tmp_path):
    fields = {f"{d}.png": simulate_field(shape=(6 * d, 6 * d), diameter=d, look=Look()).image for d in (24, 60)}
    export(analyze(fields, tmp_path / "out", quiet=True), "crops", tmp_path / "crops", source=fields)
    sizes = {(path.name[:2], read_image(path).shape) for path in (tmp_path / "crops").glob("*/*/*.png")}
    assert len(sizes) == 2 and len(set(dict(sizes).values())) == 1
